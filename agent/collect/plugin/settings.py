"""The settings that every source has. A platform subclasses `SourceSettings` to add its own."""

import math
import os
import re
from typing import Annotated, ClassVar, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Meta, Struct, field

from agent.model.reasons import REASONS
from agent.model.states import FailureReason, PendingReason
from agent.model.values import label_name, parse_duration

Text = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]
Command = Text | Annotated[tuple[Text, ...], Meta(min_length=1)]  # a program, with any arguments


def argv_of(command: Command) -> tuple[str, ...]:
    program, *arguments = [command] if isinstance(command, str) else command
    return os.path.expanduser(program), *arguments


def check_zone(name: str | None) -> None:
    try:
        ZoneInfo(name or "UTC")
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ValueError(f"`timezone` {name!r} is not a zone name") from error


class Duration(float):
    """Seconds, written with units: 500ms, 30s, 1h30m."""

    @classmethod
    def parse(cls, value: object) -> Self:
        if not isinstance(value, str) or (seconds := parse_duration(value)) is None:
            raise ValueError(f"{value!r} is not a duration such as 30s, 15m or 1h30m")
        return cls(seconds)


class DurationOrAuto(Duration):
    @classmethod
    def parse(cls, value: object) -> Self:
        try:
            return cls(math.inf) if value == "auto" else super().parse(value)
        except ValueError as error:
            raise ValueError(f'{error}, nor "auto"') from error


AUTO = DurationOrAuto.parse("auto")


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of the configuration file."""

    def require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"`{name}` must be more than zero")


class StuckAfter(Section, frozen=True, kw_only=True):
    pending: DurationOrAuto = AUTO  # learned from the waits of like jobs
    pending_without_history: ClassVar[float] = Duration.parse("30m")
    preparing: Duration = Duration.parse("30m")
    running: Duration = Duration.parse("15m")
    first_step: Duration = Duration.parse("1h")  # in place of `running`, until a loop's first step
    unused: Duration = Duration.parse("30m")  # for which its accelerators may do nothing
    # A job may be silent for this many of its usual gaps between steps, if that is longer.
    pace_factor: Annotated[float, Meta(ge=0, le=1000)] = 3.0
    # For a pending job, the reason may override `pending`.
    capacity: Duration | None = None
    quota: Duration | None = None
    concurrency_limit: Duration | None = None
    unschedulable: Duration | None = None
    idle_capacity: Duration | None = None
    unknown: Duration | None = None

    def pending_for(self, reason: PendingReason | None) -> float | None:
        """Give the seconds for which a job may wait, or None if they are to be learned."""
        for limit in (getattr(self, reason, None), REASONS[reason].patience) if reason else ():
            if limit is not None:
                return float(limit)
        return None if self.pending == AUTO else self.pending


class CollectorSettings(Section, frozen=True, kw_only=True):
    enabled: bool = True
    interval: Duration | None = None
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        self.require_positive("interval", "timeout")


class SourceSettings(Section, frozen=True, kw_only=True, tag_field="type"):
    name: str = ""  # the platform's name when empty
    watch: tuple[Text, ...] = ()
    interval: Duration = Duration.parse("30s")
    timeout: Duration = Duration.parse("2m")
    stuck_after: StuckAfter = field(default_factory=StuckAfter)
    labels: tuple[Text, ...] = ()
    # A job that ends for one of these reasons is shown as failed, and alerts nobody.
    expected_failures: tuple[FailureReason, ...] = (FailureReason.TIME_LIMIT,)
    collectors: dict[str, CollectorSettings] = {}

    def __post_init__(self) -> None:
        self.require_positive("interval", "timeout")
        if len({label_name(key) for key in self.labels}) < len(set(self.labels)):
            raise ValueError("`labels` has keys that differ only in case or punctuation")
        if self.name and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", self.name, re.ASCII):
            raise ValueError(f"`name` {self.name!r} may hold only letters, digits, '_', '.', '-'")

    @property
    def watched(self) -> tuple[str, ...]:
        """`watch`, and any folder that the source fills itself."""
        return self.watch

    def timeout_of(self, collector: str) -> float:
        """Give a collector's configured timeout. A `Poller`'s own default is not considered."""
        chosen = self.collectors.get(collector)
        return (chosen and chosen.timeout) or self.timeout


class SettingsError(Exception):
    """The configuration cannot work. The message is one line that names the cause."""

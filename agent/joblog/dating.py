"""Gives each event of one reading a time, whether or not its line has one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import pairwise
from typing import Any

from agent.joblog.progress import Event, floats
from agent.model import values

_EARLY_SECONDS, _LATE_SECONDS = 10.0, 120.0  # by which a node's clock may differ from ours
_ZONE_GRAIN_SECONDS, _WIDEST_ZONE_SECONDS, _DELAY_SECONDS = 1800, 26 * 3600, 60.0

Anchor = tuple[float, float]  # a position in the stream, and its time


class Clock(dict[bytes, float | None]):
    """Reads the times that lines have. It remembers each minute, since that is the slow part."""

    def __init__(self, zone: tzinfo | None) -> None:
        self._zone = zone

    def __missing__(self, minute: bytes) -> float | None:
        try:
            written = datetime.fromisoformat(minute.decode().replace("/", "-").upper())
            self[minute] = values.instant(written.replace(tzinfo=self._zone).timestamp())
        except (ValueError, OverflowError):
            self[minute] = None
        return self[minute]

    def times_of(self, written: list[Any]) -> list[float | None]:
        """As `time_of` for each, and quicker if all have the usual form."""
        with suppress(ValueError, TypeError):
            minutes: list[Any] = [self[at[:16]] for at in written]
            # JSON has no leading zeros.
            text = b" " + b" ".join([at[17:] for at in written])
            seconds = floats(text.replace(b",", b".").replace(b" 0", b" ").split())
            return [minute + second for minute, second in zip(minutes, seconds, strict=True)]
        return list(map(self.time_of, written))

    def time_of(self, written: bytes | None) -> float | None:
        if not written:
            return None
        try:
            minute = self[written[:16]]
            return minute + float(written[17:].replace(b",", b"."))  # type: ignore[operator]
        except (ValueError, TypeError):  # a site's pattern may find epoch seconds, or an offset
            return values.instant(written.decode(errors="replace").replace(",", "."))


def zone_error(own_time: float, modified_at: float) -> float | None:
    """Give what must be added to the times in a file, from that of the line that ends it."""
    error = round((modified_at - own_time) / _ZONE_GRAIN_SECONDS) * _ZONE_GRAIN_SECONDS
    fits = abs(modified_at - own_time - error) <= _DELAY_SECONDS
    return error if fits and abs(error) <= _WIDEST_ZONE_SECONDS else None


def earlier_than(start: float, own_times: Sequence[float | None]) -> int:
    """Count the events up to the last that is dated before the job's start."""
    indexes = reversed(range(len(own_times)))
    early = start - _EARLY_SECONDS
    return next((i + 1 for i in indexes if (at := own_times[i]) and at < early), 0)


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a stream that was read, and the times between which it was written."""

    first: Anchor
    last: Anchor
    earliest: float  # of the times that a line may claim

    def believed(self, own_times: Sequence[float | None]) -> list[float | None]:
        """Leave out the times that cannot be right. No line is later than its file."""
        low, end = self.earliest - _EARLY_SECONDS, self.last[1]
        high = end + _LATE_SECONDS
        known = list(filter(None, own_times))
        if not known or (low <= min(known) and max(known) <= end):
            return list(own_times)
        return [
            at if at and low <= at <= end else end if at and end < at <= high else None
            for at in own_times
        ]

    def by_bars(self, events: Sequence[Event]) -> list[float | None] | None:
        """Date events by their bars' own clocks, counting back from the last, if they have any."""
        timed = [each.elapsed for each in events if each.elapsed is not None]
        if len(timed) < 2 or timed[-1] <= timed[0]:
            return None
        began = self.last[1] - timed[-1]
        return [
            None if each.elapsed is None else max(self.earliest, began + each.elapsed)
            for each in events
        ]

    def fill(self, events: Sequence[Event], times: Sequence[float | None]) -> None:
        """Set each event's `at`. Those with no time are spread between those that have one."""
        for event, at in zip(events, times, strict=True):
            event.at = at or 0.0
        if all(times):
            return
        known = [index for index, at in enumerate(times) if at is not None]
        for before, after in pairwise([-1, *known, len(events)]):
            if after - before > 1:
                start = _anchor(events[before]) if before >= 0 else self.first
                end = _anchor(events[after]) if after < len(events) else self.last
                _spread(events[before + 1 : after], start, end)


def _anchor(event: Event) -> Anchor:
    return event.position + 1, event.at


def _spread(events: Sequence[Event], start: Anchor, end: Anchor) -> None:
    (first, since), (last, until) = start, end
    pace = max(0.0, until - since) / max(1.0, last - first)
    for event in events:
        event.at = until - pace * max(0.0, last - event.position - 1)

"""Whether each part of the agent works, and if not, why."""

import logging
from dataclasses import dataclass

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RootStatus:
    files: int
    unreadable: int


class Health:
    """Written on the event loop. The mappings are replaced, so any thread may read them."""

    def __init__(self) -> None:
        self.collectors: dict[tuple[str, str], str | None] = {}  # the fault, or None when up
        self.unavailable: dict[tuple[str, str], str] = {}  # collectors that may not run, and why
        self.roots: dict[tuple[str, str], RootStatus] = {}  # by source and watched path
        self.parts: dict[str, str | None] = {}  # the state file, tracking and the span receiver

    def report(self, source: str, collector: str, fault: str | None) -> None:
        key = (source, collector)
        _log_change(f"{source}/{collector}", self.collectors.get(key), fault)
        self.collectors = self.collectors | {key: fault}
        self.unavailable = {other: why for other, why in self.unavailable.items() if other != key}

    def report_unavailable(self, source: str, collector: str, why: str) -> None:
        key = (source, collector)
        if key not in self.unavailable:
            log.info("%s/%s is unavailable: %s", source, collector, why)
        self.unavailable = self.unavailable | {key: why}
        self.collectors = {other: fault for other, fault in self.collectors.items() if other != key}

    def report_part(self, part: str, fault: str | None) -> None:
        _log_change(part, self.parts.get(part), fault)
        self.parts = self.parts | {part: fault}

    def faults(self) -> dict[str, str]:
        named = {f"{source}/{name}": fault for (source, name), fault in self.collectors.items()}
        return {name: fault for name, fault in (named | self.parts).items() if fault}


def _log_change(name: str, before: str | None, fault: str | None) -> None:
    if fault and fault != before:
        log.warning("%s: %s", name, fault)
    elif before and not fault:
        log.info("%s: working again", name)

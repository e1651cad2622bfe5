"""Remembers why a job waited. Its diagnosis is gone by the time its `pending` span is sent."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from agent.model.job import Job
from agent.model.states import PendingReason
from agent.tracking.queues.diagnosis import MAX_BLOCKERS

_KEPT_ATTEMPTS = 3  # the spans of earlier ones have long been sent


class WaitRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """One attempt's time in the queue, as far as we watched it."""

    current: PendingReason | None = None  # None once the wait is over
    since: float = 0.0
    seconds: dict[PendingReason, float] = {}  # under each reason before the current one
    blocked_by: tuple[str, ...] = ()  # the first few jobs that it waited for

    @property
    def reason(self) -> PendingReason:
        """The reason that held longest. The last one often says only that room had come free."""
        seconds = ({self.current: 0.0} if self.current else {}) | self.seconds
        return max(seconds, key=lambda each: (each is not PendingReason.UNKNOWN, seconds[each]))

    def changed_to(self, reason: PendingReason | None, now: float) -> "WaitRecord":
        if reason is self.current:
            return self
        seconds = self.seconds
        if self.current:
            held = seconds.get(self.current, 0.0) + max(0.0, now - self.since)
            seconds = seconds | {self.current: held}
        return WaitRecord(reason, now, seconds, self.blocked_by)


_NOT_BEGUN = WaitRecord()


def updated_waits(waits: Mapping[int, WaitRecord], job: Job, now: float) -> dict[int, WaitRecord]:
    """Give the records by attempt, after taking in the job's present diagnosis."""
    attempt, diagnosis = job.attempts[-1].number, job.diagnosis
    updated = {}
    for number, wait in waits.items():
        if number > attempt - _KEPT_ATTEMPTS:
            updated[number] = wait.changed_to(None, now)
    if diagnosis:
        wait = waits.get(attempt, _NOT_BEGUN).changed_to(diagnosis.reason, now)
        if diagnosis.blocked_by:
            blockers = dict.fromkeys((*wait.blocked_by, *diagnosis.blocked_by))
            wait = replace(wait, blocked_by=tuple(blockers)[:MAX_BLOCKERS])
        updated[attempt] = wait
    return updated

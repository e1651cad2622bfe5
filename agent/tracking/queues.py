"""Sums up each queue: its oldest wait, and since when nothing has moved in it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from agent.model.job import Job
from agent.model.states import Kind, PendingReason, State

# These waits do not end by a queue moving.
_NOT_QUEUEING = (PendingReason.UNSCHEDULABLE, PendingReason.QUOTA)
_BEHIND_OTHERS = (PendingReason.CAPACITY, PendingReason.CONCURRENCY_LIMIT)


@dataclass(frozen=True, slots=True)
class Queue:
    pool: str
    kind: Kind
    waiting: int
    oldest_wait_start: float | None
    stalled_since: float  # infinite while it is empty, or may be waiting for honest work


def queues_of(jobs: Iterable[Job]) -> list[Queue]:
    members: defaultdict[tuple[str, Kind], list[Job]] = defaultdict(list)
    for job in jobs:
        members[job.facts.pool or "", job.kind].append(job)
    return [_queue(pool, kind, jobs) for (pool, kind), jobs in sorted(members.items())]


def _queue(pool: str, kind: Kind, jobs: Sequence[Job]) -> Queue:
    pending = [job for job in jobs if job.state is State.PENDING]
    waits = [(phase.start, job) for job in pending if (phase := job.open_phase)]
    oldest = min((start for start, _ in waits), default=None)
    return Queue(
        pool, kind, len(pending), oldest, _stalled_since(waits, jobs) if waits else math.inf
    )


def _stalled_since(waits: Sequence[tuple[float, Job]], jobs: Sequence[Job]) -> float:
    """A queue behind a job that is working has not stopped, however long that job takes."""
    holders = [job for job in jobs if job.active and job.state is not State.PENDING]
    excused = _NOT_QUEUEING if holders else _NOT_QUEUEING + _BEHIND_OTHERS  # those we cannot see
    # A client's files alone, with no reason in them, show nothing of what is ahead of the job.
    starts = [
        start
        for start, job in waits
        if (job.standing.reason not in excused if job.standing else job.confirmed)
    ]
    return max(
        min(starts, default=math.inf),
        *(job.stuck_at or math.inf for job in holders),
        *(job.ended_at or 0.0 for job in jobs if job.started_at),
        0.0,
    )

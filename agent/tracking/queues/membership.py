"""Says which queue a job is in, and sums up each: its oldest wait, and since when it is stalled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from agent.model.inventory import Pool
from agent.model.job import Job, LastKnownReason, PlacedJob, QueueKey, ResolvedJob
from agent.model.reasons import REASONS
from agent.model.states import Kind, PendingReason, State


class Request(NamedTuple):
    """What decides a job's queue. A job and a row of the ledger both have it."""

    kind: Kind
    pool: str | None
    namespace: str | None
    accelerator_type: str | None
    needs_accelerators: bool


def queue_of(job: ResolvedJob, pools: Sequence[Pool]) -> QueueKey | None:
    if not job.active:
        return None
    facts, needs = job.facts, job.needs_accelerators
    if not pools:
        return _named_queue(facts.pool, job.kind)
    request = Request(job.kind, facts.pool, facts.namespace, facts.accelerator_type, needs)
    return queue_for(request, pools)


def queue_for(request: Request, pools: Sequence[Pool]) -> QueueKey:
    """Give the queue of the one known pool that fits, or else of the pool's name and the kind."""
    fitting = [
        pool
        for pool in pools
        if request.accelerator_type in (None, pool.accelerator_type)
        and (pool.shared or request.pool in (None, pool.name))
    ]
    if len(fitting) > 1:
        fitting = [pool for pool in fitting if pool.name == (request.pool or request.namespace)]
    if len(fitting) == 1 and request.needs_accelerators:
        return QueueKey(fitting[0].name, accelerator_type=fitting[0].accelerator_type)
    return _named_queue(request.pool, request.kind)


@lru_cache(maxsize=1024)  # so that its jobs share one key
def _named_queue(pool: str | None, kind: Kind) -> QueueKey:
    return QueueKey(pool or "", kind=kind)


def waits_its_turn(job: PlacedJob, last_known: LastKnownReason | None) -> bool:
    """Say whether it is pending, in a wait that is not intended and that can end."""
    known = job.diagnosis or last_known
    if job.diagnosis and job.diagnosis.without_capacity:
        known = last_known or known
    return job.state is State.PENDING and (known is None or REASONS[known.reason].takes_a_turn)


def pool_of(queue: QueueKey, pools: Sequence[Pool]) -> Pool | None:
    named = (queue.pool, queue.accelerator_type)
    return next((pool for pool in pools if (pool.name, pool.accelerator_type) == named), None)


@dataclass(slots=True)
class QueueSummary:
    """The jobs of one kind that name one pool. Each is judged within the queue that it is in."""

    pool: str
    kind: Kind
    waiting: int = 0  # each of an array's tasks counts
    oldest_wait_start: float | None = None
    stalled_since: float = math.inf  # infinite while it is empty, or waits for jobs that progress


def summarise_queues(jobs: Sequence[Job]) -> list[QueueSummary]:
    waits, intended = State.PENDING, PendingReason.INTENDED  # each look-up of a member is slow
    working_until: dict[QueueKey, float] = {}  # for each queue that has holders
    last_left_at: dict[tuple[str, Kind], float] = {}
    for job in [job for job in jobs if job.state is not waits]:
        name, left_at = (job.facts.pool or "", job.kind), (job.started_at and job.ended_at) or 0.0
        last_left_at[name] = max(left_at, last_left_at.get(name, 0.0))
        if job.queue:
            deadline = job.stuck_at or math.inf
            working_until[job.queue] = max(working_until.get(job.queue, 0.0), deadline)

    summaries = {name: QueueSummary(*name) for name in last_left_at}
    for job in [job for job in jobs if job.state is waits]:
        name, known = (job.facts.pool or "", job.kind), job.last_known_reason
        summary = summaries.get(name) or summaries.setdefault(name, QueueSummary(*name))
        summary.waiting += job.facts.tasks or 1
        if not (phase := job.open_phase) or (known and known.reason is intended):
            continue
        since = max(phase.start, job.eligible_at or 0.0)
        if not summary.oldest_wait_start or since < summary.oldest_wait_start:
            summary.oldest_wait_start = since
        if job.diagnosis and job.diagnosis.conclusive:
            continue
        holders_until = working_until.get(job.queue) if job.queue else None
        if _should_move(job, has_holders=holders_until is not None):
            # A queue behind a job that is working has not stopped, however long that job takes.
            stalled = max(since, holders_until or 0.0, last_left_at.get(name, 0.0))
            summary.stalled_since = min(summary.stalled_since, stalled)
    return [summaries[name] for name in sorted(summaries)]


def _should_move(job: Job, *, has_holders: bool) -> bool:
    if job.last_known_reason is None:
        return job.confirmed  # a client's files alone show nothing of what is ahead of the job
    reason = REASONS[job.last_known_reason.reason]
    # The jobs that it waits behind may be out of our sight.
    return reason.ends_as_queue_moves and (has_holders or not reason.behind_other_jobs)

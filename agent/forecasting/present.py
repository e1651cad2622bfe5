"""Forecasts the jobs that wait now, from a history and from the queues as they stand."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from agent.collect.plugin.collectors import JOBS_COLLECTOR
from agent.forecasting.cases import ASKED_AFTER, Case
from agent.forecasting.entries import Entry
from agent.forecasting.history import History, Range
from agent.forecasting.queue_state import QueueState
from agent.model.forecast import Basis, Deadline, Forecast, Outlook
from agent.model.job import Job, QueueKey
from agent.model.states import PendingReason, State
from agent.tracking.queues.forecasts import takes_a_turn
from agent.tracking.queues.membership import pool_of
from agent.tracking.state import SourceState

# A holder may fail long before it expects to finish, or still have a checkpoint to save.
_HOLDERS_FACTORS = (0.5, 1.0, 1.25)
_HOLDERS_EXTRA_SECONDS = (0.0, 30.0, 300.0)


def in_line(entries: Iterable[Entry], jobs: Mapping[str, Job]) -> list[Entry]:
    """Give the entries, without pending jobs that delay no other, such as those on hold."""
    return [
        entry
        for entry in entries
        if entry.waits_until < math.inf or ((job := jobs.get(entry.job_id)) and takes_a_turn(job))
    ]


def forecast_jobs(
    history: History,
    entries: Sequence[Entry],
    state: SourceState,
    wanted: Collection[str],
    now: float,
) -> dict[str, Outlook]:
    """Give an outlook for each `wanted` job.

    `entries` are the active ones, and any that have started since the history was read.
    """
    queues, waiting = _queues_now(history, in_line(entries, state.jobs), state.jobs)
    waiting = [entry for entry in waiting if entry.job_id in wanted]
    cases = [Case.of(entry, queues[entry.queue].situation(entry, now), now) for entry in waiting]
    forecasts: dict[str, Forecast | None] = dict.fromkeys(wanted)
    for case, alike in zip(cases, history.forecast(cases), strict=True):
        entry, job = case.entry, state.jobs[case.entry.job_id]
        is_next = not (queues[entry.queue].jobs_ahead_of(entry) or job.facts.queue_position)
        if is_next and (found := _by_holders(job, state, now)):
            forecasts[job.job_id] = _dated(job, found, Basis.HOLDERS, now)
        elif alike:
            forecasts[job.job_id] = _dated(job, alike, Basis.ALIKE_JOBS, now)
    usual = _usual_waits(history, cases, state.jobs)
    turns = {entry.job_id: queues[entry.queue].last_turn_before(entry) for entry in waiting}
    polled_at = state.record.last_success.get(JOBS_COLLECTOR, 0.0)
    outlooks = {}
    for job_id, forecast in forecasts.items():
        if job_id in state.jobs:
            job = state.jobs[job_id]
            known = job.deadline or Deadline(job.attempts[-1].number, None)
            turn_at = max(known.last_turn_at, turns.get(job_id, 0.0))
            deadline = Deadline(known.attempt, usual.get(job_id, known.usual), turn_at, polled_at)
            outlooks[job_id] = Outlook(forecast, deadline if _is_auto(job, state) else None)
    return outlooks


def _is_auto(job: Job, state: SourceState) -> bool:
    known = job.last_known_reason or job.diagnosis
    return state.source.settings.stuck_after.pending_for(known.reason if known else None) is None


def _usual_waits(
    history: History, present: list[Case], jobs: Mapping[str, Job]
) -> dict[str, float | None]:
    """Give the usual wait of each job that has none yet, as if it had only just come.

    This empties `present`, so that a long queue's cases are not in memory twice.
    """
    cases = []
    while present:
        case = present.pop()
        if (known := jobs[case.entry.job_id].deadline) is None or known.usual is None:
            cases.append(case.at_age(ASKED_AFTER))
    cases.reverse()
    return {
        case.entry.job_id: history.usual_wait(case.entry.kind, found)
        for case, found in zip(cases, history.forecast(cases), strict=True)
    }


def _queues_now(
    history: History, entries: Sequence[Entry], jobs: Mapping[str, Job]
) -> tuple[dict[QueueKey, QueueState], list[Entry]]:
    queues = defaultdict(QueueState, {key: old.emptied() for key, old in history.queues.items()})
    waiting = []
    for entry in sorted(entries, key=lambda entry: (entry.started_at, entry.start_order)):
        queue, job = queues[entry.queue], jobs.get(entry.job_id)
        if history.now < entry.started_at < math.inf:
            queue.note_start(entry)
        if job is None or entry.left_at < math.inf:
            continue
        if entry.started_at == math.inf:
            waiting.append(replace(entry, tasks=job.facts.tasks) if job.facts.tasks else entry)
            queue.join(waiting[-1])
        else:
            queue.hold(replace(entry, expected_end=_expected_end(job)))
    return queues, waiting


def _expected_end(job: Job) -> float | None:
    estimate = job.estimated_end
    return estimate.at if estimate and not estimate.is_lower_bound else None


def _by_holders(job: Job, state: SourceState, now: float) -> Range | None:
    """Give a range if the job lacks only room, and every holder says when it will finish."""
    if not (job.queue and job.diagnosis and job.diagnosis.reason is PendingReason.CAPACITY):
        return None
    pool = pool_of(job.queue, state.inventory.fresh.pools or ())
    if pool is None or pool.available is None:
        return None
    members = [state.jobs[job_id] for job_id in state.queues.get(job.queue) or ()]
    holders = [other for other in members if other.state is not State.PENDING]
    ends = sorted((_expected_end(other) or 0.0, other.facts.accelerators or 1) for other in holders)
    lacking = (job.facts.accelerators or 1) - pool.available
    if lacking <= 0 or not ends or ends[0][0] <= now:
        return None
    for count, (end, size) in enumerate(ends, 1):
        if (lacking := lacking - size) <= 0:
            p10, p50, p90 = (
                factor * (end - now) + extra
                for factor, extra in zip(_HOLDERS_FACTORS, _HOLDERS_EXTRA_SECONDS, strict=True)
            )
            return Range(p10, p50, p90, count)
    return None


def _dated(job: Job, found: Range, basis: Basis, now: float) -> Forecast:
    p10, p50, p90 = now + found.p10, now + found.p50, now + found.p90
    # A scheduler plans for every job to reach its time limit, so most start before its estimate.
    if (planned := job.platform_estimated_start or 0.0) > now:
        p10, p50 = min(p10, planned), min(p50, planned)
    low, middle, high = (float(math.ceil(at)) for at in (p10, p50, p90))
    return Forecast(job.attempts[-1].number, now, low, middle, high, basis, found.cases)

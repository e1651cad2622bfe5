"""Keeps each pending job's forecast and deadline, and scores the first forecast in the end."""

import dataclasses
import math
from collections.abc import Mapping

from msgspec.structs import replace

from agent.model.conditions import ConditionName
from agent.model.counters import SourceCounters
from agent.model.forecast import SHORTEST_DEADLINE, Deadline, Forecast, ForecastResult, Outlook
from agent.model.job import Job, PlacedJob, placed_phase
from agent.model.states import State
from agent.tracking.conditions.due import conditions_of, deadline_in_force
from agent.tracking.queues.membership import waits_its_turn
from agent.tracking.state import Changes, Draft, SourceState, StepContext, Waiting

_FACTOR_THAT_MATTERS = 1.5
_SECONDS_THAT_MATTER = 120.0


def takes_a_turn(job: Job) -> bool:
    return waits_its_turn(job, job.last_known_reason)


def with_forecasts(
    state: SourceState, outlooks: Mapping[str, Outlook], context: StepContext
) -> tuple[SourceState, Changes]:
    """Give the state with what differs enough in the outlooks, for jobs still in the same wait."""
    jobs, records, changes = Draft(state.jobs), Draft(state.records), Changes()
    due, first_due = Draft(state.due), state.first_due
    for job_id, (new, deadline) in outlooks.items():
        job, record = state.jobs.get(job_id), state.records.get(job_id)
        if not (job and record and takes_a_turn(job)):
            continue
        attempt = job.attempts[-1].number
        if (new and new.attempt != attempt) or (deadline and deadline.attempt != attempt):
            continue
        waiting = record.waiting
        first = waiting.first_forecast or new
        outlasted = new and first and new.made_at > first.start_p90
        forecast = replace(new, outlasted=True) if new and outlasted else new
        if _matters(waiting.forecast, forecast):
            waiting = replace(waiting, forecast=forecast, first_forecast=first)
        if deadline and (changed := _to_store(job, deadline)):
            waiting = replace(waiting, deadline=changed)
        if waiting == record.waiting:
            continue
        changes.records[job_id] = record = replace(record, waiting=waiting)
        job = replace(
            job,
            forecast=waiting.forecast,
            deadline=deadline_in_force(job, record, context),
            conditions=conditions_of(job, record, context),
        )
        records.put(job_id, record)
        jobs.put(job_id, job)
        # The step that this time brings about makes the events and the spans of a stuck job.
        if (stuck_at := job.stuck_at) and stuck_at < (state.due.get(job_id) or math.inf):
            due.put(job_id, stuck_at)
            first_due = min(first_due, stuck_at)
    tables = dataclasses.replace(
        state,
        jobs=jobs.table,
        records=records.table,
        due=due.table,
        first_due=first_due,
    )
    return tables, changes


def awaits_deadline(job: Job, polled_at: float) -> bool:
    """Say whether its deadline has come, and only the forecaster's word is lacking."""
    return any(each.checked_through < each.due_at <= polled_at for each in job.conditions)


def _to_store(job: Job, new: Deadline) -> Deadline | None:
    """Give the deadline to store, if any. A job that is stuck stays so until its wait ends."""
    stuck = next((c for c in job.conditions if c.name is ConditionName.STUCK_PENDING), None)
    if stuck is None:
        return None
    if stuck.holds:
        old = job.deadline or Deadline(new.attempt, None)
        confirmed = old.checked_through >= stuck.due_at
        return None if confirmed else replace(old, checked_through=new.checked_through)
    if job.deadline is None or job.deadline.usual != new.usual:
        return new
    # A start at the head of a long queue would rewrite every job, so only near deadlines move.
    left = stuck.due_at - new.checked_through
    moved = new.last_turn_at > job.deadline.last_turn_at
    return new if left <= 0 or (moved and left < SHORTEST_DEADLINE / 2) else None


def _matters(old: Forecast | None, new: Forecast | None) -> bool:
    if old is None or new is None:
        return old is not new
    now = new.made_at
    if (old.basis, old.outlasted) != (new.basis, new.outlasted) or now > old.start_p90:
        return True
    # Minutes do not matter at the near end of a range that runs for days.
    slack = max(_SECONDS_THAT_MATTER, (new.start_p90 - now) / 10)
    return any(
        abs(math.log((max(0.0, before - now) + slack) / (after - now + slack)))
        > math.log(_FACTOR_THAT_MATTERS)
        for before, after in (
            (old.start_p10, new.start_p10),
            (old.start_p50, new.start_p50),
            (old.start_p90, new.start_p90),
        )
    )


def settle_forecast(job: PlacedJob, waiting: Waiting) -> tuple[Waiting, SourceCounters | None]:
    """Drop the forecasts of a wait that is over or has been put on hold, and score the first."""
    first = waiting.first_forecast
    if first is None:
        return waiting, None
    out_of_sight = job.state is State.UNKNOWN and not job.missing
    waits = waits_its_turn(job, waiting.last_known_reason) or out_of_sight
    if waits and first.attempt == job.attempts[-1].number:
        return waiting, None
    result = _result(job, first)
    counts = SourceCounters(forecasts={(first.basis, result): 1}) if result else None
    return replace(waiting, forecast=None, first_forecast=None), counts


def _result(job: PlacedJob, first: Forecast) -> ForecastResult | None:
    attempt = next((each for each in job.attempts if each.number == first.attempt), None)
    if attempt is None:
        return None
    started_at = placed.start if (placed := placed_phase(attempt.phases)) else None
    # One that was cancelled in the queue can only prove that the range ended too soon.
    if (started_at or attempt.ended_at or 0.0) > first.start_p90:
        return ForecastResult.LATE
    if started_at is None:
        return None
    return ForecastResult.EARLY if started_at < first.start_p10 else ForecastResult.WITHIN

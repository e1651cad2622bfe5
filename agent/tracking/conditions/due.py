"""Says when each condition falls due. Pages, commands, metrics and spans all read the result."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from statistics import median

from msgspec.structs import replace

from agent.model.budget import Category
from agent.model.causes import SCHEDULERS_CAUSE
from agent.model.conditions import Clock, Condition, ConditionName
from agent.model.forecast import FEWEST_STARTS, LONGEST_DEADLINE, Deadline
from agent.model.idleness import LONGEST_GAP_SECONDS
from agent.model.job import PlacedJob
from agent.model.journal import Journal
from agent.model.observations import Failure, Progress
from agent.model.states import FINAL, PendingReason, State
from agent.model.values import latest
from agent.tracking.evidence.thinning import evenly_spaced
from agent.tracking.jobs.pace import allowed_silence, gaps_in
from agent.tracking.queues.membership import waits_its_turn
from agent.tracking.state import JobRecord, StepContext

_RECENT_FAILURE_SECONDS = 86400.0
_PACE_SECONDS, _PACE_SHARE = 300.0, 0.05  # of the time limit, if that is less
_STALE_SECONDS = 3 * LONGEST_GAP_SECONDS
_GRAVITY = {name: rank for rank, name in enumerate(ConditionName)}
_stuck_pending = partial(
    Condition, ConditionName.STUCK_PENDING, clock=Clock.JOBS, occasion=State.PENDING
)


def conditions_of(job: PlacedJob, record: JobRecord, context: StepContext) -> tuple[Condition, ...]:
    """Give the conditions that hold, and those that will if nothing changes, gravest first."""
    found = []
    for due in _due(job, record, context):
        read = min(context.read_through(due.clock), due.checked_through) if due.clock else math.inf
        if due.due_at < math.inf:
            found.append(replace(due, holds=True) if due.due_at <= read else due)
    found.sort(key=_gravity)
    return tuple(found)


def _gravity(condition: Condition) -> int:
    return _GRAVITY[condition.name]


def failure_matters_until(job: PlacedJob, record: JobRecord) -> float:
    """Give the time until which a failure needs attention, or 0 if it needs none.

    That is a day after we learned of it, or after its end if it predates the agent.
    """
    if record.place.superseded_by:
        return 0.0
    since = job.last_activity_at if job.predates_agent else record.counting.failure_seen_at
    return since + _RECENT_FAILURE_SECONDS if since and job.has_failed else 0.0


def failed_unexpectedly(job: PlacedJob, context: StepContext) -> bool:
    return job.has_failed and not is_expected(job.failure, context)


def is_expected(failure: Failure | None, context: StepContext) -> bool:
    """Say whether the site counts this as a planned end, as it does a time limit by default."""
    if not (failure and failure.reason in context.source.settings.expected_failures):
        return False
    # A job that had crashed or diverged, and then hung on until its limit, did not end as planned.
    return failure.root_cause in SCHEDULERS_CAUSE.values() or failure.reason not in SCHEDULERS_CAUSE


def _due(job: PlacedJob, record: JobRecord, context: StepContext) -> Iterator[Condition]:
    match job.state:
        case _ if job.has_failed:
            if context.now < failure_matters_until(job, record) and failed_unexpectedly(
                job, context
            ):
                yield Condition(ConditionName.FAILED, job.ended_at or job.last_activity_at or 0.0)
        case State.PENDING:
            yield from _while_pending(job, record, context)
        case State.PREPARING if since := _in_phase_since(job):
            patience = context.source.settings.stuck_after.preparing
            yield Condition(
                ConditionName.STUCK_PREPARING, since + patience, Clock.JOBS, occasion=job.state
            )
        # Only held accelerators make idleness costly.
        case State.RUNNING if job.facts.accelerators != 0:
            # While its output cannot be read, a deadline that had not passed does not pass.
            read_through = (job.output and job.output.read_through) or math.inf
            yield from (due for due in _while_running(job, context) if due.due_at <= read_through)
            yield from _unused(job)
    training = job.journal.training
    if training and job.active and training[-1].at >= job.attempts[-1].extent[0]:
        yield from _of_training(job)


def _while_running(job: PlacedJob, context: StepContext) -> Iterator[Condition]:
    if job.next_progress_by is not None:
        since = latest(job.last_progress_at, _in_phase_since(job))
        due_at, occasion = job.next_progress_by, str(job.last_progress_at)
        yield Condition(ConditionName.NO_PROGRESS, due_at, Clock.PROGRESS, since, occasion)
    elif job.output and (since := latest(job.output.grew_at, _in_phase_since(job))):
        limits = context.source.settings.stuck_after
        due_at = since + allowed_silence(limits, Category.STARTUP, gaps_in(job.journal))
        yield Condition(ConditionName.SILENT, due_at, Clock.PROGRESS, since, str(since))


def _unused(job: PlacedJob) -> Iterator[Condition]:
    """Give the condition if every part of the job that holds accelerators was measured idle."""
    # Figures that stopped coming while the job's log went on say nothing of the present.
    fresh_from = max(_in_phase_since(job) or 0.0, (job.last_progress_at or 0.0) - _STALE_SECONDS)
    tallies = {each.sub_job_id: each for each in job.journal.idleness if each.at >= fresh_from}
    parts = [
        tallies.get(id_)
        for id_, part in job.sub_jobs.items()
        if part.state not in FINAL and (part.facts.accelerators or id_ in tallies)
    ]
    parts = [tallies[""]] if "" in tallies else parts
    unused = [(each.unused_at, each.at - each.idle_seconds) for each in parts if each]
    if parts and len(times := [(at, since) for at, since in unused if at]) == len(parts):
        due_at, since = max(times)
        yield Condition(ConditionName.UNUSED_ACCELERATORS, due_at, since=since)


def _in_phase_since(job: PlacedJob) -> float | None:
    phase = job.open_phase
    return phase.start if phase and phase.name is job.state else None


def _while_pending(job: PlacedJob, record: JobRecord, context: StepContext) -> Iterator[Condition]:
    # The last reason that had evidence, so that losing the capacity figures moves no deadline.
    known, policy = record.waiting.last_known_reason, context.policy
    if (since := _in_phase_since(job)) is None:
        return
    if known and known.reason is PendingReason.UNSCHEDULABLE:
        due_at = known.since + policy.unschedulable_after
        yield Condition(ConditionName.UNSCHEDULABLE, due_at, Clock.JOBS, occasion=job.state)
    if known and known.reason is PendingReason.IDLE_CAPACITY:
        due_at = known.since + policy.idle_capacity_after
        yield Condition(ConditionName.IDLE_CAPACITY, due_at, Clock.CAPACITY, occasion=job.state)
    eligible_at = max(since, job.facts.eligible_at or record.waiting.released_at or 0.0)
    limits, reason = context.source.settings.stuck_after, _reason_to_wait(job, record)
    if (patience := limits.pending_for(reason)) is not None:
        yield _stuck_pending(eligible_at + patience)
        return
    deadline = _forecasters_deadline(job, record) or Deadline(job.attempts[-1].number, None)
    due_at = deadline.due_at(eligible_at, limits.pending_without_history)
    # A poll can pass the deadline and also bring the history or the start that puts it off. So
    # the forecaster looks first, or the alert would fire and then resolve.
    is_latest = due_at >= eligible_at + LONGEST_DEADLINE
    has_history = deadline.usual is not None or context.record.jobs_seen >= FEWEST_STARTS
    may_move = policy.forecasting and has_history and waits_its_turn(job, known) and not is_latest
    yield _stuck_pending(due_at, checked_through=deadline.checked_through if may_move else math.inf)


def deadline_in_force(job: PlacedJob, record: JobRecord, context: StepContext) -> Deadline | None:
    """Give the forecaster's deadline for this wait, unless the site has set a limit for it."""
    if (deadline := _forecasters_deadline(job, record)) is None:
        return None
    fixed = context.source.settings.stuck_after.pending_for(_reason_to_wait(job, record))
    return deadline if fixed is None else None


def _forecasters_deadline(job: PlacedJob, record: JobRecord) -> Deadline | None:
    deadline = record.waiting.deadline
    if deadline and job.state is State.PENDING and deadline.attempt == job.attempts[-1].number:
        return deadline
    return None


def _reason_to_wait(job: PlacedJob, record: JobRecord) -> PendingReason | None:
    explained = record.waiting.last_known_reason or job.diagnosis
    return explained.reason if explained else None


def _of_training(job: PlacedJob) -> Iterator[Condition]:
    if ruined := job.journal.not_finite(job.attempts[-1].extent[0]):
        yield Condition(ConditionName.LOSS_NOT_FINITE, max(last for _, last in ruined))
    if job.state is State.RUNNING and (at := slowed_at(job.journal, _in_phase_since(job) or 0.0)):
        yield Condition(ConditionName.SLOWED, at, since=at - SLOW_SECONDS)
    if job.more_jobs_needed and not job.chain.next_job_id and (at := _pace_known_at(job)):
        yield Condition(ConditionName.WILL_TIME_OUT, at)


def _pace_known_at(job: PlacedJob) -> float | None:
    """Give when the attempt had trained for long enough to judge by, since first steps are slow."""
    since, training = job.attempts[-1].extent[0], job.journal.training
    at = next(point.at for point in training if point.at >= since)
    at += min(_PACE_SECONDS, _PACE_SHARE * (job.facts.time_limit or 0.0))
    return at if at <= training[-1].at else None


SLOW_SHARE = 0.5
SLOW_SECONDS = 600.0
_LEAST_USUAL_POINTS = 3


def slowed_at(journal: Journal, running_since: float) -> float | None:
    """Give the time at which the present slowdown had lasted long enough, if it has."""
    if not journal.training or journal.training[-1].at - running_since < SLOW_SECONDS:
        return None
    points = (*evenly_spaced(journal.training), *journal.minutes)
    by_time = {p.at: p for p in points if p.at >= running_since}
    rates = _rates([by_time[at] for at in sorted(by_time)])
    since, fastest_since = None, 0.0
    for index in range(len(rates) - 1, _LEAST_USUAL_POINTS - 1, -1):
        at, rate = rates[index]
        fastest_since = max(fastest_since, rate)
        # A slow stretch can begin only after a point that is faster than all of it.
        if rates[index - 1][1] > fastest_since:
            usual = median(rate for _, rate in rates[:index])
            since = at if fastest_since < SLOW_SHARE * usual else since
    if since is None or rates[-1][0] < since + SLOW_SECONDS:
        return None
    return since + SLOW_SECONDS


def _rates(points: Sequence[Progress]) -> list[tuple[float, float]]:
    """Give times with the rate that the job reports, or else with its steps per second."""
    if points[-1].samples_per_second is not None:
        return [(p.at, p.samples_per_second) for p in points if p.samples_per_second is not None]
    steps = [(point.at, point.step) for point in points if point.step is not None]
    return [
        (at, (step - earlier_step) / (at - earlier_at))
        for (earlier_at, earlier_step), (at, step) in pairwise(steps)
        if step > earlier_step and at - earlier_at >= 1.0
    ]

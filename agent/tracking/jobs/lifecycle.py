"""The bookkeeping on one job: its trace, its conditions, when it counts and when its span goes."""

import math
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

from msgspec.structs import astuple, replace

from agent.collect.plugin.collectors import JOBS_COLLECTOR
from agent.model.counters import SourceCounters
from agent.model.job import Attempt, Job, LastKnownReason, PlacedJob, ResolvedJob
from agent.model.states import PendingReason, State
from agent.tracking.conditions.due import (
    conditions_of,
    deadline_in_force,
    failed_unexpectedly,
    failure_matters_until,
)
from agent.tracking.jobs.counting import attempt_counts, operation_counts, operation_durations
from agent.tracking.jobs.resolve import resolve
from agent.tracking.queues.forecasts import settle_forecast
from agent.tracking.state import JobRecord, StepContext
from agent.tracking.traces.spans import extent_of, first_attempt_of_span, trace_id_of

_LONGEST_PROVISIONAL_SECONDS = 3600.0  # in case the time was read in the wrong zone
_PLACED_FIELDS = len(PlacedJob.__struct_fields__)


Stage = TypeVar("Stage", bound=PlacedJob)


@dataclass(slots=True)
class _Update(Generic[Stage]):
    """One job on its way through a step."""

    job: Stage
    record: JobRecord
    context: StepContext
    counts: list[SourceCounters] = field(default_factory=list)
    wake_at: float = math.inf
    awaits_pass: bool = False  # look at it again when a collector has reported
    span_goes: bool = False
    run_goes_idle: bool = False

    def note(self, **fields: object) -> None:
        self.record = replace(self.record, **fields)

    def note_waiting(self, **fields: object) -> None:
        self.record = replace(self.record, waiting=replace(self.record.waiting, **fields))

    def note_counting(self, **fields: object) -> None:
        self.record = replace(self.record, counting=replace(self.record.counting, **fields))

    def note_tracing(self, **fields: object) -> None:
        self.record = replace(self.record, tracing=replace(self.record.tracing, **fields))

    def has_come(self, at: float) -> bool:
        """Say whether a time has come. If it has not, the job is looked at again then."""
        if at > self.context.now:
            self.wake_at = min(self.wake_at, at)
        return at <= self.context.now

    def has_heard_from(self, collectors: set[str], since: float) -> bool:
        """Say whether each has made a whole pass since then, or has been waited for enough."""
        successes, policy = self.context.record.last_success, self.context.policy
        heard = all(successes.get(name, 0.0) >= since for name in collectors)
        if heard or self.has_come(since + policy.count_after):
            return True
        self.awaits_pass = True
        return False


_Undecided = _Update[PlacedJob]
JobUpdate = _Update[Job]


def stored_job(job_id: str, record: JobRecord, context: StepContext) -> Job:
    """Give a job that has left memory, as it was there."""
    return _decided(placed(resolve(job_id, record.evidence, context), record), record, context)


def placed(job: ResolvedJob, record: JobRecord, before: PlacedJob | None = None) -> PlacedJob:
    """Put a job back in the run that its record has, and in the queue that it was in `before`."""
    place = record.place
    return PlacedJob(  # type: ignore[misc]
        *astuple(job),
        run_id=place.run_id or job.facts.workflow_id or job.job_id,
        fed_by=place.fed_by,
        inferred_restart=place.inferred_restart,
        chain=place.chain,
        superseded_by=place.superseded_by,
        queue=before.queue if before else None,
        diagnosis=before.diagnosis if before else None,
        group_keys=(),
    )


def _decided(job: PlacedJob, record: JobRecord, context: StepContext) -> Job:
    waiting, counting, tracing = record.waiting, record.counting, record.tracing
    return Job(  # type: ignore[misc]
        *astuple(job)[:_PLACED_FIELDS],
        conditions=conditions_of(job, record, context),
        last_known_reason=waiting.last_known_reason,
        eligible_at=job.facts.eligible_at or waiting.released_at,
        forecast=waiting.forecast if job.state is State.PENDING else None,
        deadline=deadline_in_force(job, record, context),
        trace_id=tracing.trace_id or trace_id_of(context.source, job.run_id),
        traced=tracing.has_spans or (tracing.traced and tracing.trace_id is not None),
        changed_at=record.changed_at,
        failure_seen_at=counting.failure_seen_at,
        counted=job.final and counting.counted_attempts > job.attempts[-1].number,
    )


def update_job(
    job: PlacedJob, record: JobRecord, context: StepContext, *, changed: bool
) -> JobUpdate:
    """Bring the job's record up to date, and give the job with all that follows from it."""
    books = _Update(job, record, context)
    _note_what_is_new(books, changed=changed)
    _place_in_trace(books)
    _keep_last_reason(books)
    _score_forecast(books)
    _count_attempts(books)
    _count_operations(books)
    _close_span(books)
    books.job = _decided(job, books.record, context)
    update = cast(JobUpdate, books)
    _watch_conditions(update)
    update.has_come(job.trusted_until or 0.0)
    return update


def _note_what_is_new(update: _Undecided, *, changed: bool) -> None:
    job, now = update.job, update.context.now
    if (first := first_attempt_of_span(job)) != update.record.tracing.first_attempt_of_span:
        update.note_tracing(first_attempt_of_span=first, span_sent=False, run_idle=False)
        update.note_counting(final_seen_at=None, failure_seen_at=None)
    record, counting = update.record, update.record.counting
    if changed:
        update.note(changed_at=now)
    # A client first takes a cancel for a failure, and that must alert nobody.
    failed = failed_unexpectedly(job, update.context) and not job.predates_agent
    failed = failed and bool(
        counting.failure_seen_at or update.has_come(_provisional_until(update))
    )
    final_seen_at = (counting.final_seen_at or now) if job.final else None
    failure_seen_at = (counting.failure_seen_at or now) if failed else None
    if (final_seen_at, failure_seen_at) != (counting.final_seen_at, counting.failure_seen_at):
        update.note_counting(final_seen_at=final_seen_at, failure_seen_at=failure_seen_at)
    if record.tracing.span_sent and _missed_its_spans(job, record, update.context):
        update.note_tracing(span_sent=False, run_idle=False)


def _provisional_until(update: _Undecided) -> float:
    """Give the time until which the input that ended the job may yet change how it ended."""
    job, context = update.job, update.context
    if job.confirmed or context.policy.is_scan:
        return 0.0
    seen_at = update.record.counting.final_seen_at or context.now
    return min(job.facts.provisional_until or 0.0, seen_at + _LONGEST_PROVISIONAL_SECONDS)


def _missed_its_spans(job: PlacedJob, record: JobRecord, context: StepContext) -> bool:
    """Say whether spans can go now that could not when due, for lack of times or of tracing."""
    if record.tracing.trace_id is None:
        return extent_of(job) is not None
    return not record.tracing.traced and context.policy.tracing and context.is_recent(job)


def _place_in_trace(update: _Undecided) -> None:
    job, record = update.job, update.record
    if record.tracing.trace_id is None and extent_of(job):
        update.note_tracing(trace_id=trace_id_of(update.context.source, job.run_id))
    if record.tracing.announced_at is None and not record.tracing.span_sent:
        update.note_tracing(announced_at=job.submitted_at)


def _keep_last_reason(update: _Undecided) -> None:
    diagnosis, known = update.job.diagnosis, update.record.waiting.last_known_reason
    now, was_intended = update.context.now, known and known.reason is PendingReason.INTENDED
    if diagnosis is None:
        if known:
            update.note_waiting(last_known_reason=None)
    elif known is None or known.reason is not diagnosis.reason:
        if was_intended:  # the end of a hold shows even without capacity figures
            update.note_waiting(last_known_reason=None, released_at=now)
        if not diagnosis.without_capacity:
            update.note_waiting(last_known_reason=LastKnownReason(diagnosis.reason, now))


def _score_forecast(update: _Undecided) -> None:
    waiting, counts = settle_forecast(update.job, update.record.waiting)
    if waiting is not update.record.waiting:
        update.note(waiting=waiting)
    if counts:
        update.counts.append(counts)


def _count_attempts(update: _Undecided) -> None:
    *earlier, last = update.job.attempts
    for attempt in earlier:
        if attempt.number >= update.record.counting.counted_attempts:
            _count(update, attempt)
    if last.number >= update.record.counting.counted_attempts and _outcome_is_settled(update):
        _count(update, last)


def _outcome_is_settled(update: _Undecided) -> bool:
    """Say whether the job has ended, and every input has had time to say how."""
    job, context, seen_at = update.job, update.context, update.record.counting.final_seen_at
    if seen_at is None:
        return False
    awaited = context.source.job_collectors
    if job.confirmed and context.source.polls_jobs:
        awaited -= {JOBS_COLLECTOR}  # an end that the platform gave needs no second poll
    since = max(seen_at, _provisional_until(update))
    return update.has_come(since) and update.has_heard_from(awaited, since)


def _count(update: _Undecided, attempt: Attempt) -> None:
    job, context, through = update.job, update.context, update.record.counting.counted_through
    is_last = attempt is job.attempts[-1]
    history = (
        job.predates_agent if is_last else (attempt.ended_at or 0.0) < context.record.first_start
    )
    # Late evidence can divide a stretch that has been counted into several attempts.
    if not history and (attempt.ended_at is None or attempt.ended_at > through):
        update.counts.append(attempt_counts(job, attempt))
        update.counts += context.source.platform.count(job, attempt)
    update.note_counting(
        counted_attempts=attempt.number + 1, counted_through=max(through, attempt.ended_at or 0.0)
    )


def _count_operations(update: _Undecided) -> None:
    context, logs = update.context, update.record.evidence.logs.values()
    # Until its logs are read and the platform is polled, the job may yet predate the agent.
    if not logs or update.job.predates_agent or not all(log.caught_up for log in logs):
        return
    unpolled = context.source.polls_jobs and JOBS_COLLECTOR not in context.record.last_success
    if unpolled and not update.has_heard_from({JOBS_COLLECTOR}, context.record.first_start):
        return
    durations, counted = operation_durations(update.job), update.record.counting.counted_operations
    if durations != counted:
        update.counts.append(operation_counts(durations, counted, context.record.counters))
        update.note_counting(counted_operations=durations)


def _close_span(update: _Undecided) -> None:
    job, policy = update.job, update.context.policy
    if job.active and not (policy.close_all or update.record.tracing.span_sent):
        return
    counted = job.final and update.record.counting.counted_attempts > job.attempts[-1].number
    last_heard_at = min(job.last_activity_at or 0.0, update.record.changed_at)
    if not update.record.tracing.span_sent and (
        counted or policy.close_all or _is_given_up(update, last_heard_at)
    ):
        update.note_tracing(span_sent=True, traced=update.context.is_traced(job))
        update.span_goes = True
    if (
        update.record.tracing.span_sent
        and not update.record.tracing.run_idle
        and update.has_come(last_heard_at + policy.close_run_after)
    ):
        update.note_tracing(run_idle=True)
        update.run_goes_idle = True


def _is_given_up(update: _Undecided, last_heard_at: float) -> bool:
    job, context, changed_at = update.job, update.context, update.record.changed_at
    if job.state is not State.UNKNOWN or job.confirmed:
        return False
    if job.missing:
        return update.has_come(changed_at + context.policy.count_after)
    if context.source.polls_jobs:
        return False  # the next good poll either finds it or reports it missing
    # An old log that is still being read may yet show how the job ended.
    return update.has_come(last_heard_at + context.policy.give_up_after) and update.has_heard_from(
        {JOBS_COLLECTOR}, changed_at
    )


def _watch_conditions(update: JobUpdate) -> None:
    update.has_come(failure_matters_until(update.job, update.record))
    for condition in update.job.conditions:
        if not condition.holds and update.has_come(condition.due_at):
            update.awaits_pass = True

"""Describes a job's attempts as rows of the ledger."""

from collections.abc import Sequence

from msgspec.structs import replace

from agent.model.budget import Category
from agent.model.job import Attempt, Job, Phase, start_of
from agent.model.ledger import LedgerRow
from agent.model.nodes import folded
from agent.model.observations import Failure
from agent.model.states import ACTIVE, FailureReason, Origin, Outcome, State
from agent.model.values import earliest, latest
from agent.tracking.budget.stretches import attempt_stretches, is_loss_unknown, totals
from agent.tracking.conditions.due import is_expected
from agent.tracking.state import StepContext

_PROGRESS_WRITTEN_EVERY = 30.0
_MAY_HAVE_RUN = (None, Outcome.SUCCEEDED, Outcome.ENDED)
_UNEXPLAINED = Failure()
_GROWING = dict.fromkeys(
    (
        "held_until",
        "held_seconds",
        "training_seconds",
        "evaluation_seconds",
        "unaccounted_seconds",
    )
)


def worth_writing(new: Sequence[LedgerRow], old: Sequence[LedgerRow]) -> bool:
    """Say whether the rows differ enough to write.

    A running attempt's row grows with every line of its log, so it may lag by half a minute.
    """

    def coarse(row: LedgerRow) -> LedgerRow:
        if row.state is not State.RUNNING or row.known_until is None:
            return row
        return replace(row, known_until=row.known_until // _PROGRESS_WRITTEN_EVERY, **_GROWING)

    return new != old and list(map(coarse, new)) != list(map(coarse, old))


def ledger_rows(job: Job, offset: int, context: StepContext) -> tuple[LedgerRow, ...]:
    return tuple([_row(job, attempt, offset, context) for attempt in job.attempts])


def _row(job: Job, attempt: Attempt, offset: int, context: StepContext) -> LedgerRow:
    facts, is_last = job.facts, attempt.is_last
    is_active = is_last and job.active
    queued_at = start_of(State.PENDING, attempt.phases)
    if queued_at is None and attempt is job.attempts[0]:
        queued_at = job.submitted_at
    eligible_at = job.eligible_at if is_last else attempt.eligible_at
    holding = [phase for phase in attempt.phases if phase.name is not State.PENDING]
    known_until = _known_until(job, attempt)
    held_until, held_seconds, times_known = _held(job, attempt, holding, known_until)
    wait_was_seen = holding and not _began_unseen(job, attempt.phases[0])
    stretches = attempt_stretches(job, attempt)
    began = attempt.phases[0].start if attempt.phases else stretches[0].start if stretches else None
    spent = totals(stretches, known_until or 0.0) if stretches else {}
    last_seen_at = job.last_activity_at if is_last else attempt.ended_at
    has_failed = attempt.outcome is Outcome.FAILED
    cause = attempt.root_cause
    failure = attempt.failure if cause else None
    return LedgerRow(
        source=job.source,
        job_id=job.job_id,
        attempt=attempt.number + offset,
        run_id=job.run_id,
        kind=job.kind,
        name=facts.name,
        user=job.stated_owner.user,
        team=job.stated_owner.team,
        namespace=facts.namespace,
        pool=facts.pool,
        model=facts.model,
        accelerator_type=attempt.accelerator_type or facts.accelerator_type,
        accelerators=attempt.accelerators,
        nodes=facts.nodes,
        cache_hit=facts.cache_hit,
        queued_at=queued_at,
        placed_at=(start_of(State.PREPARING, holding) or holding[0].start) if holding else None,
        ended_at=attempt.ended_at,
        last_seen_at=None if is_active else last_seen_at,
        outcome=attempt.outcome,
        failure_reason=(attempt.failure or _UNEXPLAINED).reason if has_failed else None,
        eligible_at=eligible_at if (eligible_at or 0.0) >= (queued_at or 0.0) else None,
        time_limit=facts.time_limit,
        state=job.state if is_active else None,
        job_attempts=len(job.attempts),
        needs_accelerators=job.needs_accelerators,
        first_at=earliest(queued_at, began, known_until),
        known_until=known_until,
        held_until=held_until,
        held_seconds=held_seconds,
        times_known=times_known,
        wait_seconds=_wait(queued_at, eligible_at, holding[0]) if wait_was_seen else None,
        startup_seconds=spent.get(Category.STARTUP),
        training_seconds=spent.get(Category.TRAINING),
        evaluation_seconds=spent.get(Category.EVALUATION),
        stalled_seconds=spent.get(Category.STALLED),
        lost_seconds=None if is_loss_unknown(job, attempt) else spent.get(Category.LOST),
        unaccounted_seconds=spent.get(Category.UNACCOUNTED),
        node_list=folded(attempt.nodes) or None,
        root_cause=cause,
        failed_node=failure.node if failure else None,
        expected=is_expected(failure, context),
        unused_seconds=_unused_seconds(job, attempt),
    )


def _unused_seconds(job: Job, attempt: Attempt) -> float | None:
    """Give None if nothing was measured. A sub-job counts by its share of the accelerators."""
    if not job.journal.idleness:
        return None
    start, end = attempt.extent
    tallies = [
        each for each in job.journal.idleness if start <= (each.running_since or each.at) < end
    ]

    def share(sub_job_id: str) -> float:
        if (part := job.sub_jobs.get(sub_job_id)) and part.facts.accelerators is not None:
            return min(1.0, part.facts.accelerators / (attempt.accelerators or 1))
        return 1 / len({each.sub_job_id for each in tallies})

    return (
        sum(each.unused_seconds * share(each.sub_job_id) for each in tallies) if tallies else None
    )


def _known_until(job: Job, attempt: Attempt) -> float | None:
    bound = (attempt.phases[-1].end or attempt.phases[-1].start) if attempt.phases else None
    if attempt.ended_at or not attempt.is_last:
        return latest(attempt.ended_at, bound)
    listed = job.facts.origin is Origin.API and job.facts.state in ACTIVE
    told_at = job.facts.at if listed else job.last_seen_at
    return latest(job.last_activity_at, told_at or None, bound)


def _held(
    job: Job, attempt: Attempt, holding: list[Phase], known_until: float | None
) -> tuple[float | None, float | None, bool]:
    """Give until when, and for how long, it was preparing or running, and whether that is all."""
    if not holding:
        # One that succeeded must have run, although we did not see it.
        left_waiting = attempt.phases and attempt.outcome not in _MAY_HAVE_RUN
        if left_waiting or job.state is State.PENDING or _never_started(attempt):
            return None, 0.0, True
        return None, None, False
    seconds, end = 0.0, 0.0
    whole = not _began_unseen(job, holding[0])
    for phase in holding:
        if phase.end is not None:
            end = phase.end
        elif phase is job.phases[-1] and not job.final:
            end = known_until or phase.start
            whole = whole and job.active
        else:  # we lost sight of it here, and cannot tell when it let go
            end, whole = phase.start, False
            if phase is attempt.phases[-1] and known_until and job.last_progress_at:
                end = max(end, min(job.last_progress_at, known_until))
        seconds += end - phase.start
    return end, seconds, whole


def _never_started(attempt: Attempt) -> bool:
    return attempt.failure is not None and attempt.failure.reason is FailureReason.NOT_SCHEDULED


def _began_unseen(job: Job, phase: Phase) -> bool:
    """Say whether the job was first seen in this phase, so that its start is not known."""
    return phase is job.phases[0] and phase.observed


def _wait(queued_at: float | None, eligible_at: float | None, placed: Phase) -> float | None:
    if queued_at is None or queued_at > placed.start:
        return None
    # A hold, a dependency or a begin time is the user's own wait, and not the queue's.
    if eligible_at and queued_at < eligible_at <= placed.start:
        return placed.start - eligible_at
    return placed.start - queued_at

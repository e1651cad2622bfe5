"""Decides which spans are ready. The outbox keeps the first content of each ID."""

from collections.abc import Sequence

from msgspec.structs import replace

from agent.model.conditions import ConditionName
from agent.model.job import Job
from agent.model.observations import OperationSamples
from agent.model.spans import Span
from agent.tracking.jobs.lifecycle import JobUpdate
from agent.tracking.runs.run import run_of
from agent.tracking.state import Changes, JobRecord, StepContext
from agent.tracking.traces import spans
from agent.tracking.traces.waits import updated_waits


def emit_job_spans(
    update: JobUpdate,
    before: Job | None,
    feeder: Job | None,
    samples: Sequence[OperationSamples],
    into: Changes,
) -> None:
    """Add the job's spans that are ready to `into`.

    `before` is the job as it was last published, and `feeder` the job that built what it runs.
    """
    job, context = update.job, update.context
    if not context.is_traced(job):
        return
    # A scan's output must not depend on when it ran, or on the order of its files.
    if not context.policy.is_scan and (job.diagnosis or update.record.tracing.waits):
        update.note_tracing(waits=updated_waits(update.record.tracing.waits, job, context.now))
    queued = len(into.spans) + len(into.operation_spans)
    _emit_ready(update, before, feeder, samples, into)
    if not update.record.tracing.has_spans and len(into.spans) + len(into.operation_spans) > queued:
        update.note_tracing(has_spans=True)
        update.job = replace(job, traced=True)


def _emit_ready(
    update: JobUpdate,
    before: Job | None,
    feeder: Job | None,
    samples: Sequence[OperationSamples],
    into: Changes,
) -> None:
    job = update.job
    announced_at = update.record.tracing.announced_at
    if announced_at is None and spans.extent_of(job) is None:
        return
    if update.span_goes or not update.record.tracing.span_sent:
        newly_traced = (
            before is None or not before.submitted_at or not update.context.is_traced(before)
        )
        if announced_at is not None and (newly_traced or update.span_goes):
            into.spans.append(spans.submitted_span(job, announced_at))
        if _parts_are_ready(update, before):
            _emit_parts(update, feeder, into)
    if not update.context.policy.is_scan:
        into.spans += _new_markers(update)
    for sample in samples:
        into.operation_spans += (
            spans.operation_span(job, sample.sub_job_id, each) for each in sample.operations
        )
    # Logs are often downloaded after the job has ended, and still join its trace.
    if (
        update.record.tracing.span_sent
        and job.sub_jobs
        and (update.span_goes or samples or before != job)
        and (extent := spans.extent_of(job, announced_at))
    ):
        into.spans += spans.sub_job_spans(job, extent)
        if all(log.caught_up for log in update.record.evidence.logs.values()):
            into.complete_traces.add(job.trace_id)


def _parts_are_ready(update: JobUpdate, before: Job | None) -> bool:
    """Say whether every input has been read since a phase closed. A sent span cannot change."""
    job, source, now = update.job, update.context.source, update.context.now
    if update.span_goes:
        return True
    sent_through = update.record.tracing.phases_sent_through
    phases, others = _closed_parts(job, sent_through)
    if phases or others:
        old_phases, old_others = _closed_parts(before, sent_through) if before else ([], [])
        is_pending = update.record.tracing.spans_pending_since is not None
        if (phases and phases != old_phases) or (
            others and others != old_others and not is_pending
        ):
            update.note_tracing(spans_pending_since=now)
    since = update.record.tracing.spans_pending_since
    # A client's times lag, so wait for the platform's where it will give them.
    if since is None or (source.polls_jobs and not job.confirmed):
        return False
    return update.has_heard_from({source.file_collector} if source.reads_files else set(), since)


def _closed_parts(job: Job, sent_through: float) -> tuple[list[object], list[object]]:
    phases: list[object] = [phase for phase in job.phases if (phase.end or 0.0) > sent_through]
    return phases, [*[i for i in job.journal.intervals if i.end is not None], *job.restarts]


def _emit_parts(update: JobUpdate, feeder: Job | None, into: Changes) -> None:
    job, record = update.job, update.record
    phases = list(
        spans.phase_spans(
            job,
            record.tracing.waits,
            record.tracing.phases_sent_through,
            closing=record.tracing.span_sent,
        )
    )
    into.spans += phases
    into.spans += spans.journal_spans(job)
    into.spans += spans.job_spans(
        job, record.tracing.announced_at, feeder, closing=record.tracing.span_sent
    )
    sent_through = max([record.tracing.phases_sent_through, *(span.end for span in phases)])
    update.note_tracing(spans_pending_since=None, phases_sent_through=sent_through)


def root_span_of(run: Sequence[tuple[Job, JobRecord]], context: StepContext) -> list[Span]:
    """Give the root of a trace whose jobs are all idle, unless none of them is traced."""
    extents = [
        extent
        for job, record in run
        if (extent := spans.extent_of(job, record.tracing.announced_at))
    ]
    if not extents or not any(context.is_traced(job) for job, _ in run):
        return []
    return [spans.root_span(run_of(job for job, _ in run), extents)]


MAX_MARKERS = 100  # for one job, whose loss may turn NaN and recover for days


def _new_markers(update: JobUpdate) -> list[Span]:
    """Give a marker for each condition that has begun to hold since the job's last step."""
    job, record = update.job, update.record
    if not (job.gravest_condition or record.tracing.marked):
        return []
    # A failure ends the job, whose own span says so.
    holding = [each for each in job.conditions if each.holds and each.name != ConditionName.FAILED]
    begun = [each for each in holding if each.name not in record.tracing.marked]
    begun = begun[: MAX_MARKERS - record.tracing.markers]
    if (names := tuple(each.name for each in holding)) != record.tracing.marked:
        update.note_tracing(marked=names, markers=record.tracing.markers + len(begun))
    return [spans.condition_span(job, condition) for condition in begun]

"""Decides which spans are ready. The outbox keeps the first content of each ID."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from agent.model.job import Job
from agent.model.observations import OperationSamples
from agent.model.spans import Span
from agent.tracking import spans
from agent.tracking.settling import Scene, Settled
from agent.tracking.state import Changes, JobRecord


def offer_job_spans(
    it: Settled,
    compile_job: Job | None,
    samples: Sequence[OperationSamples],
    scene: Scene,
    into: Changes,
    *,
    changed: bool,
) -> None:
    job, record = it.job, it.record
    news = it.just_closed or (changed and not record.closed)
    if not (news or samples) or not scene.is_traced(job):
        return
    extent = spans.extent_of(job, record.announced_at)
    if extent is None:
        return
    if news and record.announced_at is not None:
        into.spans.append(spans.submitted_span(job, record.announced_at))
    # A client's times lag, so wait for the platform's where it will give them.
    if news and (record.closed or job.confirmed or not scene.source.polls_jobs):
        into.spans += spans.phase_spans(job, closing=record.closed)
        into.spans += spans.journal_spans(job)
    if it.just_closed:
        into.spans.append(spans.job_span(job, extent, compile_job))
    into.operation_spans += (
        spans.operation_span(job, sample.sub_job_id, operation)
        for sample in samples
        for operation in sample.operations
    )
    # Logs are often downloaded after the job has ended, and still join its trace.
    if record.closed and job.sub_jobs:
        into.spans += spans.sub_job_spans(job, extent)
        if all(log.caught_up for log in record.evidence.logs.values()):
            into.complete_traces.add(job.trace_id)


def root_spans(
    trace_ids: Collection[str],
    jobs: Mapping[str, Job],
    records: Mapping[str, JobRecord],
    scene: Scene,
) -> Iterator[Span]:
    """Give the root of each of these traces in which every job has gone quiet."""
    runs: defaultdict[str, list[Job]] = defaultdict(list)
    for job in jobs.values():
        if job.trace_id in trace_ids:
            runs[job.trace_id].append(job)
    for run in runs.values():
        if all(records[job.job_id].quiet for job in run) and any(map(scene.is_traced, run)):
            extents = (spans.extent_of(job, records[job.job_id].announced_at) for job in run)
            if timed := list(filter(None, extents)):
                yield spans.root_span(run, timed)

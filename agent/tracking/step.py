"""One step of tracking: a source's state and a batch in, the next state and its changes out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from agent.model.fleet import Fleet
from agent.model.job import Job
from agent.model.observations import Batch, JobFacts, Observation, OperationSamples
from agent.model.states import State
from agent.seam.collectors import JOBS_COLLECTOR
from agent.tracking import spans
from agent.tracking.counting import final_counts, operation_counts, operation_durations
from agent.tracking.evidence import merge
from agent.tracking.inventory import Stock
from agent.tracking.resolve import resolve
from agent.tracking.state import Changes, JobRecord, Policy, SourceState


@dataclass(frozen=True, slots=True)
class Pass:
    """A collector has reported everything that it could see from `started_at` on."""

    collector: str
    started_at: float
    fresh_for: float = math.inf  # how long the inventory that it brought can be trusted


def advance(
    state: SourceState,
    batch: Batch,
    policy: Policy,
    now: float,
    *,
    completed: Pass | None = None,
    review_all: bool = False,
) -> tuple[SourceState, Changes]:
    """Apply a batch and the passing of time. `review_all` rebuilds every job from its record."""
    stale_at = now + (completed.fresh_for if completed else math.inf)
    step = _Step(state, state.stock.updated(batch.inventories, stale_at, now), policy, now)
    to_review = {job_id for job_id, due in state.due.items() if due <= now}
    if review_all:
        to_review |= state.records.keys()
    if completed:
        to_review |= step.note_pass(completed)
    step.absorb(batch)
    for job_id in to_review - step.reviewed.keys():
        step.review(job_id, state.records[job_id])
    if review_all or step.learned_facts:
        step.correlate()
    step.settle()
    return step.result()


class _Step:
    def __init__(self, state: SourceState, stock: Stock, policy: Policy, now: float) -> None:
        self._stock = stock
        self._before = state
        self._source = state.source
        self._policy = policy
        self._now = now
        self._record = state.record
        self._records = dict(state.records)
        self._jobs = dict(state.jobs)
        self._due = dict(state.due)
        self._unsealed = set(state.unsealed)
        self._changes = Changes()
        self._samples: dict[str, list[OperationSamples]] = {}
        self._quiet_traces: set[str] = set()
        self.reviewed: dict[str, list[float]] = {}  # each with the times to look at it again
        self.learned_facts = False

    def note_pass(self, completed: Pass) -> set[str]:
        """Record a finished pass, and give the jobs that were waiting for one."""
        known = self._record.last_success
        successes = known | {completed.collector: completed.started_at}
        self._record = replace(self._record, last_success=successes)
        first = completed.collector not in known
        return set(self._records) if first else set(self._unsealed)

    def absorb(self, batch: Batch) -> None:
        if batch.rejections:
            self._count(Fleet(rejected=Counter(rejected.reason for rejected in batch.rejections)))
        by_job: defaultdict[str, list[Observation]] = defaultdict(list)
        for seen in batch.observations:
            by_job[seen.job_id].append(seen)
        for job_id, observations in by_job.items():
            record = self._records.get(job_id) or JobRecord()
            evidence = merge(record.evidence, observations)
            samples = [seen for seen in observations if isinstance(seen, OperationSamples)]
            if samples:
                self._samples[job_id] = samples
            if samples or evidence != record.evidence:
                self.review(job_id, replace(record, evidence=evidence))
                self.learned_facts |= any(isinstance(seen, JobFacts) for seen in observations)

    def review(self, job_id: str, record: JobRecord) -> None:
        job, expires_at = resolve(
            job_id,
            record.evidence,
            self._source,
            self._record.first_start,
            self._now,
            saved_words_hold=self._policy.once,
        )
        if job_id not in self._records and self._was_pruned(job):
            return
        known = self._jobs.get(job_id)
        self._records[job_id] = record
        self._jobs[job_id] = replace(job, relation=known.relation) if known else job
        self.reviewed[job_id] = [] if expires_at is None else [expires_at]

    def _was_pruned(self, job: Job) -> bool:
        watermark = self._record.pruned_through
        return bool(watermark) and not job.active and (job.last_activity_at or 0.0) <= watermark

    def correlate(self) -> None:
        relations = self._source.platform.correlate(self._jobs)
        for job_id, job in list(self._jobs.items()):
            if (relation := relations.get(job_id)) != job.relation:
                if job_id not in self.reviewed:
                    self.review(job_id, self._records[job_id])
                self._jobs[job_id] = replace(self._jobs[job_id], relation=relation)

    def settle(self) -> None:
        # An execute job takes its run and its link from its compile job, so that goes first.
        for job_id in sorted(self.reviewed, key=lambda id_: (bool(self._jobs[id_].relation), id_)):
            self._settle(job_id)
        self._close_runs()
        self._prune()

    def _settle(self, job_id: str) -> None:
        earlier = record = self._reopened(self._jobs[job_id], self._records[job_id])
        job, record = self._place_in_run(self._jobs[job_id], record)
        record = self._note_change(job, record)
        record = self._seal(job, record)
        record = self._count_operations(job, record)
        record = self._close(job, record)
        job = replace(
            job,
            changed_at=record.changed_at,
            failure_seen_at=record.failure_seen_at,
            sealed=record.sealed,
        )
        if self._is_traced(job):
            self._offer_spans(job, record, was_closed=earlier.closed)
        known = self._before.jobs.get(job_id)
        self._jobs[job_id] = known if known == job else job  # views cache by identity
        self._records[job_id] = record
        if record != self._before.records.get(job_id):
            self._changes.records[job_id] = record
        if not job.active:
            self.reviewed[job_id].append(record.changed_at + self._policy.keep_history)
        self._due.pop(job_id, None)
        if self.reviewed[job_id]:
            self._due[job_id] = min(self.reviewed[job_id])

    def _reopened(self, job: Job, record: JobRecord) -> JobRecord:
        """Let a recent job be closed again, if there was nowhere to send its spans before."""
        if record.closed and not record.traced and self._policy.tracing and self._is_recent(job):
            return replace(record, closed=False, quiet=False)
        return record

    def _has_come(self, job: Job, at: float) -> bool:
        """Say whether a time has come. If it has not, look at the job again then."""
        if at > self._now:
            self.reviewed[job.job_id].append(at)
        return at <= self._now

    def _compile_of(self, job: Job) -> Job | None:
        return self._jobs.get(job.relation.compile_job_id) if job.relation else None

    def _place_in_run(self, job: Job, record: JobRecord) -> tuple[Job, JobRecord]:
        leader = self._compile_of(job) or job
        run_id = job.facts.workflow_id or leader.facts.workflow_id or leader.job_id
        trace_id = record.trace_id or spans.trace_id_of(self._source, run_id)
        if record.trace_id is None and spans.extent_of(job):
            record = replace(record, trace_id=trace_id)
        if record.announced_at is None and not record.closed:
            record = replace(record, announced_at=job.submitted_at)
        return replace(job, run_id=run_id, trace_id=trace_id), record

    def _note_change(self, job: Job, record: JobRecord) -> JobRecord:
        known = self._before.jobs.get(job.job_id)
        if known is None:
            changed = job.job_id not in self._before.records
        else:
            changed = _gist(known) != _gist(job)
        failed = job.state is State.FAILED and not job.history
        return replace(
            record,
            changed_at=self._now if changed else record.changed_at,
            final_seen_at=(record.final_seen_at or self._now) if job.final else None,
            failure_seen_at=(record.failure_seen_at or self._now) if failed else None,
        )

    def _seal(self, job: Job, record: JobRecord) -> JobRecord:
        self._unsealed.discard(job.job_id)
        if record.sealed or record.final_seen_at is None:
            return record
        # The platform's own final word needs no second poll.
        awaited = self._source.job_collectors
        if job.confirmed and self._source.polls_jobs:
            awaited -= {JOBS_COLLECTOR}
        reported = self._record.last_success
        if all(
            reported.get(collector, 0.0) >= record.final_seen_at for collector in awaited
        ) or self._has_come(job, record.final_seen_at + self._policy.seal_after):
            if not job.history:
                self._count(final_counts(job))
            return replace(record, sealed=True)
        self._unsealed.add(job.job_id)
        return record

    def _count_operations(self, job: Job, record: JobRecord) -> JobRecord:
        logs = record.evidence.logs.values()
        # Until a log is read to its end and the platform has spoken, the job may be history.
        if not logs or job.history or not all(log.caught_up for log in logs):
            return record
        unpolled = self._source.polls_jobs and JOBS_COLLECTOR not in self._record.last_success
        if unpolled and not self._has_come(job, self._record.first_start + self._policy.seal_after):
            return record
        durations = operation_durations(job)
        if durations != record.counted_operations:
            self._count(operation_counts(durations, record.counted_operations, self._record.fleet))
        return replace(record, counted_operations=durations)

    def _close(self, job: Job, record: JobRecord) -> JobRecord:
        if not record.closed and (
            record.sealed or self._policy.close_all or self._is_given_up(job, record)
        ):
            record = replace(record, closed=True, traced=self._policy.tracing)
        if record.closed and not record.quiet:
            last_heard_at = min(job.last_activity_at or 0.0, record.changed_at)
            if self._has_come(job, last_heard_at + self._policy.close_run_after):
                self._quiet_traces.add(job.trace_id)
                record = replace(record, quiet=True)
        return record

    def _is_given_up(self, job: Job, record: JobRecord) -> bool:
        if job.state is not State.UNKNOWN or job.confirmed:
            return False
        if job.missing:
            return self._has_come(job, record.changed_at + self._policy.seal_after)
        if self._source.polls_jobs:
            return False  # the next good poll either finds it or reports it missing
        heard_at = min(job.last_activity_at or 0.0, record.changed_at)
        if not self._has_come(job, heard_at + self._policy.give_up_after):
            return False
        # An old log that is still being read may yet show how the job ended.
        if self._record.last_success.get(JOBS_COLLECTOR, 0.0) < record.changed_at:
            self._unsealed.add(job.job_id)
            return self._has_come(job, record.changed_at + self._policy.seal_after)
        return True

    def _is_recent(self, job: Job) -> bool:
        return (job.last_activity_at or 0.0) >= self._now - self._policy.backfill

    def _is_traced(self, job: Job) -> bool:
        watched = job.active or (job.last_activity_at or 0.0) >= self._record.first_start
        return self._policy.tracing and (watched or self._is_recent(job))

    def _offer_spans(self, job: Job, record: JobRecord, *, was_closed: bool) -> None:
        """Offer every span that is ready. The outbox keeps the first content of each ID."""
        extent = spans.extent_of(job, record.announced_at)
        if extent is None:
            return
        offered = self._changes.spans
        known = self._before.jobs.get(job.job_id)
        if not was_closed and (record.closed or known is None or _gist(known) != _gist(job)):
            if record.announced_at is not None:
                offered.append(spans.submitted_span(job, record.announced_at))
            # A client's times lag, so wait for the platform's where it will give them.
            if record.closed or job.confirmed or not self._source.polls_jobs:
                offered += spans.phase_spans(job, closing=record.closed)
                offered += spans.journal_spans(job)
            if record.closed:
                offered.append(spans.job_span(job, extent, self._compile_of(job)))
        samples = self._samples.get(job.job_id, ())
        self._changes.operation_spans += (
            spans.operation_span(job, sample.sub_job_id, operation)
            for sample in samples
            for operation in sample.operations
        )
        # Logs are often downloaded after the job has ended, and still join its trace.
        if record.closed and job.sub_jobs and (samples or not was_closed):
            offered += spans.sub_job_spans(job, extent)
            if all(log.caught_up for log in record.evidence.logs.values()):
                self._changes.complete_traces.add(job.trace_id)

    def _close_runs(self) -> None:
        if not self._quiet_traces or not self._policy.tracing:
            return
        runs: defaultdict[str, list[Job]] = defaultdict(list)
        for job in self._jobs.values():
            if job.trace_id in self._quiet_traces:
                runs[job.trace_id].append(job)
        for jobs in runs.values():
            records = [self._records[job.job_id] for job in jobs]
            extents = [
                extent
                for job, record in zip(jobs, records, strict=True)
                if (extent := spans.extent_of(job, record.announced_at))
            ]
            if extents and all(r.quiet for r in records) and any(map(self._is_traced, jobs)):
                self._changes.spans.append(spans.root_span(jobs, extents))

    def _prune(self) -> None:
        cutoff = self._now - self._policy.keep_history
        for job_id in self.reviewed:
            job = self._jobs[job_id]
            if not job.active and job.changed_at <= cutoff:
                self._forget(job_id)
                through = max(self._record.pruned_through, min(job.last_activity_at or 1.0, cutoff))
                self._record = replace(self._record, pruned_through=through)

    def _forget(self, job_id: str) -> None:
        del self._jobs[job_id], self._records[job_id]
        self._due.pop(job_id, None)
        self._unsealed.discard(job_id)
        self._changes.records.pop(job_id, None)
        self._changes.pruned.append(job_id)

    def _count(self, increments: Fleet) -> None:
        self._record = replace(self._record, fleet=self._record.fleet + increments)

    def result(self) -> tuple[SourceState, Changes]:
        jobs = self._jobs if self.reviewed else self._before.jobs
        state = SourceState(
            self._source,
            self._record,
            self._records,
            jobs,
            self._due,
            frozenset(self._unsealed),
            self._stock,
        )
        return state, self._changes


def _gist(job: Job) -> Iterable[object]:
    """Give what makes a job look different, leaving out when each report was made."""
    sub_jobs = [(replace(sub.facts, at=0.0), sub.operations) for sub in job.sub_jobs.values()]
    return (
        job.state,
        replace(job.facts, at=0.0),
        job.phases,
        job.last_activity_at,
        job.journal,
        sub_jobs,
    )

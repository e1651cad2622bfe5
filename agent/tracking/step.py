"""One step of tracking: a source's state and a batch in, the next state and its changes out.

A step looks only at the jobs that the batch or the time has changed, and at their runs and queues.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from agent.collect.plugin.collectors import JOBS_COLLECTOR
from agent.model.counters import SourceCounters
from agent.model.forecast import FEWEST_STARTS
from agent.model.inventory import Pool
from agent.model.job import PlacedJob, ResolvedJob
from agent.model.observations import Batch, Observation, OperationSamples, Rejection
from agent.model.states import RejectReason
from agent.model.values import iso
from agent.tracking.budget.ledger import ledger_rows, worth_writing
from agent.tracking.conditions.events import new_events, notifications_of
from agent.tracking.coverage import with_coverage
from agent.tracking.evidence.future_times import without_future_times
from agent.tracking.evidence.merge import merge, only_repeats
from agent.tracking.inventory import InventoryCache
from agent.tracking.jobs import retention
from agent.tracking.jobs.lifecycle import JobUpdate, placed, update_job
from agent.tracking.jobs.requeues import numbered
from agent.tracking.jobs.resolve import CLIENT_SILENCE_SECONDS, dependencies_in, resolve
from agent.tracking.neighbours import correlate, diagnose_as_told, diagnose_queues, restarts_of_runs
from agent.tracking.runs.attempts import latest_attempts
from agent.tracking.runs.chains import first_step, last_step, may_follow
from agent.tracking.state import (
    Archive,
    Changes,
    Draft,
    JobRecord,
    LastRow,
    Policy,
    SourceState,
    StepContext,
)
from agent.tracking.traces.emission import emit_job_spans, root_span_of
from agent.tracking.working_set import WorkingSet

_REMEMBERED_REJECTIONS = 32
_NEW_RECORD = JobRecord()


@dataclass(frozen=True, slots=True)
class Pass:
    """A collector has reported everything that it could see from `started_at` on."""

    collector: str
    started_at: float
    fresh_for: float = math.inf  # how long the inventory that it brought can be trusted
    unbroken_since: float = 0.0  # since then it has missed no job; 0 for files, which last


def advance(
    state: SourceState,
    batch: Batch,
    archive: Archive,
    policy: Policy,
    now: float,
    *,
    completed: Pass | None = None,
    review: Iterable[str] = (),
) -> tuple[SourceState, Changes]:
    """Apply a batch and the passing of time. The jobs in `review` are rebuilt regardless."""
    record, watched = state.record, None
    to_review = set(review)
    if state.first_due <= now:
        to_review.update(job_id for job_id, due in state.due.items() if due <= now)
    if completed:
        to_review.update(state.awaiting_pass)
        successes = record.last_success | {completed.collector: completed.started_at}
        record = replace(record, last_success=successes)
        if completed.collector == JOBS_COLLECTOR:
            watched = completed.unbroken_since, completed.started_at
    record = with_coverage(StepContext(state.source, record, policy, now), batch, watched)
    of_a_file = math.inf if policy.is_scan else CLIENT_SILENCE_SECONDS
    fresh_for = completed.fresh_for if completed else of_a_file
    collector = completed.collector if completed else None
    inventory = state.inventory.updated(batch.inventories, fresh_for, now, collector)
    record = replace(
        record, capacity_read_at=inventory.read_at.get("pools", record.capacity_read_at)
    )

    step = _Step(state, archive, StepContext(state.source, record, policy, now))
    step.absorb(batch)
    step.review(to_review)
    step.relate(inventory.fresh.pools or ())
    return step.finish(inventory), step.changes


class _Step:
    def __init__(self, state: SourceState, archive: Archive, context: StepContext) -> None:
        self._before = state
        self._archive = archive
        self._context = context
        self._set = WorkingSet(state, archive, context)
        self._touched: set[str] = set()  # these go through their lifecycle again
        self._moved: set[str] = set()  # of those, the ones whose neighbours may be affected
        self._changed: set[str] = set()  # the ones of which we learned something new
        self._samples: dict[str, list[OperationSamples]] = {}
        self._due, self._first_due = Draft(state.due), math.inf
        self._awaiting_pass = Draft(state.awaiting_pass)
        self._finished, self._history = Draft(state.finished), Draft(state.history)
        self._attempts: dict[str, dict[str, int]] = {}
        self._leaving: list[str] = []
        self._idle_traces: set[str] = set()
        self.changes = Changes()

    def absorb(self, batch: Batch) -> None:
        by_job: defaultdict[str, list[Observation]] = defaultdict(list)
        for seen in batch.observations:
            by_job[seen.job_id].append(seen)
        for job_id in list(by_job):
            self._absorb(job_id, by_job.pop(job_id))
        context = self._context
        if context.record.jobs_seen < FEWEST_STARTS:
            new = sum(self._set.committed_record(job_id) is None for job_id in self._touched)
            record = replace(context.record, jobs_seen=context.record.jobs_seen + new)
            self._context = StepContext(context.source, record, context.policy, context.now)
        if rejections := [*batch.rejections, *self.changes.rejections]:
            self._count(SourceCounters(rejected=Counter([each.reason for each in rejections])))

    def _absorb(self, job_id: str, observations: list[Observation]) -> None:
        stored = self._set.record(job_id)
        record = stored or _NEW_RECORD
        observations, ahead = without_future_times(observations, self._context.now)
        if stored is None and not observations:
            self._reject(job_id, ahead)
            return
        if self._context.source.platform.infers_attempts and (known := self._set.job(job_id)):
            observations = numbered(known, record, observations)
        evidence = merge(record.evidence, observations)
        if samples := [seen for seen in observations if isinstance(seen, OperationSamples)]:
            self._samples[job_id] = samples
        ahead.difference_update(record.rejected_times)
        if stored and not (samples or ahead):
            if evidence == stored.evidence:
                return
            if self._context.source.polls_jobs and only_repeats(evidence, stored.evidence):
                # Only the reports' times moved. Their order is already on disk, so write nothing.
                if job_id in self._before.records:
                    self._set.records.put(job_id, replace(stored, evidence=evidence))
                return
        if ahead:
            rejected = (*record.rejected_times, *sorted(ahead))[-_REMEMBERED_REJECTIONS:]
            record = replace(record, rejected_times=rejected)
        if self._resolve(job_id, replace(record, evidence=evidence)) and ahead:
            self._reject(job_id, ahead)

    def _reject(self, job_id: str, times: Iterable[float]) -> None:
        self.changes.rejections += (
            Rejection(RejectReason.FUTURE_TIME, f"{iso(at)} is in the future", where=job_id)
            for at in sorted(times)
        )

    def review(self, job_ids: set[str]) -> None:
        for job_id in job_ids - self._touched:
            if record := self._set.record(job_id):
                self._resolve(job_id, record)
        # A job that depends on another is judged by it, so it goes after that one.
        neighbours = {other for id_ in self._touched for other in self._set.groups.members(id_)}
        for job_id in neighbours:
            job, record = self._set.job(job_id), self._set.record(job_id)
            if job and record and not self._touched.isdisjoint(job.facts.depends_on or ()):
                self._resolve(job_id, record)

    def _resolve(self, job_id: str, record: JobRecord) -> bool:
        """Work a job out from its record. Give False for one that was pruned, and is ignored."""
        dependencies = filter(None, map(self._set.job, dependencies_in(record.evidence)))
        job = resolve(job_id, record.evidence, self._context, list(dependencies))
        stored, known = self._set.committed(job_id)
        if stored is None:
            last_row = self._archive.last_row(job_id)
            if self._was_pruned(job, last_row):
                return False
            if last_row and last_row.has_outcome:  # the id is in use again
                counting = replace(record.counting, ledger_offset=last_row.attempt + 1)
                record = replace(record, counting=counting)
        if known is None:
            if record.place.run_id is None:  # a job that was loaded with its run keeps it
                self._moved.add(job_id)
            if stored is None or stored.evidence != record.evidence:
                self._changed.add(job_id)
        elif _outline(known) != _outline(job):
            self._moved.add(job_id)
            self._changed.add(job_id)
        elif _activity(known) != _activity(job):
            self._changed.add(job_id)
        elif self._context.source.polls_jobs:
            # A poll that only repeats itself must not make views render the job again.
            job = replace(job, facts=known.facts, sub_jobs=known.sub_jobs)
        self._set.place(placed(job, record, known), record)
        self._touched.add(job_id)
        return True

    def _was_pruned(self, job: ResolvedJob, last_row: LastRow | None) -> bool:
        if job.active:
            return False
        if job.last_activity_at and job.last_activity_at <= self._context.record.forgotten_through:
            return True
        if last_row is None or (job.final and not last_row.has_outcome):
            return False  # the ledger lacks its ending, so it has not been counted
        return not (job.submitted_at or 0.0) > (last_row.last_seen_at or math.inf)

    def relate(self, pools: tuple[Pool, ...]) -> None:
        moved = self._moved
        self._touched |= correlate(self._set, moved, self._context)
        # A job that has just been loaded is in no queue yet.
        to_queue = moved | {id_ for id_ in self._touched if id_ not in self._before.jobs}
        if self._context.source.platform.explains_waits:
            self._touched |= diagnose_as_told(self._set, to_queue)
            return
        pools_changed = pools != (self._before.inventory.fresh.pools or ())
        if pools_changed:
            to_queue.update(id_ for members in self._before.queues.values() for id_ in members)
        self._touched |= diagnose_queues(self._set, to_queue, pools)

    def finish(self, inventory: InventoryCache) -> SourceState:
        # A job's span links to the span of the job that fed it, so that one goes first.
        jobs = filter(None, map(self._set.job, sorted(self._touched)))
        waiting = deque(sorted(jobs, key=lambda job: job.fed_by is not None))
        while waiting:  # each is let go as it is decided, since there may be tens of thousands
            self._update(waiting.popleft())
        for trace_id in sorted(self._idle_traces) if self._context.policy.tracing else ():
            self._close_trace(trace_id)
        self._retire()
        due = self._due.table
        if self._before.first_due <= self._context.now:
            first_due = min(due.values(), default=math.inf)
        else:
            first_due = min(self._before.first_due, self._first_due)
        return SourceState(
            source=self._context.source,
            record=self._context.record,
            records=self._set.records.table,
            jobs=self._set.jobs.table,
            inventory=inventory,
            restarts=restarts_of_runs(self._set, self._before, {*self._touched, *self._leaving}),
            groups=self._set.groups.publish(),
            queues=self._set.queues.publish(),
            due=due,
            first_due=first_due,
            awaiting_pass=self._awaiting_pass.table,
            finished=self._finished.table,
            history=self._history.table,
        )

    def _update(self, undecided: PlacedJob) -> None:
        job_id, context = undecided.job_id, self._context
        stored, known = self._set.committed(job_id)
        record = self._set.record(job_id) or _NEW_RECORD
        update = update_job(undecided, record, context, changed=job_id in self._changed)
        feeder = self._set.decided_job(undecided.fed_by.job_id) if undecided.fed_by else None
        emit_job_spans(update, known, feeder, self._samples.get(job_id, ()), self.changes)
        if events := new_events(update, self._set.members, self._attempts_in, self._has_work_left):
            subscriptions = context.policy.subscriptions
            self.changes.notifications += notifications_of(events, subscriptions, context.now)
        job = self._set.decided(update.job, update.record, known)
        restored = stored is not None and job_id not in self._before.records
        if restored:
            self.changes.restored.append(job_id)
        if restored or update.record != stored:
            self.changes.records[job_id] = update.record
            offset = update.record.counting.ledger_offset
            rows = ledger_rows(job, offset, context)
            at_once = update.span_goes or context.policy.is_scan
            if known is None or at_once or worth_writing(rows, ledger_rows(known, offset, context)):
                self.changes.ledger[job_id] = rows
        elif known is None and not (job.active or job.final):
            # It may have fallen silent while the daemon was down.
            offset = update.record.counting.ledger_offset
            self.changes.ledger[job_id] = ledger_rows(job, offset, context)
        for increments in update.counts:
            self._count(increments)
        if update.run_goes_idle:
            self._idle_traces.add(job.trace_id)
        self._schedule(update)

    def _attempts_in(self, run_id: str) -> dict[str, int]:
        # Once for each run, since a whole chain may be cancelled at once.
        if run_id not in self._attempts:
            members = self._set.members([run_id]).values()
            self._attempts[run_id] = latest_attempts(j for j in members if j.run_id == run_id)
        return self._attempts[run_id]

    def _has_work_left(self, job: PlacedJob) -> bool:
        # Backwards, since jobs are decided in order, and so the answer is found at once.
        for job_id in reversed(tuple(self._set.groups.members(job.run_id))):
            other, record = self._set.job(job_id), self._set.record(job_id)
            if not (other and record) or other.run_id != job.run_id or job_id == job.job_id:
                continue
            is_uncounted = record.counting.counted_attempts <= other.attempts[-1].number
            is_sought = other.missing and not record.tracing.span_sent
            if other.active or (is_uncounted if other.final else is_sought):
                return True
        return False

    def _schedule(self, update: JobUpdate) -> None:
        job, policy = update.job, self._context.policy
        done = update.record.tracing.run_idle and not (
            job.active or update.awaits_pass or policy.is_scan
        )
        old = retention.predates(job, self._context.record.first_start)
        if not (job.active or policy.doubts_clock):
            uncounted = job.final and not job.counted
            pruned_at = math.inf if uncounted else job.changed_at + policy.keep_history
            leaves_at = min(pruned_at, retention.leaves_at(job) if done else math.inf)
            if policy.starting:
                update.wake_at = min(update.wake_at, leaves_at)
            elif update.has_come(leaves_at):
                pruned = update.has_come(pruned_at)
                (self.changes.pruned if pruned else self._leaving).append(job.job_id)
        self._history.put(job.job_id, (job.last_activity_at or 0.0) if done and old else None)
        self._finished.put(job.job_id, job.changed_at if done and not old else None)
        self._awaiting_pass.put(job.job_id, update.awaits_pass or None)
        self._due.put(job.job_id, update.wake_at if update.wake_at < math.inf else None)
        self._first_due = min(self._first_due, update.wake_at)

    def _close_trace(self, trace_id: str) -> None:
        in_memory = filter(None, map(self._set.record, self._set.groups.members(trace_id)))
        if all(record.tracing.run_idle for record in in_memory):
            jobs = filter(None, map(self._set.decided_job, self._set.members([trace_id])))
            run = [(job, record) for job in jobs if (record := self._set.record(job.job_id))]
            self.changes.spans += root_span_of(run, self._context)

    def _retire(self) -> None:
        """Move the jobs that are done with to the archive, and forget those that are pruned."""
        for job_id in self.changes.pruned:
            self.changes.records.pop(job_id, None)
            self._forget(job_id)
        self._archive_all(self._leaving)
        if not self._context.policy.starting:
            self._archive_all(retention.surplus(self._history.table, retention.MAX_HISTORY_JOBS))
            self._archive_all(retention.surplus(self._finished.table, retention.MAX_FINISHED_JOBS))
        self._leaving = [*self.changes.pruned, *(job.job_id for job, _ in self.changes.archived)]

    def _archive_all(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            if (job := self._set.decided_job(job_id)) and (record := self._set.record(job_id)):
                self.changes.archived.append((job, record))
                self.changes.records.pop(job_id, None)
                self._forget(job_id)

    def _forget(self, job_id: str) -> None:
        self._set.remove(job_id)
        for table in (self._due, self._awaiting_pass, self._finished, self._history):
            table.put(job_id, None)

    def _count(self, increments: SourceCounters) -> None:
        context = self._context
        record = replace(context.record, counters=context.record.counters + increments)
        self._context = StepContext(context.source, record, context.policy, context.now)


def _outline(job: ResolvedJob) -> tuple[object, ...]:
    """Give what a job's neighbours depend on, leaving out when each report was made."""
    facts = replace(job.facts, at=0.0)
    steps = facts.family and (first_step(job), may_follow(job), job.final and last_step(job))
    restarts = job.journal.restarts
    return job.state, job.confirmed, facts, job.attempts, restarts, job.waiting_for, steps


def _activity(job: ResolvedJob) -> tuple[object, ...]:
    sub_jobs = [replace(sub, facts=replace(sub.facts, at=0.0)) for sub in job.sub_jobs.values()]
    return job.last_activity_at, job.journal, sub_jobs

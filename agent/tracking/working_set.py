"""A source's jobs during one step: those in memory, and those that it reads from the archive."""

import os
from collections.abc import Iterable
from itertools import filterfalse
from operator import attrgetter

from msgspec.structs import replace

from agent.model.job import Job, PlacedJob
from agent.model.listing import folder_key
from agent.tracking.jobs.lifecycle import stored_job
from agent.tracking.runs.chains import chain_keys
from agent.tracking.state import Archive, Draft, IndexDraft, JobRecord, SourceState, StepContext


def restarts_key(run_id: str) -> str:
    return f"restarts {run_id}"


def _group_keys(job: PlacedJob, trace_id: str | None, context: StepContext) -> tuple[str, ...]:
    """Give the keys under which others find this job, its trace last. Its own id finds it too."""
    keys = [job.run_id, *context.source.platform.correlation_keys(job), *chain_keys(job)]
    keys += map(attrgetter("job_id"), job.relations)
    if folder := job.facts.folder:
        keys += (folder_key(folder), folder_key(os.path.basename(folder)))
    if job.restarts:
        keys.append(restarts_key(job.run_id))
    distinct = dict.fromkeys(filter(None, (*keys, trace_id)))
    distinct.pop(job.job_id, None)
    return tuple(distinct)


class WorkingSet:
    def __init__(self, state: SourceState, archive: Archive, context: StepContext) -> None:
        self._state = state
        self._archive = archive
        self._context = context
        self._stored_records: dict[str, JobRecord | None] = {}
        self._stored_jobs: dict[str, Job] = {}
        self._undecided: dict[str, PlacedJob] = {}
        self.records = Draft(state.records)
        self.jobs = Draft(state.jobs)
        self.groups = IndexDraft(state.groups)
        self.queues = IndexDraft(state.queues)

    def committed_record(self, job_id: str) -> JobRecord | None:
        """Give the record as it was before this step."""
        if (record := self._state.records.get(job_id)) is not None:
            return record
        if job_id not in self._stored_records:
            self._stored_records[job_id] = self._archive.record(job_id)
        return self._stored_records[job_id]

    def committed_job(self, job_id: str) -> Job | None:
        """Give the job as it was before this step. One that has only just been loaded has none."""
        if job_id in self._state.records:
            return self._state.jobs.get(job_id)
        if job_id not in self._stored_jobs and (record := self.committed_record(job_id)):
            self._stored_jobs[job_id] = stored_job(job_id, record, self._context)
        return self._stored_jobs.get(job_id)

    def committed(self, job_id: str) -> tuple[JobRecord | None, Job | None]:
        record = self.committed_record(job_id)
        return record, self.committed_job(job_id) if record else None

    def record(self, job_id: str) -> JobRecord | None:
        return self.records.table.get(job_id) or self.committed_record(job_id)

    def job(self, job_id: str) -> PlacedJob | None:
        """Give the job as far as this step has got with it."""
        return self._in_memory(job_id) or self.committed_job(job_id)

    def decided_job(self, job_id: str) -> Job | None:
        """Give the job as it was last decided, in this step or before it."""
        return self.jobs.table.get(job_id) or self.committed_job(job_id)

    def _in_memory(self, job_id: str) -> PlacedJob | None:
        return self._undecided.get(job_id) or self.jobs.table.get(job_id)

    def members(self, keys: Iterable[str]) -> dict[str, PlacedJob]:
        """Give the jobs that have one of these keys, or one of them as their id."""
        found = {job_id for key in keys for job_id in (key, *self.member_ids(key))}
        return {job_id: job for job_id in sorted(found) if (job := self.job(job_id))}

    def member_ids(self, key: str) -> list[str]:
        """Give the ids of the jobs that have this key, without reading any from the archive."""
        return [
            *self.groups.members(key),
            *filterfalse(self._in_memory, self._archive.members(key)),
        ]

    def place(self, job: PlacedJob, record: JobRecord) -> None:
        """As `put`, for a job whose evidence or run has changed, and so perhaps its groups."""
        keys = _group_keys(job, record.tracing.trace_id, self._context)
        self.put(replace(job, group_keys=keys), record)

    def put(self, job: PlacedJob, record: JobRecord) -> None:
        """Hold a job that has changed. It is published only once it is `decided` again."""
        self._reindex(job.job_id, job)
        self._undecided[job.job_id] = job
        self.records.put(job.job_id, record)

    def decided(self, job: Job, record: JobRecord, known: Job | None) -> Job:
        """Hold the job for publishing. Views cache by identity, so keep `known` if it is equal."""
        if job.trace_id not in job.group_keys:
            job = replace(job, group_keys=(*job.group_keys, job.trace_id))
        job = known if known and known == job else job
        self.put(job, record)
        del self._undecided[job.job_id]
        self.jobs.put(job.job_id, job)
        return job

    def remove(self, job_id: str) -> None:
        self._reindex(job_id, None)
        self.jobs.put(job_id, None)
        self.records.put(job_id, None)

    def _reindex(self, job_id: str, job: PlacedJob | None) -> None:
        old = self._in_memory(job_id)
        old_keys, keys = old.group_keys if old else (), job.group_keys if job else ()
        if old_keys != keys:
            self.groups.move(job_id, old_keys, keys)
        before, after = old and old.queue, job and job.queue
        if before != after:
            self.queues.move(job_id, (before,) if before else (), (after,) if after else ())

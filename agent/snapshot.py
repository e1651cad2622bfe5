"""What has been committed, for any thread to read: the jobs in memory, and those on disk."""

from __future__ import annotations

import heapq
import sqlite3
from collections.abc import Callable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Any

from agent.model.job import Job
from agent.model.listing import COLUMNS, Clause, ColumnTest, JobFilter, Position, passing, position
from agent.store import archive, ledger
from agent.store.archive import ArchiveCount, RecentFailure
from agent.store.database import ReadConnections
from agent.store.outbox import OutboxCounts
from agent.tracking.jobs.lifecycle import stored_job
from agent.tracking.state import JobRecord, Policy, SourceState, StepContext

Faults = Mapping[tuple[str, str], str | None]  # why a source's collector does not work

# The archive keeps counts by these columns, so a filter on them alone has its total at once.
_COUNTED = {column: attrgetter(column) for column in ("source", "state", "user")}


@dataclass(frozen=True)
class Snapshot:
    sources: Mapping[str, SourceState]
    cursors: Mapping[str, dict[str, bytes]]
    outbox: OutboxCounts
    archived: tuple[ArchiveCount, ...]
    policy: Policy
    connections: ReadConnections
    # What readers have worked out, and may share until the next snapshot.
    answers: dict[object, Any] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def archiving(self) -> set[str]:
        """The sources that have jobs in the archive."""
        return {count.source for count in self.archived}

    def known_jobs(self, source: str, now: float) -> Mapping[str, Job]:
        """Give the jobs in memory, in a mapping whose look-ups also find the archived ones."""
        return _KnownJobs(self, source, now)

    def run_jobs(self, source: str, run_id: str, now: float) -> list[Job]:
        """Give all of a run's jobs, without waiting for the writer."""
        state = self.sources[source]
        job_ids = {run_id, *state.groups.get(run_id, ())}
        if source in self.archiving:
            with self.connections.borrow() as db:
                job_ids.update(archive.members(db, source, run_id))
                jobs = [
                    state.jobs.get(id_) or self.archived_job(db, source, id_, now)
                    for id_ in job_ids
                ]
        else:
            jobs = list(map(state.jobs.get, job_ids))
        members = [job for job in jobs if job and job.run_id == run_id]
        return sorted(members, key=position) if len(members) > 1 else members

    def last_seen(self, source: str) -> Callable[[str], float | None]:
        """Give a look-up of when the ledger last saw a job, which may have been pruned."""

        @cache
        def is_new() -> bool:  # then the many jobs of a first poll need not be looked for
            with self.connections.borrow() as db:
                return ledger.is_empty(db, source)

        def last_seen_at(job_id: str) -> float | None:
            if is_new():
                return None
            with self.connections.borrow() as db:
                row = ledger.last_row(db, source, job_id)
            return row.last_seen_at if row else None

        return last_seen_at

    def archived_job(
        self, db: sqlite3.Connection, source: str, job_id: str, now: float
    ) -> Job | None:
        state, record = self.sources[source], archive.record_of(db, source, job_id)
        if not isinstance(record, JobRecord):  # absent, or damaged and left to the writer
            return None
        return stored_job(job_id, record, StepContext(state.source, state.record, self.policy, now))


class _KnownJobs(Mapping[str, Job]):
    def __init__(self, snapshot: Snapshot, source: str, now: float) -> None:
        self._snapshot, self._source, self._now = snapshot, source, now
        self._in_memory = snapshot.sources[source].jobs
        self._any_archived = source in snapshot.archiving
        self._last_read: tuple[str, Job | None] = ("", None)  # a parser asks several times in a row

    def __getitem__(self, job_id: str) -> Job:
        job = self._in_memory.get(job_id)
        if job is None and self._any_archived:
            last_id, job = self._last_read
            if last_id != job_id:
                with self._snapshot.connections.borrow() as db:
                    job = self._snapshot.archived_job(db, self._source, job_id, self._now)
                self._last_read = (job_id, job)
        if job is None:
            raise KeyError(job_id)
        return job

    def __iter__(self) -> Iterator[str]:
        return iter(self._in_memory)

    def values(self) -> ValuesView[Job]:
        return self._in_memory.values()

    def __len__(self) -> int:
        return len(self._in_memory)


@dataclass(frozen=True, slots=True)
class JobReader:
    """Answers from a snapshot, and from the disk as it was when that snapshot was published."""

    snapshot: Snapshot
    db: sqlite3.Connection
    now: float
    faults: Faults

    def in_memory(self) -> list[Job]:
        return list(chain.from_iterable(s.jobs.values() for s in self.snapshot.sources.values()))

    def user_names(self) -> list[str]:
        """Give everyone who has a job, in memory or in the archive."""
        snapshot = self.snapshot
        stored = {count.user for count in snapshot.archived if count.source in snapshot.sources}
        names = {job.facts.user for job in self.in_memory()}
        return sorted(filter(None, names.union(map(snapshot.policy.users.name, stored))))

    def job(self, source: str, job_id: str) -> Job | None:
        if (state := self.snapshot.sources.get(source)) is None:
            return None
        return state.jobs.get(job_id) or self.snapshot.archived_job(
            self.db, source, job_id, self.now
        )

    def group(self, source: str, *keys: str) -> list[Job]:
        """Give the jobs that have one of these as their id, their run or a relation."""
        job_ids = {*keys}
        for key in keys:
            job_ids.update(self.snapshot.sources[source].groups.get(key, ()))
            job_ids.update(archive.members(self.db, source, key))
        return [job for job_id in sorted(job_ids) if (job := self.job(source, job_id))]

    def active_or_failed(self, source: str, run_id: str) -> list[Job]:
        """Give those jobs of a run, without reading the others from the archive."""
        job_ids = {run_id, *self.snapshot.sources[source].groups.get(run_id, ())}
        job_ids.update(archive.members_that_may_have_failed(self.db, source, run_id))
        jobs = filter(None, (self.job(source, job_id) for job_id in job_ids))
        return [job for job in jobs if job.run_id == run_id and (job.active or job.has_failed)]

    def standing_for(self, task_id: str) -> list[Job]:
        """Give the jobs under whose id a task such as `15_3` waits with others of its array."""
        array, _, task = task_id.rpartition("_")
        if not (array and task.isdecimal() and len(task) < 10):
            return []
        sources = (each for each in self.snapshot.sources if not self.job(each, task_id))
        members = (job for source in sources for job in self.group(source, array))
        return [job for job in members if job.run_id == array and job.stands_for(int(task))]

    def archived_failures(self) -> list[RecentFailure]:
        """Give the failures that have left memory and still need attention, the latest first."""
        recent = archive.recent_failures(self.db, self.now)
        return [failure for failure in recent if failure.source in self.snapshot.sources]

    def page(self, wanted: JobFilter, offset: int, limit: int) -> tuple[list[Job], int]:
        """Give one page of a listing, and the number of jobs in the whole of it."""
        snapshot, in_memory = self.snapshot, self.in_memory()
        stated_users = chain(map(COLUMNS["user"], in_memory), (c.user for c in snapshot.archived))
        clauses = wanted.clauses(snapshot.policy.users, stated_users, self.standing_for)
        held = passing(in_memory, clauses, COLUMNS)
        first = heapq.nsmallest(offset + limit, map(position, held))
        # At most this many archived jobs come before the page, and they need not be read.
        skipped = max(0, offset - len(held))
        stored, total = self._archived_page(clauses, skipped, offset + limit - skipped)
        shown = islice(heapq.merge(first, stored), offset - skipped, offset - skipped + limit)
        jobs = (self.job(source, job_id) for *_, job_id, source in shown)
        return list(filter(None, jobs)), len(held) + total

    def _archived_page(
        self, clauses: list[Clause], offset: int, limit: int
    ) -> tuple[list[Position], int]:
        """Give a page of the archive's listing, and the number of jobs in the whole of it."""
        clauses = [*clauses, [ColumnTest("source", "in", {*self.snapshot.sources})]]
        countable = [each for each in clauses if all(test.column in _COUNTED for test in each)]
        at_most = sum(c.jobs for c in passing(list(self.snapshot.archived), countable, _COUNTED))
        if not at_most:
            return [], 0
        rows = archive.page(self.db, clauses, self.now, offset, limit)
        if len(countable) == len(clauses):
            return rows, at_most
        if not rows:
            return rows, archive.count(self.db, clauses, self.now, None) if offset else 0
        # The count goes on from where the page ended, so the listing is read only once.
        rest = archive.count(self.db, clauses, self.now, rows[-1]) if len(rows) == limit else 0
        return rows, offset + len(rows) + rest

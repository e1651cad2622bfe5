"""Loads and commits sources, jobs, the ledger, cursors and spans."""

import contextlib
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from agent.collect.plugin.collectors import JOBS_COLLECTOR
from agent.store import archive, database, ledger, notifications, patches
from agent.store.database import BadRecord, decode, quarantine
from agent.store.outbox import Outbox, OutboxCounts
from agent.tracking.state import Changes, JobRecord, LastRow, SourceRecord, SourceState

T = TypeVar("T")

_PRUNED_AT_ONCE = 1000
_PATCHED_AT_ONCE = 100  # in a larger step, rows share pages anyway
_REPLACE = {
    "sources": "REPLACE INTO sources VALUES (?1, ?3)",
    "cursors": "REPLACE INTO cursors VALUES (?, ?, ?)",
    "jobs": "REPLACE INTO jobs VALUES (?, ?, ?)",
}


class Pruned(NamedTuple):
    record: SourceRecord | None
    more: bool  # the batch was full, so more may be due


class Store:
    def __init__(
        self, connection: sqlite3.Connection, outbox_capacity: int, *, path: Path | None = None
    ) -> None:
        """Given the `path` of the connection's file, the store can replace it when damaged."""
        self.db = connection
        self._outbox_capacity = outbox_capacity
        self._damaged: sqlite3.Connection | None = None
        self._bad: dict[tuple[str, str, str], BadRecord] = {}  # the next commit quarantines these
        self.path = path
        self.outbox = Outbox(connection, outbox_capacity)

    def limit_outbox(self, capacity: int) -> None:
        self._outbox_capacity = self.outbox.capacity = capacity

    def set_aside(self, cause: BaseException) -> None:
        """Give up the damaged file. Only `rebuild` and `close` work after this."""
        if self.path is None:
            raise cause
        database.set_aside(self.path, cause)
        self._damaged = self._damaged or self.db

    def rebuild(
        self,
        sources: Mapping[str, SourceState],
        cursors: Mapping[str, Mapping[str, bytes]],
        spans: OutboxCounts,
    ) -> OutboxCounts:
        """Write a new file from memory, and from what can still be read of the old one.

        Waiting spans are dropped.
        """
        if self.db is not self._damaged:
            self.db.close()
        self.db = database.connect(self.path)
        self.outbox = Outbox(self.db, self._outbox_capacity)
        with self.db:
            if self._damaged:
                database.salvage(self._damaged, self.db)
            for name, state in sources.items():
                in_memory = Changes(records=dict(state.records), restored=list(state.records))
                self._write(name, state.record, in_memory, cursors[name], 0.0)
            self.db.execute(
                "UPDATE span_totals SET exported = ?, dropped = ?",
                (spans.exported, spans.dropped + spans.pending),
            )
        self._close_damaged()
        return self.outbox.counts()

    def source_names(self) -> list[str]:
        """Give every source that has rows, whether or not it is still configured."""
        query = "SELECT name FROM sources UNION SELECT DISTINCT source FROM ledger"
        return [name for (name,) in self.db.execute(query)]

    def load_source(self, name: str) -> SourceRecord | None:
        query = "SELECT name, CAST(record AS BLOB) FROM sources WHERE name = ?"
        for _, record in self._load("sources", name, query):
            return self._good(decode(record, SourceRecord, "sources", name, name))
        return None

    def load_jobs(self, source: str) -> dict[str, JobRecord]:
        query = "SELECT job_id, CAST(record AS BLOB) FROM jobs WHERE source = ?"
        rows = self._load("jobs", source, query)
        decoded = ((id_, decode(record, JobRecord, "jobs", source, id_)) for id_, record in rows)
        return {job_id: good for job_id, record in decoded if (good := self._good(record))}

    def load_cursors(self, source: str) -> dict[str, bytes]:
        query = "SELECT key, CAST(value AS BLOB) FROM cursors WHERE source = ?"
        return {os.fsdecode(key): value for key, value in self._load("cursors", source, query)}

    def _load(self, table: str, source: str, query: str) -> Iterator[tuple[Any, bytes]]:
        by_key = patches.of_table(self.db, table, source)
        for key, value in self.db.execute(query, (source,)):
            yield key, patches.applied(value, by_key.get(key))

    def load_archived(self, source: str, job_id: str) -> JobRecord | None:
        return self._good(archive.record_of(self.db, source, job_id))

    def _good(self, record: T | BadRecord) -> T | None:
        if isinstance(record, BadRecord):
            self._bad[record[:3]] = record
            return None
        return record

    def commit(
        self,
        source: str,
        record: SourceRecord,
        changes: Changes,
        cursors: Mapping[str, bytes | None],
        now: float,
    ) -> None:
        """Write a step whole or not at all."""
        with self.db:
            self._quarantine()
            self._write(source, record, changes, cursors, now)
        self._bad.clear()

    def _quarantine(self) -> None:
        for bad in self._bad.values():
            quarantine(self.db, bad)
            if bad.table == "sources":
                self.db.execute("DELETE FROM sources WHERE name = ?", (bad.source,))
            else:
                self._delete_job(bad.source, bad.key)

    def _write(
        self,
        source: str,
        record: SourceRecord,
        changes: Changes,
        cursors: Mapping[str, bytes | None],
        now: float,
    ) -> None:
        db = self.db
        for job_id in changes.restored:
            archive.remove(db, source, job_id)
        # Cursor keys hold paths, which need not be valid UTF-8.
        keyed = [(os.fsencode(key), value) for key, value in cursors.items()]
        db.executemany(
            "DELETE FROM cursors WHERE source = ? AND key = ?",
            ((source, key) for key, value in keyed if value is None),
        )
        tables: dict[str, Iterable[tuple[str | bytes, bytes]]] = {
            "sources": [(source, msgpack.encode(record))],
            "cursors": ((key, value) for key, value in keyed if value is not None),
            "jobs": ((id_, msgpack.encode(job)) for id_, job in changes.records.items()),
        }
        patching = 0 < len(cursors) <= _PATCHED_AT_ONCE and len(changes.records) <= _PATCHED_AT_ONCE
        for table, values in tables.items():
            whole = (
                (source, key, value)
                for key, value in values
                if not (patching and patches.write(db, table, source, key, value))
            )
            db.executemany(_REPLACE[table], whole)
        for job, job_record in changes.archived:
            db.execute("DELETE FROM jobs WHERE source = ? AND job_id = ?", (source, job.job_id))
            archive.add(db, job, job_record)
        ledger.write(db, source, changes.ledger, now)
        notifications.add(db, changes.notifications)
        if changes.touches_spans:
            self.outbox.offer(changes)
        for job_id in changes.pruned:
            self._prune_job(source, job_id)

    def _delete_job(self, source: str, job_id: str) -> None:
        self.db.execute("DELETE FROM jobs WHERE source = ? AND job_id = ?", (source, job_id))
        archive.remove(self.db, source, job_id)
        ledger.close(self.db, source, job_id)

    def _prune_job(self, source: str, job_id: str) -> None:
        self._delete_job(source, job_id)
        self.outbox.forget(source, job_id)

    def prune(
        self,
        source: str,
        record: SourceRecord | None,
        *,
        jobs_before: float,
        ledger_before: float,
        now: float,
    ) -> Pruned:
        """Delete a batch of old rows. With no `record`, the source is no longer configured."""
        with self.db:
            job_ids = archive.changed_before(self.db, source, jobs_before, _PRUNED_AT_ONCE)
            if record is None:
                job_ids = job_ids or self._prune_removed_source(source, jobs_before)
            for job_id in job_ids:
                self._prune_job(source, job_id)
            notifications.prune(self.db, now)
            expired, through = ledger.expire(self.db, source, ledger_before, _PRUNED_AT_ONCE)
            if record and through > record.forgotten_through:
                record = replace(record, forgotten_through=min(through, now))
                self._write(source, record, Changes(), {}, now)
        return Pruned(record, more=_PRUNED_AT_ONCE in (len(job_ids), expired))

    def _prune_removed_source(self, source: str, before: float) -> list[str]:
        """Give a batch of a removed source's jobs to prune, if it was last read `before` then."""
        if record := self.load_source(source):
            ledger.note_last_poll(self.db, source, record.last_success.get(JOBS_COLLECTOR, 0.0))
        if record and max([record.first_start, *record.last_success.values()]) > before:
            return []
        query = "SELECT job_id FROM jobs WHERE source = ? LIMIT ?"
        job_ids = [job_id for (job_id,) in self.db.execute(query, (source, _PRUNED_AT_ONCE))]
        if len(job_ids) < _PRUNED_AT_ONCE:
            self.db.execute("DELETE FROM cursors WHERE source = ?", (source,))
            self.db.execute("DELETE FROM sources WHERE name = ?", (source,))
        return job_ids

    def settle_spans(self, row_ids: Sequence[int], dropped: int) -> OutboxCounts:
        with self.db:
            self.outbox.settle(row_ids, dropped=dropped)
            return self.outbox.counts()

    def settle_notifications(self, row_ids: Sequence[int]) -> None:
        with self.db:
            notifications.remove(self.db, row_ids)

    def _close_damaged(self) -> None:
        if self._damaged:
            with contextlib.suppress(sqlite3.Error):
                self._damaged.close()
        self._damaged = None

    def close(self) -> None:
        self._close_damaged()
        self.db.close()


@dataclass(frozen=True)
class SourceArchive:
    """What tracking may read of one source's archive, during one step."""

    store: Store
    source: str

    @cached_property
    def _is_new(self) -> bool:
        """Nothing is stored, so the many jobs of a first poll need not be looked for."""
        query = (
            "SELECT 1 FROM ledger WHERE source = ?1"
            " UNION ALL SELECT 1 FROM archive WHERE source = ?1 LIMIT 1"
        )
        return not self.store.db.execute(query, (self.source,)).fetchone()

    def record(self, job_id: str) -> JobRecord | None:
        return None if self._is_new else self.store.load_archived(self.source, job_id)

    def members(self, key: str) -> Collection[str]:
        return () if self._is_new else archive.members(self.store.db, self.source, key)

    def last_row(self, job_id: str) -> LastRow | None:
        return None if self._is_new else ledger.last_row(self.store.db, self.source, job_id)

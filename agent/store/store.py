"""Loads and commits sources, jobs, cursors and spans."""

import os
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, msgpack

from agent.store import database
from agent.store.outbox import Outbox, OutboxCounts
from agent.tracking.state import Changes, JobRecord, SourceRecord, SourceState

T = TypeVar("T")

MAX_STATE_BYTES = 4 * 2**30


class StateTooLargeError(sqlite3.OperationalError):
    """A step would have grown the state past its limit."""


def _decode(record: bytes, kind: type[T]) -> T:
    try:
        return msgpack.decode(record, type=kind)
    except (DecodeError, TypeError, ValueError) as error:
        raise database.DamageError(f"a record cannot be decoded: {error}") from error


class Store:
    def __init__(
        self,
        connection: sqlite3.Connection,
        outbox_capacity: int,
        *,
        path: Path | None = None,
        max_bytes: int = MAX_STATE_BYTES,
    ) -> None:
        """Given the `path` of the connection's file, the store can replace it when damaged."""
        self._db = connection
        self._outbox_capacity = outbox_capacity
        self._max_bytes = max_bytes
        self.path = path
        self.outbox = Outbox(connection, outbox_capacity)

    def set_aside(self, cause: BaseException) -> None:
        """Give up the damaged file. Only `rebuild` and `close` work after this."""
        if self.path is None:
            raise cause
        database.set_aside(self.path, cause)
        self._db.close()

    def rebuild(
        self,
        sources: Mapping[str, SourceState],
        cursors: Mapping[str, Mapping[str, bytes]],
        spans: OutboxCounts,
    ) -> OutboxCounts:
        """Write a new file from what is in memory. Waiting spans are not, so they are dropped."""
        self._db.close()
        self._db = database.connect(self.path)
        self.outbox = Outbox(self._db, self._outbox_capacity)
        with self._db:
            for name, state in sources.items():
                self._write(name, state.record, Changes(records=state.records), cursors[name])
            self._db.execute(
                "UPDATE span_totals SET exported = ?, dropped = ?",
                (spans.exported, spans.dropped + spans.pending),
            )
            return self.outbox.counts()

    def load_source(self, name: str) -> SourceRecord | None:
        row = self._db.execute("SELECT record FROM sources WHERE name = ?", (name,)).fetchone()
        return _decode(row[0], SourceRecord) if row else None

    def load_jobs(self, source: str) -> dict[str, JobRecord]:
        rows = self._db.execute("SELECT job_id, record FROM jobs WHERE source = ?", (source,))
        return {job_id: _decode(record, JobRecord) for job_id, record in rows}

    def load_cursors(self, source: str) -> dict[str, bytes]:
        rows = self._db.execute("SELECT key, value FROM cursors WHERE source = ?", (source,))
        return {os.fsdecode(key): value for key, value in rows}

    def commit(
        self,
        source: str,
        record: SourceRecord,
        changes: Changes,
        cursors: Mapping[str, bytes | None],
    ) -> OutboxCounts | None:
        """Write a step whole or not at all. Give the outbox's counts if they may have moved."""
        with self._db:
            allowed = max(self._max_bytes, self._used_bytes())
            self._write(source, record, changes, cursors)
            # Pruning is the way back under the limit, so it is never refused.
            if not changes.pruned and self._used_bytes() > allowed:
                raise StateTooLargeError(
                    f"it has reached its limit of {self._max_bytes / 2**20:g} MiB; "
                    "lower limits.history or otlp.max_pending_spans"
                )
            return self.outbox.counts() if changes.touches_spans or changes.pruned else None

    def _used_bytes(self) -> int:
        pages, free, size = (
            int(self._db.execute(f"PRAGMA {name}").fetchone()[0])
            for name in ("page_count", "freelist_count", "page_size")
        )
        return (pages - free) * size

    def _write(
        self,
        source: str,
        record: SourceRecord,
        changes: Changes,
        cursors: Mapping[str, bytes | None],
    ) -> None:
        # Cursor keys hold paths, which need not be valid UTF-8.
        keyed = [(source, os.fsencode(key), value) for key, value in cursors.items()]
        self._db.execute("REPLACE INTO sources VALUES (?, ?)", (source, msgpack.encode(record)))
        self._db.executemany(
            "REPLACE INTO jobs VALUES (?, ?, ?)",
            ((source, job_id, msgpack.encode(job)) for job_id, job in changes.records.items()),
        )
        self._db.executemany(
            "REPLACE INTO cursors VALUES (?, ?, ?)", (row for row in keyed if row[2] is not None)
        )
        self._db.executemany(
            "DELETE FROM cursors WHERE source = ? AND key = ?",
            (row[:2] for row in keyed if row[2] is None),
        )
        if changes.touches_spans:
            self.outbox.offer(changes)
        for job_id in changes.pruned:
            self._db.execute("DELETE FROM jobs WHERE source = ? AND job_id = ?", (source, job_id))
            self.outbox.forget(source, job_id)

    def settle_spans(self, row_ids: Sequence[int], dropped: int) -> OutboxCounts:
        with self._db:
            self.outbox.settle(row_ids, dropped=dropped)
            return self.outbox.counts()

    def close(self) -> None:
        self._db.close()

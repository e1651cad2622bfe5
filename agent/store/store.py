"""Loads and commits sources, jobs, cursors and spans."""

import os
import sqlite3
from collections.abc import Mapping, Sequence

from msgspec import msgpack

from agent.store.outbox import Outbox, OutboxCounts
from agent.tracking.state import Changes, JobRecord, SourceRecord

_decode_job = msgpack.Decoder(JobRecord).decode


class Store:
    def __init__(self, connection: sqlite3.Connection, outbox_capacity: int) -> None:
        self._db = connection
        self.outbox = Outbox(connection, outbox_capacity)

    def load_source(self, name: str) -> SourceRecord | None:
        row = self._db.execute("SELECT record FROM sources WHERE name = ?", (name,)).fetchone()
        return msgpack.decode(row[0], type=SourceRecord) if row else None

    def load_jobs(self, source: str) -> dict[str, JobRecord]:
        rows = self._db.execute("SELECT job_id, record FROM jobs WHERE source = ?", (source,))
        return {job_id: _decode_job(record) for job_id, record in rows}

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
        # Cursor keys hold paths, which need not be valid UTF-8.
        keyed = [(source, os.fsencode(key), value) for key, value in cursors.items()]
        with self._db:
            self._db.execute("REPLACE INTO sources VALUES (?, ?)", (source, msgpack.encode(record)))
            self._db.executemany(
                "REPLACE INTO jobs VALUES (?, ?, ?)",
                ((source, job_id, msgpack.encode(job)) for job_id, job in changes.records.items()),
            )
            self._db.executemany(
                "REPLACE INTO cursors VALUES (?, ?, ?)",
                (row for row in keyed if row[2] is not None),
            )
            self._db.executemany(
                "DELETE FROM cursors WHERE source = ? AND key = ?",
                (row[:2] for row in keyed if row[2] is None),
            )
            if changes.touches_spans:
                self.outbox.offer(changes)
            for job_id in changes.pruned:
                self._db.execute(
                    "DELETE FROM jobs WHERE source = ? AND job_id = ?", (source, job_id)
                )
                self.outbox.forget(source, job_id)
            return self.outbox.counts() if changes.touches_spans or changes.pruned else None

    def settle_spans(self, row_ids: Sequence[int], dropped: int) -> OutboxCounts:
        with self._db:
            self.outbox.settle(row_ids, dropped=dropped)
            return self.outbox.counts()

    def close(self) -> None:
        self._db.close()

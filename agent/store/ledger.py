"""The ledger's table: one row for each attempt, which outlives the job's own record."""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from types import NoneType

from msgspec import convert
from msgspec.structs import astuple

from agent.model.causes import RootCause
from agent.model.ledger import Ending, LedgerRow
from agent.model.nodes import unfolded
from agent.model.states import FailureReason, Kind, Outcome, State
from agent.tracking.state import LastRow

_READ_AT_ONCE = 256
_COLUMNS = LedgerRow.__struct_fields__
_INSERT = (
    f"INSERT INTO ledger ({', '.join(_COLUMNS)}, duration_bucket, written_at)"
    f" VALUES ({'?, ' * len(_COLUMNS)}?, ?)"
)
# A row's `duration_bucket` is the smallest of these seconds that its attempt fits in, and the
# largest while it is active. A query for the attempts under way at some moment then knows, for
# each bucket, how far back their starts can lie.
DURATION_BUCKETS: tuple[int, ...] = tuple(8**power for power in range(4, 12))
ACTIVE_BUCKET = DURATION_BUCKETS[-1]
_ACTIVE = f"WHERE source = ? AND duration_bucket = {ACTIVE_BUCKET} AND state IS NOT NULL"

# sqlite3 takes a microsecond to find that a type has no adapter, and most of a row is of these.
sqlite3.register_adapter(NoneType, {None: None}.get)
sqlite3.register_adapter(bool, int)
for _words in (Kind, State, Outcome, FailureReason, RootCause):
    sqlite3.register_adapter(_words, str.__str__)


def write(
    db: sqlite3.Connection, source: str, jobs: Mapping[str, Sequence[LedgerRow]], now: float
) -> None:
    """Replace these jobs' rows, since later evidence can also change how many attempts one had."""
    db.executemany(
        "DELETE FROM ledger WHERE source = ? AND job_id = ? AND attempt >= ?",
        ((source, job_id, rows[0].attempt) for job_id, rows in jobs.items()),
    )
    add(db, chain.from_iterable(jobs.values()), now)


def add(db: sqlite3.Connection, rows: Iterable[LedgerRow], now: float) -> None:
    db.executemany(_INSERT, ((*astuple(row), _duration_bucket(row), now) for row in rows))


def _duration_bucket(row: LedgerRow) -> int:
    length = (row.known_until or 0.0) - (row.first_at or 0.0)
    return ACTIVE_BUCKET if row.state else DURATION_BUCKETS[bisect_left(DURATION_BUCKETS, length)]


def note_last_poll(db: sqlite3.Connection, source: str, polled_at: float) -> None:
    """Extend a removed source's active attempts to its last poll, before that is forgotten."""
    db.execute(
        "UPDATE ledger SET known_until = :at,"
        " held_seconds = held_seconds + (state IN ('preparing', 'running')) * (:at - known_until),"
        " held_until = held_until + (state IN ('preparing', 'running')) * (:at - known_until)"
        " WHERE source = :source AND duration_bucket = :bucket AND state IS NOT NULL"
        " AND known_until < :at",
        {"at": polled_at, "source": source, "bucket": ACTIVE_BUCKET},
    )


def latest_rows(db: sqlite3.Connection, source: str, count: int) -> Iterator[LedgerRow]:
    """Give the active attempts, and the `count` or so others that began last."""
    newest = (
        "WHERE source = ? AND duration_bucket = ? AND first_at >= ? ORDER BY first_at DESC LIMIT ?"
    )
    times: list[float] = []
    since = 0.0
    for bucket in DURATION_BUCKETS[:-1]:
        found = db.execute(f"SELECT first_at FROM ledger {newest}", (source, bucket, since, count))
        times = sorted([*times, *(at for (at,) in found)])[-count:]
        since = times[0] if len(times) == count else 0.0
    for bucket in DURATION_BUCKETS[:-1]:
        yield from select(db, newest, source, bucket, since, count)
    yield from select(db, _ACTIVE, source)


def current_rows(
    db: sqlite3.Connection, source: str, placed_since: float, count: int
) -> Iterator[LedgerRow]:
    """Give the active attempts, and at most `count` others that left the queue since a time."""
    yield from select(db, _ACTIVE, source)
    recent = (
        "INDEXED BY ledger_by_write WHERE source = ? AND written_at >= ? AND placed_at > ?"
        " AND state IS NULL ORDER BY written_at DESC LIMIT ?"
    )
    yield from select(db, recent, source, placed_since, placed_since, count)


def endings(db: sqlite3.Connection, source: str, since: float, count: int) -> Iterator[Ending]:
    """Give the last `count` attempts since a time that failed or ended well on known nodes."""
    rows = db.execute(
        "SELECT ended_at, job_id, user, name, accelerators, node_list, root_cause, failed_node"
        " FROM ledger INDEXED BY ledger_by_write WHERE source = ? AND written_at >= ?"
        " AND ended_at >= ? AND coalesce(node_list, failed_node) IS NOT NULL"
        " AND (outcome = 'succeeded' OR root_cause != 'preempted')"
        " ORDER BY written_at DESC LIMIT ?",
        (source, since, since, count),
    )
    for at, job_id, user, name, accelerators, node_list, cause, failed_node in rows:
        nodes, root_cause = tuple(unfolded(node_list or "")), cause and RootCause(cause)
        yield Ending(at, job_id, user, name, accelerators, nodes, root_cause, failed_node)


def select(db: sqlite3.Connection, clauses: str, *values: object) -> Iterator[LedgerRow]:
    rows = db.execute(f"SELECT {', '.join(_COLUMNS)} FROM ledger {clauses}", values)
    while some := rows.fetchmany(_READ_AT_ONCE):
        yield from convert(some, list[LedgerRow], strict=False)


def jobs_named(db: sqlite3.Connection, name: str, limit: int) -> list[tuple[str, str]]:
    """Give the source and id of each job with a name, active ones first and then the newest."""
    query = (
        "SELECT source, job_id FROM ledger WHERE name = ?"
        " ORDER BY last_seen_at IS NULL DESC, last_seen_at DESC LIMIT ?"
    )
    return list(dict.fromkeys(db.execute(query, (name, limit))))


def is_empty(db: sqlite3.Connection, source: str) -> bool:
    return not db.execute("SELECT 1 FROM ledger WHERE source = ? LIMIT 1", (source,)).fetchone()


def last_row(db: sqlite3.Connection, source: str, job_id: str) -> LastRow | None:
    row = db.execute(
        "SELECT attempt, last_seen_at, outcome IS NOT NULL FROM ledger"
        " WHERE source = ? AND job_id = ? ORDER BY attempt DESC LIMIT 1",
        (source, job_id),
    ).fetchone()
    return LastRow(*row) if row else None


def close(db: sqlite3.Connection, source: str, job_id: str) -> None:
    """Mark the row of a job that is dropped while active as over, with no known outcome."""
    db.execute(
        "UPDATE ledger SET last_seen_at = written_at, state = NULL"
        " WHERE source = ? AND job_id = ? AND outcome IS NULL AND last_seen_at IS NULL",
        (source, job_id),
    )


def expire(db: sqlite3.Connection, source: str, before: float, limit: int) -> tuple[int, float]:
    """Delete old rows of jobs that have been pruned. Give how many, and their latest time."""
    old = db.execute(
        "SELECT rowid, coalesce(last_seen_at, 0) FROM ledger AS old"
        " WHERE source = ? AND written_at <= ?"
        " AND NOT EXISTS (SELECT 1 FROM jobs WHERE source = old.source AND job_id = old.job_id)"
        " AND NOT EXISTS (SELECT 1 FROM archive WHERE source = old.source AND job_id = old.job_id)"
        " LIMIT ?",
        (source, before, limit),
    ).fetchall()
    db.executemany("DELETE FROM ledger WHERE rowid = ?", [row[:1] for row in old])
    return len(old), max((at for _, at in old), default=0.0)

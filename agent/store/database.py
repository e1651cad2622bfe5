"""Opens the state file: its lock, its settings and its schema. Sets a damaged one aside."""

import contextlib
import fcntl
import logging
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import IO

import msgspec

log = logging.getLogger(__name__)

STATE_FILE = "state.db"
_LOCK_FILE = "lock"

# Step N takes a file from version N to N + 1. Released steps never change.
_MIGRATIONS = (
    """
    CREATE TABLE sources (name TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE jobs (
        source TEXT, job_id TEXT, record BLOB NOT NULL, PRIMARY KEY (source, job_id)
    );
    CREATE TABLE cursors (source TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (source, key));
    CREATE TABLE spans (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        trace_id TEXT NOT NULL,
        span_id TEXT NOT NULL,
        source TEXT NOT NULL,
        job_id TEXT NOT NULL,
        stage TEXT NOT NULL CHECK (stage IN ('held', 'queued', 'done')),
        rank REAL,
        body BLOB,
        UNIQUE (trace_id, span_id)
    );
    CREATE INDEX spans_queued ON spans (id) WHERE stage = 'queued';
    CREATE INDEX spans_ranked ON spans (trace_id, stage, rank) WHERE rank IS NOT NULL;
    CREATE INDEX spans_of_job ON spans (source, job_id);
    CREATE TABLE span_totals (exported INTEGER NOT NULL, dropped INTEGER NOT NULL);
    INSERT INTO span_totals VALUES (0, 0);
    """,
)


class StateError(Exception):
    """The state cannot be used. The message says why, and what to do."""


class DamageError(sqlite3.DatabaseError):
    """Damage that we found, rather than SQLite."""


def is_damage(error: BaseException) -> bool:
    """Say whether the file's content is at fault. A busy or closed file, or a full disk, is not."""
    damaged = _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return damaged or isinstance(error, DamageError | msgspec.DecodeError)


def is_write_failure(error: BaseException) -> bool:
    """Say whether the disk refused a write. A quota shows as an I/O error."""
    return _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def _code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def set_aside(path: Path, cause: BaseException) -> None:
    """Move the file and its WAL to a new folder. Do so before closing, which would merge them."""
    prefix = time.strftime("damaged-%Y%m%dT%H%M%SZ-", time.gmtime())
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=path.parent))
    for file in (_wal_of(path), path):
        if file.exists():
            file.rename(folder / file.name)
    log.error("%s is damaged (%s); it is kept in %s, and a new one begun", path, cause, folder)


def _wal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def lock(directory: Path) -> IO[bytes]:
    """Claim the folder for as long as the returned file stays open."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle = (directory / _LOCK_FILE).open("ab")
    except OSError as error:
        raise StateError(f"cannot use the state folder {directory}: {error.strerror}") from error
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        handle.close()
        if isinstance(error, BlockingIOError):
            raise StateError(f"another traintrace is using the state in {directory}") from error
        raise StateError(f"cannot lock {directory}: {error.strerror}") from error
    return handle


def connect(path: Path | None) -> sqlite3.Connection:
    """Open a state file, or with no path a state in memory, at the current schema.

    A damaged file is set aside, and an empty one takes its place.
    """
    if path is not None:
        if not path.exists():
            path.touch(mode=0o600)
        wal = _wal_of(path)
        if not path.stat().st_size and wal.exists() and wal.stat().st_size:
            set_aside(path, DamageError("it is empty, but has a WAL"))  # SQLite would delete that
            return connect(path)
    connection = sqlite3.connect(path or ":memory:")
    try:
        # Exclusive locking lets WAL work without shared memory, which NFS lacks.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > len(_MIGRATIONS):
            raise StateError(
                f"{path} has schema {version}, from a newer traintrace; "
                f"this one reads up to {len(_MIGRATIONS)}"
            )
        if version:
            _check_pages(connection)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA journal_size_limit = 16777216")
        for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            connection.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
    except BaseException as error:
        with contextlib.closing(connection):
            if path is None or not is_damage(error):
                raise
            set_aside(path, error)
        return connect(path)
    return connection


def _check_pages(connection: sqlite3.Connection) -> None:
    (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise DamageError(verdict.splitlines()[-1])

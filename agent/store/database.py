"""Opens the state file: its lock, its settings and its schema."""

import fcntl
import sqlite3
from pathlib import Path
from typing import IO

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
    """Open a state file, or with no path a state in memory, at the current schema."""
    if path is not None:
        path.touch(mode=0o600)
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
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA journal_size_limit = 16777216")
        for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            connection.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
    except BaseException:
        connection.close()
        raise
    return connection

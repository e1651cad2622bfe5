"""Runs the user's own `cortex-training` to fetch logs and metrics, for the file readers.

A poll makes at most one call, the one that has been due longest. So each download is committed
by itself, and a slow or failing one goes to the back of the queue.
"""

import asyncio
import logging
import os
import re
import shutil
import time
from dataclasses import dataclass

from msgspec import Struct

from agent.collect.plugin.collectors import (
    INSTALL_PROGRAM,
    FormatError,
    PollContext,
    Poller,
    PollError,
)
from agent.collect.plugin.cursors import decoded, encoded
from agent.collect.plugin.polls import backoff
from agent.collect.plugin.settings import Command, Duration, Section, Text, argv_of
from agent.model import values
from agent.model.job import Job
from agent.model.observations import Batch, Rejection
from agent.model.states import RejectReason, State
from agent.readers.command import Output, run_command
from agent.readers.jsontext import parse_json_document
from agent.sources.cortex.api.connection import is_profile_file

log = logging.getLogger(__name__)

MAX_EMPTY_TRIES = 6  # after a job's end
MAX_FAILED_TRIES = 10  # likewise; together their waits last some hours
_RETRY_SECONDS = (30.0, 3600.0)  # the first pause, and the longest
_LAST_UPLOAD_SECONDS = 150.0  # the platform allows itself 120 s after the end
_CURSOR_PREFIX = "download:"
_SAFE_ID = re.compile(r"[A-Za-z0-9][\w.:-]*", re.ASCII)
_NO_TELEMETRY = {
    "CORTEX_TRAINING_DISABLE_TELEMETRY": "1",
    "CORTEX_TRAINING_ENABLE_SUCCESS_TELEMETRY": "0",
}
# By subcommand, the files that make its download worth having.
_WANTED_FILES = {
    "download-log": {"execution.jsonl"},
    "download-metrics": {"gpu.jsonl", "training.jsonl"},
}
_CAUSES = (
    (r"\b517601\b", "the job does not exist, or this role does not own it"),
    (r"\b517602\b", "a bad request, or a schema that this role cannot use"),
    (r"\b517603\b", "this role cannot read the job's experiment"),
    (r"\b401 Client Error", "the token was refused"),
    (r"invalid choice|unrecognized arguments", "this client does not have that command"),
    (r"provide --(?:database|base-url)", "the client has no connection settings"),
    (r"missing Python dependency|ModuleNotFoundError", "the client lacks a Python package"),
    (r"No space left|Disk quota exceeded", "the disk is full"),
    (r"Permission denied|Read-only file system", "a file cannot be read or written"),
    (r"SSLError|CERTIFICATE_VERIFY_FAILED", "the server's certificate was not accepted"),
    (r"Max retries exceeded|ConnectionError", "the server cannot be reached"),
)


class DownloadSettings(Section, frozen=True, kw_only=True):
    directory: Text
    command: Command = "cortex-training"
    every: Duration = Duration.parse("10m")  # for each running job
    metrics: bool = True

    def __post_init__(self) -> None:
        self.require_positive("every")


class _Progress(Struct, frozen=True, omit_defaults=True):
    """How far one job's downloads of one kind have got."""

    next_at: float = 0.0
    empty_tries: int = 0
    complete_at: float | None = None  # when the ended job's last upload is sure to be there
    done: bool = False


def _decode(saved: bytes | None) -> _Progress:
    return decoded(saved, _Progress) or _Progress()


@dataclass(frozen=True, slots=True)
class _Failure:
    tries: int
    retry_at: float
    message: str


@dataclass(frozen=True, slots=True)
class _Download:
    cursor: str
    subcommand: str
    job: Job
    progress: _Progress

    def committing(self, progress: _Progress) -> Batch:
        return Batch(cursors={self.cursor: encoded(progress)})


class _Downloader:
    def __init__(
        self, settings: DownloadSettings, config_file: str | None, connection: str | None
    ) -> None:
        self._argv, self._environment = list(argv_of(settings.command)), dict(_NO_TELEMETRY)
        path = config_file and os.path.expanduser(config_file)
        if path and is_profile_file(path):
            self._environment["SNOWFLAKE_HOME"] = os.path.dirname(os.path.abspath(path))
        elif path:
            self._argv.append(f"--config={path}")
        if connection:
            self._argv.append(f"--connection={connection}")
        self._directory = os.path.abspath(os.path.expanduser(settings.directory))
        self._every = settings.every
        self._subcommands = list(_WANTED_FILES) if settings.metrics else ["download-log"]
        # These stay in memory, so that a restart retries at once.
        self._failures: dict[str, _Failure] = {}
        self._last_called = ""

    async def poll(self, context: PollContext) -> Batch:
        await self._make_directory()
        recent = set(context.jobs)
        wanted = self._wanted(context, recent)
        self._failures = {key: kept for key, kept in self._failures.items() if key in wanted}
        first = min(wanted.values(), key=self._due_at, default=None)
        if first is not None and self._due_at(first) <= context.now:
            batch = await self._attempt(first, context.now)
        elif failure := self._failures.get(self._last_called):
            raise PollError(failure.message)  # the collector stays down until a retry works
        else:
            batch = Batch()
        for key in context.cursors:
            if key.startswith(_CURSOR_PREFIX) and key not in wanted and _job_id(key) not in recent:
                batch.cursors[key] = None
        return batch

    async def _make_directory(self) -> None:
        try:
            await asyncio.to_thread(os.makedirs, self._directory, mode=0o700, exist_ok=True)
        except OSError as error:
            raise PollError(f"cannot create {self._directory}: {error.strerror}") from error

    def _wanted(self, context: PollContext, recent: set[str]) -> dict[str, _Download]:
        # The retries of a job's last download can outlast its stay in memory.
        unfinished = [
            key
            for key, saved in context.cursors.items()
            if key.startswith(_CURSOR_PREFIX) and not _decode(saved).done
        ]
        ids = sorted(recent.union(map(_job_id, [*unfinished, *self._failures])))
        wanted = {}
        for job in filter(_has_new_files, filter(None, map(context.jobs.get, ids))):
            for subcommand in self._subcommands:
                key = f"{_CURSOR_PREFIX}{subcommand}:{job.job_id}"
                progress = _decode(context.cursors.get(key))
                if not progress.done:
                    wanted[key] = _Download(key, subcommand, job, progress)
        return wanted

    def _due_at(self, download: _Download) -> float:
        if failure := self._failures.get(download.cursor):
            return failure.retry_at
        just_ended = download.job.final and download.progress.complete_at is None
        return 0.0 if just_ended else download.progress.next_at

    async def _attempt(self, download: _Download, now: float) -> Batch:
        job, what = download.job, f"{download.subcommand} {download.job.job_id}"
        if not _SAFE_ID.fullmatch(job.job_id):
            batch = download.committing(_Progress(done=True))
            detail = "a job's id is not safe to pass as an argument"
            batch.rejections.append(
                Rejection(RejectReason.INVALID, detail, where=download.subcommand)
            )
            return batch
        earlier = self._failures.pop(download.cursor, None)
        if earlier and earlier.tries >= MAX_FAILED_TRIES:
            log.warning("giving up on %s", earlier.message)
            return download.committing(_Progress(done=True))
        tries = earlier.tries + 1 if earlier else 1
        self._last_called, began = download.cursor, time.monotonic()

        def note_failure(cause: str) -> str:
            retry_at = now + time.monotonic() - began + backoff(tries, *_RETRY_SECONDS)
            # Failures while the job ran must not use up the tries for its last download.
            counted = tries if job.final else min(tries, MAX_FAILED_TRIES // 2)
            self._failures[download.cursor] = _Failure(counted, retry_at, f"{what}: {cause}")
            return f"{what}: {cause}"

        try:
            found = await self._call(download)
        except asyncio.CancelledError:
            note_failure("no answer in time")
            raise
        except PollError as error:
            raise PollError(note_failure(str(error))) from error
        return download.committing(self._after(download, now, found=found))

    async def _call(self, download: _Download) -> bool:
        """Download, and say whether there was anything that we read."""
        arguments = [download.subcommand, download.job.job_id, f"--output-dir={self._directory}"]
        output = await run_command([*self._argv, *arguments], self._environment)
        if output.exit_code:
            raise PollError(describe_failure(output))
        paths = await asyncio.to_thread(saved_paths, output.stdout)
        return any(os.path.basename(path) in _WANTED_FILES[download.subcommand] for path in paths)

    def _after(self, download: _Download, now: float, *, found: bool) -> _Progress:
        job, before = download.job, download.progress
        if not job.final:
            tries = 0 if found else before.empty_tries + 1
            wait = self._every if found else min(self._every, backoff(tries, *_RETRY_SECONDS))
            return _Progress(now + wait, tries)
        if before.complete_at is None:
            complete_at, tries = min(job.ended_at or now, now) + _LAST_UPLOAD_SECONDS, 1
        else:
            complete_at, tries = before.complete_at, before.empty_tries + 1
        if found:
            return _Progress(complete_at, 0, complete_at, done=now >= complete_at)
        return _Progress(
            now + backoff(tries, *_RETRY_SECONDS), tries, complete_at, done=tries >= MAX_EMPTY_TRIES
        )


def _job_id(cursor: str) -> str:
    return cursor.split(":", 2)[2]


def _has_new_files(job: Job) -> bool:
    """Say whether a job is worth a download. One known only from a log may not be ours to see."""
    under_way = job.state in (State.RUNNING, State.STOPPING)
    return (
        job.confirmed and not job.missing and (under_way or (job.final and not job.predates_agent))
    )


def saved_paths(stdout: bytes) -> list[str]:
    try:
        reply = values.mapping(parse_json_document(stdout))
    except FormatError as error:
        raise PollError(f"unreadable output: {error}") from error
    entries = reply.get("logs", reply.get("metrics"))
    if not isinstance(entries, list):
        raise PollError("the output lists neither `logs` nor `metrics`")
    paths = (values.mapping(entry).get("saved_path") for entry in entries)
    return [path for path in paths if isinstance(path, str)]


def describe_failure(output: Output) -> str:
    """Give the cause in our own words, since the client's may hold a credential."""
    stderr = output.stderr[-(2**16) :]
    facts = [f"exit code {output.exit_code}"]
    if status := re.search(r"\b(\d{3}) (?:Client|Server) Error", stderr):
        facts.append(f"HTTP {status[1]}")
    if code := re.search(r'"(?:error_)?code":\s*"?(\d{6})\b', stderr):
        facts.append(f"code {code[1]}")
    causes = (cause for pattern, cause in _CAUSES if re.search(pattern, stderr))
    return f"{next(causes, 'it failed; run it by hand to see why')} ({', '.join(facts)})"


def make_download_poller(
    download: DownloadSettings, config_file: str | None, connection: str | None = None
) -> Poller:
    async def find_program(context: PollContext) -> Batch:
        program = argv_of(download.command)[0]
        if shutil.which(program) is None:
            raise PollError(f"cannot run {program}: no such program", fix=INSTALL_PROGRAM)
        return Batch()

    poll = _Downloader(download, config_file, connection).poll
    return Poller("downloads", poll, interval=10, timeout=600, trial=find_program)

"""Reads one round of one of a job's output files, if it may be read and is that job's own."""

import os
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, structs

from agent.collect.plugin.collectors import (
    MAX_LINE_BYTES,
    FileContext,
    FormatError,
    PollContext,
)
from agent.collect.plugin.cursors import encoded
from agent.joblog.output import JobOutput
from agent.joblog.patterns import Patterns
from agent.joblog.stream import Streams
from agent.model.job import Attempt, Job
from agent.model.observations import Batch
from agent.model.states import OutputStatus
from agent.readers.files.content import Content, open_content
from agent.readers.files.cursor import FileCursor, signature_of
from agent.readers.files.discovery import Root
from agent.readers.files.logs import FollowedFile, continues, moved_to, read_rotated
from agent.sources.slurm.mappings import ENDINGS
from agent.sources.slurm.output_paths import Files, is_named_for
from agent.sources.slurm.settings import SlurmSettings

ROUND_SECONDS = 1.0  # of reading one file, after which its lines are thinned and let go
_REUSED_SECONDS = 120.0  # a file that changed so long after its job's end has another writer


class UnreadError(Exception):
    def __init__(self, status: OutputStatus, problem: str | None = None) -> None:
        self.status, self.problem = status, problem


class Task(Struct, frozen=True):
    """One job whose output is to be read."""

    job: Job
    attempt: Attempt
    started_at: float
    files: Files
    shared: frozenset[str] = frozenset()
    follows: str | None = None  # the job that wrote to the same files before it
    is_request: bool = False  # there is no next poll in which to read on


@dataclass(frozen=True, slots=True)
class FileReading:
    task: Task
    output: JobOutput
    settings: SlurmSettings
    patterns: Patterns
    context: PollContext
    end: float  # no line is later than this
    into: Batch

    def read(
        self,
        index: int,
        path: str,
        followed: FollowedFile,
        cursors: dict[int, FileCursor],
        roots: Sequence[Root],
    ) -> bool:
        """Read for one round, and say whether the file has more. Raises `UnreadError`."""
        try:
            real = os.path.realpath(path)
            if not (self.settings.mine or any(root.covers(real) for root in roots)):
                raise UnreadError(OutputStatus.NOT_WATCHED)
            if path in self.task.shared:
                raise UnreadError(OutputStatus.SHARED)
            with open_content(real, [real]) as content:
                return self._read_open(index, real, content, followed, cursors)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise UnreadError(OutputStatus.MISSING, error.strerror) from error
        except (OSError, FormatError) as error:
            problem = error.strerror if isinstance(error, OSError) else str(error)
            raise UnreadError(OutputStatus.UNREADABLE, problem) from error

    def _read_open(
        self,
        index: int,
        path: str,
        content: Content,
        followed: FollowedFile,
        cursors: dict[int, FileCursor],
    ) -> bool:
        task, status, cursor = self.task, content.status, cursors.get(index, FileCursor())
        # A job can name anyone's file, or link to it. This is the status of the open file.
        if str(status.st_uid) != task.files.owner:
            raise FormatError("it does not belong to the job's owner")
        if cursor.parser is None and content.seekable and status.st_size < cursor.offset:
            cursor = FileCursor()  # Slurm emptied it for this attempt, so it is no unfinished copy
        has_ended = task.attempt.ended_at is not None
        is_reused = min(status.st_mtime, self.context.now) > self.end + _REUSED_SECONDS
        if is_reused and not (cursor.offset or is_named_for(task.job, path)):
            raise UnreadError(OutputStatus.SHARED)
        at_rest = followed.note_change(content)
        is_same = signature_of(status) == cursor.signature
        if not status.st_size or (is_same and (not has_ended or cursor.offset >= status.st_size)):
            return False
        streams = Streams(self.patterns, ENDINGS, self.output.state.is_trainer, is_over=has_ended)
        modified_at = min(status.st_mtime, self.end)
        file = FileContext(path, modified_at, {}, self.settings, self.end)
        folder = [os.path.dirname(path)]
        cursor, deadline = plan_round(
            content, cursor, self.settings, self.output, index, modified_at
        )
        reading = read_rotated(
            content, folder, streams.format, cursor, file, deadline, status.st_uid
        )
        reading = reading or followed.read_on(
            content, streams.format, cursor, file, deadline, at_rest=at_rest
        )
        if streams.last:
            self.output.take(
                index,
                streams.last,
                modified_at,
                unread=max(1, status.st_size - reading.cursor.offset) * reading.behind,
                may_quote=self.context.quotes_private_text or _is_open_to_us_all(path, status),
            )
        where = f"the output of job {task.job.job_id}"
        self.into.rejections += (structs.replace(f, where=where) for f in reading.batch.rejections)
        cursors[index] = structs.replace(
            reading.cursor,
            signature=signature_of(status) if reading.settled else None,
            parser=encoded(streams.last.state) if streams.last else reading.cursor.parser,
        )
        return reading.behind


def plan_round(
    content: Content,
    cursor: FileCursor,
    settings: SlurmSettings,
    output: JobOutput,
    index: int,
    modified_at: float,
) -> tuple[FileCursor, float]:
    """Give where a round of reading starts, and its deadline.

    Of a file that is longer than `tail_bytes`, one round reads its start, and the next its end.
    """
    tail, unread = settings.tail_bytes, content.status.st_size - cursor.offset
    if tail and content.seekable and unread > tail + MAX_LINE_BYTES:
        if not cursor.offset:
            return cursor, 0.0  # which leaves time for one chunk
        if continues(content, cursor):
            before, cursor = cursor, moved_to(content, cursor, content.status.st_size - tail)
            output.pass_over(index, cursor.offset - before.offset, unread, modified_at)
    return cursor, time.monotonic() + ROUND_SECONDS


def _is_open_to_us_all(path: str, status: os.stat_result) -> bool:
    """Say whether the file is our own, or one that every account may read."""
    if status.st_uid == os.geteuid():
        return True
    folders = (folder.stat().st_mode & stat.S_IXOTH for folder in Path(path).parents)
    return bool(status.st_mode & stat.S_IROTH) and all(folders)

"""Reads whatever has changed among a set of found files. Every call here may block."""

import contextlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from agent.collect.plugin.collectors import DocumentFormat, FormatError, PartParser, TooLargeError
from agent.collect.plugin.cursors import encoded
from agent.collect.plugin.source import Source
from agent.model.observations import Batch
from agent.model.states import RejectReason
from agent.readers.files.content import open_content
from agent.readers.files.cursor import CURSOR_PREFIX, Reading, Signature, signature_of
from agent.readers.files.discovery import Found, Root, Walker
from agent.readers.files.documents import refuse
from agent.readers.files.recognition import Formats
from agent.readers.files.watched_file import Committed, WatchedFile

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.5  # about how long one commit's worth of reading takes
_SHARED_ROUND_SECONDS = 0.03  # the same, while another log is live and must not wait
_TIME_GRAIN_SECONDS = 2.0  # a file this new could change again and keep its signature
_OLD_LOG_SECONDS = 3600
_OLD_LOGS_PER_LOOK = 2000
_MAX_SHARES = 8


@dataclass(slots=True)
class Round:
    """One commit's worth of reading."""

    batches: defaultdict[str, Batch] = field(default_factory=lambda: defaultdict(Batch))
    signatures: dict[str, Signature | None] = field(default_factory=dict)
    remaining: list[str] = field(default_factory=list)  # for the next round, at once
    problems: dict[str, str] = field(default_factory=dict)  # files that gave nothing, and why
    failures: dict[str, str] = field(default_factory=dict)  # of those, the ones we may not read
    held_back: dict[str, Reading] = field(default_factory=dict)  # logs that end in mid-record
    progress: dict[str, int] = field(default_factory=dict)  # bytes done, by file


def _lasting_signature(status: os.stat_result) -> Signature | None:
    fresh = abs(time.time() - status.st_mtime) < _TIME_GRAIN_SECONDS
    return None if fresh else signature_of(status)


class FileSet:
    def __init__(self, sources: Sequence[Source], *, once: bool = False) -> None:
        """With `once`, no file is waited for: each is taken as it stands."""
        self._formats = Formats(sources)
        self.once = once
        self._files: dict[str, WatchedFile] = {}
        self._active: dict[str, WatchedFile] = {}  # the few that are worth a look every second
        self._looks = 0

    def walker(self, root: Root) -> Walker:
        return Walker(root, self._formats.file_names, self._formats.suffixes)

    def __contains__(self, path: str) -> bool:
        return path in self._files

    def among(self, found: Found) -> set[str]:
        return (self._files.keys() & found.files.keys()) | (self._files.keys() & found.maybe_logs)

    def track(self, found: Found, committed: Committed) -> None:
        paths = dict.fromkeys(found.maybe_logs, False) | found.files
        if paths.keys() != self._files.keys():
            self._files = {
                path: self._files.get(path)
                or WatchedFile(path, self._formats, committed, named=named, once=self.once)
                for path, named in paths.items()
            }

    def recognise(self, roots: Sequence[str]) -> None:
        """Find out which files are ours, and parse none of them."""
        for path in self.changed():
            if self._files[path].is_unrecognised_log:
                self._search(self._files[path], roots, Round())

    def readable_in_parts(self, roots: Sequence[str]) -> Iterator[tuple[str, Source, PartParser]]:
        """Give the documents that need not be read whole. `read` says what is wrong with others."""
        for path, file in sorted(self._files.items()):
            if file.named:
                with (
                    contextlib.suppress(OSError, FormatError),
                    open_content(path, roots) as content,
                ):
                    file.identify(content)
            parser = file.format.parse_in_parts if isinstance(file.format, DocumentFormat) else None
            if file.source and parser:
                yield path, file.source, parser

    def ours(self) -> list[str]:
        return [path for path, file in self._files.items() if not file.foreign]

    def unclaimed(self) -> list[str]:
        """Give the files that have been looked at, and have none of the formats."""
        return [path for path, file in self._files.items() if file.format is None]

    def paths_of(self, source: str) -> list[str]:
        ours = ((path, file) for path, file in self._files.items() if not file.foreign)
        return [path for path, file in ours if file.source and file.source.name == source]

    def changed(self, *, active_only: bool = False) -> list[str]:
        """Give the files to read, in the order in which to read them."""
        now, changed = time.monotonic(), []
        self._active = {
            path: file
            for path, file in self._active.items()
            if file.active_until >= now and path in self._files
        }
        for file in self._active.values() if active_only else self._due_for_a_look():
            path = file.path
            if file.is_out_of_place:
                file.foreign = True
                continue
            try:
                if signature_of(os.stat(path)) == file.signature:
                    continue
            except FileNotFoundError:
                continue
            except OSError:
                pass  # reading it will say what is wrong
            changed.append((file.reading_order, file.foreign, path))
        return [path for *_, path in sorted(changed)]

    def _due_for_a_look(self) -> list[WatchedFile]:
        """Give every file, but only a share of other programs' old logs if those are many."""
        old_ns = time.time_ns() - _OLD_LOG_SECONDS * 10**9
        due: list[WatchedFile] = []
        old: list[WatchedFile] = []
        for file in self._files.values():
            is_old = file.foreign and file.signature and file.signature[1] < old_ns
            (old if is_old else due).append(file)
        self._looks += 1
        shares = min(1 + len(old) // _OLD_LOGS_PER_LOOK, _MAX_SHARES)
        return due + old[self._looks % shares :: shares]

    @property
    def any_active(self) -> bool:
        return bool(self._active)

    def active_log_folders(self) -> set[str]:
        now = time.monotonic()
        live = (path for path, file in self._active.items() if file.is_live_log(now))
        return set(map(os.path.dirname, live))

    def read(self, paths: Sequence[str], roots: Sequence[str], committed: Committed) -> Round:
        """Read for one round. Call `adopt` once its batches are committed."""
        result, behind = Round(), []
        deadline = time.monotonic() + self._round_seconds(paths)
        for index, path in enumerate(paths):
            file = self._files[path]
            needs_commit = file.reading_order > self._files[paths[0]].reading_order
            before = self._files[paths[index - 1]].format
            needs_commit |= isinstance(before, DocumentFormat) and before.commit_each
            if index and (needs_commit or time.monotonic() > deadline):
                result.remaining = list(paths[index:])
                break
            if file.is_unrecognised_log:
                self._search(file, roots, result)
            if file.is_unrecognised_log:
                continue
            if self._read_file(file, roots, committed, deadline, result):
                behind.append(path)
        result.remaining += behind  # to the back, so that one long log starves no other
        return result

    def _round_seconds(self, paths: Sequence[str]) -> float:
        now, being_read = time.monotonic(), set(paths)
        shared = not self.once and any(
            path not in being_read and file.is_live_log(now) for path, file in self._active.items()
        )
        return _SHARED_ROUND_SECONDS if shared else _ROUND_SECONDS

    def adopt(self, result: Round) -> None:
        for path, signature in result.signatures.items():
            self._files[path].signature = signature

    def _search(self, file: WatchedFile, roots: Sequence[str], into: Round) -> None:
        """Search a log for a format that we read. Until one is found, errors are not reported."""
        path = file.path
        with contextlib.suppress(OSError):
            status = os.stat(path)
            # A link such as latest_run.log adds nothing to the log that it leads to.
            if not (os.path.islink(path) and os.path.realpath(path) in self._files):
                with (
                    contextlib.suppress(FormatError, PermissionError),
                    open_content(path, roots) as content,
                ):
                    file.identify(content)
            into.signatures[path] = _lasting_signature(status) if file.foreign else None
            into.progress[path] = status.st_size

    def _read_file(
        self,
        file: WatchedFile,
        roots: Sequence[str],
        committed: Committed,
        deadline: float,
        into: Round,
    ) -> bool:
        """Add what is new in a file to the round, and say whether it has more."""
        path, status = file.path, None
        try:
            with open_content(path, roots) as content:
                status, self._active[path] = content.status, file
                reading = file.read(content, roots, committed, deadline)
        except FileNotFoundError:
            return False
        except OSError as error:
            into.problems[path] = into.failures[path] = error.strerror or str(error)
            return False
        except FormatError as error:
            too_large = isinstance(error, TooLargeError)
            reason = RejectReason.TOO_LARGE if too_large else RejectReason.INVALID
            reading = refuse(file.cursor(committed), reason, str(error))
        except Exception as error:
            # One user's file must not stop the others', even by finding a fault of ours.
            log.exception("%s: the parser failed", path)
            problem = f"the parser failed with {type(error).__name__}"
            reading = refuse(file.cursor(committed), RejectReason.MALFORMED, problem)

        signature = None
        if status is not None:
            signature = _lasting_signature(status) if reading.settled else None
            into.progress[path] = reading.cursor.offset if reading.behind else status.st_size
        into.signatures[path] = signature
        if reading.held_back:
            into.held_back[path] = reading
        if reading.problem:
            into.problems[path] = reading.problem
        return not file.is_unrecognised_log and _add_reading(
            file, reading, signature, committed, into
        )


def _add_reading(
    file: WatchedFile,
    reading: Reading,
    signature: Signature | None,
    committed: Committed,
    into: Round,
) -> bool:
    path = file.path
    if file.source is None:
        into.failures[path] = reading.problem or ""
        return False
    batch = into.batches[file.source.name]
    batch.observations += reading.batch.observations
    batch.inventories += reading.batch.inventories
    batch.rejections += [
        fault if fault.where == path else structs.replace(fault, where=path)
        for fault in reading.batch.rejections
    ]
    saved = encoded(structs.replace(reading.cursor, signature=signature))
    if saved != committed.cursors[file.source.name].get(CURSOR_PREFIX + path):
        batch.cursors[CURSOR_PREFIX + path] = saved
    return reading.behind


_QUIET_FILES_SECONDS = 5.0  # between looks at every file during a backlog
_QUIET_FILES_SHARE = 0.05  # of our time, at most


def read_rounds(
    files: FileSet, paths: list[str], roots: Sequence[str], committed: Callable[[], Committed]
) -> Iterator[Round]:
    """Read `paths` to their ends. Commit each round before asking for the next, which may block.

    While that takes long, other files that change get every second round.
    """
    look_at_all = time.monotonic() + _QUIET_FILES_SECONDS
    while paths:
        result = files.read(paths, roots, committed())
        yield result
        files.adopt(result)
        paths = result.remaining
        if not paths or files.once:
            continue
        began, waiting = time.monotonic(), set(paths)
        changed = files.changed(active_only=began < look_at_all)
        if began >= look_at_all:
            cost = time.monotonic() - began
            look_at_all = began + max(_QUIET_FILES_SECONDS, cost / _QUIET_FILES_SHARE)
        if news := [path for path in changed if path not in waiting]:
            result = files.read(news, roots, committed())
            yield result
            files.adopt(result)
            paths = paths + result.remaining

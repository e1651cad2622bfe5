"""Reads paths into an engine that lives in memory."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from agent.collect.plugin.collectors import FormatError
from agent.collect.plugin.settings import SettingsError
from agent.collect.plugin.source import Source
from agent.collect.runner.tree import committed_in
from agent.engine import Engine
from agent.model.observations import Batch, Rejection
from agent.model.users import Users
from agent.readers.files.content import open_content
from agent.readers.files.cursor import Reading
from agent.readers.files.discovery import Found, root_of
from agent.readers.files.file_set import FileSet, read_rounds
from agent.store import database
from agent.store.store import Store
from agent.tracking.state import Policy
from agent.tracking.step import Pass
from traintrace.scan.shelf import Shelf, ShelvedJobs, read_listing

_LISTED_REJECTIONS = 1000
_OBSERVATIONS_OF_A_STEP = 20_000  # each step copies the table of jobs, so one takes many files


@dataclass(slots=True)
class Scan:
    engine: Engine
    files: dict[str, bool] = field(default_factory=dict)  # True when the user named it
    problems: dict[str, str] = field(default_factory=dict)  # paths that gave nothing, and why
    rejections: list[Rejection] = field(default_factory=list)  # the first of them
    rejected: int = 0
    held_back: dict[str, Reading] = field(default_factory=dict)
    saved_at: dict[str, float] = field(default_factory=dict)  # of each source's oldest file

    def take(self, source: str, batch: Batch, unread: Container[str] = ()) -> None:
        """Apply a batch, and list its faults, but for those of files that gave nothing at all."""
        faults = [fault for fault in batch.rejections if fault.where not in unread]
        faults += self.engine.apply(source, batch, time.time())
        self.rejections += faults[: _LISTED_REJECTIONS - len(self.rejections)]
        self.rejected += len(faults)

    @property
    def failed(self) -> bool:
        """Nothing could be read, or a file that was asked for by name could not."""
        named = any(self.files.get(path) for path in self.problems)
        return named or self.files.keys() <= self.problems.keys()


def scan_paths(
    paths: Sequence[str],
    sources: Sequence[Source],
    *,
    users: Users,
    tracing: bool,
    close_open_jobs: bool,
    ledger_only: bool,
    on_progress: Callable[[int, int], None],
) -> Scan:
    """With `close_open_jobs`, jobs that may yet change get their spans too, as they stand.

    With `ledger_only`, nothing is counted or traced, which saves going through every job again,
    and the finished jobs of a saved listing are kept on disk.
    """
    # A scan has no "before we started", so nothing is history and every span is in time.
    policy = Policy(
        tracing=tracing, backfill=math.inf, count_after=math.inf, is_scan=True, users=users
    )
    shelf = Shelf() if ledger_only else None
    store = shelf or Store(database.connect(None), outbox_capacity=2**62)
    scan = Scan(Engine(store, sources, policy, time.time(), first_start=0.0))
    files = FileSet(sources, once=True)
    found, roots = find_files(paths, files)
    scan.problems |= found.unreadable
    files.track(found, committed_in(scan.engine.snapshot))

    if ledger_only:  # so that deadlines are judged as the jobs are read
        _complete_pass(scan.engine, sources)

    total = sum(map(_size, {*found.files, *found.maybe_logs}))
    done: dict[str, int] = {}
    on_progress(0, total)

    def advance(read: Mapping[str, int]) -> None:
        done.update(read)
        on_progress(sum(done.values()), total)

    if shelf:
        _read_listings(scan, shelf, files, roots, advance)
    others = [path for path in files.changed() if path not in done]
    for result in read_rounds(files, others, roots, lambda: committed_in(scan.engine.snapshot)):
        for name, batch in result.batches.items():
            scan.take(name, batch, unread=result.problems)
        scan.problems |= result.problems
        scan.held_back |= result.held_back
        advance(result.progress)

    unclaimed = [path for path in files.unclaimed() if found.files.get(path)]
    for source in sources:
        _read_saved_output(scan, source, unclaimed, advance)

    scan.files = {path: found.files.get(path, False) for path in files.ours()}
    if close_open_jobs:
        scan.engine.policy = replace(policy, close_run_after=-math.inf, close_all=True)
    for source in sources:
        with contextlib.suppress(OSError):
            times = map(os.path.getmtime, files.paths_of(source.name))
            scan.saved_at[source.name] = min([time.time(), *times])
    if not ledger_only:
        _complete_pass(scan.engine, sources)
    return scan


def _read_listings(
    scan: Scan,
    shelf: Shelf,
    files: FileSet,
    roots: Sequence[str],
    on_read: Callable[[Mapping[str, int]], None],
) -> None:
    for path, source, parse in files.readable_in_parts(roots):
        jobs = ShelvedJobs(shelf, scan.engine, source.name)
        try:
            with open_content(path, roots) as content:
                scan.take(source.name, read_listing(path, content, parse, jobs, on_read))
        except OSError as error:
            scan.problems[path] = error.strerror or str(error)
        except FormatError as error:
            scan.problems[path] = str(error)
        on_read({path: _size(path)})


def _read_saved_output(
    scan: Scan, source: Source, paths: list[str], on_read: Callable[[Mapping[str, int]], None]
) -> None:
    read = source.platform.read_saved_output
    waiting = Batch()
    for step in read(paths, source.settings) if read else ():
        if step.batch:
            waiting.extend(step.batch)
            for path in step.read:
                scan.problems.pop(path, None)
        else:
            on_read(step.read)
        if len(waiting.observations) >= _OBSERVATIONS_OF_A_STEP:
            scan.take(source.name, waiting)
            waiting = Batch()
    if waiting:
        scan.take(source.name, waiting)


def _complete_pass(engine: Engine, sources: Sequence[Source]) -> None:
    for source in sources:
        now = time.time()
        completed = Pass(source.file_collector, now)
        engine.apply(source.name, Batch(), now, completed=completed, review_all=True)


def find_files(paths: Sequence[str], files: FileSet) -> tuple[Found, list[str]]:
    """Search each path once. Give what was found, and the folders that links may lead into."""
    found, roots = Found(), []
    for path in paths:
        root = root_of(path)
        roots.append(root.path)
        try:
            found.add(files.walker(root).walk())
        except OSError as error:
            raise SettingsError(f"{path}: {error.strerror}") from error
    return found, roots


def _size(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(path)
    return 0

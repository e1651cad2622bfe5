"""Follows jobs' output files. Their owners choose the paths, so `watch` limits them."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import Struct, field, msgpack, structs

from agent.collect.plugin.collectors import (
    PollContext,
    PollError,
)
from agent.collect.plugin.cursors import decoded, encoded
from agent.collect.plugin.source import FILES_COLLECTOR
from agent.joblog.output import JobOutput
from agent.joblog.patterns import Patterns
from agent.joblog.state import Look, OutputState, StreamNews
from agent.model.job import Attempt, Job, placed_phase
from agent.model.observations import Batch, Output
from agent.model.states import OutputStatus
from agent.model.values import text
from agent.readers.files.cursor import FileCursor
from agent.readers.files.discovery import Root, root_of
from agent.readers.files.logs import FollowedFile
from agent.readers.files.mounts import Mounts, MountThread
from agent.sources.slurm.output_file import FileReading, Task, UnreadError
from agent.sources.slurm.output_paths import Files, files_in, is_named_for, locate
from agent.sources.slurm.settings import SlurmSettings

_PREFIX = "output:"
_POLL_SECONDS = 10.0  # of reading on one mount. What is left waits for the next poll
_HUNG_SECONDS = 15.0  # beyond those
_WATCHED_SECONDS = 90.0  # or three intervals, if that is longer
_ASK_AGAIN_SECONDS = 60.0
_REQUEST_BYTES = 16 * 2**20  # of the end of a file that someone waits for
_LONGEST_PATH = 1000
# Of a job's two files, the first of these says how its output stands.
_GRAVEST_FIRST = (OutputStatus.UNREADABLE, OutputStatus.SHARED, OutputStatus.NOT_WATCHED)


class _Saved(Struct, omit_defaults=True):
    state: OutputState
    files: dict[int, FileCursor] = field(default_factory=dict)  # by place among the job's paths


class _SavedInSchema2(_Saved):
    read_at: float = 0.0  # of its last new lines


def _upgraded(cursor: bytes) -> _Saved:
    """Schema 2 kept one time for all of a job's files, from which new lines are dated."""
    old = msgpack.decode(cursor, type=_SavedInSchema2)
    state, at = old.state, old.read_at
    state.streams = {index: StreamNews(grew_at=at, dated_until=at) for index in old.files}
    state.at, state.trains = at, state.step is not None or state.loss is not None
    return _Saved(state, old.files)


class OutputFiles:
    def __init__(self, settings: SlurmSettings, interval: float) -> None:
        self._settings = settings
        self._patterns = Patterns(settings.patterns)
        self._watched_seconds = max(_WATCHED_SECONDS, 3 * max(interval, settings.interval))
        self._mounts = Mounts()
        self._hung: dict[MountThread, asyncio.Future[Any]] = {}
        self._roots: dict[str, Root] = {}  # by watched path, as each was last found
        self._followed: dict[str, dict[str, FollowedFile]] = {}  # by job, and by path
        self._read_at: dict[str, float] = {}  # when each job's output was last read to its end
        self._asked_at: dict[str, float] = {}

    async def poll(self, context: PollContext) -> Batch:
        jobs = (job for job in context.jobs.values() if _is_followed(job))
        tasks = _tasks([(job, files_in(job)) for job in jobs])
        wanted = {task.job.job_id for task in tasks}
        self._followed = {id_: each for id_, each in self._followed.items() if id_ in wanted}
        self._read_at = {id_: at for id_, at in self._read_at.items() if id_ in wanted}
        ids = [key.removeprefix(_PREFIX) for key in context.cursors if key.startswith(_PREFIX)]
        last_writers = _last_writers(ids, context.jobs)
        tasks = [
            structs.replace(task, follows=last_writers.get(task.files.paths)) for task in tasks
        ]
        batch = await self._read_all(tasks, context)
        kept = {*wanted, *last_writers.values()}
        for job_id in ids:
            if job_id not in kept and not ((job := context.jobs.get(job_id)) and job.active):
                batch.cursors[_PREFIX + job_id] = None
        return batch

    async def read_ended(self, context: PollContext, jobs: Sequence[Job]) -> Batch:
        """Read the output of jobs that ended unseen, now that someone asks about them."""
        now = context.now
        self._asked_at = {
            i: at for i, at in self._asked_at.items() if now - at < _ASK_AGAIN_SECONDS
        }
        unread = [
            job
            for job in jobs
            if not (_is_followed(job) or job.active or job.job_id in self._asked_at)
            and job.started_at
            and not (job.output and job.output.grew_at)
        ]
        self._asked_at |= {job.job_id: now for job in unread}
        found = await locate(self._settings, unread, self._mounts) if unread else {}
        tasks = _tasks([(job, found[job.job_id]) for job in unread if job.job_id in found])
        tasks = [structs.replace(task, is_request=True) for task in tasks]
        batch = await self._read_all(tasks, replace(context, cursors={}))
        batch.cursors.clear()
        return batch

    async def _read_all(self, tasks: Sequence[Task], context: PollContext) -> Batch:
        """Read each mount's files on its own thread, so that one that hangs stalls only itself."""
        await self._mounts.refresh()
        by_thread: defaultdict[MountThread, list[Task]] = defaultdict(list)
        for task in sorted(tasks, key=lambda task: self._read_at.get(task.job.job_id, 0.0)):
            by_thread[self._mounts.thread_for(*task.files.paths)].append(task)
        seconds = min(_POLL_SECONDS, self._settings.timeout_of(FILES_COLLECTOR) / 4)
        self._hung = {thread: call for thread, call in self._hung.items() if not call.done()}
        if tasks:
            await self._find_roots(seconds)
        stop_at, done = time.monotonic() + seconds, dict[str, Batch]()
        calls = {
            thread: asyncio.ensure_future(
                thread.run(partial(self._read_each, own, context, stop_at, done))
            )
            for thread, own in by_thread.items()
            if thread not in self._hung
        }
        if calls:
            await asyncio.wait(calls.values(), timeout=seconds + min(_HUNG_SECONDS, seconds))
        self._hung |= {thread: call for thread, call in calls.items() if not call.done()}
        for thread in calls.keys() - self._hung.keys():
            calls[thread].result()
        batch = Batch()
        for thread, own in by_thread.items():
            hangs = UnreadError(OutputStatus.UNREADABLE, "its file system does not answer")
            for task in own:
                if (read := done.get(task.job.job_id)) is not None:
                    batch.extend(read)
                elif known := _known(task) or thread in self._hung:
                    output = self._unread(
                        task, context.now, hangs if thread in self._hung else None
                    )
                    batch.observations += _if_changed(output, task) if known else ()
                else:  # its turn has not come, so the next request may read it
                    self._asked_at.pop(task.job.job_id, None)
        return batch

    def _read_each(
        self, tasks: Sequence[Task], context: PollContext, stop_at: float, done: dict[str, Batch]
    ) -> None:
        roots = list(self._roots.values())
        for task in tasks:
            if time.monotonic() > stop_at:
                return
            done[task.job.job_id] = self._read_job(task, roots, context, stop_at)

    async def _find_roots(self, seconds: float) -> None:
        """Look at each watched folder on its own mount's thread. Raises `PollError`."""
        calls = {
            (watched, thread): asyncio.ensure_future(thread.run(partial(_existing_root, watched)))
            for watched in self._settings.watch
            for thread in [self._thread_of(watched)]
            if thread not in self._hung
        }
        if calls:
            await asyncio.wait(calls.values(), timeout=seconds)
        self._hung |= {thread: call for (_, thread), call in calls.items() if not call.done()}
        self._roots |= {path: call.result() for (path, _), call in calls.items() if call.done()}

    def _thread_of(self, watched: str) -> MountThread:
        return self._mounts.thread_for(os.path.abspath(os.path.expanduser(watched)))

    def _read_job(
        self, task: Task, roots: Sequence[Root], context: PollContext, stop_at: float
    ) -> Batch:
        job_id, batch, saved = task.job.job_id, Batch(), _starting_point(task, context.cursors)
        end = min(context.now, task.attempt.ended_at or context.now)
        previous_at: float | None = max(task.started_at, self._read_at.get(job_id, saved.state.at))
        if end - (previous_at or 0.0) > self._watched_seconds:
            previous_at = None
        look = Look(
            job_id, task.started_at, previous_at, self._settings.stuck_after, self._settings.zone
        )
        output = JobOutput(saved.state, look)
        faults: dict[int, UnreadError] = {}
        # Standard output is listed last and read first, since its losses explain the other's bar.
        behind, cursors = list(enumerate(task.files.paths))[::-1], dict(saved.files)
        settings = self._settings
        if task.is_request:
            settings = structs.replace(settings, tail_bytes=settings.tail_bytes or _REQUEST_BYTES)
        reading = FileReading(task, output, settings, self._patterns, context, end, batch)
        while behind and (saved.files == cursors or task.is_request or time.monotonic() < stop_at):
            still = []
            for index, path in behind:
                followed = self._followed.setdefault(job_id, {}).setdefault(path, FollowedFile())
                try:
                    if reading.read(index, path, followed, saved.files, roots):
                        still.append((index, path))
                except UnreadError as fault:
                    faults[index] = fault
            behind = still
            batch.observations += output.news()
        report = self._report(task, output, faults, context.now)
        if behind:
            report = structs.replace(report, read_through=task.started_at)
        elif report.read_through is None:
            self._read_at[job_id] = context.now
        batch.observations += _if_changed(report, task)
        if saved.files != cursors:
            batch.cursors[_PREFIX + job_id] = encoded(saved)
        return batch

    def _report(
        self, task: Task, output: JobOutput, faults: Mapping[int, UnreadError], now: float
    ) -> Output:
        report = output.report(now)
        lost = [fault for index, fault in faults.items() if index in output.state.streams]
        unexplained = report.status is not OutputStatus.READ
        closed = [
            f for s in _GRAVEST_FIRST for f in faults.values() if f.status is s and unexplained
        ]
        if not task.files.paths:
            lost = [UnreadError(OutputStatus.MISSING, "Slurm names no file for it")]
        elif len(faults) == len(task.files.paths):
            closed += faults.values()
        fault = next(iter([*lost, *closed]), None)
        if fault:
            return self._unread(task, now, fault, report)
        return structs.replace(report, paths=_shown(task))

    def _unread(
        self, task: Task, now: float, fault: UnreadError | None, report: Output | None = None
    ) -> Output:
        """Give what was last known, and until when. With no `fault`, its turn has not come."""
        known, job_id = _known(task), task.job.job_id
        last = report or known or Output(job_id, now, task.attempt.number, OutputStatus.EMPTY)
        read_through = known and (known.read_through or self._read_at.get(job_id, known.at))
        return structs.replace(
            last,
            at=now,
            paths=_shown(task),
            status=fault.status if fault else last.status,
            problem=fault.problem if fault else last.problem,
            read_through=read_through or task.started_at,
        )


def _existing_root(watched: str) -> Root:
    root = root_of(watched)
    try:
        os.stat(root.path)
    except OSError as error:
        fix = "Restore it, or take it out of the watched paths."
        raise PollError(f"cannot read {root.path}: {error.strerror}", fix=fix) from error
    return root


def _is_followed(job: Job) -> bool:
    is_done = job.counted or job.predates_agent or job.missing
    return not is_done and bool(job.facts.hints) and files_in(job).owner is not None


def _starting_point(task: Task, cursors: Mapping[str, bytes]) -> _Saved:
    """Give where to read on. A new attempt or job starts clean, after the last one's lines."""
    own, number = cursors.get(_PREFIX + task.job.job_id), task.attempt.number
    before = own or cursors.get(_PREFIX + (task.follows or ""))
    saved = decoded(before, _Saved, _upgraded) or _Saved(OutputState(number))
    if own and saved.state.attempt == number:
        return saved
    files = {index: structs.replace(each, parser=None) for index, each in saved.files.items()}
    return _Saved(OutputState(number, is_trainer=bool(own) and saved.state.is_trainer), files)


def _last_writers(ids: Sequence[str], jobs: Mapping[str, Job]) -> dict[tuple[str, ...], str]:
    """Give, by its files, the last of these jobs to end whose namesake may write there next.

    The jobs of a chain often append to one file, so each begins at the cursor of the one before.
    """
    ended = [job for job in map(jobs.get, ids) if job and job.final and job.facts.family]
    going_on = {job.facts.family for job in jobs.values() if job.active} if ended else ()
    return {
        files.paths: job.job_id
        for job in sorted(ended, key=lambda job: job.ended_at or 0.0)
        for files in [files_in(job)]
        if job.facts.family in going_on and not all(is_named_for(job, p) for p in files.paths)
    }


def _tasks(jobs: Sequence[tuple[Job, Files]]) -> list[Task]:
    """Give those that have left the queue, each with the paths that others wrote to meanwhile."""
    tasks = [Task(job, *placed, files) for job, files in jobs for placed in _last_placed(job)]
    writers: defaultdict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        for path in task.files.paths:
            writers[path].append(task)
    shared: defaultdict[str, set[str]] = defaultdict(set)
    for path, own in writers.items():
        own.sort(key=lambda task: task.started_at)
        longest = own[0]
        for task in own[1:]:
            if task.started_at < _end_of(longest):
                shared[task.job.job_id].add(path)
                shared[longest.job.job_id].add(path)
            longest = max(longest, task, key=_end_of)
    return [structs.replace(task, shared=frozenset(shared[task.job.job_id])) for task in tasks]


def _end_of(task: Task) -> float:
    return task.attempt.ended_at or float("inf")


def _last_placed(job: Job) -> Iterator[tuple[Attempt, float]]:
    """Give the latest attempt that left the queue, if one did, and when."""
    for attempt in reversed(job.attempts):
        if phase := placed_phase(attempt.phases):
            yield attempt, phase.start
            return


def _known(task: Task) -> Output | None:
    return task.job.journal.output_of(task.attempt.number)


def _shown(task: Task) -> tuple[str, ...]:
    return tuple(text(path, _LONGEST_PATH) or "" for path in reversed(task.files.paths))


def _if_changed(report: Output, task: Task) -> list[Output]:
    known = _known(task)
    return [] if known and report == structs.replace(known, at=report.at) else [report]

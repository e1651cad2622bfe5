"""Schedules the trees of every watched path, and reports their passes and their health."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from agent.collect.plugin.source import Source
from agent.collect.runner.health import Health, RootStatus
from agent.collect.runner.tree import Tree, WatchedTrees
from agent.collect.runner.writer import CommitError, Writer
from agent.model.observations import Batch
from agent.readers.files.discovery import Root
from agent.readers.files.mounts import Mounts
from agent.readers.files.notifier import Notifier
from agent.tracking.step import Pass

log = logging.getLogger(__name__)

_ACTIVE_POLL_SECONDS = 1.0
_RESCAN_SHARE = 1 / 300  # of our time, so a small tree is searched often and a large one seldom
_MAX_RESCAN_SECONDS = 45.0
_MOUNTS_REFRESH_SECONDS = 30.0


class Follower:
    def __init__(
        self, sources: Sequence[Source], writer: Writer, health: Health, mounts: Mounts
    ) -> None:
        self._sources = sources
        self._health = health
        self._watched = WatchedTrees(writer, mounts)
        self._tasks = asyncio.TaskGroup()
        self._crashes: dict[str, str] = {}  # by source, while its passes cannot be tracked

    async def run(self) -> None:
        # Sources that watch the same path share one search of it.
        watchers: defaultdict[str, list[Source]] = defaultdict(list)
        for source in self._sources:
            for watched in dict.fromkeys(source.settings.watched):
                watchers[watched].append(source)
        await self._watched.mounts.refresh()
        async with self._tasks:
            for watched, sources in watchers.items():
                self._start(watched, sources, None)
            refreshed_at = time.monotonic()
            while True:
                await asyncio.sleep(_ACTIVE_POLL_SECONDS)
                self._report_health()  # a hung tree cannot do this for itself
                if time.monotonic() - refreshed_at > _MOUNTS_REFRESH_SECONDS:
                    await self._watched.mounts.refresh()
                    refreshed_at = time.monotonic()

    def _start(
        self, watched: str, sources: Sequence[Source], mount: Root | None
    ) -> asyncio.Task[None]:
        tree = Tree(self._watched, watched, sources, mount)
        self._watched.trees.append(tree)
        task = self._tasks.create_task(self._follow(tree))
        task.add_done_callback(lambda _: self._watched.trees.remove(tree))
        return task

    async def _follow(self, tree: Tree) -> None:
        changed = asyncio.Event()
        notifier = Notifier(partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set))
        interval = min(source.settings.interval for source in tree.sources)
        longest_pause = min(_MAX_RESCAN_SECONDS, 1.5 * interval)
        poll_seconds = min(interval, _ACTIVE_POLL_SECONDS)
        mounts_below: dict[Root, asyncio.Task[None]] = {}
        rescan_at = 0.0
        try:
            while True:
                changed.clear()
                rescan = time.monotonic() >= rescan_at
                await tree.look(rescan=rescan)
                if rescan:
                    pause = min(
                        longest_pause, max(poll_seconds, tree.search_seconds / _RESCAN_SHARE)
                    )
                    rescan_at = time.monotonic() + pause
                    self._follow_mounts(tree, mounts_below)
                    await self._report_pass(tree)
                    self._report_health()
                if self._watched.mounts.is_local(tree.path):
                    notifier.watch(tree.files.active_log_folders())
                rest = poll_seconds if tree.files.any_active else rescan_at - time.monotonic()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(rest):
                        await changed.wait()
        finally:
            notifier.close()
            for task in mounts_below.values():
                task.cancel()

    def _follow_mounts(self, tree: Tree, tasks: dict[Root, asyncio.Task[None]]) -> None:
        mounts = set(tree.found.mounts if tree.found else ())
        for gone in tasks.keys() - mounts:
            tasks.pop(gone).cancel()
        for mount in mounts - tasks.keys():
            tasks[mount] = self._start(tree.watched, tree.sources, mount)

    async def _report_pass(self, tree: Tree) -> None:
        """Commit each source's pass over its files, dated by its most delayed tree."""
        for source in tree.sources:
            trees = self._watched.trees_of(source)
            started_at = min(other.passed_at or 0.0 for other in trees)
            if started_at and not all(other.fault(source.settings.timeout) for other in trees):
                await self._commit_pass(source, started_at)

    async def _commit_pass(self, source: Source, started_at: float) -> None:
        try:
            completed = Pass(source.file_collector, started_at)
            await self._watched.writer.apply(source.name, Batch(), completed)
        except CommitError:
            pass  # the writer has reported it
        except Exception as error:
            if source.name not in self._crashes:
                log.exception("%s/%s crashed", source.name, source.file_collector)
            self._crashes[source.name] = f"tracking crashed with {type(error).__name__}"
        else:
            self._crashes.pop(source.name, None)

    def _report_health(self) -> None:
        roots = {}
        for source in self._sources:
            trees = self._watched.trees_of(source)
            faults = (tree.fault(source.settings.timeout) for tree in trees)
            fault = next(filter(None, faults), self._crashes.get(source.name))
            if fault or all(tree.passed_at for tree in trees):
                self._health.report(source.name, source.file_collector, fault)
            for watched in source.settings.watched:
                if parts := [tree for tree in trees if tree.watched == watched and tree.counts]:
                    roots[source.name, watched] = RootStatus(
                        sum(tree.counts[source.name] for tree in parts),
                        sum(len(tree.unreadable) for tree in parts),
                        {path: why for tree in parts for path, why in tree.unreadable.items()},
                    )
                elif not fault and (before := self._health.roots.get((source.name, watched))):
                    roots[source.name, watched] = before  # from before a reload
        self._health.roots = roots

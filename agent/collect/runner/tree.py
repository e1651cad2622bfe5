"""Follows the part of one watched path that lies on one mount."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from agent.collect.plugin.source import Source
from agent.collect.runner.outages import Log, Outages, has_active_job
from agent.collect.runner.writer import CommitError, Writer
from agent.model.observations import Batch
from agent.model.values import brief_duration
from agent.readers.files.content import is_within
from agent.readers.files.cursor import CURSOR_PREFIX
from agent.readers.files.discovery import Found, Root, Walker, root_of
from agent.readers.files.file_set import FileSet, read_rounds
from agent.readers.files.mounts import Mounts, MountThread
from agent.readers.files.watched_file import Committed
from agent.snapshot import Snapshot

log = logging.getLogger(__name__)

_LOGGED_UNREADABLE = 10
# Between a rotation and the new log there is no file, and only the cursor can find the old one.
_KEEP_CURSOR_SECONDS = 300.0


def committed_in(snapshot: Snapshot) -> Committed:
    jobs = {name: snapshot.known_jobs(name, time.time()) for name in snapshot.sources}
    return Committed(snapshot.cursors, jobs)


class WatchedTrees:
    """What all trees share. Watched paths may overlap, and a file's cursor has one writer."""

    def __init__(self, writer: Writer, mounts: Mounts) -> None:
        self.writer = writer
        self.mounts = mounts
        self.trees: list[Tree] = []

    def trees_of(self, source: Source) -> list["Tree"]:
        return [tree for tree in self.trees if source in tree.sources]

    def roots(self) -> list[str]:
        return [tree.path for tree in self.trees]

    def unclaimed(self, tree: "Tree", found: Found) -> Found:
        rivals = [t for t in self.trees if t is not tree and set(tree.sources) <= set(t.sources)]
        claimed = set().union(*(rival.files.among(found) for rival in rivals))
        if not claimed:
            return found
        files = {path: named for path, named in found.files.items() if path not in claimed}
        return replace(found, files=files, maybe_logs=found.maybe_logs - claimed)


class Tree:
    def __init__(
        self, trees: WatchedTrees, watched: str, sources: Sequence[Source], mount: Root | None
    ) -> None:
        self._watched = trees
        self._mount = mount
        self._walker: Walker | None = None
        self._busy_since: float | None = None
        self._fault: str | None = None
        self._outages = Outages()
        self._unseen: list[Log] = []  # files that have a cursor, and that the search did not find
        self._neighbours: list[Tree] = []  # as of then; one that ends leaves its logs to us
        self._missing_since: dict[Log, float] = {}
        self.watched = watched
        self.sources = sources
        self.path = mount.path if mount else os.path.abspath(os.path.expanduser(watched))
        self.files = FileSet(sources)
        self.found: Found | None = None
        self.unreadable: dict[str, str] = {}
        self.counts: dict[str, int] = {}  # files, by source
        self.search_seconds = 0.0
        self.passed_at: float | None = None  # everything written before this time has been read

    def fault(self, timeout: float) -> str | None:
        if self._busy_since is not None and time.monotonic() - self._busy_since > timeout:
            return f"{self.path} has not answered within {brief_duration(timeout)}"
        return self._fault

    async def look(self, *, rescan: bool) -> None:
        """Read what is new in the active files, or with `rescan` search and read the whole tree."""
        began, self._busy_since = time.time(), time.monotonic()
        try:
            if rescan:
                self._fault = await self._rescan()
                if self._fault is None:
                    self.passed_at = began
            elif self.files.any_active:
                await self._read(
                    await self._thread.run(partial(self.files.changed, active_only=True))
                )
        except OSError as error:
            self._fault = (
                f"cannot read {self.path}: {error.strerror}. "
                "Restore it, or take it out of the watched paths"
            )
            # A path that was never there must not hold up the others.
            if self.found is None and not has_active_job(
                self._logs_not_in(Found()), self._committed()
            ):
                self.passed_at = began
        except CommitError as error:
            self._fault = str(error)
        except Exception as error:
            fault = f"the collector crashed with {type(error).__name__}"
            if fault != self._fault:
                log.exception("following %s crashed", self.path)
            self._fault = fault
        finally:
            self._busy_since = None

    @property
    def _thread(self) -> MountThread:
        return self._watched.mounts.thread_for(self.path)

    def _committed(self) -> Committed:
        return committed_in(self._watched.writer.snapshot)

    async def _rescan(self) -> str | None:
        """Search and read. Give a fault if an active job's log could not be reached."""
        began = time.monotonic()
        root = self._mount or await self._thread.run(partial(root_of, self.watched))
        if self._walker is None or self._walker.root != root:  # a link may be pointed elsewhere
            self._walker, self.path = self.files.walker(root), root.path
        found = await self._thread.run(
            partial(self._walker.walk, self._watched.mounts.file_systems)
        )
        self.files.track(self._watched.unclaimed(self, found), self._committed())
        if self.found != found or self._unseen or self._neighbours != self._watched.trees:
            self._unseen, self._neighbours = self._logs_not_in(found), list(self._watched.trees)
        self.found = found
        paths = await self._thread.run(self.files.changed)
        self.search_seconds = time.monotonic() - began
        failures = await self._read(paths)
        unreadable = found.unreadable | failures
        for path in sorted(unreadable.keys() - self.unreadable.keys())[:_LOGGED_UNREADABLE]:
            log.warning("%s: %s", path, unreadable[path])
        self.unreadable = unreadable
        self.counts = {each.name: len(self.files.paths_of(each.name)) for each in self.sources}
        failed = [(source.name, path) for source in self.sources for path in failures]
        outage = await self._thread.run(partial(self._find_outage, [*failed, *self._unseen]))
        if outage is None:
            await self._forget_cursors(found)
        return outage

    def _find_outage(self, logs: list[Log]) -> str | None:
        of_root = self._outages.of_root(self.path, has_files=any(self.counts.values()))
        return self._outages.of_logs(logs, self.unreadable, self._committed()) or of_root

    async def _read(self, paths: list[str]) -> dict[str, str]:
        """Read and commit, round by round. Give the files that may not be read, and why."""
        failures: dict[str, str] = {}
        rounds = read_rounds(self.files, paths, self._watched.roots(), self._committed)
        while paths and (result := await self._thread.run(lambda: next(rounds, None))):
            for source, batch in result.batches.items():
                if batch:
                    await self._watched.writer.apply(source, batch)
            failures |= result.failures
            self._busy_since = time.monotonic()
        return failures

    def _logs_not_in(self, found: Found) -> list[Log]:
        """Give the files below this tree that have a cursor, and that no search has found."""
        logs = []
        mounts = [mount.path for mount in found.mounts]
        for source in self.sources:
            others = [tree for tree in self._watched.trees_of(source) if tree is not self]
            logs += [
                (source.name, path)
                for key in self._watched.writer.snapshot.cursors[source.name]
                if (path := key.removeprefix(CURSOR_PREFIX)) not in found
                and is_within(path, [self.path])
                and not is_within(path, mounts)
                and not any(path in tree.files for tree in others)
            ]
        return logs

    async def _forget_cursors(self, found: Found) -> None:
        """Drop the cursors of files that have been gone from this tree for a while."""
        now = time.monotonic()
        unsearched = [tree.path for tree in self._watched.trees if tree.found is None]
        hidden = [*found.unreadable, *unsearched]
        self._missing_since = {
            log: self._missing_since.get(log, now)
            for log in self._unseen
            if not is_within(log[1], hidden)
        }
        for source in self.sources:
            gone: dict[str, bytes | None] = {
                CURSOR_PREFIX + path: None
                for (name, path), since in self._missing_since.items()
                if name == source.name and now - since >= _KEEP_CURSOR_SECONDS
            }
            if gone:
                await self._watched.writer.apply(source.name, Batch(cursors=gone))

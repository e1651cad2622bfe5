"""One thread per mount for calls that may hang. Exit waits for none of them."""

import asyncio
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

import aiofiles

T = TypeVar("T")

_LOCAL_FILE_SYSTEMS = frozenset(
    {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
)


class MountThread:
    """Runs one call at a time, so a hung mount holds one thread however long it hangs."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._work, name=f"mount {name}", daemon=True).start()

    def _work(self) -> None:
        while True:
            self._calls.get()()

    async def run(self, call: Callable[[], T]) -> T:
        future: Future[T] = Future()

        def fulfil() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:  # noqa: BLE001 - raised again in the caller
                    future.set_exception(error)

        self._calls.put(fulfil)
        return await asyncio.wrap_future(future)


class Mounts:
    """Tells a path's mount from the kernel's table, without touching the path."""

    def __init__(self) -> None:
        self.file_systems: Mapping[str, str] = {"/": ""}  # by mount point
        self._threads: dict[str, MountThread] = {}

    async def refresh(self) -> None:
        try:
            async with aiofiles.open("/proc/self/mounts", errors="surrogateescape") as table:
                rows = [line.split() for line in (await table.read()).splitlines()]
        except OSError:
            return  # not Linux: everything shares one thread
        self.file_systems = {"/": ""} | {_unescape(row[1]): row[2] for row in rows}

    def _mount_of(self, path: str) -> str:
        while path not in self.file_systems:
            path = path.rpartition("/")[0] or "/"
        return path

    def thread_for(self, *paths: str) -> MountThread:
        """Work that spans mounts has a thread of its own, since either of them may hang."""
        mount = " and ".join(sorted(set(map(self._mount_of, paths)))) or "/"
        if mount not in self._threads:
            self._threads[mount] = MountThread(mount)
        return self._threads[mount]

    def is_local(self, path: str) -> bool:
        return self.file_systems[self._mount_of(path)] in _LOCAL_FILE_SYSTEMS


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)

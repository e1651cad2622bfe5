"""The event loop's handle on the engine, which lives on a thread of its own."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from agent.engine import Engine, Snapshot
from agent.model.observations import Batch
from agent.model.spans import Span
from agent.runner.health import Health
from agent.runner.rejections import RejectionLog
from agent.tracking.step import Pass

T = TypeVar("T")

_TICK_SECONDS = 0.5


class CommitError(Exception):
    """The state could not be written. Nothing changed, so the work can be done again."""


class Writer:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="engine")
        self._rejections = RejectionLog()
        self._engine: Engine
        self.ready = False
        self.spans_waiting = asyncio.Event()

    async def open(self, make_engine: Callable[[], Engine]) -> None:
        self._engine = await asyncio.wrap_future(self._thread.submit(make_engine))
        self.ready = True
        self.spans_waiting.set()

    async def close(self) -> None:
        self._rejections.flush()
        if self.ready:
            await asyncio.wrap_future(self._thread.submit(self._engine.close))
        self._thread.shutdown()

    @property
    def snapshot(self) -> Snapshot:
        return self._engine.snapshot

    async def apply(self, source: str, batch: Batch, completed: Pass | None = None) -> None:
        await self._call(
            lambda: self._engine.apply(source, batch, time.time(), completed=completed)
        )
        self._rejections.add(batch.rejections)
        if batch.observations or batch.cursors:
            self._health.report_part("state", None)

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self._call(lambda: self._engine.tick(time.time()))
            except CommitError:
                continue

    async def ping(self) -> None:
        """Return once the engine's thread has answered. This does not touch the disk."""
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    async def peek_spans(self, limit: int) -> dict[int, Span]:
        return await self._call(lambda: self._engine.peek_spans(limit))

    async def settle_spans(self, row_ids: Sequence[int], dropped: int) -> None:
        await self._call(lambda: self._engine.settle_spans(row_ids, dropped))

    async def _call(self, call: Callable[[], T]) -> T:
        try:
            result = await asyncio.wrap_future(self._thread.submit(call))
        except sqlite3.Error as error:
            fault = f"cannot write the state: {error}"
            self._health.report_part("state", fault)
            raise CommitError(fault) from error
        if self.snapshot.outbox.pending:
            self.spans_waiting.set()
        return result

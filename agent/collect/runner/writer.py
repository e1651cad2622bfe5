"""The event loop's handle on the engine, which lives on a thread of its own."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from agent.collect.plugin.source import Source
from agent.collect.runner.health import Health, RejectionLog
from agent.engine import Engine
from agent.model.forecast import Outlook
from agent.model.observations import Batch
from agent.model.spans import Span
from agent.snapshot import JobReader, Snapshot
from agent.store.notifications import Waiting
from agent.tracking.state import Policy
from agent.tracking.step import Pass

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 0.5
_RETRY_SAVE_SECONDS = 3.0  # after a failed write, before saving is tried again


class CommitError(Exception):
    """The state could not be written. Nothing changed, so the work can be done again."""


class Writer:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="engine")
        self._rejections = RejectionLog()
        self._engine: Engine
        self._failed_at = 0.0
        self.opened_at = time.time()
        self.ready = False
        self.spans_waiting = asyncio.Event()
        self._spans_settled = asyncio.Event()
        self._spans_settled.set()
        self._notifications_came = asyncio.Event()
        self._announced: object = None

    async def open(self, make_engine: Callable[[], Engine]) -> None:
        self._engine = await asyncio.wrap_future(self._thread.submit(make_engine))
        self.ready = True
        self._health.report_part("state", None)
        self.spans_waiting.set()

    async def reconfigure(
        self, sources: Sequence[Source], policy: Policy, outbox_capacity: int
    ) -> None:
        await self._call(
            lambda: self._engine.reconfigure(sources, policy, outbox_capacity, time.time())
        )
        self._spans_settled.set()  # the sender has been stopped

    async def close(self) -> None:
        self._rejections.flush()
        if self.ready:
            await asyncio.wrap_future(self._thread.submit(self._engine.close))
        self._thread.shutdown()

    @property
    def snapshot(self) -> Snapshot:
        return self._engine.snapshot

    async def apply(self, source: str, batch: Batch, completed: Pass | None = None) -> None:
        rejected = await self._call(
            lambda: self._engine.apply(source, batch, time.time(), completed=completed)
        )
        self._rejections.add([*batch.rejections, *rejected])

    async def set_forecasts(self, source: str, outlooks: Mapping[str, Outlook]) -> None:
        await self._call(lambda: self._engine.set_forecasts(source, outlooks))

    def reading(self) -> contextlib.AbstractContextManager[JobReader]:
        """Give a reader of the committed jobs. It may block, so use it on a thread of its own."""
        faults = self._health.collectors | self._health.unavailable
        return self._engine.reading(time.time(), faults)

    async def now(self) -> float:
        """Give the time for a report, first telling the engine if the clock was set back."""
        if time.time() < self._engine.latest_time:
            await self._call(lambda: self._engine.set_clock(time.time()))
        return time.time()

    async def keep_time(self) -> None:
        while True:
            failing = self._health.parts.get("state") or not self._engine.is_saved
            if failing and time.monotonic() - self._failed_at > _RETRY_SAVE_SECONDS:
                with contextlib.suppress(CommitError):
                    await self._call(self._engine.save)
                    self._health.report_part("state", None)
            await asyncio.sleep(_TICK_SECONDS)
            # Waking the engine's thread is most of an idle daemon's work, so it is woken only for
            # sources that have something due. The first always ticks, to tell the engine the time.
            for index, (source, state) in enumerate(self.snapshot.sources.items()):
                crashed = self._health.parts.get(f"{source}/tracking")
                if index == 0 or crashed or state.next_change_at <= time.time():
                    with self.guarding(source, "tracking", "tracking"):
                        await self._call(partial(self._tick, source))
            if self._engine.is_time_to_prune(time.time()):
                with contextlib.suppress(CommitError):
                    await self._call(lambda: self._engine.prune(time.time()))

    def _tick(self, source: str) -> None:
        self._engine.tick_source(source, time.time())

    @contextlib.contextmanager
    def guarding(self, source: str, part: str, activity: str) -> Iterator[None]:
        """Report a crash in one round of a source's background work, and let the next go on."""
        name = f"{source}/{part}"
        try:
            yield
        except CommitError:
            return  # the state's own fault says so
        except Exception as error:
            if not self._health.parts.get(name):
                log.exception("%s crashed", name)
            self._health.report_part(name, f"{activity} crashed with {type(error).__name__}")
        else:
            if self._health.parts.get(name):
                self._health.report_part(name, None)

    async def ping(self) -> None:
        """Return once the engine's thread has answered. This does not touch the disk."""
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    async def peek_spans(self, limit: int) -> dict[int, Span]:
        spans = await self._call(lambda: self._engine.peek_spans(limit))
        if spans:
            self._spans_settled.clear()
        return spans

    async def settle_spans(self, row_ids: Sequence[int], dropped: int) -> None:
        await self._call(lambda: self._engine.settle_spans(row_ids, dropped))
        self._spans_settled.set()

    async def spans_settled(self) -> None:
        """Return at a moment when no spans are on their way to the receiver."""
        while not self._spans_settled.is_set():
            await self._spans_settled.wait()

    def notifications_added(self, receiver: str) -> int:
        return self._engine.notifications_added[receiver]

    async def next_notification(self, receiver: str, added: int) -> None:
        """Return once more than `added` notifications have been queued for the receiver."""
        while self.notifications_added(receiver) == added:
            await self._notifications_came.wait()

    async def waiting_notifications(self, receiver: str) -> Waiting:
        return await self._call(lambda: self._engine.waiting_notifications(receiver, time.time()))

    async def settle_notifications(self, row_ids: Sequence[int]) -> None:
        await self._call(lambda: self._engine.settle_notifications(row_ids))

    async def _call(self, call: Callable[[], T]) -> T:
        try:
            result = await asyncio.wrap_future(self._thread.submit(call))
        except (sqlite3.Error, OSError) as error:
            self._failed_at = time.monotonic()
            fault = f"cannot write the state: {error}"
            self._health.report_part("state", fault)
            raise CommitError(fault) from error
        if self.snapshot.outbox.pending:
            self.spans_waiting.set()
        if self._engine.notifications_added is not self._announced:
            self._announced = self._engine.notifications_added
            self._notifications_came.set()
            self._notifications_came.clear()  # whoever was waiting has been woken
        return result

"""Delivers each receiver's waiting notifications. Each has a task and a thread of its own."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from agent.collect.plugin.polls import backoff
from agent.collect.runner.health import Health
from agent.collect.runner.writer import CommitError, Writer
from agent.model.events import JobEvent
from agent.model.values import counted
from exporters.notify.receivers import Receiver
from exporters.views.redaction import redacted, redacting
from exporters.views.words.messages import Message, digest_of, message_of

log = logging.getLogger(__name__)

_MOST_SEPARATE = 3  # more events than this make a digest
_LONGEST_GATHERING = 6  # times `gather_for`, so that a steady stream is not held for ever
# After a burst of this many messages they are spaced out, so a slow sweep also makes digests.
_BURST, _SPACING_SECONDS = 10, 120.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 120.0


@dataclass(slots=True)
class Sender:
    receiver: Receiver
    base_url: str | None
    hide_log_text: bool
    writer: Writer
    health: Health
    _spent_until: float = 0.0  # each message uses up `_SPACING_SECONDS` of the allowance

    async def keep_sending(self) -> None:
        name, failures = self.receiver.name, 0
        for result in ("sent", "expired"):
            self.health.count_notifications(result, 0)
        try:
            while True:
                seen = self.writer.notifications_added(self.receiver.key)
                try:
                    fault, more = await self._send_waiting()
                except CommitError:
                    fault, more = "its messages cannot be read from the state", True
                except Exception as error:  # noqa: BLE001 - a traceback could quote the URL
                    fault, more = f"sending crashed with {type(error).__name__}", True
                if fault or more:
                    self.health.report_part(name, fault)
                if fault:
                    failures += 1
                    await asyncio.sleep(
                        backoff(failures, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
                    )
                    continue
                failures = 0
                if not more:
                    await self.writer.next_notification(self.receiver.key, seen)
                await self._gather()
        finally:
            self.health.forget_part(name)

    async def _gather(self) -> None:
        key = self.receiver.key
        for _ in range(_LONGEST_GATHERING):
            seen = self.writer.notifications_added(key)
            await asyncio.sleep(self.receiver.gather_for)
            if self.writer.notifications_added(key) == seen:
                return

    async def _send_waiting(self) -> tuple[str | None, bool]:
        """Give the receiver's fault, and whether anything was sent."""
        await asyncio.sleep((1 - self._allowance()) * _SPACING_SECONDS)
        events, expired = await self.writer.waiting_notifications(self.receiver.key)
        if expired:
            await self.writer.settle_notifications(expired)
            self.health.count_notifications("expired", len(expired))
            log.warning("%s: %s expired", self.receiver.name, counted(len(expired), "event"))
        separate = [{row_id: event} for row_id, event in events.items()]
        # Messages beyond the allowance would each add two minutes to the next event's wait.
        affordable = len(events) <= min(_MOST_SEPARATE, max(1, self._allowance()))
        for batch in separate if affordable else [events]:
            message = await asyncio.to_thread(self._compose, list(batch.values()))
            if fault := await _unless_cancelled_twice(self._deliver(message, batch)):
                return fault, False
        return None, bool(events)

    def _allowance(self) -> float:
        """Give the number of messages that may go now. One more is earned every two minutes."""
        return _BURST - max(0.0, self._spent_until - time.monotonic()) / _SPACING_SECONDS

    def _compose(self, events: list[JobEvent]) -> Message:
        events = list(map(redacted, events)) if self.hide_log_text else events
        if len(events) > 1:
            return digest_of(events, self.base_url, self.receiver.longest_body)
        (event,) = events
        with self.writer.reading() as reader:
            shown = redacting(reader) if self.hide_log_text else reader
            return message_of(event, self.base_url, shown)

    async def _deliver(self, message: Message, batch: Mapping[int, JobEvent]) -> str | None:
        if fault := await send(self.receiver, message):
            return fault
        self._spent_until = max(self._spent_until, time.monotonic()) + _SPACING_SECONDS
        self.health.count_notifications("sent", len(batch))
        while True:  # on a full disk, sending it again would not help
            with contextlib.suppress(CommitError):
                await self.writer.settle_notifications(list(batch))
                return None
            await asyncio.sleep(_FIRST_RETRY_SECONDS)


async def send(receiver: Receiver, message: Message) -> str | None:
    """The thread is a daemon's, so a receiver that hangs does not hold up our exit."""
    future: Future[str | None] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(receiver.send(message))
        except Exception as error:  # noqa: BLE001 - its words could quote the URL
            future.set_result(f"Apprise crashed with {type(error).__name__}")

    threading.Thread(target=call, name="notify", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _unless_cancelled_twice(delivery: Coroutine[None, None, str | None]) -> str | None:
    """A stop or a reload asks again after a few seconds. Until then, finish and record it."""
    task = asyncio.create_task(delivery)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise

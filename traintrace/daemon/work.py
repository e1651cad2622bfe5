"""The daemon's background work. A reload stops it, and starts it again with the new settings."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from agent.collect.plugin.collectors import Reported
from agent.collect.runner.following import Follower
from agent.collect.runner.forecasting import keep_forecasting
from agent.collect.runner.health import Health
from agent.collect.runner.polling import keep_polling
from agent.collect.runner.suspects import keep_judging_nodes
from agent.collect.runner.writer import Writer
from agent.readers.files.mounts import Mounts
from exporters.notify.sender import Sender
from traintrace.daemon.loaded import Loaded

log = logging.getLogger(__name__)

_CANCEL_AGAIN_SECONDS = 3.0
_FINISH_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Work:
    name: str
    run: Callable[[], Coroutine[Any, Any, None]]
    # All that the work depends on. If given, it runs on through a reload that leaves this equal.
    settings: object = None
    # Returns once it can be cancelled with nothing done twice. A reload waits for this.
    finish: Callable[[], Awaitable[None]] | None = None


class Planner:
    """Says what work a configuration needs, and holds what must outlast a reload."""

    def __init__(self, writer: Writer, health: Health, own_url: str | None) -> None:
        self._own_url = own_url
        self._writer = writer
        self._health = health
        self._mounts = Mounts()
        self._reported: defaultdict[str, Reported] = defaultdict(dict)

    def work_for(self, loaded: Loaded) -> Iterator[Work]:
        writer, health = self._writer, self._health
        settings = loaded.config.settings
        hide = bool(settings.web.hide_log_text)
        if loaded.receiver:
            from exporters.otlp.sender import keep_sending  # protobuf and the SDK are slow to load

            send = partial(keep_sending, loaded.receiver, writer, health, hide_log_text=hide)
            yield Work("otlp", send, finish=writer.spans_settled)
        base_url = settings.external_url or self._own_url
        for receiver in loaded.audience.receivers:
            sender = Sender(receiver, base_url, hide, writer, health)
            yield Work(f"notify {receiver.key}", sender.keep_sending, (receiver, base_url, hide))
        yield Work("time", writer.keep_time)
        if watching := [source for source in loaded.sources if source.settings.watched]:
            follower = Follower(watching, writer, health, self._mounts)
            yield Work("files", follower.run, [(s.settings, s.file_collector) for s in watching])
        for source in loaded.sources:
            forecast = partial(keep_forecasting, source.name, writer)
            yield Work(f"{source.name}/forecasts", forecast, source.settings)
            judge = partial(keep_judging_nodes, source.name, writer)
            yield Work(f"{source.name}/suspect_nodes", judge)
            for schedule in source.schedules:
                name = f"{source.name}/{schedule.poller.name}"
                reported = self._reported[name]
                yield Work(name, partial(keep_polling, source, schedule, writer, health, reported))


class Workers:
    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group = group
        self._running: dict[str, tuple[Work, asyncio.Task[None]]] = {}

    def start(self, wanted: Iterable[Work]) -> None:
        """Start what is not running yet."""
        for work in wanted:
            if work.name not in self._running:
                self._running[work.name] = work, self._group.create_task(work.run())

    async def make_way_for(self, wanted: Iterable[Work]) -> None:
        """Stop all work but that which is wanted again with the same settings."""
        settings = {work.name: work.settings for work in wanted}
        outdated = [
            (work, task)
            for work, task in self._running.values()
            if work.settings is None or work.settings != settings.get(work.name)
        ]
        # The rest goes on while these finish.
        for work, task in outdated:
            if work.finish:
                try:
                    async with asyncio.timeout(_FINISH_SECONDS):
                        await work.finish()
                except TimeoutError:
                    log.warning("%s did not finish in time, and is interrupted", work.name)
                task.cancel()
        await cancel_all([task for _, task in outdated])
        for work, _ in outdated:
            del self._running[work.name]

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [task for _, task in self._running.values()]


async def cancel_all(tasks: Sequence[asyncio.Task[None]]) -> None:
    """Clean-up in a library can lose a cancellation or wait on a child for ever, so repeat it."""
    while unfinished := [task for task in tasks if not task.done()]:
        for task in unfinished:
            task.cancel()
        await asyncio.wait(unfinished, timeout=_CANCEL_AGAIN_SECONDS)

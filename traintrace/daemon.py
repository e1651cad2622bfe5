"""Wires the collectors, the engine and the exporters together, and runs them until told to stop."""

import asyncio
import logging
import os
import signal
import sqlite3
import sys
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from agent.engine import Engine
from agent.runner.following import Follower
from agent.runner.health import Health
from agent.runner.polling import keep_polling
from agent.runner.writer import Writer
from agent.store import database
from agent.store.database import StateError
from agent.store.store import Store
from exporters.otlp.sender import keep_sending
from exporters.otlp.settings import Receiver, find_receiver
from exporters.prometheus.scrape import Scraper
from exporters.web.app import make_app
from traintrace.config import Config
from traintrace.supervision import Supervisor

log = logging.getLogger(__name__)


class StartError(Exception):
    """The daemon cannot start. The message is one line that says why."""


def run_daemon(config: Config) -> None:
    receiver = find_receiver(config.settings.otlp, os.environ)
    # Reading threads are busy for seconds on end, and a scrape must not queue behind them.
    sys.setswitchinterval(0.001)
    try:
        with database.lock(config.state_dir):
            asyncio.run(_serve(config, receiver))
    except StateError as error:
        raise StartError(str(error)) from error


async def _serve(config: Config, receiver: Receiver | None) -> None:
    supervisor = Supervisor(os.environ)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    health = Health()
    writer = Writer(health)
    app = make_app(writer, health, Scraper(config.settings.limits.max_series))
    server = web.AppRunner(app, access_log=None, shutdown_timeout=2.0)
    await server.setup()
    try:
        await _listen(server, config)
        await writer.open(partial(_open_engine, config, tracing=receiver is not None))
        await supervisor.ready(health)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in _work(config, receiver, writer, health)]
            tasks.append(group.create_task(supervisor.keep_informed(writer, health)))
            await stop.wait()
            log.info("stopping")
            for task in tasks:
                task.cancel()
            await supervisor.stopping()
    finally:
        await server.cleanup()
        await writer.close()


async def _listen(server: web.AppRunner, config: Config) -> None:
    try:
        await web.TCPSite(server, config.host, config.port).start()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartError(f"cannot listen on {config.host}:{config.port}: {cause}") from error
    host, port = server.addresses[0][:2]
    log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def _open_engine(config: Config, *, tracing: bool) -> Engine:
    path = config.state_dir / database.STATE_FILE
    try:
        store = Store(database.connect(path), config.settings.otlp.max_pending_spans)
        return Engine(store, config.sources, config.policy(tracing=tracing), time.time())
    except (sqlite3.Error, msgspec.DecodeError, OSError) as error:
        raise StateError(f"cannot open {path}: {error}") from error


def _work(
    config: Config, receiver: Receiver | None, writer: Writer, health: Health
) -> list[Coroutine[Any, Any, None]]:
    work = [writer.keep_time(), Follower(config.sources, writer, health).run()]
    for source in config.sources:
        work += (keep_polling(source, schedule, writer, health) for schedule in source.schedules)
    if receiver:
        work.append(keep_sending(receiver, writer, health))
    return work

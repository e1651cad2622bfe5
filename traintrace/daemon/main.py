"""Wires the collectors, the engine and the exporters together, and runs them until told to stop."""

import asyncio
import contextlib
import logging
import os
import signal
import sqlite3
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from agent.collect.runner.health import ConfigStatus, Health
from agent.collect.runner.writer import CommitError, Writer
from agent.engine import Engine
from agent.readers.command import keep_reaping
from agent.store import database
from agent.store.database import StateError
from agent.store.store import Store
from traintrace.config import Config
from traintrace.daemon import state_folder
from traintrace.daemon.listening import StartError
from traintrace.daemon.loaded import Loaded, load_files
from traintrace.daemon.reloading import Reloader
from traintrace.daemon.serving import Serving
from traintrace.daemon.supervision import Supervisor
from traintrace.daemon.work import Planner, Workers, cancel_all
from traintrace.hangups import defer_hangups, handling_hangups

log = logging.getLogger(__name__)

_OPEN_RETRY_SECONDS = 1.0


def run_daemon(config: Config, read_config: Callable[[], Config]) -> None:
    """Start with `config`, and call `read_config` for each reload."""
    defer_hangups()
    loaded = load_files(config)
    # Reading threads are busy for seconds on end, and a scrape must not queue behind them.
    # Each read restarts a waiting thread's timer, so this must be well under one chunk's parsing.
    sys.setswitchinterval(0.0002)
    try:
        with state_folder.holding(config.state_dir, is_default=config.default_state_dir) as folder:
            asyncio.run(_serve(loaded, folder, read_config))
    except StateError as error:
        raise StartError(str(error)) from error


async def _serve(loaded: Loaded, folder: Path, read_config: Callable[[], Config]) -> None:
    supervisor, loop = Supervisor(os.environ), asyncio.get_running_loop()
    stop, reload = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    health = Health()
    health.config = ConfigStatus(time.time())
    writer = Writer(health)
    serving = Serving(loaded, writer, health)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(handling_hangups(partial(loop.call_soon_threadsafe, reload.set)))
        stack.push_async_callback(writer.close)
        await serving.open(stack)
        while not writer.ready:
            try:
                await writer.open(partial(_open_engine, loaded, folder / database.STATE_FILE))
            except CommitError as error:
                health.report_part("state", str(error))
                await asyncio.sleep(_OPEN_RETRY_SECONDS)
                if stop.is_set():
                    return
        await supervisor.ready(health)
        async with asyncio.TaskGroup() as group:
            planner, workers = Planner(writer, health, serving.url), Workers(group)
            workers.start(planner.work_for(loaded))
            reloader = Reloader(read_config, loaded, writer, health, serving, planner, workers)
            tasks = [
                group.create_task(reloader.keep_reloading(reload, supervisor)),
                group.create_task(supervisor.keep_informed(writer, health)),
                group.create_task(keep_reaping()),
            ]
            await stop.wait()
            log.info("stopping")
            await cancel_all(tasks)
            await supervisor.stopping()
            await cancel_all(workers.tasks)


def _open_engine(loaded: Loaded, path: Path) -> Engine:
    capacity = loaded.config.settings.otlp.max_pending_spans
    sources, policy = loaded.sources, loaded.policy
    try:
        while True:
            with contextlib.ExitStack() as unless_opened:
                store = Store(database.connect(path), capacity, path=path)
                unless_opened.callback(store.close)
                try:
                    engine = Engine(store, sources, policy, time.time(), doubt_leaps=True)
                except sqlite3.Error as error:
                    if not database.is_damage(error):
                        raise
                    store.set_aside(error)
                else:
                    unless_opened.pop_all()
                    return engine
    except (sqlite3.Error, OSError) as error:
        if database.is_write_failure(error):
            raise CommitError(f"cannot write the state: {error}") from error
        raise StateError(f"cannot open {path}: {error}") from error

"""Answers with no daemon: the daemon's engine and views, in memory, fed by one look."""

import asyncio
import math
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote

from agent.collect.plugin.collectors import JOBS_COLLECTOR, PollError
from agent.collect.plugin.settings import SettingsError
from agent.collect.plugin.source import Question, Schedule, Source
from agent.collect.runner.health import Health
from agent.collect.runner.polling import context_of, poll_once
from agent.engine import Engine
from agent.model.observations import Batch
from agent.sources import platform_named
from agent.store import database
from agent.store.store import Store
from agent.tracking.state import Policy
from agent.tracking.step import Pass
from exporters.views import schema
from exporters.views.api import Views
from exporters.views.links import GrafanaSettings
from exporters.views.query import Query, QueryError
from exporters.views.search import find_runs
from traintrace.ask import AskError

# The pause between polls is a share of the time waited so far. So a short job's end is seen soon,
# and a long job costs the scheduler one call a minute.
_PAUSE_SHARE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0, 60.0
_JOBS_AT_ONCE = 100
_TAIL_BYTES = 16 * 2**20
_POLICY = Policy(keep_history=math.inf, keep_ledger=math.inf, quotes_private_text=True)


class Alone:
    """Stands in for a daemon. It reads its sources again when it is asked after a pause."""

    def __init__(self, sources: Sequence[Source], paths: Sequence[str] = ()) -> None:
        self._sources, self._health = sources, Health()
        self.user = ""  # whose jobs a listing has, if the platform gave everyone's
        store = Store(database.connect(None), outbox_capacity=1)
        self._engine = Engine(store, sources, _POLICY, time.time())
        self.only_lists = False  # so only the output of the jobs that are shown is read
        self._began = self._read_at = time.monotonic()
        self._files = None
        if paths:
            from traintrace.ask.files import Files

            self._files = Files(self._engine, sources, paths)

    def page_url(self, page: str) -> None:
        return None

    @property
    def fault(self) -> str | None:
        """Say why the jobs could not be listed, if they could not."""
        faults = self._health.collectors.items()
        return next((why for (_, name), why in faults if why and name == JOBS_COLLECTOR), None)

    def read_files(self) -> str | None:
        """Read what is new in the paths, and give the id of the latest job, if there is one."""
        if self._files:
            self._files.read()
        with self._engine.reading(time.time()) as reader:
            return next((job.job_id for job in reader.page(Query(), 0, 1)[0]), None)

    async def poll(self) -> None:
        for source in self._sources:
            for schedule in source.schedules:
                await self._poll(source, schedule)
            if source.settings.watched:  # after the polls, so that an ending is counted at once
                completed = Pass(source.file_collector, time.time())
                self._engine.apply(source.name, Batch(), time.time(), completed=completed)
        self._read_at = time.monotonic()

    async def _poll(self, source: Source, schedule: Schedule) -> None:
        engine, poller, now = self._engine, schedule.poller, time.time()
        try:
            if poller.on_request and not self.only_lists:
                await self._look_closer(source, Query(limit=2**31))
            batch = await poll_once(source, schedule, context_of(engine.snapshot, source.name, now))
        except PollError as error:
            self._health.report(source.name, poller.name, str(error))
        else:
            engine.apply(source.name, batch, time.time(), completed=Pass(poller.name, now))
            self._health.report(source.name, poller.name, None)

    async def _look_closer(self, source: Source, query: Query) -> None:
        """Read the output of a listing's jobs that have ended, in as many requests as it takes."""
        engine = self._engine
        for request in filter(None, (poller.on_request for poller in source.pollers)):
            while True:
                with engine.reading(time.time()) as reader:
                    jobs, _ = reader.page(query, query.offset, query.limit)
                context = context_of(engine.snapshot, source.name, time.time())
                batches = [
                    await request(context, jobs[first : first + _JOBS_AT_ONCE])
                    for first in range(0, len(jobs), _JOBS_AT_ONCE)
                ]
                for batch in batches:
                    engine.apply(source.name, batch, time.time())
                if not any(batch.observations for batch in batches):
                    break

    async def get(
        self, shape: type[schema.Document], path: str, /, **query: str | int
    ) -> schema.Document:
        pause = _PAUSE_SHARE * (self._read_at - self._began)
        if time.monotonic() - self._read_at > min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE):
            self.read_files()
            await self.poll()
        parameters = {key: str(value) for key, value in query.items()}
        parameters |= {"user": self.user} if self.user and path == "jobs" else {}
        try:
            document = await self._document(path, parameters)
        except QueryError as error:
            raise SettingsError(str(error)) from error
        except PollError as error:
            raise AskError(str(error)) from error
        if document is None:
            raise AskError("the job is no longer known")
        return schema.decode(schema.encode(document), shape)

    async def _document(self, path: str, parameters: dict[str, str]) -> object:
        for source in self._sources:
            if self.only_lists:
                listed = Query.parse(parameters)
                if listed.cause:  # which any job's output may turn out to give
                    listed = replace(listed, cause="", offset=0, limit=2**31)
                await self._look_closer(source, listed)
            self._engine.tick_source(source.name, time.time())
        with self._engine.reading(time.time(), self._health.collectors) as reader:
            return _route(Views(reader, self._health, GrafanaSettings()), path, parameters)


def _route(views: Views, path: str, query: dict[str, str]) -> object:
    match list(map(unquote, path.split("/"))):
        case ["jobs"]:
            return views.jobs(Query.parse(query))
        case ["jobs", source, job_id]:
            return views.job(source, job_id)
        case ["runs"]:
            return find_runs(views.reader, query)
        case ["runs", source, run_id]:
            return views.run(source, run_id)
        case ["run-status"]:
            return views.run_status(query)
    raise AskError(f"only a daemon can answer /api/v1/{path}")


async def look(question: Question, source: str | None) -> tuple[Alone, str] | None:
    """Find what can answer, and the name by which it knows the job. Raises `AskError`."""
    name = question.name
    ways = [_ask_slurm, _read_path, _ask_csctl]
    if os.path.isdir(name) and os.sep in name:  # noqa: ASYNC240 - a bare word is first a job's name
        ways = [_read_path]
    fault = None
    for way in ways:
        try:
            if found := await way(question, source):
                return found
        except (PollError, TimeoutError) as error:
            fault = fault or AskError(str(error) or "Slurm gave no answer in time")
    if fault:
        raise fault
    return None


async def _ask_slurm(question: Question, source: str | None) -> tuple[Alone, str] | None:
    if source not in (None, "slurm") or not shutil.which("squeue"):
        return None
    platform = platform_named("slurm")
    async with asyncio.timeout(platform.settings_type().timeout):
        found = await platform.look_up(question) if platform.look_up else None
    if found is None:
        return None
    pollers = found.pollers
    alone = Alone([Source(replace(platform, make_pollers=lambda _: pollers), found.settings)])
    alone.only_lists = question.lists
    await alone.poll()
    return alone, found.name


def _cerebras_and_files(paths: Sequence[str]) -> list[Source]:
    """Give the sources of `run --watch PATH --csctl csctl`, which poll for nothing but jobs."""
    from msgspec import structs

    from traintrace.config import Flags, load_config, open_source

    flags = Flags(watch=paths, csctl="csctl" if shutil.which("csctl") else None)
    sources = []
    for settings in load_config(None, flags).source_settings:
        tail = {"tail_bytes": _TAIL_BYTES} if hasattr(settings, "tail_bytes") else {}
        source = open_source(structs.replace(settings, **tail))
        source.schedules = tuple(s for s in source.schedules if s.poller.name == JOBS_COLLECTOR)
        sources.append(source)
    return sources


async def _read_path(question: Question, source: str | None) -> tuple[Alone, str] | None:
    path = question.name
    if not os.path.exists(path):  # noqa: ASYNC240
        return None
    from traintrace.ask.files import with_other_stream

    paths = with_other_stream(path)
    alone = Alone(_cerebras_and_files(paths), paths)
    if not (latest := alone.read_files()):
        return None
    await alone.poll()
    real = os.path.realpath(path)  # noqa: ASYNC240
    found = await alone.get(schema.Matches, "runs", name=real, folder=real)
    return alone, path if found.matches and os.path.isdir(path) else latest  # noqa: ASYNC240


async def _ask_csctl(question: Question, source: str | None) -> tuple[Alone, str] | None:
    if source not in (None, "cerebras") or not shutil.which("csctl"):
        return None
    alone = Alone(_cerebras_and_files(()))
    await alone.poll()
    if alone.fault:
        raise PollError(alone.fault)
    alone.user = question.user
    return alone, question.name

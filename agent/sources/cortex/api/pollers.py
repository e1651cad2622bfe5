"""Polls a Cortex Training schema for its jobs, capacity and checkpoints."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator

from msgspec.structs import replace

from agent.collect.plugin.collectors import (
    JOBS_COLLECTOR,
    FormatError,
    PollContext,
    Poller,
    PollError,
    UnexpectedReplyError,
)
from agent.collect.plugin.polls import JobLister, dropouts, reporting_once
from agent.collect.plugin.readings import stated
from agent.model import values
from agent.model.inventory import Inventory
from agent.model.job import Job
from agent.model.observations import Batch, Checkpoint, JobFacts, JobMissing, ReadBack
from agent.model.states import Origin, State
from agent.readers.http import tls_context
from agent.sources.cortex.api.client import (
    BACKEND_REFUSED,
    NO_SUCH_JOB,
    Api,
    ApiError,
    Fields,
    Service,
    Visitor,
)
from agent.sources.cortex.api.connection import Credentials
from agent.sources.cortex.api.downloads import make_download_poller
from agent.sources.cortex.api.replies import read_jobs, read_pool, rows_of
from agent.sources.cortex.api.tail import TailPoll
from agent.sources.cortex.mappings import HARDWARE
from agent.sources.cortex.settings import CortexSettings

# In life order, so that a job that moves on between two requests is in the later reply.
# `pending` also lists `placing`.
_ACTIVE_STATUSES = ("pending", "initializing", "running")
_SLOW_INTERVAL_SECONDS = 60.0

log = logging.getLogger(__name__)

_RECENT_END_SECONDS = 3600.0
_REFUSAL_HOLDS_SECONDS = 3600.0  # then ask again, since the right may have been granted


def make_pollers(settings: CortexSettings) -> list[Poller]:
    if not settings.polls:
        return []
    credentials = Credentials(settings.config_file, os.environ, settings.connection)
    service = Service(credentials, tls_context("ca_file", ca_file=settings.ca_file))

    listing = JobLister(settings.full_listing_interval)

    async def poll_jobs(context: PollContext) -> Batch:
        async with service.open(settings.timeout_of(JOBS_COLLECTOR) * 0.75) as api:
            return await listing.poll(context, _JobQueries(api, context))

    def visitor(name: str) -> Visitor:
        return Visitor(service, name, settings.timeout_of(name))

    slowly = max(settings.interval, _SLOW_INTERVAL_SECONDS)
    pollers = [
        Poller(JOBS_COLLECTOR, reporting_once(poll_jobs)),
        Poller("capacity", CapacityPoll(service, settings.timeout_of("capacity")), interval=slowly),
        Poller("checkpoints", CheckpointsPoll(visitor("checkpoints")), interval=slowly),
        Poller("tail", TailPoll(visitor("tail"), settings.stuck_after), before_counting=True),
    ]
    if download := settings.download:
        pollers.append(make_download_poller(download, settings.config_file, settings.connection))
    return pollers


class _JobQueries:
    def __init__(self, api: Api, context: PollContext) -> None:
        self._api = api
        self._context = context

    async def list_active(self) -> Batch:
        rows = [row for status in _ACTIVE_STATUSES for row in rows_of(await self._api.jobs(status))]
        return await self._read(rows)

    async def look_up(self, job_id: str) -> Batch:
        try:
            return await self._ask_for(job_id)
        except ApiError:
            return Batch()

    async def list_all(self) -> Batch:
        context, rows = self._context, rows_of(await self._api.jobs())
        batch = await self._read(row for row in rows if not context.is_closed(_id_of(row) or ""))
        batch.read_back = ReadBack(None, context.now)  # the list is the schema's whole history
        for job in dropouts(context, batch):
            if job.confirmed:
                batch.extend(await self._ask_for(job.job_id))
            else:  # old downloads can name any number of jobs
                batch.observations.append(JobMissing(job.job_id, context.now))
        return batch

    async def _ask_for(self, job_id: str) -> Batch:
        try:
            row = await self._api.job(job_id)
        except ApiError as error:
            if error.code != NO_SUCH_JOB:
                raise
            return Batch([JobMissing(job_id, self._context.now)])
        if _id_of(row) is None:
            raise FormatError("it is not a job")
        return await self._read([row])

    async def _read(self, rows: Iterable[object]) -> Batch:
        batch = await asyncio.to_thread(read_jobs, rows, self._context.jobs, self._context.now)
        batch.rejections = [replace(fault, where="the job list") for fault in batch.rejections]
        return batch


def _id_of(row: object) -> str | None:
    return values.text(values.mapping(row).get("job_id"))


class CapacityPoll:
    def __init__(self, service: Service, timeout: float) -> None:
        self._service = service
        self._timeout = timeout

    async def __call__(self, context: PollContext) -> Batch:
        pools, refusals = [], []
        async with self._service.open(self._timeout / len(HARDWARE)) as api:
            for hardware in HARDWARE:
                try:
                    pools.append(read_pool(hardware, await api.capacity(hardware)))
                except ApiError as error:
                    if error.code != BACKEND_REFUSED:
                        raise
                    refusals.append(error)  # the account lacks this type
        if not pools:
            raise refusals[0]
        return Batch(inventories=[Inventory(pools=tuple(pools))])


def read_checkpoints(job_id: str, reply: Fields) -> Iterator[Checkpoint]:
    if reply and "checkpoints" not in reply:
        raise UnexpectedReplyError("it is not a list of checkpoints")
    for row in map(values.mapping, values.sequence(reply.get("checkpoints"))):
        checkpoint_id = values.text(row.get("checkpoint_id"))
        at = values.instant(row.get("created_at"))
        if checkpoint_id and at:
            yield Checkpoint(
                job_id,
                checkpoint_id,
                at,
                values.integer(row.get("global_steps")),
                values.loss(row.get("avg_loss")),
                values.text(row.get("checkpoint_type"), 32),
            )


def read_experiment_run(job_id: str, reply: Fields, now: float) -> JobFacts:
    name = values.text(reply.get("experiment_run_name"))
    details = stated(experiment=values.text(reply.get("experiment_name")), experiment_run=name)
    return JobFacts(job_id, Origin.API, now, name=name, details=details)


class CheckpointsPoll:
    def __init__(self, visitor: Visitor) -> None:
        self._visitor = visitor
        # Requests that are not repeated until this time, or until the job's state changes.
        self._not_until: dict[tuple[str, str, State], float] = {}

    async def __call__(self, context: PollContext) -> Batch:
        batch, now = Batch(), context.now
        self._not_until = {key: until for key, until in self._not_until.items() if until > now}
        questions = {
            job_id: asked
            for job_id, job in context.jobs.items()
            if (asked := self._questions(job, now))
        }

        async def visit(api: Api, job_id: str) -> None:
            job = context.jobs[job_id]
            if "checkpoints" in questions[job_id]:
                reply = await self._ask(api.checkpoints, "checkpoints", job, now)
                batch.observations += read_checkpoints(job_id, reply)
                if job.final:
                    self._postpone("checkpoints", job, now)
            if "run" in questions[job_id]:
                if reply := await self._ask(api.experiment_run, "run", job, now):
                    batch.observations.append(read_experiment_run(job_id, reply, now))
                self._postpone("run", job, now)

        try:
            await self._visitor.visit(questions, visit, context.now)
        except PollError:
            if not batch:  # keep what was read, since those requests are not repeated
                raise
        return batch

    def _questions(self, job: Job, now: float) -> list[str]:
        # A job's last checkpoint is often saved moments before it ends.
        just_ended = job.final and (job.ended_at or 0.0) > now - _RECENT_END_SECONDS
        if not job.confirmed or not (job.active or just_ended):
            return []
        wanted = {
            "checkpoints": job.state not in (State.PENDING, State.PREPARING),
            "run": job.facts.name is None,
        }
        return [
            question
            for question, needed in wanted.items()
            if needed and (question, job.job_id, job.state) not in self._not_until
        ]

    async def _ask(
        self, request: Callable[[str], Awaitable[Fields]], question: str, job: Job, now: float
    ) -> Fields:
        try:
            return await request(job.job_id)
        except ApiError as error:
            # Here the backend's refusal may be a passing fault.
            if not error.permanent or error.code == BACKEND_REFUSED:
                raise
            log.info("job %s: no %s to be had: %s", job.job_id, question, error)
            self._postpone(question, job, now)
            return {}

    def _postpone(self, question: str, job: Job, now: float) -> None:
        self._not_until[question, job.job_id, job.state] = now + _REFUSAL_HOLDS_SECONDS

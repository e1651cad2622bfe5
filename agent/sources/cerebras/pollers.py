"""Polls a Cerebras cluster."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import replace

from agent.model.observations import Batch, JobFacts, JobMissing
from agent.seam.collectors import JOBS_COLLECTOR, FormatError, PollContext, Poller, PollError
from agent.sources.cerebras.csctl import Csctl
from agent.sources.cerebras.jobs import parse_jobs
from agent.sources.cerebras.settings import CerebrasSettings

# Past this many, one full listing costs the cluster less than asking for each job.
_MAX_LOOK_UPS = 10
# The default of 5000, sorted by priority, could hide the newest jobs.
_NO_LIMIT = ("--max-jobs", "0")
# Ids come from other users' files, and must not pass for a flag.
_JOB_ID = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)


def make_pollers(settings: CerebrasSettings) -> list[Poller]:
    if not settings.csctl:
        return []
    jobs = JobsPoll(Csctl(settings.csctl), settings.full_listing_interval)
    return [Poller(JOBS_COLLECTOR, jobs)]


class JobsPoll:
    """Lists the active jobs, and looks up those that have dropped out of the list."""

    def __init__(self, csctl: Csctl, full_listing_interval: float) -> None:
        self._csctl = csctl
        self._full_listing_interval = full_listing_interval
        self._listed_all_at: float | None = None

    async def __call__(self, context: PollContext) -> Batch:
        last = self._listed_all_at
        if last is None or abs(context.now - last) >= self._full_listing_interval:
            return await self._list_all(context)
        batch = await self._get(context, "jobs", optional=[_NO_LIMIT])
        dropped = _unaccounted(context, batch)
        if len(dropped) > _MAX_LOOK_UPS or not all(map(_JOB_ID.fullmatch, dropped)):
            return await self._list_all(context)
        try:
            for job_id in dropped:
                batch.extend(await self._get(context, "job", job_id))
        except PollError:
            # The wording of "no such job" is not documented, so let a listing decide.
            return await self._list_all(context)
        return await self._list_all(context) if _unaccounted(context, batch) else batch

    async def _list_all(self, context: PollContext) -> Batch:
        batch = await self._get(context, "jobs", "--all-states", optional=[_NO_LIMIT])
        missing = [JobMissing(job_id, context.now) for job_id in _unaccounted(context, batch)]
        done = {job_id for job_id, job in context.jobs.items() if job.confirmed and job.sealed}
        news = [seen for seen in batch.observations if seen.job_id not in done]
        self._listed_all_at = context.now
        return replace(batch, observations=[*news, *missing])

    async def _get(
        self, context: PollContext, *arguments: str, optional: Iterable[tuple[str, ...]] = ()
    ) -> Batch:
        name = f"csctl get {arguments[0]}"
        data = await self._csctl.read("get", *arguments, "--output", "json", optional=[*optional])
        try:
            batch = await asyncio.to_thread(parse_jobs, data, context.jobs, context.now)
        except FormatError as error:
            raise PollError(f"`{name}` printed something unexpected: {error}") from error
        return replace(batch, rejections=[replace(r, where=name) for r in batch.rejections])


def _unaccounted(context: PollContext, batch: Batch) -> list[str]:
    """Give the known jobs that the batch leaves out, and whose end the cluster has not told."""
    listed = {seen.job_id for seen in batch.observations if isinstance(seen, JobFacts)}
    return [
        job_id
        for job_id, job in context.jobs.items()
        if job_id not in listed and not job.missing and not (job.confirmed and job.final)
    ]

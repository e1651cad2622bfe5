"""Reads the jobs' GPU use from the site's own Prometheus, in one query a poll."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from msgspec import DecodeError, Struct, json

from agent.collect.plugin.collectors import (
    MEND_SETTING,
    PollContext,
    PollError,
    UnexpectedReplyError,
)
from agent.collect.plugin.readings import idleness_of
from agent.collect.plugin.settings import SettingsError
from agent.model import values
from agent.model.idleness import LONGEST_GAP_SECONDS
from agent.model.job import Job
from agent.model.observations import Batch, Observation, Usage
from agent.model.states import State
from agent.readers import http
from agent.readers.secret_files import read_secret
from agent.sources.slurm.identity import slurm_id_of
from agent.sources.slurm.settings import GpuMetrics, SlurmSettings

COLLECTOR = "usage"
RAW_ID = "raw_id"  # a hint: $SLURM_JOB_ID, which differs from our id for an array's task

_LOOK_BACK_SECONDS = 7200.0  # at a start, and after an outage
_LONGEST_STEP_SECONDS = 30.0  # dcgm-exporter's default time between two readings

_Points = dict[float, dict[str, float]]  # by time and host: the mean use of the job's GPUs there


class _Series(Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]]


class _Matrix(Struct):
    result: list[_Series] = []


class _Answer(Struct):
    status: str
    data: _Matrix | None = None
    error: str = ""


class GpuUse:
    def __init__(self, settings: SlurmSettings, metrics: GpuMetrics) -> None:
        self._metrics, self._limit = metrics, settings.stuck_after.unused
        self._timeout = settings.timeout_of(COLLECTOR)
        self._url = http.parse_url(metrics.url, "gpu_metrics.url") / "api/v1/query"
        self._tls = http.tls_context("gpu_metrics.ca_file", ca_file=metrics.ca_file)
        self._read_at = -math.inf

    async def poll(self, context: PollContext) -> Batch:
        # Each window overlaps the last, so a batch that could not be committed leaves no gap.
        window = min(2 * abs(context.now - self._read_at) + 2, _LOOK_BACK_SECONDS)
        step = min(max(window / 8, 1), _LONGEST_STEP_SECONDS)
        by = f"{self._metrics.job_label}, Hostname, instance"
        query = f"avg by ({by}) ({self._metrics.query}\n)[{window:.0f}s:{step:.0f}s]"
        async with http.new_session() as session:
            reply = await http.fetch(
                session,
                "GET",
                self._url.with_query(query=query, time=f"{context.now:.3f}"),
                headers=await asyncio.to_thread(self._headers),
                tls=self._tls,
                seconds=self._timeout,
            )
        batch = await asyncio.to_thread(self._read, reply, context)
        if any(job.state is State.RUNNING for job in context.jobs.values()):
            self._read_at = context.now
        return batch

    def _headers(self) -> dict[str, str]:
        if self._metrics.token_file is None:
            return {}
        try:
            token = read_secret(self._metrics.token_file, "gpu_metrics.token_file")
        except SettingsError as error:
            raise PollError(str(error), fix=MEND_SETTING) from error
        return {"Authorization": f"Bearer {token.decode(errors='replace').strip()}"}

    def _read(self, reply: http.Reply, context: PollContext) -> Batch:
        points: defaultdict[str, _Points] = defaultdict(lambda: defaultdict(dict))
        for series in _series_in(reply):
            labels = series.metric
            of_job = points[labels.get(self._metrics.job_label, "")]
            host = labels.get("Hostname") or labels.get("instance", "")
            for at, written in series.values:
                # DCGM gives a huge number for a reading that it could not take.
                if (percent := values.number(written)) is not None and 0 <= percent <= 100:
                    of_job[at][host] = max(percent / 100, of_job[at].get(host, 0.0))
        running = [job for job in context.jobs.values() if job.state is State.RUNNING]
        batch = Batch()
        for job in running:
            names = slurm_id_of(job.job_id), str(job.facts.hints.get(RAW_ID))
            own = next((points[name] for name in names if name in points), {})
            batch.observations += self._observe(job, own, context.now)
        # A mistake in the set-up would otherwise look like a cluster with no unused GPUs.
        settled_at = context.now - LONGEST_GAP_SECONDS
        expected = [j for j in running if j.facts.accelerators and (j.started_at or 0) < settled_at]
        if expected and not any(points) and not any(job.journal.idleness for job in running):
            raise PollError(
                f"Prometheus has no GPU use with the label {self._metrics.job_label}",
                fix="Give dcgm-exporter --hpc-job-mapping-dir, or check `gpu_metrics`.",
            )
        return batch

    def _observe(self, job: Job, points: _Points, now: float) -> Iterator[Observation]:
        tally = known = idleness_of(job)
        usage = None
        for at in sorted(at for at in points if at > max(known.at, known.running_since)):
            hosts = points[at]
            # GPUs that nobody measured may be at work. A query that hides the hosts covers all.
            if any(hosts.values()) or "" in hosts or len(hosts) >= (job.facts.nodes or 1):
                tally = tally.measured(at, max(hosts.values()), self._limit)
                usage = Usage(job.job_id, "", at, accelerator_ratio=fmean(hosts.values()))
        if usage:
            yield usage
        if (tally := tally if usage else tally.unmeasured(now, self._limit)) is not known:
            yield tally


def _series_in(reply: http.Reply) -> list[_Series]:
    try:
        answer = json.decode(reply.body, type=_Answer)
    except DecodeError as error:
        if reply.status == 200:
            raise UnexpectedReplyError("it is not an answer of Prometheus") from error
        fault = f"Prometheus answered {reply.status}"
        raise PollError(fault, fix="Check `gpu_metrics`.", retry_after=reply.retry_after) from error
    if answer.status != "success" or answer.data is None:
        fault = f"Prometheus refused the query: {values.message(answer.error)}"
        raise PollError(fault, fix="Check `gpu_metrics.query`.")
    return answer.data.result

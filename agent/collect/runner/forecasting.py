"""Keeps forecasts and deadlines up to date, off the engine's thread, while any job is pending."""

import asyncio
import math
import time
from collections.abc import Collection
from itertools import islice

from agent.collect.plugin.collectors import JOBS_COLLECTOR
from agent.collect.runner.writer import Writer
from agent.forecasting.entries import entries_of
from agent.forecasting.history import History
from agent.forecasting.present import forecast_jobs, in_line
from agent.model.forecast import Outlook
from agent.snapshot import JobReader
from agent.store import ledger
from agent.tracking.queues.forecasts import awaits_deadline, takes_a_turn
from agent.tracking.state import SourceState

LEDGER_ROWS = 20_000
_LOOK_SECONDS = 2.0
_STORED_AT_ONCE = 5000  # so that a poll need not wait for a long queue's forecasts
# Work is repeated less often the more of it there is, which bounds its share of a core.
_SOONEST_SECONDS = 10.0
_SECONDS_PER_ROW = 0.05  # between readings of the history
_SECONDS_PER_JOB = 0.1  # between rounds over all pending jobs
_SECONDS_PER_JOB_FOR_NEW = 0.005  # between rounds for those that have just come


class Forecaster:
    """Forecasts one source's jobs. Use it from one thread at a time."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._history: History | None = None
        self._rows = 0
        self._pools: set[tuple[str, str]] = set()
        self._polled_at: float | None = None
        self._round_at = self._full_round_at = -math.inf
        self._tried: dict[str, int] = {}  # the attempt of each job

    def due(self, state: SourceState, now: float) -> list[str]:
        """Give the jobs to forecast. Without a new poll there are none: they may have started."""
        polled_at = state.record.last_success.get(JOBS_COLLECTOR)
        too_soon = abs(now - self._round_at) < len(self._tried) * _SECONDS_PER_JOB_FOR_NEW
        if too_soon or polled_at is None or polled_at == self._polled_at:
            return []
        self._polled_at, self._round_at = polled_at, now
        pending, tried = list(filter(takes_a_turn, state.jobs.values())), self._tried
        self._tried = {job.job_id: job.attempts[-1].number for job in pending}
        if abs(now - self._full_round_at) >= max(_SOONEST_SECONDS, len(pending) * _SECONDS_PER_JOB):
            self._full_round_at = now
            tried = {}
        return [
            job.job_id
            for job in pending
            if tried.get(job.job_id) != job.attempts[-1].number
            or awaits_deadline(job, polled_at)
            or (job.forecast and job.forecast.start_p90 < now)
        ]

    def forecast(self, reader: JobReader, job_ids: Collection[str]) -> dict[str, Outlook]:
        if (state := reader.snapshot.sources.get(self._source)) is None:
            return {}
        now, pools, history = reader.now, state.inventory.fresh.pools or (), self._history
        lasts = max(_SOONEST_SECONDS, self._rows * _SECONDS_PER_ROW)
        names = {(pool.name, pool.accelerator_type) for pool in pools}  # these decide the queues
        if history is None or names != self._pools or not 0 <= now - history.now < lasts:
            history = self._history = None  # so that two are never in memory
            rows = ledger.latest_rows(reader.db, self._source, LEDGER_ROWS)
            entries = in_line(entries_of(rows, pools), state.jobs)
            history = History(entries, only_at=now)
            self._history, self._rows, self._pools = history, len(entries), names
        rows = ledger.current_rows(reader.db, self._source, history.now, LEDGER_ROWS)
        return forecast_jobs(history, list(entries_of(rows, pools)), state, set(job_ids), now)


async def keep_forecasting(source: str, writer: Writer) -> None:
    forecaster = Forecaster(source)

    def forecast(job_ids: Collection[str]) -> dict[str, Outlook]:
        with writer.reading() as reader:
            return forecaster.forecast(reader, job_ids)

    async def next_due() -> list[str]:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if job_ids := forecaster.due(writer.snapshot.sources[source], time.time()):
                return job_ids

    while True:
        # A round includes its wait, so that only a forecast takes back a reported crash.
        with writer.guarding(source, "forecasts", "forecasting"):
            outlooks = await asyncio.to_thread(forecast, await next_due())
            while outlooks:
                some = list(islice(outlooks, _STORED_AT_ONCE))
                await writer.set_forecasts(source, {id_: outlooks.pop(id_) for id_ in some})

"""Runs one poller, one poll at a time."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Iterator

from agent.collect.plugin.collectors import (
    JOBS_COLLECTOR,
    RAISE_TIMEOUT,
    PollContext,
    PollError,
    Reported,
    UnavailableError,
)
from agent.collect.plugin.polls import backoff
from agent.collect.plugin.source import Schedule, Source
from agent.collect.runner.health import Health
from agent.collect.runner.writer import CommitError, Writer
from agent.model.job import Job
from agent.model.observations import Batch
from agent.model.values import brief_duration
from agent.snapshot import Snapshot
from agent.tracking.step import Pass

log = logging.getLogger(__name__)

_MAX_BACKOFF_INTERVALS = 8
_MAX_BACKOFF_SECONDS = 300.0
_UNAVAILABLE_RETRY_SECONDS = 3600.0  # a right may be granted, or the cluster upgraded
_FRESH_INTERVALS = 3
_OVERDUE_SECONDS = 10.0  # for a poll, beyond twice the time that the last good one took
_HEAD_START_STEPS = 50
_MOST_ON_REQUEST = 500  # jobs of one run
_REQUEST_SECONDS = 20.0
_UNBROKEN_SECONDS = 300.0  # by default, every platform lists a finished job for this long


async def keep_polling(
    source: Source, schedule: Schedule, writer: Writer, health: Health, reported: Reported
) -> None:
    name, interval, failures = schedule.poller.name, schedule.interval, 0
    soonest = interval if name == JOBS_COLLECTOR else min(interval, source.settings.interval)
    if source.polls_jobs and name != JOBS_COLLECTOR:
        await _let_jobs_go_first(source, health)
    took = 0.0
    while True:
        began = time.monotonic()
        try:
            with _telling_if_overdue(source, name, health, _OVERDUE_SECONDS + 2 * took):
                await _poll(source, schedule, writer, reported)
        except UnavailableError as error:
            health.report_unavailable(source.name, name, str(error))
            failures += 1
            # One that has worked before may have been refused by mistake.
            worked = name in writer.snapshot.sources[source.name].record.last_success
            pause = _jittered(failures, soonest if worked else interval, _UNAVAILABLE_RETRY_SECONDS)
        except PollError as error:
            health.report(source.name, name, str(error))
            failures += 1
            pause = _pause_after(interval, soonest, failures)
            if error.retry_after is None and name != JOBS_COLLECTOR:
                await _wait_out_outage(source, health, pause)
                continue
            pause = max(pause, error.retry_after or 0.0)
        else:
            health.report(source.name, name, None)
            failures, took = 0, time.monotonic() - began
            # A slow platform gets a rest too, or we would always have a call open on it.
            pause = max(interval - took, interval / 2)
        await asyncio.sleep(pause)


@contextlib.contextmanager
def _telling_if_overdue(source: Source, name: str, health: Health, after: float) -> Iterator[None]:
    """Let the pages say that a poll of jobs hangs, since its time-out may be minutes away."""
    if name != JOBS_COLLECTOR:
        yield
        return
    loop = asyncio.get_running_loop()
    timer = loop.call_later(after, health.report_unanswered, source.name, time.time())
    try:
        yield
    finally:
        timer.cancel()
        health.report_unanswered(source.name, None)


async def _let_jobs_go_first(source: Source, health: Health) -> None:
    """Wait briefly for the first poll of jobs, so that other collectors have jobs to visit."""
    for _ in range(_HEAD_START_STEPS):
        if (source.name, JOBS_COLLECTOR) in health.collectors:
            return
        await asyncio.sleep(0.1)


async def _wait_out_outage(source: Source, health: Health, seconds: float) -> None:
    """Wait for `seconds`, or less if the jobs collector recovers from an outage before then."""
    down = False
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while (fault := health.collectors.get((source.name, JOBS_COLLECTOR))) or not down:
                down = bool(fault)
                await asyncio.sleep(min(1.0, source.settings.interval))


def _jittered(failures: int, first: float, longest: float) -> float:
    """Give a back-off cut short at random, so that agents do not all retry together."""
    return max(first, backoff(failures, first, longest) * random.uniform(0.8, 1.0))


def _pause_after(interval: float, soonest: float, failures: int) -> float:
    """Give the pause after a failure. It starts at `soonest`, even for a slow collector."""
    most = _MAX_BACKOFF_INTERVALS * interval if interval == soonest else interval
    return _jittered(failures, soonest, min(most, _MAX_BACKOFF_SECONDS))


def context_of(
    snapshot: Snapshot, source: str, now: float, reported: Reported | None = None
) -> PollContext:
    return PollContext(
        now,
        snapshot.known_jobs(source, now),
        snapshot.cursors[source],
        reported,
        snapshot.last_seen(source),
        snapshot.policy.quotes_private_text,
    )


async def look_closer(writer: Writer, source: str, wanted: str) -> None:
    """Read what polls pass over of a job and its run, or of a run, since someone has asked.

    If that fails, the answer is made from what is known.
    """
    snapshot, now = writer.snapshot, await writer.now()
    state = snapshot.sources.get(source)
    requests = [p.on_request for p in state.source.pollers if p.on_request] if state else []
    if not requests:
        return

    def jobs_asked_about() -> list[Job]:
        job = snapshot.known_jobs(source, now).get(wanted)
        jobs = snapshot.run_jobs(source, job.run_id if job else wanted, now)
        jobs.sort(key=lambda each: (each.job_id != wanted, not each.has_failed))
        return jobs[:_MOST_ON_REQUEST]

    jobs = await asyncio.to_thread(jobs_asked_about)
    for request in requests:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                if batch := await request(context_of(snapshot, source, now), jobs):
                    await writer.apply(source, batch)
        except (PollError, CommitError, TimeoutError) as error:
            log.debug("%s: no closer look at %s: %s", source, wanted, error)


async def _poll(source: Source, schedule: Schedule, writer: Writer, reported: Reported) -> None:
    """Poll and commit."""
    now, began = await writer.now(), time.monotonic()
    snapshot, name = writer.snapshot, schedule.poller.name
    context = context_of(snapshot, source.name, now, reported)
    with _as_poll_errors(source, schedule):
        try:
            batch = await poll_once(source, schedule, context)
        except PollError as error:
            if error.cursors:
                with contextlib.suppress(CommitError):  # the writer has reported it
                    await writer.apply(source.name, Batch(cursors=error.cursors))
            raise
        # The next poll will take about as long as this one, and a busy machine adds a little.
        fresh_for = _FRESH_INTERVALS * (schedule.interval + time.monotonic() - began) + 5.0
        last = snapshot.sources[source.name].record.last_success.get(name, 0.0)
        unbroken_since = last if last >= max(writer.opened_at, now - _UNBROKEN_SECONDS) else now
        await writer.apply(source.name, batch, Pass(name, now, fresh_for, unbroken_since))


async def poll_once(
    source: Source, schedule: Schedule, context: PollContext, *, trial: bool = False
) -> Batch:
    """Poll within the timeout. Whatever goes wrong comes out as a `PollError`."""
    poller = schedule.poller
    with _as_poll_errors(source, schedule):
        async with asyncio.timeout(schedule.timeout):
            return await (poller.trial if trial and poller.trial else poller.poll)(context)


@contextlib.contextmanager
def _as_poll_errors(source: Source, schedule: Schedule) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        if schedule.poller.name != JOBS_COLLECTOR:
            raise
        outage = PollError(str(error), fix=error.fix)  # a source cannot do without its jobs
        outage.cursors = error.cursors
        raise outage from error
    except PollError:
        raise
    except TimeoutError as error:
        fault = f"no answer within {brief_duration(schedule.timeout)}"
        raise PollError(fault, fix=RAISE_TIMEOUT) from error
    except CommitError as error:
        raise PollError(str(error)) from error
    except Exception as error:
        log.exception("%s/%s crashed", source.name, schedule.poller.name)
        raise PollError(f"the collector crashed with {type(error).__name__}") from error

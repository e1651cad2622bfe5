"""Runs one poller, one poll at a time."""

import asyncio
import logging
import random
import time

from agent.model.values import brief_duration
from agent.runner.health import Health
from agent.runner.writer import CommitError, Writer
from agent.seam.collectors import PollContext, Poller, PollError
from agent.seam.source import Source
from agent.tracking.step import Pass

log = logging.getLogger(__name__)

_MAX_BACKOFF_INTERVALS = 8
_MAX_BACKOFF_SECONDS = 300.0


async def keep_polling(source: Source, poller: Poller, writer: Writer, health: Health) -> None:
    failures = 0
    while True:
        began = time.monotonic()
        fault = await _poll_once(source, poller, writer)
        health.report(source.name, poller.name, fault)
        failures = failures + 1 if fault else 0
        if failures:
            await asyncio.sleep(_backoff(poller.interval, failures))
        else:
            # A slow platform gets a rest too, or we would always have a call open on it.
            spent = time.monotonic() - began
            await asyncio.sleep(max(poller.interval - spent, poller.interval / 2))


def _backoff(interval: float, failures: int) -> float:
    wait = interval * min(2.0 ** min(failures - 1, 10), _MAX_BACKOFF_INTERVALS)
    return max(interval, min(wait, _MAX_BACKOFF_SECONDS) * random.uniform(0.8, 1.0))


async def _poll_once(source: Source, poller: Poller, writer: Writer) -> str | None:
    """Poll and commit. Give the fault, if there was one."""
    snapshot, now = writer.snapshot, time.time()
    context = PollContext(now, snapshot.sources[source.name].jobs, snapshot.cursors[source.name])
    try:
        async with asyncio.timeout(poller.timeout):
            batch = await poller.poll(context)
        await writer.apply(source.name, batch, Pass(poller.name, now))
    except TimeoutError:
        return f"no answer within {brief_duration(poller.timeout)}"
    except (PollError, CommitError) as error:
        return str(error)
    except Exception as error:
        log.exception("%s/%s crashed", source.name, poller.name)
        return f"the collector crashed with {type(error).__name__}"
    return None

"""Keeps a source's suspect nodes up to date, from the ledger and off the event loop."""

import asyncio
import math
import time

from agent.collect.runner.writer import Writer
from agent.model.inventory import Inventory, SuspectNode
from agent.model.observations import Batch
from agent.snapshot import JobReader
from agent.store import ledger
from agent.tracking.suspects import WINDOW_SECONDS, find_suspects

_MOST_ATTEMPTS = 50_000
_SOONEST_SECONDS, _LATEST_SECONDS = 2.0, 600.0
_REST_PER_SECOND = 100  # of work, which bounds its share of a core


def suspects_of(reader: JobReader, source: str) -> tuple[SuspectNode, ...]:
    known = reader.snapshot.sources[source].inventory.fresh.suspect_nodes or ()
    endings = ledger.endings(reader.db, source, reader.now - WINDOW_SECONDS, _MOST_ATTEMPTS)
    return tuple(find_suspects(endings, {node.name for node in known}))


async def keep_judging_nodes(source: str, writer: Writer) -> None:
    told_at = -math.inf

    def judge() -> tuple[tuple[SuspectNode, ...], float]:
        began = time.thread_time()
        with writer.reading() as reader:
            return suspects_of(reader, source), time.thread_time() - began

    while True:
        spent, judged_at = 0.0, time.monotonic()
        judged: object = writer.snapshot.sources[source].jobs
        with writer.guarding(source, "suspect_nodes", "judging nodes"):
            suspects, spent = await asyncio.to_thread(judge)
            known = writer.snapshot.sources[source].inventory.fresh.suspect_nodes or ()
            # An inventory goes stale unless it is told again.
            if suspects != known or (known and time.monotonic() - told_at > _LATEST_SECONDS):
                judged = None  # so that another round follows at once, in case this fails
                await writer.apply(source, Batch(inventories=[Inventory(suspect_nodes=suspects)]))
                told_at = time.monotonic()
        await asyncio.sleep(min(_SOONEST_SECONDS + _REST_PER_SECOND * spent, _LATEST_SECONDS))
        # Until a job changes, only the passing of much time can change the verdict.
        while (  # noqa: ASYNC110 - no event tells of a change to one source's jobs
            writer.snapshot.sources[source].jobs is judged
            and time.monotonic() - judged_at < _LATEST_SECONDS
        ):
            await asyncio.sleep(_SOONEST_SECONDS)

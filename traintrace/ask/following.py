"""Asks again each second until there is an exit code, for `wait` and `why --follow`."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from exporters.views.schema import JobView, RunStatus
from exporters.views.words.formats import clock, reason_words, words
from traintrace.ask import AskError, NoDaemonError

Standing = TypeVar("Standing", JobView, RunStatus)

EXIT_CODES = {"stuck": 3, "idle": 4, "failed": 5, "missing": 6, "cancelled": 7}
ASK_SECONDS = 1.0
_PATIENCE_SECONDS = 3600.0  # with a daemon that has gone away


async def follow(
    ask: Callable[[], Awaitable[Standing]], exit_code: Callable[[Standing], int | None]
) -> tuple[Standing, int]:
    """Give the last answer and its exit code. Each change goes to standard error."""
    told: object = None
    heard_at = time.monotonic()
    while True:
        try:
            standing, heard_at = await ask(), time.monotonic()
        except NoDaemonError as error:
            if time.monotonic() - heard_at > _PATIENCE_SECONDS:
                raise AskError(f"gave up after an hour: {error}") from error
            news: object = "away"
            line = f"{clock(time.time())}  The daemon does not answer. Waiting for it to return"
        else:
            if (code := exit_code(standing)) is not None:
                return standing, code
            news, line = _news(standing)
        if news != told:
            print(line, file=sys.stderr)
            told = news
        await asyncio.sleep(ASK_SECONDS)


def _news(standing: JobView | RunStatus) -> tuple[object, str]:
    """Give the facts whose change is worth a line, and that line."""
    job = standing.current_job if isinstance(standing, RunStatus) else standing
    reason = reason_words(job.diagnosis.reason) if job.diagnosis else None
    kind = "" if job.kind == "job" else f"{words(job.kind)} "
    line = f"{clock(standing.now)}  {kind}{job.job_id}: {job.headline}"
    line += f": {reason}" if reason else ""
    if isinstance(standing, RunStatus) and standing.next_job_by:
        line += f". Waiting until {clock(standing.next_job_by)} for its run to go on"
    line += " (its source is not being read)" if job.stale else ""
    return (job.job_id, job.state, job.attention, reason, job.stale), line

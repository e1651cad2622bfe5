"""`traintrace jobs`: every platform's jobs in one table."""

import logging
import shutil
from collections.abc import Mapping

from rich.cells import cell_len
from rich.text import Text

from agent.collect.plugin.source import Question
from agent.model.states import Kind
from agent.model.users import own_account
from agent.model.values import brief_duration
from exporters.views.query import MAX_LIMIT
from exporters.views.schema import JobList, ListedJob
from exporters.views.words.formats import name_of
from exporters.views.words.record import cause_word, state_word
from traintrace.ask.answering import answering
from traintrace.ask.lookup import Api
from traintrace.tables import print_json, print_table

log = logging.getLogger(__name__)

Row = dict[str, object]

_WIDTH = 100  # where there is no terminal to measure
# In this order columns are cut to a width, or left out if that is 0.
_GIVES_WAY = (
    ("ACCELERATORS", 0), ("AGE", 0), ("NAME", 24), ("SOURCE", 0), ("KIND", 0), ("DURATION", 0),
    ("NAME", 12), ("USER", 0), ("STARTS", 0), ("TASKS", 0), ("FINISH", 0), ("LOSS", 0), ("STEP", 0),
    ("NAME", 0), ("ALERT", 0),
)  # fmt: skip


async def show_jobs(url: str | None, filters: Mapping[str, str], limit: int, as_json: bool) -> None:
    """A `limit` of 0 is none."""
    question = Question(filters["user"] or own_account(), lists=True)
    async with answering(url, question, filters["source"] or None) as (daemon, _):
        jobs, listing = await _all_pages(daemon, filters, limit)
    now = listing.now
    for source in sorted({job.source for job in jobs if job.stale}):
        log.warning("%s is not being read at the moment, so its jobs may have moved on", source)
    if as_json:
        print_json({"now": listing.now, "total": listing.total, "jobs": jobs})
    elif jobs:
        width = shutil.get_terminal_size((_WIDTH, 0)).columns
        print_table(_fitted([_row(job, now, daemon) for job in jobs], width))
    else:
        log.info("no jobs match" if any(filters.values()) else "no jobs")
    if len(jobs) < listing.total and not as_json:
        log.info("showing %d of %d jobs; --limit 0 shows all", len(jobs), listing.total)


async def _all_pages(
    daemon: Api, filters: Mapping[str, str], limit: int
) -> tuple[list[ListedJob], JobList]:
    """Give the jobs, and the last page that was read."""
    jobs: dict[str, ListedJob] = {}  # by page, since a job can move between two requests
    offset = 0
    while True:
        size = min(MAX_LIMIT, limit - offset) if limit else MAX_LIMIT
        listing = await daemon.get(JobList, "jobs", **filters, offset=offset, limit=size)
        jobs |= {job.page: job for job in listing.jobs}
        offset += size
        if offset >= min(listing.total, limit or listing.total):
            return list(jobs.values()), listing


def _row(job: ListedJob, now: float, daemon: Api) -> Row:
    submitted_at, started_at, ends_at = job.submitted_at, job.started_at, job.estimated_end_at
    until = now if job.active else job.ended_at
    total = f"/{job.total_steps}" if job.total_steps else ""
    at_least = "+" * bool(job.estimated_end_is_lower_bound)
    return {
        "SOURCE": job.source,
        "JOB": job.job_id,
        "TASKS": job.tasks if job.tasks != 1 else None,
        "NAME": name_of(job),
        "KIND": job.kind if job.kind != Kind.JOB else None,
        "AGE": submitted_at and brief_duration(now - submitted_at),
        "DURATION": started_at and until and brief_duration(until - started_at),
        "STATE": state_word(job),
        "ALERT": job.attention if job.active else None,
        "STEP": None if job.step is None else f"{job.step}{total}",
        "LOSS": f"{job.loss:.4g}" if isinstance(job.loss, float) else job.loss,
        "FINISH": f"in {brief_duration(ends_at - now)}{at_least}"
        if ends_at and ends_at > now
        else None,
        "CAUSE": cause_word(job),
        "STARTS": job.likely_start,
        "USER": job.user,
        "ACCELERATORS": job.accelerators
        and f"{job.accelerators} {job.accelerator_type or ''}".strip(),
        "DASHBOARD": job.dashboard_url or daemon.page_url(job.page),
    }


def _fitted(rows: list[Row], width: int) -> list[Row]:
    """Leave columns out, and cut names, until the table fits. An id is never cut."""
    widths = {
        name: max(cell_len("" if row[name] is None else str(row[name])) for row in rows)
        for name in rows[0]
    }
    widths = {name: max(most, len(name)) for name, most in widths.items() if most}
    longest_name = widths.get("NAME", 0)

    def excess() -> int:
        return sum(widths.values()) + 2 * (len(widths) - 1) - width

    alike = [name for name in ("SOURCE", "USER") if len({row[name] for row in rows}) == 1]
    for name, least in (("DASHBOARD", 0), *((name, 0) for name in alike), *_GIVES_WAY):
        if excess() > 0 and name in widths:
            widths[name] = min(widths[name], max(least, widths[name] - excess()))
            if not least:
                del widths[name]
    if widths.get("NAME", longest_name) < longest_name:
        for row in rows:
            name_cell = Text(str(row["NAME"] or ""))
            name_cell.truncate(widths["NAME"], overflow="ellipsis")
            row["NAME"] = name_cell.plain
    return [{name: row[name] for name in widths} for row in rows]

"""Asks Slurm about one job and the jobs that may share its run, for a command with no daemon."""

import logging
import os
import re
import time
from collections.abc import Sequence

from msgspec.structs import replace

from agent.collect.plugin.collectors import (
    HISTORY_COLLECTOR,
    JOBS_COLLECTOR,
    PollContext,
    Poller,
    PollError,
)
from agent.collect.plugin.source import FILES_COLLECTOR, LookedUp, Question
from agent.model import values
from agent.model.observations import Batch, JobFacts
from agent.readers.files.mounts import Mounts
from agent.sources.slurm import accounting, commands, fields, listing, output_paths
from agent.sources.slurm.accounting import Row
from agent.sources.slurm.identity import Identities, slurm_id_of
from agent.sources.slurm.output import OutputFiles
from agent.sources.slurm.pollers import Jobs
from agent.sources.slurm.saved_job import id_in_name
from agent.sources.slurm.settings import SlurmSettings

log = logging.getLogger(__name__)

_AROUND_SECONDS = 28 * 86400.0  # before and after a job, in which the rest of its run is sought
_RECENT_SECONDS = 7 * 86400.0
_MOST_NAMESAKES = 60
_BYTES_IN_ALL, _LEAST_BYTES, _MOST_BYTES = 64 * 2**20, 2**18, 16 * 2**20  # of output to read
_ID = re.compile(r"(\d{1,10})(?:[_+]\d{1,10})?", re.ASCII)


async def look_up(question: Question) -> LookedUp | None:
    """Find the jobs that a question is about, or None if Slurm has none. Raises `PollError`."""
    search = _Search(question.user)
    await search.list_queue()
    if question.lists:
        await search.read_accounting(time.time() - _RECENT_SECONDS)
        search.warn()
        return LookedUp(search.settings, search.pollers(), "")
    if question.name and os.path.isfile(question.name):  # noqa: ASYNC240
        name = await search.by_output(question.name)
    else:
        name = await search.by_id(question.name) or await search.by_name(question.name)
    if search.fault and not name:
        raise PollError(f"it is not in the queue, and {search.fault}")
    search.warn()
    return LookedUp(search.settings, search.pollers(), name) if name else None


def _group(row: Row) -> str:
    """Give the number that a job shares with the rest of its array or heterogeneous job."""
    if "arrayjobid" in row:
        return row["hetjobid"] if fields.count(row["hetjobid"]) else row["arrayjobid"]
    return re.split("[_+]", row["jobid"])[0]


def _id(row: Row) -> str:
    """Give the job's own id, or its group's if the row stands for several."""
    if "arrayjobid" in row:
        task = row["arraytaskid"]
        return f"{row['arrayjobid']}_{task}" if task.isdigit() else _group(row)
    return row["jobid"] if _ID.fullmatch(row["jobid"]) else _group(row)


def _name(row: Row) -> str:
    return row.get("jobname") or row.get("name", "")


def _is_task(row: Row) -> bool:
    return "_" in row["jobid"] or row.get("arraytaskid", "")[:1].isdigit()


def _order(row: Row) -> tuple[float, int]:
    submitted = row.get("submit") or row.get("submittime", "")
    return values.instant(submitted) or 0.0, fields.count(_group(row)) or 0


class _Search:
    """The rows that Slurm gave, of `squeue` and `sacct` alike, and the pollers that report them."""

    def __init__(self, user: str) -> None:
        self.settings = SlurmSettings(mine=True, users=(user,))
        self._listed: list[Row] = []
        self._accounted: list[Row] = []
        self._columns = [*dict.fromkeys([*accounting.COLUMNS, *output_paths.PAST_COLUMNS])]
        self._streams: Sequence[str] = output_paths.STREAM_COLUMNS
        self._anchor: Row | None = None  # the job that was asked about
        self.fault: PollError | None = None

    async def list_queue(self) -> None:
        self._listed = [
            row
            for line in await commands.squeue(self.settings)
            if (row := commands.named(line, listing.COLUMNS))["username"] in self.settings.users
        ]

    def warn(self) -> None:
        if self.fault:
            log.warning("jobs that have left the queue may be missing: %s", self.fault)

    async def _sacct(self, *selection: str) -> list[Row]:
        columns = [*self._columns, *self._streams]
        try:
            rows = await commands.sacct(self.settings, *selection, columns=columns)
        except PollError as error:
            if self._streams:  # an older `sacct` refuses these before it asks the database
                self._streams = ()
                return await self._sacct(*selection)
            self.fault = error
            return []
        return [commands.named(row, columns) for row in rows]

    async def read_accounting(self, start: float, end: float | None = None, name: str = "") -> None:
        named = [f"--name={name}"] * bool(name and "," not in name)  # a comma makes a list
        window = commands.window(start, min(end or time.time(), time.time()) + 1)
        rows = await self._sacct(f"--user={self.settings.users[0]}", *named, *window)
        seen = {(row["jobid"], row["submit"]): row for row in (*self._accounted, *rows)}
        self._accounted = [row for row in seen.values() if row["user"] in self.settings.users]

    async def by_id(self, wanted: str) -> str | None:
        """Take a job's id, an array's, or the number that a task has to itself."""
        if not (parts := _ID.fullmatch(wanted)):
            return None

        def matching(rows: Sequence[Row]) -> list[Row]:
            own = [row for row in rows if _group(row) == parts[1]]
            return own or [row for row in rows if row.get("jobidraw", row["jobid"]) == wanted]

        if not (found := matching(self._listed)):
            found = self._accounted = matching(
                await self._sacct("--allusers", f"--jobs={parts[1]}")
            )
        if not found:
            return None
        self._anchor = anchor = max(found, key=_order)
        if (owner := anchor.get("user")) and owner not in self.settings.users:
            self.settings = replace(self.settings, users=(owner,))
            await self.list_queue()
        at = _order(anchor)[0]
        await self.read_accounting(at - _AROUND_SECONDS, at + _AROUND_SECONDS, _name(anchor))
        return wanted if _group(anchor) == parts[1] else _id(anchor)

    async def by_name(self, wanted: str) -> str | None:
        """With no name, take the latest job."""
        await self.read_accounting(time.time() - _AROUND_SECONDS, name=wanted)
        rows = [row for row in (*self._listed, *self._accounted) if wanted in ("", _name(row))]
        latest = self._anchor = max(rows, key=_order, default=None)
        return (wanted or _group(latest)) if latest else None

    async def by_output(self, path: str) -> str | None:
        """Find the job that wrote a file. A copy from elsewhere may have another job's number."""
        real = os.path.realpath(path)  # noqa: ASYNC240

        def has_it(paths: Sequence[str]) -> bool:
            return real in map(os.path.realpath, paths)

        started = (row for row in self._listed if fields.word(row["nodelist"]))
        if own := [row for row in started if has_it(output_paths.output_paths(row))]:
            return await self.by_id(_id(max(own, key=_order)))
        if name := await self.by_id(id_in_name(path) or ""):
            rows = [row for row in self._accounted if name in (row["jobid"], row["jobidraw"])]
            files = await output_paths.files_of(self.settings, rows, Mounts())
            return name if any(has_it(each.paths) for each in files.values()) else None
        return None

    def _related(self, rows: Sequence[Row]) -> list[Row]:
        """Give the job's array, the nearest plain jobs of its name, and what they wait for."""
        if (anchor := self._anchor) is None:
            return list(rows)
        namesakes = [row for row in rows if _name(row) == _name(anchor) and not _is_task(row)]
        at = _order(anchor)[0]
        namesakes.sort(
            key=lambda row: (row["workdir"] != anchor["workdir"], abs(_order(row)[0] - at))
        )
        groups = {_group(anchor), *map(_group, namesakes[:_MOST_NAMESAKES])}
        groups |= {
            re.split("[_+]", awaited)[0]
            for row in rows
            if _group(row) in groups
            for awaited in fields.dependencies(row.get("dependency", ""))
        }
        return [row for row in rows if _group(row) in groups]

    def pollers(self) -> list[Poller]:
        """The first round reports the rows that we have. Later ones ask `squeue` again."""
        self._accounted = self._related(self._accounted)
        count = len({_id(row) for row in (*self._related(self._listed), *self._accounted)})
        share = min(_MOST_BYTES, max(_LEAST_BYTES, _BYTES_IN_ALL // max(1, count)))
        jobs = Jobs(self.settings)
        files = OutputFiles(replace(self.settings, tail_bytes=share), self.settings.interval)

        async def poll_jobs(context: PollContext) -> Batch:
            if jobs.polled_at:
                await self.list_queue()
            rows = [commands.SEPARATOR.join(row.values()) for row in self._related(self._listed)]
            return await jobs.read(rows, context)

        async def poll_history(context: PollContext) -> Batch:
            rows, self._accounted = self._accounted, []
            return await self._history(rows, context, tracks_gpus=jobs.site.tracks_gpus)

        return [
            Poller(JOBS_COLLECTOR, poll_jobs),
            Poller(HISTORY_COLLECTOR, poll_history),
            Poller(FILES_COLLECTOR, files.poll, before_counting=True, on_request=files.read_ended),
        ]

    async def _history(self, rows: list[Row], context: PollContext, *, tracks_gpus: bool) -> Batch:
        """Report the attempts that have ended, each job with its files."""
        records, rejections = accounting.read_rows(rows, tracks_gpus=tracks_gpus)
        batch, identities = Batch(rejections=rejections), Identities(context.jobs)
        for job_id, attempts in accounting.attempts_by_job(records, identities).items():
            known = context.jobs.get(job_id)
            for record in attempts:
                if record.ended_at and not (known and record.ended_at == known.ended_at):
                    batch.extend(
                        accounting.observe(record, job_id, known, context.now, self.settings)
                    )
        unlisted = [row for row in rows if row["jobid"] not in context.jobs]
        files = await output_paths.files_of(self.settings, unlisted, Mounts())
        batch.observations = [
            replace(seen, hints={**seen.hints, **own.hints})
            if isinstance(seen, JobFacts) and (own := files.get(slurm_id_of(seen.job_id)))
            else seen
            for seen in batch.observations
        ]
        return batch

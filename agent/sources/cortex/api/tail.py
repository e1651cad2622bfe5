"""Follows each active sub-job's console, so that operations arrive while the job runs."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from agent.collect.plugin.collectors import (
    FormatError,
    PollContext,
    PollError,
    UnexpectedReplyError,
)
from agent.collect.plugin.cursors import decoded_by_name, encoded
from agent.collect.plugin.settings import StuckAfter
from agent.model import values
from agent.model.job import Job
from agent.model.observations import Batch, Progress, Rejection
from agent.model.states import ACTIVE, Origin, RejectReason, State
from agent.readers.jsontext import parse_json
from agent.sources.cortex.api.client import Api, ApiError, Fields, Visitor
from agent.sources.cortex.logs.execution import OperationFold, restore_tallies
from agent.sources.cortex.logs.records import OPERATION_EVENT, console_error, read_records

CURSOR_PREFIX = "tail:"
MAX_PAGES = 10  # per sub-job and poll
PAGE_LINES = 2000  # the most that the service gives
QUIET_POLLS = 4  # after this many without a line, check that the cursor has not stalled
REFUSAL_GRACE_SECONDS = 300.0  # time enough for the jobs collector to learn of an end

_STARTING_OR_ENDED = (400, 404, 409, 410)

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\S+) ?")
_RAY_PREFIXES = re.compile(r"\s*(?:\((?=[^()\n]*pid=\d)[^()\n]*\)\s*)*")


class _Position(Struct, omit_defaults=True):
    """A console's cursor and totals. They are saved as one, so that no line is counted twice."""

    job_id: str
    cursor: str | None = None
    fold: bytes | None = None
    last_line: bytes = b""  # a digest
    caught_up: bool = True

    def __post_init__(self) -> None:
        restore_tallies(self.fold)  # raises, so that damaged totals discard the cursor too


class _Reader:
    """One poll's reading of one console."""

    def __init__(
        self, sub_job_id: str, position: _Position, now: float, limits: StuckAfter
    ) -> None:
        self.sub_job_id = sub_job_id
        self.position = position
        self.moved = False
        self._was_caught_up = position.caught_up
        self._fold = OperationFold(position.fold, sub_job_id, now, limits, live=True)
        self._rejections: list[Rejection] = []
        self._served_at: float | None = None

    async def read_on(self, api: Api) -> None:
        for _ in range(MAX_PAGES):
            cursor = self.position.cursor
            page = await self._page(api, cursor, PAGE_LINES if cursor else None)
            if not self._take(page) or page.get("eof") is True:
                self.position.caught_up = True
                return
            self.position.caught_up = False

    async def get_past_stall(self, api: Api) -> None:
        """Skip to the newest line if the cursor is stuck at a line too long for a page."""
        newest = await self._page(api, None, 1)
        entries = values.sequence(newest.get("entries"))
        if not entries or _digest(entries[-1]) == self.position.last_line:
            return
        try:
            await self.read_on(api)  # the line may simply be new
        except ApiError as error:
            if error.status != 400:
                raise
        if not self.moved and self._take(newest | {"entries": entries[-1:]}):
            detail = "the cursor stalled, so the lines up to the newest were skipped"
            self._rejections.append(Rejection(RejectReason.TOO_LARGE, detail))

    async def _page(self, api: Api, cursor: str | None, lines: int | None) -> dict[str, object]:
        page: Fields = await api.tail(self.position.job_id, self.sub_job_id, cursor, lines)
        if page and not page.keys() & {"entries", "next_cursor", "eof"}:
            raise UnexpectedReplyError("it is not a page of a log")
        onward = page.get("next_cursor")
        if isinstance(onward, str) and onward.encode(errors="replace").decode() != onward:
            raise UnexpectedReplyError("a cursor that is not Unicode")
        return dict(page)

    def _take(self, page: Fields) -> bool:
        """Add a page, and say if it had lines. One that leaves the cursor as it was comes again."""
        cursor, entries = page.get("next_cursor"), values.sequence(page.get("entries"))
        if not isinstance(cursor, str) or cursor in ("", self.position.cursor):
            return False
        self.position.cursor = cursor
        if entries:
            self._rejections += fold_entries(self._fold, entries)
            self._served_at = last_served_at(entries) or self._served_at
            self.position.last_line, self.moved = _digest(entries[-1]), True
        return bool(entries)

    def finish(self) -> Batch:
        where = f"the console of {self.sub_job_id}"
        batch = Batch(rejections=[replace(fault, where=where) for fault in self._rejections])
        if self.moved or self.position.caught_up != self._was_caught_up:
            batch.observations += self._fold.drain(caught_up=self.position.caught_up)
            self.position.fold = self._fold.save()
        if self._served_at:
            batch.observations.append(Progress(self.position.job_id, self._served_at))
        return batch


def _digest(entry: object) -> bytes:
    return hashlib.sha256(ascii(line_of(entry)).encode()).digest()[:16]


class TailPoll:
    def __init__(self, visitor: Visitor, limits: StuckAfter) -> None:
        self._limits = limits
        self._visitor = visitor
        self._quiet_polls: Counter[str] = Counter()
        self._refused_since: dict[str, float] = {}

    async def __call__(self, context: PollContext) -> Batch:
        saved = decoded_by_name(context.cursors, CURSOR_PREFIX, _Position)
        readers = {
            sub_job_id: _Reader(
                sub_job_id,
                saved.get(sub_job_id) or _Position(job.job_id),
                context.now,
                self._limits,
            )
            for job in context.jobs.values()
            if job.confirmed and not job.counted
            for sub_job_id in job.sub_jobs
            if sub_job_id in saved or _has_console(job, sub_job_id)
        }

        async def visit(api: Api, sub_job_id: str) -> None:
            reader = readers[sub_job_id]
            await self._visit(api, reader, context.jobs[reader.position.job_id], context.now)

        try:
            await self._visitor.visit(readers, visit, context.now)
        except PollError:
            if not any(reader.moved for reader in readers.values()):
                raise
        batch = Batch()
        for sub_job_id, reader in readers.items():
            batch.extend(reader.finish())
            key, value = CURSOR_PREFIX + sub_job_id, encoded(reader.position)
            if reader.position.cursor and value != context.cursors.get(key):
                batch.cursors[key] = value
        for sub_job_id in saved.keys() - readers.keys():
            batch.extend(_forget_position(sub_job_id, saved[sub_job_id], context, self._limits))
        self._quiet_polls = Counter({id_: self._quiet_polls[id_] for id_ in readers})
        self._refused_since = {k: at for k, at in self._refused_since.items() if k in readers}
        return batch

    async def _visit(self, api: Api, reader: _Reader, job: Job, now: float) -> None:
        sub_job_id = reader.sub_job_id
        running = job.state is job.sub_jobs[sub_job_id].state is State.RUNNING
        self._quiet_polls[sub_job_id] += 1
        try:
            if running and self._quiet_polls[sub_job_id] > QUIET_POLLS:
                self._quiet_polls[sub_job_id] = 0
                await reader.get_past_stall(api)
            await reader.read_on(api)
        except ApiError as error:
            if error.status not in _STARTING_OR_ENDED:
                raise
            reader.position.caught_up = True  # there is no more to be had
            since = self._refused_since.setdefault(sub_job_id, now) if running else now
            if now - since > REFUSAL_GRACE_SECONDS:
                raise
        else:
            self._refused_since.pop(sub_job_id, None)
        if reader.moved:
            self._quiet_polls[sub_job_id] = 0


def _has_console(job: Job, sub_job_id: str) -> bool:
    sub_job = job.sub_jobs[sub_job_id]
    started = sub_job.state in ACTIVE and sub_job.state is not State.PENDING
    return job.active and started and sub_job.facts.origin is Origin.API


def _forget_position(
    sub_job_id: str, position: _Position, context: PollContext, limits: StuckAfter
) -> Batch:
    job = context.jobs.get(position.job_id)
    if job and not job.counted and not job.missing:
        return Batch()
    batch = Batch(cursors={CURSOR_PREFIX + sub_job_id: None})
    if job and not position.caught_up:
        # Operations wait to be counted until their feed is read to its end, and this is its end.
        fold = OperationFold(position.fold, sub_job_id, context.now, limits, live=True)
        batch.observations += fold.drain(caught_up=True)
    return batch


class Line(NamedTuple):
    at: float | None
    text: str


def line_of(entry: object) -> Line:
    """Give an entry's time and text. It is a stamped line, or a record that the service parsed."""
    fields: Mapping[str, object] = values.mapping(entry)
    at, raw, text = values.instant(fields.get("ts")), fields.get("_raw"), fields.get("line")
    if isinstance(raw, str):
        stamp = _STAMP.match(raw)
        at = at or (values.instant(stamp[1]) if stamp else None)
        text = raw[stamp.end() :] if stamp else raw
    elif not isinstance(text, str):
        return Line(at, json.dumps(fields))
    text = values.without_colour(text)
    return Line(at, _RAY_PREFIXES.sub("", text, count=1).rstrip())


def last_served_at(entries: Sequence[object]) -> float | None:
    """Give when a model deployment last reported requests, which need not log as operations."""
    for line in map(line_of, reversed(entries)):
        if "drain_metrics" not in line.text:
            continue
        try:
            fields = values.mapping(parse_json(line.text.encode(errors="replace")))
        except FormatError:
            continue
        if (values.number(fields.get("completed_requests")) or 0) > 0:
            return values.instant(fields.get("ts")) or line.at
    return None


def fold_entries(fold: OperationFold, entries: Iterable[object]) -> list[Rejection]:
    """Add a page to the totals, and give its bad operation lines. Free text is never bad."""
    lines = [line_of(entry) for entry in entries]
    fold.note(filter(None, (console_error(line.text, line.at) for line in lines)))
    candidates = "".join(
        line.text.replace("\n", " ") + "\n"
        for line in lines
        if line.text.startswith("{") and OPERATION_EVENT in line.text
    )
    records, rejections, _ = read_records(candidates.encode(errors="replace"))
    fold.add(records)
    return [Rejection(rejection.reason, rejection.detail) for rejection in rejections]

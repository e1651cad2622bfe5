"""Reads `execution.jsonl`: totals its operations, times them, and picks those worth a span."""

import hashlib
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Annotated

from msgspec import Meta, Struct, ValidationError, convert, field

from agent.collect.plugin.collectors import FileContext, FormatError, LineFormat
from agent.collect.plugin.cursors import encoded, restore
from agent.collect.plugin.readings import failure_reason
from agent.collect.plugin.settings import StuckAfter
from agent.model import values
from agent.model.budget import Category
from agent.model.journal import RECENT_TIMES
from agent.model.observations import (
    LIVE_FEED,
    Failure,
    JobFacts,
    Notice,
    Observation,
    Operation,
    OperationLog,
    OperationSamples,
    Progress,
    Rejection,
    SubJobFacts,
)
from agent.model.states import FailureReason, Origin, RejectReason, State
from agent.model.totals import (
    OPERATION_BOUNDS,
    OPERATION_SPANS_PER_TRACE,
    OTHER_OPERATION,
    Histogram,
    OperationTotals,
)
from agent.readers.jsontext import parse_json
from agent.sources.cortex.logs.records import (
    MAX_NOTICES,
    ErrorLine,
    Record,
    operation_name,
    read_records,
    start_of,
)
from agent.sources.cortex.mappings import split_sub_job_id
from agent.tracking.budget.work_timer import WorkTimer

MAX_OPERATION_NAMES = 64  # per sub-job; further names are counted as "other"
MAX_SUB_JOBS = 1000  # per log

_MARK_EVERY = 50
_PACE_OPERATIONS = 2 * RECENT_TIMES  # some are left out as follow-ups
_MAX_FOLLOW_UP_SECONDS = 60.0

_duration, _sub_job = attrgetter("duration_s"), attrgetter("job_id")

# Other operations have no category: a `generate` may serve training, an evaluation or neither.
_CATEGORIES = {
    "create-job": Category.STARTUP,
    "load-checkpoint": Category.STARTUP,
    "fwd-bwd": Category.TRAINING,
    "step": Category.TRAINING,
    "save-checkpoint": Category.CHECKPOINT,
}
_TIMES = list[Annotated[datetime, Meta(tz=True)]]


class _Tally(Struct, omit_defaults=True):
    """One sub-job's share of a log. This is the part that is saved in the cursor."""

    log_id: str
    totals: dict[str, OperationTotals] = {}
    first_at: float | None = None
    last_at: float | None = None
    last_error_at: float | None = None
    span_floor: float = -1.0  # a budget's worth of slower operations has been seen
    errors_offered: int = 0
    span_marks: list[float] = []  # each stands for `_MARK_EVERY` operations at least that slow
    follow_ups_until: float = 0.0
    timer: WorkTimer = field(default_factory=WorkTimer)


def restore_tallies(saved: bytes | None) -> dict[str, _Tally]:
    """Decode what `OperationFold.save` gave. Raises `DamagedCursorError`."""
    return restore(saved, dict[str, _Tally]) if saved else {}


class OperationFold:
    def __init__(
        self,
        saved: bytes | None,
        default_sub_job: str,
        read_at: float,
        limits: StuckAfter,
        *,
        live: bool = False,
    ) -> None:
        self._tallies = restore_tallies(saved)
        self._default_sub_job = default_sub_job
        self._live = live
        self._limits = limits
        self._latest = values.latest_credible(read_at)  # tracking rejects and counts later times
        self._slowest: defaultdict[str, list[Record]] = defaultdict(list)
        self._failed: defaultdict[str, list[Record]] = defaultdict(list)
        self._last_failed = defaultdict[str, deque[Record]](partial(deque, maxlen=MAX_NOTICES))
        self._newest: dict[str, list[Record]] = {}
        self._errors: list[ErrorLine] = []

    def note(self, errors: Iterable[ErrorLine]) -> None:
        self._errors = sorted([*self._errors, *errors])[-MAX_NOTICES:]

    def add(self, records: Sequence[Record]) -> int:
        """Fold records in. Give the number left out for naming too many sub-jobs."""
        groups: defaultdict[str, list[Record]] = defaultdict(list)
        for written, run in groupby(records, _sub_job):  # nearly every log has just the one
            groups[values.text(written) or self._default_sub_job] += run
        left_out = 0
        for sub_job_id, group in groups.items():
            if sub_job_id in self._tallies or len(self._tallies) < MAX_SUB_JOBS:
                self._add_to(sub_job_id, group)
            else:
                left_out += len(group)
        return left_out

    def _add_to(self, sub_job_id: str, records: list[Record]) -> None:
        if sub_job_id not in self._tallies:
            self._tallies[sub_job_id] = _Tally(LIVE_FEED if self._live else _name_log(records[0]))
        tally = self._tallies[sub_job_id]
        by_name: defaultdict[str, list[Record]] = defaultdict(list)
        for record in records:
            by_name[record.op].append(record)
        failed = [record for record in records if record.error]
        errors = Counter([record.op for record in failed])
        for written, group in by_name.items():
            name, totals = operation_name(written), _totals_of(group, errors[written])
            if name not in tally.totals and len(tally.totals) >= MAX_OPERATION_NAMES:
                name = OTHER_OPERATION
            tally.totals[name] = tally.totals[name] + totals if name in tally.totals else totals

        # Records are written as operations end, so only the outer ones need their times read.
        starts = (at for at in map(start_of, records) if at and at <= self._latest)
        tally.first_at = tally.first_at or next(starts, None)
        tally.last_at = values.latest(tally.last_at, _last_end(records, self._latest))
        tally.last_error_at = values.latest(tally.last_error_at, _last_end(failed, self._latest))
        _time_operations(tally.timer, records, by_name, self._limits, self._latest)
        newest = self._newest.get(sub_job_id, []) + records[-_PACE_OPERATIONS:]
        self._newest[sub_job_id] = newest[-_PACE_OPERATIONS:]
        self._shortlist(sub_job_id, records, failed)
        self._last_failed[sub_job_id].extend(failed)

    def _shortlist(self, sub_job_id: str, records: list[Record], failed: list[Record]) -> None:
        tally = self._tallies[sub_job_id]
        failed = failed[: OPERATION_SPANS_PER_TRACE - tally.errors_offered]
        tally.errors_offered += len(failed)
        self._failed[sub_job_id] += failed
        floor = tally.span_floor
        self._slowest[sub_job_id] += [r for r in records if r.duration_s > floor and not r.error]
        if len(self._slowest[sub_job_id]) > 2 * OPERATION_SPANS_PER_TRACE:
            self._trim(sub_job_id)

    def _trim(self, sub_job_id: str) -> None:
        if len(self._slowest[sub_job_id]) > OPERATION_SPANS_PER_TRACE:
            kept = _slowest_of(self._slowest[sub_job_id])
            self._slowest[sub_job_id] = kept
            self._tallies[sub_job_id].span_floor = kept[-1].duration_s

    def _raise_floor(self, sub_job_id: str) -> None:
        """Raise the duration that an operation needs to become a span, given those seen so far."""
        tally, marks_needed = self._tallies[sub_job_id], OPERATION_SPANS_PER_TRACE // _MARK_EVERY
        slowest = _slowest_of(self._slowest[sub_job_id])
        marks = map(_duration, slowest[_MARK_EVERY - 1 :: _MARK_EVERY])
        tally.span_marks = sorted([*tally.span_marks, *marks], reverse=True)[:marks_needed]
        if len(tally.span_marks) == marks_needed:
            tally.span_floor = max(tally.span_floor, tally.span_marks[-1])
        self._slowest[sub_job_id] = [r for r in slowest if r.duration_s >= tally.span_floor]

    def drain(self, *, caught_up: bool) -> list[Observation]:
        observations: list[Observation] = []
        for sub_job_id, tally in self._tallies.items():
            job_id, _ = split_sub_job_id(sub_job_id)
            observations.append(
                OperationLog(
                    job_id,
                    sub_job_id,
                    tally.log_id,
                    dict(tally.totals),
                    tally.first_at,
                    tally.last_at,
                    tally.last_error_at,
                    caught_up,
                )
            )
            if newest := self._newest.pop(sub_job_id, None):
                observations += _implied_by(newest[-1], sub_job_id, tally.last_at)
                observations += _signs_of_life(job_id, newest, tally, self._latest)
                feed = f"{sub_job_id} {tally.log_id}"
                observations += tally.timer.report(job_id, self._limits, feed)
                self.note(
                    ErrorLine(op.start + op.duration, f"{op.name} failed: {op.error}", sub_job_id)
                    for op in filter(None, map(_as_operation, self._last_failed.pop(sub_job_id)))
                )
                self._raise_floor(sub_job_id)
                shortlist = self._failed.pop(sub_job_id) + self._slowest.pop(sub_job_id)
                operations = tuple(filter(None, map(_as_operation, shortlist)))
                observations.append(OperationSamples(job_id, sub_job_id, operations))
        observations += self._notices()
        self._errors = []
        return observations

    def _notices(self) -> Iterator[Notice]:
        # A folder's name is no evidence of a job, unless it has the form of a sub-job's id.
        default = self._default_sub_job
        owners = [default] if split_sub_job_id(default)[1] else list(self._tallies)
        for error in self._errors:
            if candidates := [error.sub_job_id] if error.sub_job_id else owners:
                job_id, type_ = split_sub_job_id(candidates[0])
                sub_job_id = candidates[0] if type_ and len(candidates) == 1 else ""
                yield Notice(job_id, error.at, error.text, sub_job_id)

    def save(self) -> bytes:
        return encoded(self._tallies)


def _slowest_of(records: list[Record]) -> list[Record]:
    return sorted(records, key=_duration, reverse=True)[:OPERATION_SPANS_PER_TRACE]


def _signs_of_life(
    job_id: str, records: Sequence[Record], tally: _Tally, latest: float
) -> Iterator[Progress]:
    """Give a point at each operation's end, except quick follow-ups, which would skew the pace."""
    for record in records:
        start = start_of(record)
        if start is None or (end := start + record.duration_s) <= tally.follow_ups_until:
            continue
        starting = operation_name(record.op) == "create-job"
        if not starting and end <= latest:
            tally.follow_ups_until = end + min(record.duration_s / 10, _MAX_FOLLOW_UP_SECONDS)
        yield Progress(job_id, end, starting=starting)


def _implied_by(newest: Record, sub_job_id: str, at: float | None) -> list[Observation]:
    """Give the state of a sub-job that its latest operation implies."""
    job_id, sub_job_type = split_sub_job_id(sub_job_id)
    name, state = operation_name(newest.op), State.RUNNING
    observations: list[Observation] = []
    if name == "destroy-job" and not newest.error:
        state = State.ENDED
    elif name == "create-job" and newest.error:
        state, message = State.FAILED, values.message(newest.error)
        failure = Failure(failure_reason(message, FailureReason.START_UP), message)
        observations.append(JobFacts(job_id, Origin.LOG, at or 0.0, failure=failure))
    observations.append(
        SubJobFacts(job_id, Origin.LOG, at or 0.0, sub_job_id, state=state, type=sub_job_type)
    )
    return observations


def _totals_of(records: Sequence[Record], errors: int) -> OperationTotals:
    requests = [r.request_bytes for r in records if r.request_bytes is not None]
    responses = [r.response_bytes for r in records if r.response_bytes is not None]
    return OperationTotals(
        Histogram.of([r.duration_s for r in records], OPERATION_BOUNDS),
        errors,
        float(sum(requests)) if requests else None,
        float(sum(responses)) if responses else None,
    )


def _name_log(first: Record) -> str:
    """Name a log by what its first operation means, so that a re-saved copy has the same name."""
    identity = (operation_name(first.op), start_of(first), float(first.duration_s))
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _last_end(records: Sequence[Record], latest: float) -> float | None:
    ends = (start + r.duration_s for r in reversed(records) if (start := start_of(r)))
    return next((end for end in ends if end <= latest), None)


def _as_operation(record: Record) -> Operation | None:
    start = start_of(record)
    if start is None:
        return None
    return Operation(
        operation_name(record.op),
        start,
        float(record.duration_s),
        (values.message(record.error) or "error") if record.error else None,
        record.request_bytes,
        record.response_bytes,
    )


def _time_operations(
    timer: WorkTimer,
    records: Sequence[Record],
    names: Iterable[str],
    limits: StuckAfter,
    latest: float,
) -> None:
    starts = _plain_starts(records)
    ends = [start + record.duration_s for start, record in zip(starts, records, strict=False)]
    if not (starts and values.instant(min(starts)) and max(ends) <= latest):
        timed = [(r, at) for r in records if (at := start_of(r)) and at + r.duration_s <= latest]
        records, starts = [record for record, _ in timed], [at for _, at in timed]
        ends = [at + record.duration_s for record, at in timed]
    known = {name: _CATEGORIES.get(operation_name(name), Category.UNACCOUNTED) for name in names}
    categories = [known[record.op] for record in records]
    if Category.CHECKPOINT in known.values():
        for index in [index for index, record in enumerate(records) if record.error]:
            if categories[index] is Category.CHECKPOINT:  # it saved nothing
                categories[index] = Category.UNACCOUNTED
    if categories and not timer.marks:
        timer.from_start = categories[0] is Category.STARTUP
    timer.operations(zip(categories, starts, ends, strict=True), limits)


def _plain_starts(records: Sequence[Record]) -> list[float]:
    """Give every start time in one call, or an empty list unless all are in the usual form."""
    try:
        times = convert([record.op_start for record in records], _TIMES)
    except (ValidationError, UnicodeEncodeError):
        return []
    # This takes half as long as `timestamp` does.
    base = times[0].replace(microsecond=0)
    base_at = base.timestamp()
    return [base_at + (time - base).total_seconds() for time in times]


class _ExecutionLog:
    def __init__(self, saved: bytes | None, context: FileContext) -> None:
        # The vendor's client names the folder after the sub-job.
        folder = values.text(os.path.basename(os.path.dirname(context.path)))
        limits = context.settings.stuck_after
        self._fold = OperationFold(saved, folder or "unknown", context.read_at, limits)

    def feed(self, lines: bytes) -> list[Rejection]:
        records, rejections, errors = read_records(lines)
        if self._fold.add(records):
            detail = f"from about here the log names more than {MAX_SUB_JOBS} sub-jobs"
            rejections.insert(0, Rejection(RejectReason.TOO_LARGE, detail, 0))
        self._fold.note(errors)
        return rejections

    def drain(self, *, caught_up: bool) -> list[Observation]:
        return self._fold.drain(caught_up=caught_up)

    def save(self) -> bytes:
        return self._fold.save()


def _is_whole(line: bytes) -> bool:
    """Say whether a last line is complete. Arrays and CR line ends pass, to be rejected by name."""
    try:
        return b"}\r{" in line or isinstance(parse_json(line), dict | list)
    except FormatError:
        return False


EXECUTION_LOG = LineFormat(
    name="execution.jsonl",
    file_names=("execution.jsonl",),
    recognises=lambda head: re.search(rb'(?i)"job_metrics"|"logger"\s*:', head) is not None,
    resume=_ExecutionLog,
    is_complete=_is_whole,
)

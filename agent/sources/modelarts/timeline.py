"""Reads a job's events and stages, and finds its restarts in them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from agent.collect.plugin.readings import failure_reason, restart_cause
from agent.model import values
from agent.model.observations import Failure, Interval, Restart, Transition
from agent.model.states import FailureReason, Origin, RestartCause, State
from agent.sources.modelarts.jobs import Run
from agent.sources.modelarts.mappings import (
    FAULT_CAUSES,
    STAGE_STATES,
    dig,
    instant,
    rows_of,
    worker_failure,
)

_EXIT = re.compile(r"\[([\w-]+)\].*\bexit code (-?\d{1,4})\b", re.IGNORECASE)

# A word with a digit is taken for an id, unless it looks like s3, k8s or IPv6.
_IDS = re.compile(
    r"\[[^\]]*\]|[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
    r"|[-_]?(?<![^\W_])(?![A-Za-z]{1,3}\d[a-z]?(?![^\W_]))[^\W_]*\d[^\W_]*"
)

_LATE_REPORT_SECONDS = 30.0  # the routes are written by different parts of the platform
# In order of trust. The event goes first, since only an event names a preemption.
_EVENT, _RUN, _STAGE, _KNOWN = range(4)
_VAGUENESS = {RestartCause.RESCHEDULED: 1, RestartCause.FAILURE: 2, RestartCause.UNKNOWN: 3}


@dataclass(frozen=True, slots=True, order=True)
class JobEvent:
    at: float
    source: str
    message: str
    is_warning: bool

    def _says(self, source: str, pattern: str) -> bool:
        return self.source == source and bool(re.search(pattern, self.message, re.IGNORECASE))

    @property
    def is_preemption(self) -> bool:
        return self._says("job", r"\bpreempt(?:ed|ion)")

    @property
    def is_start(self) -> bool:
        return self._says("job", r"\bis running|\brestarted") and not self.is_preemption

    @property
    def is_end(self) -> bool:
        return self._says("job", r"\bjob (?:is |has been )?(?:failed|completed|stopped|terminated)")

    @property
    def shows_placement(self) -> bool:
        return self.source == "task" or self._says("k8s", r"\] (?:Pulling|Pulled|Started):")

    @property
    def failure(self) -> Failure | None:
        match = _EXIT.match(self.message) if self.source == "task" else None
        if match is None or not int(match[2]):
            return None
        return worker_failure(match[1], int(match[2]), self.message)


def read_events(reply: object) -> list[JobEvent]:
    events = []
    for row in rows_of(reply, "events"):
        at, message = instant(dig(row, "time")), values.message(dig(row, "message"))
        if at and message:
            source = (values.text(dig(row, "source")) or "").lower()
            events.append(JobEvent(at, source, message, dig(row, "level") in ("Warning", "Error")))
    return sorted(events)


@dataclass(frozen=True, slots=True)
class SubStage:
    name: str
    start: float
    note: str | None


@dataclass(frozen=True, slots=True)
class Stage:
    attempt: int
    state: State
    start: float
    end: float | None
    sub_stages: tuple[SubStage, ...]


def read_stages(reply: object) -> list[Stage]:
    """Give the stages that have begun, in order. None begins before the one before it."""
    records = {
        values.integer(dig(record, "record_order")) or 0: record
        for record in rows_of(reply, "running_records")
    }
    # By the record's own number, which holds even if the service forgets early records.
    first = min([1, *records])
    stages: list[Stage] = []
    for order, record in sorted(records.items()):
        rows = {
            values.text(dig(row, "name")): row for row in values.sequence(dig(record, "stages"))
        }
        for name, state in STAGE_STATES.items():
            row = rows.get(name)
            if start := instant(dig(row, "start_time")):
                start = max(start, stages[-1].start) if stages else start
                end = instant(dig(row, "end_time"))
                end = end and max(end, start)
                stages.append(Stage(order - first, state, start, end, _sub_stages(row)))
    return stages


def _sub_stages(stage: object) -> tuple[SubStage, ...]:
    found = []
    for row in values.sequence(dig(stage, "sub_stages")):
        if start := instant(dig(row, "create_time")):
            words = _IDS.sub("", values.text(dig(row, "name")) or "").strip(" -_:.")
            name = " ".join(words.split())[:64] or "sub-stage"
            found.append(SubStage(name, start, values.message(dig(row, "en_message"))))
    return tuple(sorted(found, key=lambda sub_stage: sub_stage.start))


def stage_transitions(job_id: str, stages: Sequence[Stage]) -> Iterator[Transition]:
    for stage, following in zip_longest(stages, stages[1:]):
        yield Transition(job_id, Origin.API, stage.start, stage.state, stage.attempt)
        # What lies between the end of a run and the next stage is not running time.
        end = stage.end if stage.state is State.RUNNING else None
        if end and (following is None or end < following.start):
            yield Transition(job_id, Origin.API, end, State.STOPPING, stage.attempt)


def stage_intervals(
    job_id: str, stages: Sequence[Stage], ended_at: float | None
) -> Iterator[Interval]:
    """Give the sub-stages. They state no end, so each ends at the next, or with its stage."""
    for stage, following in zip_longest(stages, stages[1:]):
        over_at = stage.end or (following.start if following else ended_at)
        for sub_stage, later in zip_longest(stage.sub_stages, stage.sub_stages[1:]):
            end = later.start if later else over_at
            end = end and max(end, sub_stage.start)
            yield Interval(job_id, sub_stage.name, sub_stage.start, end, sub_stage.note)


@dataclass(frozen=True, slots=True)
class _Report:
    by: int
    at: float
    cause: RestartCause = RestartCause.UNKNOWN
    note: str | None = None
    attempt: int | None = None


_Incident = dict[int, _Report]


def find_restarts(
    job_id: str,
    known: Sequence[Restart],
    stages: Sequence[Stage],
    runs: Sequence[Run],
    events: Sequence[JobEvent],
) -> list[Restart]:
    starts = [stage.start for stage in stages if stage.state is State.RUNNING]
    starts += [run.start for run in runs if run.start]
    incidents: list[_Incident] = [
        {_KNOWN: _Report(_KNOWN, old.at, old.cause, old.note, old.attempt)}
        for old in known
        if old.at is not None
    ]
    for report in (
        *(_Report(_STAGE, new.start) for old, new in pairwise(stages) if new.attempt > old.attempt),
        *_reported_by_runs(runs),
        *(
            _Report(_EVENT, event.at, RestartCause.PREEMPTED, event.message)
            for event in events
            if event.is_preemption
        ),
    ):
        _place(report, incidents, starts)

    restarts = []
    last = max((old.attempt for old in known), default=0)
    for incident in sorted(incidents, key=_time_of):
        attempt = incident[_KNOWN].attempt if _KNOWN in incident else None
        if attempt is None:
            attempt = last = last + 1
        ranked = sorted(
            incident.values(), key=lambda report: (_VAGUENESS.get(report.cause, 0), report.by)
        )
        note = next((report.note for report in ranked if report.note), None)
        restarts.append(Restart(job_id, attempt, _time_of(incident), ranked[0].cause, note))
    return restarts


def _time_of(incident: _Incident) -> float:
    return min(report.at for report in incident.values())


def _place(report: _Report, incidents: list[_Incident], starts: Sequence[float]) -> None:
    def fits(incident: _Incident) -> bool:
        if report.by in incident and report.by != _EVENT:  # only events repeat themselves
            return False
        early, late = sorted((_time_of(incident), report.at))
        return not any(early <= start < late - _LATE_REPORT_SECONDS for start in starts)

    fitting = filter(fits, incidents)
    nearest = min(fitting, key=lambda found: abs(_time_of(found) - report.at), default=None)
    if nearest is None:
        incidents.append({report.by: report})
    else:
        nearest.setdefault(report.by, report)


def _reported_by_runs(runs: Sequence[Run]) -> Iterator[_Report]:
    for run, following in zip_longest(runs, runs[1:]):
        at = run.end or (following and following.start)
        if at and (following or run.recovery):
            words = ", ".join(filter(None, (run.fault, run.end_reason, run.recovery)))
            yield _Report(_RUN, at, _cause_of(run), values.message(words))


def _cause_of(run: Run) -> RestartCause:
    if "preempt" in (run.end_reason or "").lower():
        return RestartCause.PREEMPTED
    fault = FAULT_CAUSES.get(run.fault or "")
    if fault and fault is not RestartCause.FAILURE:
        return fault
    reason = failure_reason(run.end_reason, FailureReason.UNKNOWN)
    if reason is not FailureReason.UNKNOWN:
        return restart_cause(reason)
    if "reschedule" in (run.recovery or ""):
        return RestartCause.RESCHEDULED
    return RestartCause.FAILURE if fault or run.recovery else RestartCause.UNKNOWN

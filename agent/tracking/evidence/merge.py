"""Merges observations into a job's evidence. Order and repetition make no difference."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import Struct, msgpack
from msgspec.structs import replace

from agent.model.journal import Journal
from agent.model.nodes import folded
from agent.model.observations import (
    Failure,
    JobFacts,
    JobMissing,
    Observation,
    OperationLog,
    SubJobFacts,
    Transition,
)
from agent.model.states import FINAL, Origin, RestartCause, State
from agent.model.values import earliest, latest
from agent.tracking.evidence.journal import merge_journal

Report = TypeVar("Report", JobFacts, SubJobFacts)

_KEYED_FIELDS = ("details", "links", "hints")
_MAX_TRANSITIONS = 1000
_canonical = msgpack.Encoder(order="deterministic").encode


class Ending(Struct, frozen=True, array_like=True, gc=False):
    """The platform said that the job had ended. This outlives the report if it is requeued."""

    at: float
    state: State
    told_at: float  # the time of the first report that said so
    failure: Failure | None = None
    accelerators: int | None = None
    accelerator_type: str | None = None
    eligible_at: float | None = None
    interrupted: RestartCause | None = None
    node_list: str = ""  # folded


class Evidence(Struct, frozen=True, omit_defaults=True, gc=False):
    reports: tuple[JobFacts, ...] = ()  # best first
    sub_job_reports: dict[str, tuple[SubJobFacts, ...]] = {}
    transitions: tuple[Transition, ...] = ()
    logs: dict[tuple[str, str], OperationLog] = {}  # by sub-job and log id
    missing_at: float | None = None
    journal: Journal = Journal()
    endings: tuple[Ending, ...] = ()  # oldest first


def merge(evidence: Evidence, observations: Iterable[Observation]) -> Evidence:
    reports: list[JobFacts] = []
    transitions: list[Transition] = []
    sub_job_reports, logs = evidence.sub_job_reports.copy(), evidence.logs.copy()
    missing_at = evidence.missing_at
    others: list[Observation] = []
    for seen in observations:
        if isinstance(seen, Transition):
            transitions.append(seen)
        elif isinstance(seen, JobFacts):
            reports.append(seen)
        elif isinstance(seen, SubJobFacts):
            known = sub_job_reports.get(seen.sub_job_id, ())
            sub_job_reports[seen.sub_job_id] = _still_telling([*known, seen])
        elif isinstance(seen, OperationLog):
            key = (seen.sub_job_id, seen.log_id)
            logs[key] = _larger(logs[key], seen) if key in logs else seen
        elif isinstance(seen, JobMissing):
            missing_at = latest(missing_at, seen.at)
        else:
            others.append(seen)
    return Evidence(
        reports=_still_telling([*evidence.reports, *reports]) if reports else evidence.reports,
        sub_job_reports=sub_job_reports or evidence.sub_job_reports,  # jobs share an empty one
        transitions=tuple(sorted({*evidence.transitions, *transitions})[-_MAX_TRANSITIONS:]),
        endings=_with_endings(evidence.endings, reports),
        logs=logs or evidence.logs,
        missing_at=missing_at,
        journal=merge_journal(evidence.journal, others) if others else evidence.journal,
    )


def only_repeats(new: Evidence, old: Evidence) -> bool:
    """Say whether the two differ only in when the platform's reports were made."""
    return old.missing_at is None and _undated(new) == _undated(old)


def _undated(evidence: Evidence) -> Evidence:
    def undated(reports: tuple[Report, ...]) -> tuple[Report, ...]:
        return tuple(replace(r, at=0.0) if r.origin is Origin.API else r for r in reports)

    sub_job_reports = {key: undated(each) for key, each in evidence.sub_job_reports.items()}
    return replace(evidence, reports=undated(evidence.reports), sub_job_reports=sub_job_reports)


def _with_endings(known: tuple[Ending, ...], reports: Iterable[JobFacts]) -> tuple[Ending, ...]:
    new = [
        Ending(
            report.ended_at,
            report.state,
            report.at,
            report.failure,
            report.accelerators,
            report.accelerator_type,
            report.eligible_at,
            report.interrupted,
            folded(report.systems or ()),
        )
        for report in reports
        if report.ended_at
        and report.origin is Origin.API
        and report.state
        and report.state in FINAL
    ]
    if not new or len(known) + len(new) == 1:
        return (*known, *new)
    last_told_first = sorted((*known, *new), key=lambda e: (e.told_at, _canonical(e)), reverse=True)
    first_told = {ending.at: ending for ending in last_told_first}
    return tuple(first_told[at] for at in sorted(first_told)[-_MAX_TRANSITIONS:])


def overlay(reports: Sequence[Report]) -> Report:
    """Give one report that has, for each field, the value of the best report to state it."""
    result = reports[0]
    for report in reports[1:]:
        gaps = {}
        for name in report.__struct_fields__:
            value = getattr(report, name)
            if name in _KEYED_FIELDS:
                gaps[name] = value | getattr(result, name)
            elif value is not None and getattr(result, name) is None:
                gaps[name] = value
        result = replace(result, **gaps)
    return result


def _still_telling(reports: list[Report]) -> tuple[Report, ...]:
    """Sort reports best first, and drop those that better ones of the same origin cover."""
    if len(reports) == 1:
        return (reports[0],)
    if len(reports) == 2 and reports[0] == replace(reports[1], at=reports[0].at):
        return (max(reports, key=lambda report: report.at),)  # a poll that repeats itself
    reports.sort(key=lambda report: (report.origin, report.at, _canonical(report)), reverse=True)
    covered: set[object] = set()
    kept = []
    for report in reports:
        stated = _stated(report)
        if not stated <= covered:
            kept.append(report)
            covered |= stated
    return tuple(kept)


def _stated(report: JobFacts | SubJobFacts) -> set[object]:
    stated: set[object] = set()
    for name in report.__struct_fields__:
        value = getattr(report, name)
        if name in _KEYED_FIELDS:
            stated.update((report.origin, name, key) for key in value)
        elif value is not None:
            stated.add((report.origin, name))
    return stated


def _larger(known: OperationLog, seen: OperationLog) -> OperationLog:
    """Give the larger figures of two readings of one log, so that reading twice adds nothing."""
    totals = dict(known.totals)
    for name, figures in seen.totals.items():
        totals[name] = totals[name] | figures if name in totals else figures
    return replace(
        known,
        totals=totals,
        first_at=earliest(known.first_at, seen.first_at),
        last_at=latest(known.last_at, seen.last_at),
        last_error_at=latest(known.last_error_at, seen.last_error_at),
        caught_up=known.caught_up or seen.caught_up,
    )

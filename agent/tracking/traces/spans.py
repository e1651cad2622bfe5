"""Describes jobs as spans. IDs depend only on the platform's ids, so they survive restarts."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from agent.collect.plugin.source import Source
from agent.model.conditions import Condition
from agent.model.job import Attempt, Diagnosis, Job, Phase, PlacedJob, SubJob
from agent.model.observations import Operation, Wait
from agent.model.spans import Attributes, Span, SpanLink
from agent.model.states import Outcome, State
from agent.tracking.runs.run import Run
from agent.tracking.traces.waits import WaitRecord


def trace_id_of(source: Source, run_id: str) -> str:
    scope = source.name if source.platform.is_local_id(run_id) else ""
    return _digest(32, source.platform.name, scope, run_id)


def _digest(length: int, *parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:length]


def root_id(trace_id: str) -> str:
    return _digest(16, trace_id)


def span_id(job: Job, *path: str) -> str:
    return _digest(16, job.trace_id, job.job_id, *path)


def _stated(attributes: Mapping[str, str | float | list[str] | None]) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}


def new_span(
    job: Job,
    path: tuple[str, ...],
    name: str,
    extent: tuple[float, float],
    attributes: Mapping[str, str | float | list[str] | None],
    *,
    parent: tuple[str, ...] | None = (),
    error: str | None = None,
    links: tuple[SpanLink, ...] = (),
) -> Span:
    """Give the job's span at `path`. Its own has the empty path, and `parent=None` is the root."""
    return Span(
        source=job.source,
        platform=job.platform,
        job_id=job.job_id,
        trace_id=job.trace_id,
        span_id=span_id(job, *path),
        parent_id=root_id(job.trace_id) if parent is None else span_id(job, *parent),
        name=name,
        start=extent[0],
        end=max(extent),
        attributes=_stated({**run_attributes(job), "training.job.id": job.job_id, **attributes}),
        error=error,
        links=links,
    )


def run_attributes(job: Job) -> dict[str, str | None]:
    """Give what every span has, since a search must find a run long before its root is sent."""
    return {
        "training.run.id": job.run_id,
        "training.run.name": job.facts.name,
        "training.run.user": job.facts.user,
    }


def extent_of(job: PlacedJob, announced_at: float | None = None) -> tuple[float, float] | None:
    """Give the times that enclose everything known of the job, if it has any."""
    times = [announced_at, job.submitted_at, job.last_activity_at]
    if job.phases:
        times.append(job.phases[0].start)
    if job.sub_jobs:
        times += [sub_job.first_operation_at for sub_job in job.sub_jobs.values()]
    for interval in job.journal.intervals:
        times += (interval.start, interval.end)
    if restarts := job.restarts:
        times += [restart.at for restart in restarts]
    known = [at for at in times if at is not None]
    return (min(known), max(known)) if known else None


def submitted_span(job: Job, at: float) -> Span:
    return new_span(job, ("submitted",), "submitted", (at, at), _identity(job))


def _attempts_by_span(job: Job) -> dict[tuple[str, ...], list[Attempt]]:
    """Give the attempts by their span's path. A requeue after an end begins another span.

    The span before it may have been sent, and cannot be changed.
    """
    groups: dict[tuple[str, ...], list[Attempt]] = {}
    path: tuple[str, ...] | None = ()
    for attempt in job.attempts:
        path = ("attempt", str(attempt.number)) if path is None else path
        groups.setdefault(path, []).append(attempt)
        path = None if attempt.ended_the_job else path
    return groups


def first_attempt_of_span(job: PlacedJob) -> int:
    """Give the number of the attempt that began the job's latest span, or 0 for its first."""
    first = 0
    for old, new in pairwise(job.attempts):
        first = new.number if old.ended_the_job else first
    return first


class _PhasePath(NamedTuple):
    phase: Phase
    path: tuple[str, ...]
    parent: tuple[str, ...]


def _phase_paths(job: Job) -> Iterator[_PhasePath]:
    parents = {a.number: path for path, group in _attempts_by_span(job).items() for a in group}
    occurrences: Counter[State] = Counter()
    for phase in job.phases:
        occurrences[phase.name] += 1
        path = ("phase", phase.name.value, str(occurrences[phase.name]))
        yield _PhasePath(phase, path, parents.get(phase.attempt, ()))


def phase_spans(
    job: Job, waits: Mapping[int, WaitRecord], sent_through: float, *, closing: bool
) -> Iterator[Span]:
    """Give the phases that have closed, and when `closing` the job, those that never did.

    Late evidence may have moved a boundary, and no span may overlap one that has been sent.
    """
    for phase, path, parent in _phase_paths(job):
        end = phase.end
        if end is None and closing:
            later = (other.start for other in job.phases if other.start > phase.start)
            end = min(later, default=job.last_activity_at)
        if end is None or (end <= sent_through and phase.start < sent_through):
            continue
        # For a wait that we did not watch, the job's log may still give the platform's reason.
        latest = (
            (job.diagnosis or job.facts.wait) if phase.attempt == job.attempts[-1].number else None
        )
        why = (waits.get(phase.attempt) or latest) if phase.name is State.PENDING else None
        yield new_span(
            job,
            path,
            phase.name.value,
            (max(phase.start, sent_through), end),
            {
                "training.attempt": phase.attempt,
                "training.time.observed": phase.observed or None,
                "training.end.unknown": phase.end is None or None,
                **_waited(why),
            },
            parent=parent,
        )


def condition_span(job: Job, condition: Condition) -> Span:
    """Mark the moment at which a condition began to hold."""
    attempt, training, at = job.attempts[-1].number, job.journal.training, condition.due_at
    return new_span(
        job,
        ("condition", condition.name.value, str(attempt), f"{at:.6f}"),
        condition.name.value,
        (at, at),
        {
            **_identity(job),
            "training.condition": condition.name.value,
            "training.attempt": attempt,
            "training.job.state": job.state.value,
            "training.job.step": training[-1].step if training else None,
            **_waited(job.diagnosis),
        },
        parent=[*_attempts_by_span(job)][-1],
    )


def journal_spans(job: Job) -> Iterator[Span]:
    """Give the sub-phases that have closed, and a marker for each restart."""
    phases = list(_phase_paths(job))
    for interval in job.journal.intervals:
        if interval.end is None:
            continue
        within = (
            path
            for phase, path, _ in reversed(phases)
            if phase.start <= interval.start and interval.end <= (phase.end or math.inf)
        )
        yield new_span(
            job,
            ("interval", interval.name, f"{interval.start:.6f}"),
            interval.name,
            (interval.start, interval.end),
            {"training.note": interval.note},
            parent=next(within, ()),
        )
    parents = {each.phase.attempt: each.parent for each in phases}
    for restart in job.restarts:
        if restart.at is not None:
            yield new_span(
                job,
                ("restart", str(restart.attempt)),
                "restart",
                (restart.at, restart.at),
                {
                    "training.attempt": restart.attempt,
                    "training.restart.cause": restart.cause.value,
                    "training.note": restart.note,
                },
                parent=parents.get(restart.attempt, ()),
            )


def job_spans(
    job: Job, announced_at: float | None, feeder: Job | None, *, closing: bool
) -> Iterator[Span]:
    """Give a span for each time that the job ended. The latest comes only when `closing`."""
    if (extent := extent_of(job, announced_at)) is None:
        return
    start = extent[0]
    for path, attempts in _attempts_by_span(job).items():
        last = attempts[-1]
        start = attempts[0].phases[0].start if path and attempts[0].phases else start
        if last is not job.attempts[-1]:
            yield _job_span(job, path, last, (start, last.ended_at or start), feeder)
        elif closing:
            yield _job_span(job, path, last, (start, extent[1]), feeder)


def _job_span(
    job: Job,
    path: tuple[str, ...],
    attempt: Attempt,
    extent: tuple[float, float],
    feeder: Job | None,
) -> Span:
    facts, failure = job.facts, attempt.failure
    links: tuple[SpanLink, ...] = ()
    if job.fed_by and feeder:
        how: Attributes = {"training.correlation.method": job.fed_by.method}
        links = (SpanLink(feeder.trace_id, span_id(feeder), how),)
    attributes = {
        **_identity(job),
        "training.job.state": (attempt.outcome or job.state).value,
        "training.job.platform_state": facts.platform_state
        if attempt is job.attempts[-1]
        else None,
        "training.job.model": facts.model,
        "training.job.pool": facts.pool,
        "training.job.systems": list(facts.systems) if facts.systems else None,
        "training.job.accelerators": attempt.accelerators,
        "training.job.accelerator_type": facts.accelerator_type,
        "training.job.priority": facts.priority,
        "training.job.cache_hit": facts.cache_hit,
        "training.job.compile_job_id": job.fed_by.job_id if job.fed_by else None,
        "training.job.exit_code": failure.exit_code if failure else None,
        "training.job.failed_node": failure.node if failure else None,
        "training.attempt": attempt.number if path else None,
        "training.end.unknown": attempt.ended_at is None or None,
        "error.type": failure.reason.value if failure else None,
        **{f"training.job.label.{key}": value for key, value in job.labels.items()},
    }
    error = _error_of(attempt)
    return new_span(
        job, path, job.kind.value, extent, attributes, parent=None, error=error, links=links
    )


def sub_job_spans(job: Job, job_extent: tuple[float, float]) -> Iterator[Span]:
    for sub_job_id, sub_job in job.sub_jobs.items():
        yield new_span(
            job,
            ("sub_job", sub_job_id),
            f"sub_job {sub_job.facts.type}" if sub_job.facts.type else "sub_job",
            job_extent if job.confirmed else _operating(sub_job) or job_extent,
            {
                "training.sub_job.id": sub_job_id,
                "training.sub_job.state": sub_job.state.value,
                "training.sub_job.model": sub_job.facts.model,
                "training.sub_job.accelerators": sub_job.facts.accelerators,
            },
            error="the sub-job failed" if sub_job.state is State.FAILED else None,
        )


def _operating(sub_job: SubJob) -> tuple[float, float] | None:
    if sub_job.first_operation_at is None or sub_job.last_operation_at is None:
        return None
    return sub_job.first_operation_at, sub_job.last_operation_at


def operation_span(job: Job, sub_job_id: str, operation: Operation) -> Span:
    identity = f"{operation.name} {operation.start:.6f} {operation.duration!r}"
    return new_span(
        job,
        ("operation", sub_job_id, identity),
        operation.name,
        (operation.start, operation.start + operation.duration),
        {
            "training.sub_job.id": sub_job_id,
            "training.operation.request_bytes": operation.request_bytes,
            "training.operation.response_bytes": operation.response_bytes,
        },
        parent=("sub_job", sub_job_id),
        error=operation.error,
    )


def root_span(run: Run, extents: Sequence[tuple[float, float]]) -> Span:
    """Give the span that encloses a run, with the state that the API gives it."""
    last = max(run.jobs, key=lambda job: (job.last_activity_at or 0.0, job.job_id))
    culprit = run.current if run.current.state is run.state else run.failed_jobs[-1]
    return Span(
        source=last.source,
        platform=last.platform,
        job_id=last.job_id,
        trace_id=last.trace_id,
        span_id=root_id(last.trace_id),
        parent_id=None,
        name="training run",
        start=min(start for start, _ in extents),
        end=max(end for _, end in extents),
        attributes=_stated({**run_attributes(last), "training.run.state": run.state.value}),
        error=_error_of(culprit.attempts[-1]),
    )


def _waited(why: WaitRecord | Diagnosis | Wait | None) -> dict[str, str | list[str] | None]:
    if why is None:
        return {}
    return {
        "training.pending.reason": why.reason and why.reason.value,
        "training.pending.blocked_by": list(why.blocked_by) or None,
    }


def _identity(job: Job) -> dict[str, str | None]:
    return {
        "training.job.kind": str(job.kind),
        "training.job.name": job.facts.name,
        "training.job.user": job.facts.user,
        "training.job.namespace": job.facts.namespace,
    }


def _error_of(attempt: Attempt) -> str | None:
    if attempt.outcome is not Outcome.FAILED and not (attempt.ended_the_job and attempt.failure):
        return None
    return (attempt.failure and attempt.failure.message) or "the job failed"

"""Numbers a job's attempts, where the platform requeues it under one id and gives no number."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from agent.model.job import ResolvedJob
from agent.model.observations import JobFacts, Observation, Transition
from agent.model.states import FINAL, PHASES, Bound, Origin, State
from agent.tracking.evidence.merge import Ending
from agent.tracking.state import JobRecord

_HAS_RUN = (State.RUNNING, State.STOPPING, *FINAL)


def numbered(
    known: ResolvedJob, record: JobRecord, observations: list[Observation]
) -> list[Observation]:
    """Put the platform's new transitions in the attempt that the job is now in.

    Only the order of polls shows that a job which ran is waiting again, so this looks at `known`.
    """
    reports = (s for s in observations if isinstance(s, JobFacts) and s.origin is Origin.API)
    report = max(reports, key=lambda report: report.at, default=None)
    is_news = report and known.confirmed and report.at > known.facts.at
    entered = report.state if report and is_news and report.state is not known.state else None
    requeued = entered is State.PENDING and known.state in _HAS_RUN
    resumed = entered in PHASES and known.final
    attempt = known.attempts[-1].number + requeued
    steps = [s for s in observations if isinstance(s, Transition) and s.origin is Origin.API]
    if not (attempt or resumed) or any(step.attempt for step in steps):
        return observations

    stored = {(s.at, s.state): s for s in record.evidence.transitions if s.origin is Origin.API}
    earlier = max((phase.start for phase in known.phases if phase.attempt < attempt), default=0.0)
    new = [step for step in steps if (step.at, step.state) not in stored]
    new = [replace(step, attempt=attempt) if step.at > earlier else step for step in new]
    if report and entered in PHASES and all(s.state is not entered or s.at <= earlier for s in new):
        at = max(report.at, known.ended_at or 0.0)
        new.append(Transition(known.job_id, Origin.API, at, entered, attempt, observed=True))
    if resumed and known.ended_at is None:  # the attempt that ended needs an end
        before = known.attempts[-1].number
        new.append(
            Transition(known.job_id, Origin.API, record.changed_at, known.state, before, True)
        )
    return [*(seen for seen in observations if not any(seen is step for step in steps)), *new]


def with_requeues(
    transitions: Sequence[Transition], endings: Sequence[Ending], state: State
) -> Sequence[Transition]:
    """Begin a new attempt wherever the platform has a job start again after it ended."""
    if _may_have_begun_again(transitions, endings):
        return in_attempts(transitions, endings, state)
    return transitions


def in_attempts(
    transitions: Sequence[Transition], endings: Sequence[Ending], state: State
) -> Sequence[Transition]:
    """Give the transitions with their attempts' numbers, and with each attempt's end."""
    if any(step.attempt for step in transitions):
        transitions = _numbered_onwards(transitions)
    ends = [step for step in transitions if step.state in FINAL and step.origin is Origin.API]
    told_at = {step.at: step.at for step in ends} | {each.at: each.told_at for each in endings}
    last_end = max(told_at, default=None) if state in FINAL else None
    if any(step.attempt and step.observed for step in transitions):
        transitions = _without_mistaken(transitions, last_end)
    own = [step for step in transitions if step.origin is Origin.API]
    if not own or len(ends) + len(endings) < (2 if state in FINAL else 1):
        return transitions
    own_start = min(step.at for step in own)
    own += (Transition(own[0].job_id, Origin.API, each.at, each.state) for each in endings)
    # A step at the very moment of an end belongs to the attempt that ended, unless it is a wait.
    own.sort(key=lambda s: (s.at, s.state is State.PENDING and s.at > own_start, s.state in FINAL))
    result: list[Transition] = []
    attempt, end = 0, None
    for step in own:
        if step.state in FINAL:
            end = step
            continue
        if end and step.state in PHASES:
            # Two clocks can put a change that we noticed just after the end that followed it.
            noticed_before = step.observed and step.at < told_at[end.at]
            if not noticed_before and (last_end is None or step.at <= last_end > end.at):
                result.append(replace(end, attempt=attempt))
                attempt, end = attempt + 1, None
        attempt = max(attempt, step.attempt)
        result.append(replace(step, attempt=attempt))
    if not any(step.state in FINAL for step in result):
        return transitions
    if end in ends:
        result.append(replace(end, attempt=attempt))
    return [*result, *(step for step in transitions if step.origin is not Origin.API)]


def _may_have_begun_again(transitions: Sequence[Transition], endings: Sequence[Ending]) -> bool:
    """Say whether a step has an attempt's number, or a phase began no earlier than an end."""
    first_end, last_start = endings[0].at if endings else math.inf, -math.inf
    for step in transitions:
        if step.attempt:
            return True
        if step.state in FINAL:
            first_end = min(first_end, step.at)
        elif step.at > last_start:
            last_start = step.at
    return last_start >= first_end


def _numbered_onwards(transitions: Sequence[Transition]) -> list[Transition]:
    """Carry each attempt's number on to later transitions, since only some records give it."""
    own = {(s.at, s.state): s for s in sorted(transitions) if s.origin is Origin.API}
    result = [step for step in transitions if step.origin is not Origin.API]
    attempt = 0
    for step in sorted(own.values(), key=lambda step: (step.at, step.attempt)):
        attempt = max(attempt, step.attempt)
        result.append(replace(step, attempt=attempt))
    return result


def _without_mistaken(
    transitions: Sequence[Transition], last_end: float | None
) -> list[Transition]:
    """Give the transitions, without a later attempt's phases that we noticed after their end."""
    reached_at: dict[tuple[int, State], float] = {}
    for step in transitions:
        if step.state in PHASES and not step.observed:
            for passed in PHASES[: PHASES.index(step.state)]:
                key = (step.attempt, passed)
                reached_at[key] = min(step.at, reached_at.get(key, step.at))
    return [
        step
        for step in transitions
        if not (step.attempt and step.observed and step.state in PHASES)
        or step.bound is Bound.NOT_AFTER  # the platform showed it beside its start, as for a pause
        or step.at <= min(reached_at.get((step.attempt, step.state), step.at), last_end or step.at)
    ]

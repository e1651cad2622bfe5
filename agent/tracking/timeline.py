"""Turns a job's transitions into phases."""

from collections.abc import Sequence
from itertools import groupby

from agent.model.job import Phase
from agent.model.observations import Transition
from agent.model.states import PHASES, Origin, State

_LIFE_ORDER = {state: position for position, state in enumerate(State)}


def best_timeline(transitions: Sequence[Transition], state: State) -> list[Transition]:
    """Choose one origin's account. Two clocks are never spliced into one timeline.

    The best origin wins, unless it has only the times at which we noticed changes, and a
    lesser one has real times that lead to the job's present state.
    """
    accounts = [
        sorted(account, key=lambda step: (step.at, step.attempt, _LIFE_ORDER[step.state]))
        for origin in sorted(Origin, reverse=True)
        if (account := [step for step in transitions if step.origin is origin])
    ]
    for account in accounts:
        timed = any(not step.observed for step in account)
        if timed and (state not in PHASES or account[-1].state is state):
            return account
    return accounts[0] if accounts else []


def changes_in(timeline: Sequence[Transition]) -> tuple[Transition, ...]:
    """Leave out the steps that only repeat the one before."""
    runs = groupby(timeline, key=lambda step: (step.state, step.attempt))
    return tuple(next(run) for _, run in runs)


def phases_of(
    steps: Sequence[Transition], submitted_at: float | None, ended_at: float | None
) -> tuple[Phase, ...]:
    phases = []
    for index, step in enumerate(steps):
        if step.state not in PHASES:
            continue
        start, observed = step.at, step.observed
        if index == 0 and observed and step.state is State.PENDING and submitted_at is not None:
            start, observed = min(start, submitted_at), False
        end = steps[index + 1].at if index + 1 < len(steps) else ended_at
        if index + 1 < len(steps) and steps[index + 1].state is State.UNKNOWN:
            end = None  # we lost sight of the job, so this phase's length is not known
        if ended_at is not None:
            start, end = min(start, ended_at), None if end is None else min(end, ended_at)
        phases.append(Phase(step.state, start, end, step.attempt, observed))
    return tuple(phases)

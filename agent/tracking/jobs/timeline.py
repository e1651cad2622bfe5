"""Turns a job's transitions, from all of its inputs, into one timeline of phases."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from agent.model.job import Phase
from agent.model.observations import Transition
from agent.model.states import FINAL, PHASES, Bound, Origin, State

_LIFE_ORDER = {state: position for position, state in enumerate(State)}
_GRAIN_SECONDS = 1.0  # some inputs give whole seconds, so closer times are the same moment

_Account = list[Transition]  # one origin's transitions, in order


def timeline_of(transitions: Sequence[Transition], state: State) -> Sequence[Transition]:
    """Take each boundary between phases from the input that knows it best."""
    if len(transitions) < 2 or _is_undisputed(transitions, state):
        return transitions
    return reconciled(transitions, state)


def _is_undisputed(transitions: Sequence[Transition], state: State) -> bool:
    """Say whether one input timed each phase of one attempt, in order, up to the present state."""
    earlier = None
    for step in transitions:
        if step.attempt or step.observed or step.bound:
            return False
        if earlier and not (
            earlier.origin is step.origin
            and earlier.at <= step.at
            and earlier.state in PHASES
            and _LIFE_ORDER[earlier.state] < _LIFE_ORDER[step.state]
        ):
            return False
        earlier = step
    return transitions[-1].state is state


def reconciled(transitions: Sequence[Transition], state: State) -> list[Transition]:
    """As `timeline_of`, for transitions that may repeat or contradict each other."""
    # A log can correct the outcome that it gave first, as when a failure proves to be a cancel.
    logged = [step for step in transitions if step.origin is Origin.LOG and step.state in FINAL]
    if len(logged) > 1 and any(step.state is state for step in logged):
        transitions = [step for step in transitions if step.state is state or step not in logged]
    accounts = [
        sorted(account, key=lambda step: (step.at, step.attempt, _LIFE_ORDER[step.state]))
        for origin in sorted(Origin, reverse=True)
        if (account := [step for step in transitions if step.origin is origin])
    ]
    if all(map(_is_one_pass, accounts)):
        return _combined(accounts, state)
    best, *others = accounts
    if others and best[-1].attempt and all(map(_is_one_pass, others)):
        # A client's files tell of the first attempt alone.
        first = [step for step in best if step.attempt == 0]
        later = best[len(first) :]
        seen = [[step for step in account if step.at < later[0].at] for account in others]
        if first and _is_one_pass(first) and all(step.attempt for step in later):
            return [*_combined([first, *filter(None, seen)], State.ENDED), *later]
    return _best_account(accounts, state)


def _is_one_pass(account: _Account) -> bool:
    """Say whether an input shows one attempt that only moves forward.

    Only then is it clear which transitions of two inputs tell of the same moment.
    """
    if any(step.attempt or step.state is State.UNKNOWN for step in account):
        return False
    return all(
        later.state in FINAL or _LIFE_ORDER[earlier.state] <= _LIFE_ORDER[later.state]
        for earlier, later in pairwise(account)
    )


def _best_account(accounts: Sequence[_Account], state: State) -> _Account:
    """Give the best origin's account, unless only a lesser one has times that lead to `state`."""
    for account in accounts:
        timed = any(not step.observed for step in account)
        if timed and (state not in PHASES or account[-1].state is state):
            return account
    return accounts[0]


def _combined(accounts: Sequence[_Account], state: State) -> _Account:
    steps = [step for account in accounts for step in account]  # best origin first
    waits = [step for step in steps if step.state is State.PENDING]
    pending = _first_exact(waits) or _earliest(waits)
    # A time before the submission comes from a clock that disagrees with the submission's.
    floor = pending if pending and _is_exact(pending) else None
    placed = [
        step
        for step in steps
        if step.state in (State.PREPARING, State.RUNNING)
        and (floor is None or step.origin >= floor.origin or step.at > floor.at - _GRAIN_SECONDS)
    ]
    running = _start_of_running(placed, accounts, state)
    chosen = [pending, _start_of_preparing(placed, running), running]
    if state in PHASES:
        chosen = chosen[: PHASES.index(state) + 1]
    endings = [step for step in steps if step.state not in PHASES]
    timed_endings = [step for step in endings if not step.observed] or endings
    chosen += (step for step in timed_endings if step.origin is timed_endings[0].origin)
    return _in_order([step for step in chosen if step])


def _start_of_running(
    placed: Sequence[Transition], accounts: Sequence[_Account], state: State
) -> Transition | None:
    signs = [step for step in placed if step.state is State.RUNNING]
    if exact := _first_exact(signs):
        return exact
    too_early = _earliest([step for step in signs if step.bound is Bound.NOT_BEFORE])
    too_late = _earliest([step for step in signs if step.bound is not Bound.NOT_BEFORE])
    told_apart = {step.origin for step in placed if step.state is State.PREPARING}
    if not told_apart:
        return too_early or too_late
    # An input that followed the job from its start-up to its end would have seen it run.
    never_ran = state is not State.SUCCEEDED and any(
        account[0].origin in told_apart and account[-1].state in FINAL for account in accounts
    )
    return too_late or (None if never_ran else too_early)


def _start_of_preparing(
    placed: Sequence[Transition], running: Transition | None
) -> Transition | None:
    """Give the platform's time, or else the first sign, since a client can only notice late."""
    stated = [step for step in placed if step.state is State.PREPARING]
    if (exact := _first_exact(stated)) and exact.origin is Origin.API:
        return exact
    first = _earliest([*stated, *placed])
    if first is None or first.state is State.PREPARING:
        return first
    if running and first.at > running.at - _GRAIN_SECONDS:
        return None
    return replace(first, state=State.PREPARING)


def _is_exact(step: Transition) -> bool:
    return step.bound is Bound.EXACT and not step.observed


def _first_exact(steps: Sequence[Transition]) -> Transition | None:
    return next(filter(_is_exact, steps), None)


def _earliest(steps: Sequence[Transition]) -> Transition | None:
    """Of those that tell of the earliest moment, give the one that is listed first."""
    first_at = min((step.at for step in steps), default=0.0)
    return next((step for step in steps if step.at < first_at + _GRAIN_SECONDS), None)


def _in_order(steps: _Account) -> _Account:
    """Give the steps with rising times. Where two clocks disagree, the worse evidence moves."""
    for index in range(len(steps) - 1, 0, -1):
        earlier, later = steps[index - 1], steps[index]
        if earlier.at > later.at and (_is_exact(later), later.origin) > (
            _is_exact(earlier),
            earlier.origin,
        ):
            steps[index - 1] = replace(earlier, at=later.at)
    for index in range(1, len(steps)):
        if steps[index].at < steps[index - 1].at:
            steps[index] = replace(steps[index], at=steps[index - 1].at)
    return steps


def changes_in(timeline: Sequence[Transition]) -> tuple[Transition, ...]:
    """Leave out the steps that only repeat the one before."""
    steps: list[Transition] = []
    for step in timeline:
        if not steps or step.state is not steps[-1].state or step.attempt != steps[-1].attempt:
            steps.append(step)
    return tuple(timeline if len(steps) == len(timeline) else steps)  # which may share a tuple


def phases_of(
    steps: Sequence[Transition], submitted_at: float | None, ended_at: float | None
) -> tuple[Phase, ...]:
    phases = []
    for index, step in enumerate(steps):
        if step.state not in PHASES:
            continue
        start, observed = step.at, step.observed or step.bound is Bound.NOT_AFTER
        if index == 0 and observed and step.state is State.PENDING and submitted_at is not None:
            start, observed = min(start, submitted_at), False
        end = ended_at
        if index + 1 < len(steps):
            # If we lost sight of the job, this phase's length is not known.
            end = None if steps[index + 1].state is State.UNKNOWN else steps[index + 1].at
        if ended_at is not None and (start > ended_at or (end or 0.0) > ended_at):
            start, end = min(start, ended_at), None if end is None else min(end, ended_at)
        phases.append(Phase(step.state, start, end, step.attempt, observed))
    return tuple(phases)


def stopping_of(steps: Sequence[Transition], ended_at: float | None) -> list[Phase]:
    """Give the times in which the job was winding down. Counts and spans leave them out."""
    ends = [*(step.at for step in steps[1:]), ended_at]
    return [
        Phase(step.state, step.at, end and max(end, step.at), step.attempt, step.observed)
        for step, end in zip(steps, ends, strict=False)
        if step.state is State.STOPPING
    ]

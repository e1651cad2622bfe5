"""Says why an attempt failed, from the platform's account and from the job's own output."""

import math

from msgspec.structs import replace

from agent.model.causes import SCHEDULERS_CAUSE, RootCause, cause_in
from agent.model.job import Attempt
from agent.model.journal import Journal
from agent.model.observations import Failure
from agent.model.states import FailureReason, Outcome

_VAGUE = (FailureReason.UNKNOWN, FailureReason.ERROR_EXIT)
_MAY_FAIL = (Outcome.FAILED, None)
_WEAK = (RootCause.UNKNOWN, RootCause.KILLED)


def with_root_cause(attempt: Attempt, journal: Journal) -> Attempt:
    """Give an attempt that is over its root cause. It may have one although it exited with 0."""
    told = attempt.failure
    if not (told or journal.training or journal.outputs) or attempt.outcome is Outcome.CANCELLED:
        return attempt
    output = journal.output_of(attempt.number)
    shown = output.failure if output and (output.crashed or attempt.outcome in _MAY_FAIL) else None
    failure = combined(told, shown) if told else shown
    if (at := journal.diverged_at(*attempt.extent)) is not None:
        failure = _after_divergence(failure or Failure(FailureReason.ERROR_EXIT), journal, at)
    return replace(attempt, failure=failure)


def combined(told: Failure, shown: Failure | None) -> Failure:
    """Give the platform's account its root cause, or put the output's error in its place.

    That error came first, unless it is only a symptom of what the platform reports.
    """
    cause = told.root_cause or cause_in(told.message or "")
    cause = SCHEDULERS_CAUSE.get(told.reason, cause) if cause in _WEAK else cause
    told = replace(told, root_cause=cause)
    if shown is None:
        return told
    is_better = shown.specificity > 0 or told.root_cause in _WEAK
    if not is_better or shown.root_cause is RootCause.UNKNOWN:
        return replace(told, node=told.node or shown.node)
    return replace(
        shown,
        reason=shown.reason if told.reason in _VAGUE else told.reason,
        exit_code=told.exit_code,
        node=shown.node or told.node,
    )


def _after_divergence(ending: Failure, journal: Journal, at: float) -> Failure:
    """Whatever ended a job that had diverged, that came first."""
    ruined = (p.step for p in journal.training if p.at >= at and not math.isfinite(p.loss or 0.0))
    step, cause = next(ruined, None), RootCause.DIVERGED
    first = cause.about.title + ("" if step is None else f" by step {step}")
    message = f"{first}. Then: {ending.message}" if ending.message else first
    return replace(ending, message=message, root_cause=cause)

"""Divides a job's life into attempts, and says how each ended."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter

from msgspec.structs import replace

from agent.collect.plugin.readings import restart_cause
from agent.model.job import Attempt, Phase, placed_phase
from agent.model.journal import Journal
from agent.model.nodes import unfolded
from agent.model.observations import Failure, JobFacts, Restart, Transition
from agent.model.states import ACTIVE, FINAL, FailureReason, Origin, Outcome, RestartCause, State
from agent.tracking.evidence.journal import with_restarts
from agent.tracking.evidence.merge import Ending, Evidence
from agent.tracking.jobs.failures import with_root_cause

SAME_INCIDENT_SECONDS = 300.0  # between a restart, and the change of attempt that it caused
_ATTEMPT = attrgetter("attempt")


def attempts_of(
    steps: Sequence[Transition],
    phases: tuple[Phase, ...],
    evidence: Evidence,
    *,
    facts: JobFacts,
    state: State,
    ended_at: float | None,
) -> tuple[Attempt, ...]:
    """Give at least one attempt, since a job with no known times has still made one."""
    last = steps[-1].attempt if steps else 0
    of_attempt: dict[int, tuple[Phase, ...]] = {last: phases}
    attempts: list[Attempt] = []
    if last or any(map(_ATTEMPT, phases)):
        in_order = groupby(sorted(phases, key=_ATTEMPT), _ATTEMPT)
        of_attempt = {number: tuple(own) for number, own in in_order}
        told = {ending.at: ending for ending in evidence.endings}
        for number, group in groupby(steps, _ATTEMPT):
            own, end = of_attempt.get(number, ()), list(group)[-1]
            if number >= last or (attempts and number <= attempts[-1].number):
                continue
            if end.state in FINAL:
                ending = told.get(end.at) or Ending(end.at, end.state, end.at)
                # A client's log tells of the first attempt alone.
                logged = [r for r in evidence.reports if r.origin is not Origin.API and not number]
                accounts = [ending.failure, *(report.failure for report in logged)]
                failure = ending.failure and clearest([each for each in accounts if each])
                attempt = Attempt(
                    number,
                    own,
                    ending.accelerators or facts.accelerators,
                    _giving_way(ending.interrupted) if ending.interrupted else Outcome(end.state),
                    end.at,
                    failure,
                    ending.accelerator_type,
                    ending.eligible_at,
                    ending.interrupted,
                    nodes=unfolded(ending.node_list),
                )
            else:
                left_at = (own[-1].end if own else None) or end.at
                outcome = _giving_way(_cause(evidence.journal.restarts, number, left_at))
                attempt = Attempt(number, own, facts.accelerators, outcome, left_at)
            attempts.append(with_root_cause(attempt, evidence.journal))
    own = of_attempt.get(last, ())
    # Until a requeued job starts again, its facts name the nodes of the attempt before.
    only_waited = attempts and placed_phase(own) is None
    current = Attempt(
        last,
        own,
        facts.accelerators,
        Outcome(state) if state in FINAL else None,
        ended_at,
        facts.failure if state is State.FAILED else None,
        is_last=True,
        nodes=() if only_waited else facts.systems or (),
    )
    return (*attempts, current if state in ACTIVE else with_root_cause(current, evidence.journal))


def _cause(restarts: Sequence[Restart], number: int, left_at: float) -> RestartCause | None:
    """Give the cause of the restart that ended an attempt.

    It is matched by time first, since a restart in place has a number but begins no attempt.
    """
    timed = [(abs(each.at - left_at), each.cause) for each in restarts if each.at is not None]
    if timed and min(timed)[0] <= SAME_INCIDENT_SECONDS:
        return min(timed)[1]
    return next((each.cause for each in restarts if each.attempt == number + 1), None)


def _giving_way(cause: RestartCause | None) -> Outcome:
    return Outcome.PREEMPTED if cause is RestartCause.PREEMPTED else Outcome.RESTARTED


def _requeue_restarts(
    job_id: str, attempts: Sequence[Attempt], *, inferred: bool
) -> Iterator[Restart]:
    """Give a restart for each requeue after an end, and for any other `inferred` attempt.

    A platform that numbers its attempts reports those other restarts itself.
    """
    for ended, following in pairwise(attempts):
        at = following.phases[0].start if following.phases else ended.ended_at
        if ended.interrupted:
            note = ended.failure.message if ended.failure else None
            yield Restart(job_id, following.number, at, ended.interrupted, note)
        elif ended.ended_the_job:
            if ended.outcome is not Outcome.FAILED:
                yield Restart(job_id, following.number, at, RestartCause.RESCHEDULED)
                continue
            failure = ended.failure or Failure()
            yield Restart(
                job_id, following.number, at, restart_cause(failure.reason), failure.message
            )
        elif inferred:
            yield Restart(job_id, following.number, at)


def own_restarts(
    facts: JobFacts, journal: Journal, attempts: Sequence[Attempt], inferred: bool
) -> tuple[Restart, ...]:
    """Give a job's restarts, without planned ones: after a success, or by a timetable."""
    if not (journal.restarts or len(attempts) > 1):
        return ()
    requeues = list(_requeue_restarts(facts.job_id, attempts, inferred=inferred))
    after_success = {each.number + 1 for each in attempts[:-1] if each.outcome is Outcome.SUCCEEDED}
    return tuple(
        restart
        for restart in with_restarts(journal.restarts, requeues)
        if restart.cause not in (RestartCause.RESCHEDULED, RestartCause.UNKNOWN)
        or not (facts.recurring or restart.attempt in after_success)
    )


def failure_in(reports: Sequence[JobFacts], since: float) -> Failure | None:
    """Give the failure of a job that last began again at `since`. `reports` are best first."""
    told: dict[Origin, Failure] = {}
    for report in reports:
        if report.failure and (report.origin is Origin.API or report.at >= since):
            told.setdefault(report.origin, report.failure)
    return clearest(list(told.values())) if told else None


def clearest(failures: Sequence[Failure]) -> Failure:
    """Give one failure with the best of each: the platform may know the node, a log the cause."""
    if len(failures) == 1:
        return failures[0]
    vague = (FailureReason.UNKNOWN, FailureReason.ERROR_EXIT)
    ranked = sorted(
        failures, key=lambda told: (told.message is None, -told.specificity, told.reason in vague)
    )
    reasons = sorted(
        (told.reason for told in ranked),
        key=lambda reason: (reason is FailureReason.UNKNOWN, reason in vague),
    )
    return replace(
        ranked[0],
        reason=reasons[0],
        exit_code=next((told.exit_code for told in failures if told.exit_code is not None), None),
        node=next((told.node for told in failures if told.node), None),
    )

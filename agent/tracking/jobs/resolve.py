"""Resolves a job's evidence to one account of it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from agent.collect.plugin.settings import StuckAfter
from agent.model.budget import Category
from agent.model.job import Attempt, Phase, ResolvedJob, SubJob, placed_phase, start_of
from agent.model.journal import Journal
from agent.model.observations import (
    LIVE_FEED,
    JobFacts,
    OperationLog,
    Output,
    SubJobFacts,
    Transition,
)
from agent.model.states import ACTIVE, FINAL, Bound, Kind, Origin, OutputStatus, RunShape, State
from agent.model.totals import OperationTotals
from agent.model.users import TEAM, Owner, team_in, without_team
from agent.model.values import earliest, latest
from agent.tracking.evidence.merge import Evidence, overlay
from agent.tracking.jobs.attempts import attempts_of, failure_in, own_restarts
from agent.tracking.jobs.pace import Gaps, activity_in, allowed_silence, gaps_in
from agent.tracking.jobs.requeues import with_requeues
from agent.tracking.jobs.timeline import changes_in, phases_of, timeline_of
from agent.tracking.state import StepContext

# A killed client just stops writing, so its last state is trusted this long. Waiting clients
# repeat themselves every ten minutes.
CLIENT_SILENCE_SECONDS = 3600.0
# A slow job's state is trusted this long past its deadline, so that a hang can raise its alert.
_OVERDUE_SECONDS = 2700.0
# A compile can be silent for long, but one that the platform still calls running may have hung.
_LONGEST_SILENT_DEPENDENCY = 6 * 3600.0
_NO_SUB_JOBS: dict[str, SubJob] = {}
_NO_LABELS: dict[str, str] = {}
_shared_owner = lru_cache(maxsize=4096)(Owner)


class _Verdict(NamedTuple):
    state: State
    confirmed: bool = False
    expires_at: float | None = None


class _Work(NamedTuple):
    """When a job that has a feed of progress was last at work, and how long it may be silent."""

    at: float
    allowed: float
    gaps: Gaps


def dependencies_in(evidence: Evidence) -> tuple[str, ...]:
    for report in evidence.reports:
        if report.depends_on is not None:
            return report.depends_on
    return ()


def resolve(
    job_id: str, evidence: Evidence, context: StepContext, dependencies: Sequence[ResolvedJob] = ()
) -> ResolvedJob:
    source, journal, limits = context.source, evidence.journal, context.source.settings.stuck_after
    facts = overlay(evidence.reports) if evidence.reports else JobFacts(job_id, Origin.FILE, 0.0)
    stated_owner = _shared_owner(facts.user, team_in(facts.labels))
    user, team = context.policy.users.owner(*stated_owner)
    if user != facts.user:
        facts = replace(facts, user=user)
    last_progress_at, last_error_at = journal.last_progress_at, None
    for log in evidence.logs.values():
        last_progress_at = latest(last_progress_at, log.last_at)
        last_error_at = latest(last_error_at, log.last_error_at)
    if last_progress_at is not None:
        last_progress_at = latest(last_progress_at, journal.last_saved_at)
    work = _work_of(journal, last_progress_at, dependencies, limits)
    waiting_for = tuple([each.job_id for each in dependencies if each.active])
    state, confirmed, trusted_until = _platforms_word(evidence, context) or _clients_word(
        evidence, work, context.now, waits_for_another=bool(waiting_for)
    )
    is_final = state in FINAL

    timeline = timeline_of(with_requeues(evidence.transitions, evidence.endings, state), state)
    transitions = changes_in(timeline)
    submitted_at = facts.submitted_at
    if submitted_at and transitions and transitions[-1].attempt:
        submitted_at = min(submitted_at, transitions[0].at)  # a requeue may have reset it
    ended_at = _end_of(facts, evidence, transitions) if is_final else None
    phases = phases_of(transitions, submitted_at, ended_at)
    if facts.failure:
        # A client first takes a cancel for a failure.
        reports = () if state is State.CANCELLED else evidence.reports
        facts = replace(facts, failure=failure_in(reports, _requeued_at(transitions)))
    attempts = attempts_of(
        transitions, phases, evidence, facts=facts, state=state, ended_at=ended_at
    )
    output = journal.output_of(attempts[-1].number)
    next_progress_by = None
    if work and state is State.RUNNING:
        next_progress_by = (
            _heard_from_by(dependencies)
            if waiting_for
            else _next_progress_by(work, phases, attempts, output, limits)
        )
    last_activity_at = latest(submitted_at, ended_at, last_progress_at)
    for step in evidence.transitions if timeline else ():
        if step.origin is timeline[-1].origin:
            last_activity_at = latest(last_activity_at, step.at)
    kind = facts.kind or Kind.JOB
    return ResolvedJob(
        source=source.name,
        platform=source.platform.name,
        job_id=job_id,
        kind=kind,
        state=state,
        active=state in ACTIVE,
        final=is_final,
        facts=facts,
        labels=_exported_labels(facts.labels, team, context),
        team=team,
        stated_owner=stated_owner,
        confirmed=confirmed,
        missing=evidence.missing_at is not None and not confirmed,
        submitted_at=submitted_at,
        started_at=start_of(State.RUNNING, phases),
        ended_at=ended_at,
        last_progress_at=last_progress_at,
        last_error_at=last_error_at,
        last_activity_at=last_activity_at,
        transitions=transitions,
        phases=phases,
        sub_jobs=_sub_jobs(job_id, evidence, state),
        journal=journal,
        attempts=attempts,
        own_restarts=own_restarts(facts, journal, attempts, source.platform.infers_attempts),
        needs_accelerators=kind not in source.platform.kinds_without_accelerators,
        next_progress_by=next_progress_by,
        client_heard_at=_client_heard_at(evidence),
        trusted_until=trusted_until,
        waiting_for=waiting_for if state in ACTIVE else (),
        run_shape=source.platform.workflow_shape
        if facts.workflow_id
        else RunShape.ONE_AFTER_ANOTHER,
        output_status=_output_status(output, journal, phases, context),
        predates_agent=is_final
        and (ended_at or last_activity_at or 0.0) < context.record.first_start,
    )


def _work_of(
    journal: Journal,
    last_progress_at: float | None,
    dependencies: Sequence[ResolvedJob],
    limits: StuckAfter,
) -> _Work | None:
    """Give None without a feed of progress, since silence then says nothing."""
    if not (last_progress_at or journal.intervals):
        return None
    # A job that waited for another starts afresh when that one ends.
    ends = (other.ended_at or other.facts.at for other in dependencies)
    at = last_progress_at and latest(last_progress_at, *ends)
    doing = Category.STARTUP if at != last_progress_at else activity_in(journal)
    at, gaps = latest(at, journal.saving_since), gaps_in(journal)
    return _Work(at, allowed_silence(limits, doing, gaps), gaps) if at else None


def _next_progress_by(
    work: _Work,
    phases: Sequence[Phase],
    attempts: Sequence[Attempt],
    output: Output | None,
    limits: StuckAfter,
) -> float:
    running_since = phases[-1].start if phases and phases[-1].name is State.RUNNING else 0.0
    allowed = work.allowed
    if (running_since > work.at and len(attempts) > 1) or (output and output.finished):
        allowed = allowed_silence(limits, Category.STARTUP, work.gaps)
    grew_at = (output.grew_at or 0.0) if output and output.busy else 0.0
    return max(running_since, work.at, grew_at) + allowed


def _heard_from_by(dependencies: Sequence[ResolvedJob]) -> float | None:
    """Give the deadline of a job that waits for others, since it is as alive as they are."""
    at_work = (other for other in dependencies if other.state is State.RUNNING)
    heard_at = latest(*(other.client_heard_at or other.started_at for other in at_work))
    return heard_at and heard_at + _LONGEST_SILENT_DEPENDENCY


def _client_heard_at(evidence: Evidence) -> float | None:
    for report in evidence.reports:
        if report.origin is Origin.LOG:
            return report.at
    return None


def _output_status(
    output: Output | None, journal: Journal, phases: Sequence[Phase], context: StepContext
) -> OutputStatus | None:
    if output:
        return output.status
    if context.source.platform.read_saved_output is None:  # it has logs of known formats
        return OutputStatus.READ if journal.last_progress_at else None
    if context.source.reads_files or placed_phase(phases) is None:
        return None
    return OutputStatus.NOT_WATCHED


def _exported_labels(
    own: dict[str, str] | None, team: str | None, context: StepContext
) -> dict[str, str]:
    allowed = context.source.settings.labels
    labels = {key: own[key] for key in allowed if key in own} if own and allowed else _NO_LABELS
    if team and context.policy.users.has_teams:
        return _with_team(tuple(labels.items()), team)
    return labels


@lru_cache(maxsize=1024)  # so that a team's jobs share their labels
def _with_team(labels: tuple[tuple[str, str], ...], team: str) -> dict[str, str]:
    return {**without_team(dict(labels)), TEAM: team}


def _requeued_at(steps: Sequence[Transition]) -> float:
    """Give when the job last began again after an end, or 0 if it never did."""
    pairs = pairwise(steps)
    return max((b.at for a, b in pairs if a.state in FINAL and b.attempt > a.attempt), default=0.0)


def _end_of(facts: JobFacts, evidence: Evidence, steps: Sequence[Transition]) -> float | None:
    floor = 0.0  # an end that the job has since been requeued after is not this one
    for step in steps:
        if step.attempt < steps[-1].attempt and step.state in FINAL:
            floor = max(floor, step.at)
    ended_at = facts.ended_at
    if not ended_at or ended_at <= floor:
        noticed = (step.at for step in evidence.transitions if step.state in FINAL)
        ended_at = next(
            (at for at in (*noticed, _sub_jobs_end(evidence)) if at and at > floor), None
        )
    return ended_at and max(ended_at, facts.submitted_at or 0.0)


def _platforms_word(evidence: Evidence, context: StepContext) -> _Verdict | None:
    """Give the platform's latest state, which replaces its earlier ones, even final ones."""
    for report in evidence.reports:
        if report.state is not None and report.origin is Origin.API:
            # Only polling keeps that state current. A scan takes a saved one as it is.
            polled = context.source.polls_jobs or context.policy.is_scan
            is_current = polled and report.at > (evidence.missing_at or 0.0)
            return _Verdict(report.state, True) if is_current or report.state in FINAL else None
    return None


def _clients_word(
    evidence: Evidence, work: _Work | None, now: float, *, waits_for_another: bool
) -> _Verdict:
    """Give a state that is final or still fresh, for a job that the platform does not vouch for."""
    words = [(report.state, report) for report in evidence.reports if report.state is not None]
    words = [*words[:1], *(word for word in words[1:] if word[1].origin is not Origin.API)]
    # An end that a log gave provisionally is withdrawn by anything that the log says later.
    latest_of = {report.origin: report for _, report in reversed(words)}
    clients = [
        (state, report.at)
        for state, report in words
        if report.provisional_until is None or report is latest_of[report.origin]
    ]
    clients += _sub_jobs_word(evidence)
    endings = [state for state, _ in clients if state in FINAL]
    if endings:
        return _Verdict(next((end for end in endings if end is not State.ENDED), State.ENDED))
    working_at = math.inf if waits_for_another else work.at if work else 0.0
    trusted_for = max(CLIENT_SILENCE_SECONDS, work.allowed + _OVERDUE_SECONDS if work else 0.0)
    for state, at in clients:
        heard_at = max(at, working_at)
        if state in ACTIVE and heard_at > max(evidence.missing_at or 0.0, now - trusted_for):
            has_started = state is State.PENDING and _has_left_the_queue(evidence)
            return _Verdict(State.RUNNING if has_started else state, False, heard_at + trusted_for)
    return _Verdict(State.UNKNOWN)


def _has_left_the_queue(evidence: Evidence) -> bool:
    """Say whether another of the client's files records a start that its log left out."""
    last = max(evidence.transitions, key=lambda step: step.at, default=None)
    return last is not None and last.bound is Bound.NOT_BEFORE


def _client_reports(evidence: Evidence) -> list[SubJobFacts]:
    best = (
        next((r for r in reports if r.origin is not Origin.API and r.state is not None), None)
        for reports in evidence.sub_job_reports.values()
    )
    return [report for report in best if report is not None]


def _sub_jobs_word(evidence: Evidence) -> list[tuple[State, float]]:
    """Say what the sub-jobs' own logs imply for the job."""
    reports = _client_reports(evidence)
    if not reports:
        return []
    states = {report.state for report in reports}
    at = max(report.at for report in reports)
    if State.FAILED in states:
        return [(State.FAILED, at)]
    return [(State.ENDED if states <= set(FINAL) else State.RUNNING, at)]


def _sub_jobs_end(evidence: Evidence) -> float | None:
    # A report at 0 came from records that carry no time.
    return latest(*(r.at for r in _client_reports(evidence) if r.state in FINAL and r.at))


def _sub_jobs(job_id: str, evidence: Evidence, job_state: State) -> dict[str, SubJob]:
    if not (evidence.sub_job_reports or evidence.logs):
        return _NO_SUB_JOBS
    logs_of: defaultdict[str, list[OperationLog]] = defaultdict(list)
    for (sub_job_id, _), log in sorted(evidence.logs.items()):
        logs_of[sub_job_id].append(log)
    sub_jobs = {}
    for sub_job_id in sorted({*evidence.sub_job_reports, *logs_of}):
        reports = evidence.sub_job_reports.get(sub_job_id)
        facts = overlay(reports) if reports else SubJobFacts(job_id, Origin.FILE, 0.0, sub_job_id)
        state = facts.state or State.UNKNOWN
        if state not in FINAL and job_state not in ACTIVE:
            state = State.ENDED if job_state in FINAL else State.UNKNOWN
        logs = logs_of[sub_job_id]
        sub_jobs[sub_job_id] = SubJob(
            facts,
            state,
            _combine(logs),
            earliest(*(log.first_at for log in logs)),
            latest(*(log.last_at for log in logs)),
        )
    return sub_jobs


def _combine(logs: Iterable[OperationLog]) -> dict[str, OperationTotals]:
    """Give the sums of a sub-job's logs. The live tail repeats them, so it counts only if ahead."""
    totals: dict[str, OperationTotals] = {}
    for log in sorted(logs, key=lambda log: log.log_id == LIVE_FEED):
        for name, figures in log.totals.items():
            if name not in totals:
                totals[name] = figures
            elif log.log_id == LIVE_FEED:
                totals[name] |= figures
            else:
                totals[name] += figures
    return dict(sorted(totals.items()))

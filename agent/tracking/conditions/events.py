"""Finds the events in a job's step, each once, and says who is to hear of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from agent.collect.plugin.collectors import JOBS_COLLECTOR
from agent.model.causes import OWNERS_OWN
from agent.model.conditions import Clock, ConditionName
from agent.model.events import (
    FAILED,
    FINISHED,
    STARTED,
    JobEvent,
    Notification,
    Subscription,
    audience_of,
)
from agent.model.job import Job, PlacedJob
from agent.model.observations import Failure
from agent.model.states import FailureReason, Kind, Origin, RunShape, State
from agent.tracking.conditions.due import failed_unexpectedly
from agent.tracking.jobs.lifecycle import JobUpdate
from agent.tracking.runs.attempts import latest_attempts, start_order
from agent.tracking.runs.run import follower_due

# An event and its occasion, which tells it from the last of its kind. So a stuck job gives one
# event in each phase.
_Found = tuple[JobEvent, str]
# Gives the jobs that have these group keys.
_Members = Callable[[Iterable[str]], Mapping[str, PlacedJob]]


def new_events(
    update: JobUpdate,
    members: _Members,
    attempts_in: Callable[[str], Mapping[str, int]],
    has_work_left: Callable[[Job], bool],
) -> list[JobEvent]:
    """Give the events that the job has not had yet.

    They are noted even with no receiver, so that one added later hears only what is new.
    `attempts_in` gives a run's `latest_attempts`.
    `has_work_left` says whether another job of its run is active, or its end is not yet settled.
    """
    job, notified = update.job, update.record.notified
    only_waits = job.active and not (job.started_at or job.gravest_condition)
    if only_waits or job.predates_agent or update.context.policy.is_scan:
        return []
    found: dict[str, _Found] = {}
    for event, occasion in (*_start(update), *_troubles(update), *_end(update, members)):
        found.setdefault(event.kind, (event, occasion))
    new = {kind: each for kind, each in found.items() if notified.get(kind) != each[1]}
    if not new or _awaits_platform(update, min(event.at for event, _ in new.values())):
        return []
    update.note(notified=notified | {kind: occasion for kind, (_, occasion) in new.items()})
    # An array's other tasks say nothing of this one's attempts, and may be thousands.
    alone = job.run_shape is RunShape.SIDE_BY_SIDE
    attempts = latest_attempts([job]) if alone else attempts_in(job.run_id)
    about = {
        "name": job.facts.name,
        "user": job.facts.user,
        "attempt": attempts[job.job_id],
        "compile": job.kind is Kind.COMPILE,
    }
    events = [replace(event, **about) for event, _ in new.values()]
    if job.facts.tasks is None:
        return events
    # Nobody wants a message for each task of a sweep.
    ends = [each for each in events if each.kind in (FINISHED, FAILED)]
    troubles = [each for each in events if each.condition]
    if not ends or has_work_left(job):
        return troubles
    return [*troubles, _summary(ends[0], [job, *_rest_of_run(job, members)], update)]


def _summary(last: JobEvent, tasks: Sequence[PlacedJob], update: JobUpdate) -> JobEvent:
    """Give the one event of a sweep's end, from that of its last task."""
    if len(tasks) == 1 and tasks[0].final:
        return last
    failed = [each for each in tasks if failed_unexpectedly(each, update.context)]
    counts: Counter[State] = Counter()
    for task in tasks:
        counts[State.FAILED if task.has_failed else task.state] += task.facts.tasks or 1
    failures = (each.failure for each in failed if each.failure)
    began = min(each.started_at or last.at for each in tasks)
    return replace(
        last,
        kind=FAILED if failed else FINISHED,
        job_id=tasks[0].run_id,
        attempt=0,
        seconds=last.at - began,
        failure=max(failures, key=_audience_of, default=None),
        end_note=None,
        tasks=dict(counts.most_common()),
    )


def _audience_of(failure: Failure) -> tuple[bool, bool]:
    """Rank a failure by how many must hear of it: on-call, the team, or only its owner."""
    return failure.reason is FailureReason.HARDWARE, failure.root_cause not in OWNERS_OWN


def _rest_of_run(job: Job, members: _Members) -> list[PlacedJob]:
    found = members([job.run_id]).values()
    return [each for each in found if each.run_id == job.run_id and each.job_id != job.job_id]


def notifications_of(
    events: Iterable[JobEvent], subscriptions: Sequence[Subscription], now: float
) -> Iterator[Notification]:
    for event in events:
        ends = (
            (min(event.at, now) + each.expire_after, each.receiver)
            for each in audience_of(event, subscriptions)
        )
        # A receiver with several subscriptions hears once, and the latest expiry applies.
        for receiver, expires_at in {receiver: at for at, receiver in sorted(ends)}.items():
            if expires_at > now:
                yield Notification(receiver, expires_at, event)


def _awaits_platform(update: JobUpdate, since: float) -> bool:
    """Say whether to wait for a poll, which alone gives the name and the owner of a new job."""
    record = update.record
    if not update.context.source.polls_jobs or update.job.counted:
        return False
    polled = any(report.origin is Origin.API for report in record.evidence.reports)
    return not (polled or update.has_heard_from({JOBS_COLLECTOR}, min(since, record.changed_at)))


def _event(job: Job, kind: str, at: float, seconds: float | None) -> JobEvent:
    return JobEvent(kind, at, job.source, job.job_id, job.state, seconds=seconds)


def _start(update: JobUpdate) -> Iterator[_Found]:
    job, attempt = update.job, update.job.attempts[-1]
    running = next((phase for phase in attempt.phases if phase.name is State.RUNNING), None)
    if running is None or not job.needs_accelerators:
        return
    # A job that was running when we first saw it may have been doing so for days.
    found_running = running.observed and running is job.phases[0]
    submitted_at = (job.submitted_at or 0.0) if found_running else running.start
    if submitted_at >= update.context.record.first_start:
        waited = attempt.closed_seconds().get(State.PENDING)
        yield _event(job, STARTED, running.start, waited), str(attempt.number)


def _troubles(update: JobUpdate) -> Iterator[_Found]:
    job, now = update.job, update.context.now
    for condition in job.conditions:
        if not condition.holds or condition.name is ConditionName.FAILED:
            continue
        since = condition.since or (job.open_phase.start if job.open_phase else None)
        event = _event(job, condition.name.about.attention, now, since and now - since)
        occasion = f"{job.attempts[-1].number} {condition.occasion}"
        yield replace(event, condition=condition.name, diagnosis=job.diagnosis), occasion


def _end(update: JobUpdate, members: _Members) -> Iterator[_Found]:
    """Give its ending once it is counted, when every input has had its say on how it ended."""
    job, attempt = update.job, update.job.attempts[-1]
    # The same test as the alert's, so a failure that the site expects is only an ending.
    kind = FAILED if job.failure_seen_at else FINISHED
    if job.counted and (
        job.needs_accelerators or kind is FAILED or _only_compiled(update, members)
    ):
        at = job.ended_at or update.record.counting.final_seen_at or update.context.now
        event = _event(job, kind, at, attempt.closed_seconds().get(State.RUNNING))
        yield replace(event, failure=job.failure, end_note=job.facts.end_note), str(attempt.number)
    elif job.facts.tasks and job.missing and update.record.tracing.span_sent:
        # We have given up on this task, and its sweep's one message must not wait for it.
        yield _event(job, FINISHED, update.record.changed_at, None), f"{attempt.number} missing"


def _only_compiled(update: JobUpdate, members: _Members) -> bool:
    """Say whether this compile was the whole run, which shows when no job follows it in time."""
    job = update.job
    if job.kind is not Kind.COMPILE or job.state is not State.SUCCEEDED:
        return False
    if not (job.facts.workflow_id or job.facts.folder):
        return False  # the job that follows it might not be seen as part of its run
    others = _rest_of_run(job, members)
    if any(each.needs_accelerators or start_order(each) > start_order(job) for each in others):
        return False
    due = follower_due(job) or 0.0
    read = due <= update.context.read_through(Clock.JOBS)
    if not read and update.has_come(due):
        update.awaits_pass = True
    return read

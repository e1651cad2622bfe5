"""Puts a job's document into words, for its page and for `traintrace why`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from agent.model.causes import RootCause
from agent.model.nodes import folded
from agent.model.observations import SAVING_CHECKPOINT, Failure
from agent.model.states import FINAL, OutputStatus, RelationKind
from agent.model.values import counted
from exporters.views.schema import (
    AttemptEntry,
    BlockingJob,
    FailureEntry,
    JobDocument,
    JobView,
    ListedJob,
    RestartEntry,
    Time,
)
from exporters.views.words.formats import figure, length, name_of, words

_LISTED_SAVES = 3
_BEHIND = "chained behind"
_UNREAD = {
    OutputStatus.NO_PROGRESS_LINES: "shows no progress that traintrace recognises. Have it print a "
    "line such as `step 10 loss 2.5`, or add a pattern to the source's `patterns`.",
    OutputStatus.EMPTY: "is empty. Python holds its output back unless it is run with -u.",
    OutputStatus.MISSING: "is not there{problem}, so nothing new is known of its work. Check that "
    "its file system is mounted where traintrace runs.",
    OutputStatus.UNREADABLE: "cannot be read{problem}, so nothing new is known of its work. Give "
    "traintrace's account the right to read it.",
    OutputStatus.NOT_WATCHED: "is not in a watched folder, so nothing is known of its work. Add "
    "its folder with --watch.",
    OutputStatus.SHARED: "is written by other jobs too, so its lines cannot be told from theirs. "
    "Put the job's id in the file's name.",
}


@dataclass(frozen=True, slots=True)
class Period:
    """A phase or a sub-phase, as far as it is known to have lasted."""

    name: str
    start: float
    end: float
    length: str  # in words
    open: bool
    attempt: int = 0


@dataclass(frozen=True, slots=True)
class RecordLine:
    at: Time | None
    tone: str  # a state, "restart" or "step"
    title: str
    note: str = ""
    observed: bool = False

    @property
    def line(self) -> str:
        """In plain text, where no change of type sets the note apart."""
        joint = " " if self.note.startswith("for ") else ": "
        return joint.join(filter(None, [self.title, self.note]))


def outcome_word(state: str, failure: object) -> str:
    """A script can exit with 0 after its program has crashed, and that is no success."""
    return "failed" if failure and state == "succeeded" else state


def state_word(job: ListedJob) -> str:
    return "suspended" if job.suspended else outcome_word(job.state, job.failure)


def tasks_words(job: ListedJob) -> str | None:
    """Say how many of an array's tasks share a job's id, if several do."""
    return f"{job.tasks:,} tasks" if job.tasks and job.tasks > 1 else None


def attempt_words(attempt: AttemptEntry) -> str:
    """Say why and where an attempt ended, without repeating its outcome."""
    failure = attempt.failure
    why = failure_words(failure) if failure and attempt.outcome != "preempted" else ""
    named = failure and why and (failure.node,) == tuple(attempt.nodes)
    where = f"on {folded(attempt.nodes)}" if attempt.nodes and not named else ""
    return ", ".join(filter(None, [why, where]))


def cause_of(job: ListedJob) -> str:
    """Say why the job waits, failed or ended, if that is known."""
    if job.diagnosis:
        return job.diagnosis.evidence
    if not (failure := job.failure):
        return job.end_note or ""
    return failure_words(failure)


def cause_word(job: ListedJob) -> str | None:
    """Give the same as one word, for a table: the root cause if it is known, or else the reason."""
    if job.failure and job.failure.root_cause != RootCause.UNKNOWN:
        return job.failure.root_cause
    known = job.failure or job.diagnosis
    return known.reason if known else None


def blocker_words(job: BlockingJob, now: float) -> list[str]:
    """Say whose a job in the way is, whether it is working, and how long it has left."""
    about = [name_of(job), tasks_words(job), job.user, job.headline.lower()]
    if job.state == "running":
        end = None if job.estimated_end_is_lower_bound else job.estimated_end_at
        if end and now < end < (job.times_out_at or math.inf):
            about.append(f"expects to finish in {length(end - now)}")
        if job.times_out_at and job.times_out_at > now:
            about.append(f"{length(job.times_out_at - now)} left of its limit")
    return list(filter(None, about))


def failure_words(failure: FailureEntry | Failure) -> str:
    """Say what kind of failure it was, quote its line, and say where it happened."""
    cause = RootCause(failure.root_cause or RootCause.UNKNOWN)
    title, said = cause.about.title, failure.message or failure.exception
    if cause is RootCause.UNKNOWN and failure.reason != "unknown":
        title = words(failure.reason).capitalize()
    is_vague = cause is RootCause.UNKNOWN and failure.reason in ("unknown", "error_exit")
    if said and (is_vague or said.startswith(title)):
        title = said
    elif said and cause not in (RootCause.TIME_LIMIT, RootCause.PREEMPTED):
        title = f"{title}: {said}"
    code = "" if failure.exit_code is None else f"exit code {failure.exit_code}"
    where = ", ".join(filter(None, [code, "" if failure.rank is None else f"rank {failure.rank}"]))
    place = " ".join(filter(None, [where, failure.node and f"on {failure.node}"]))
    return f"{title} ({place})" if place else title


def progress_words(job: ListedJob) -> str | None:
    """Say how far the job has come, in a sentence."""
    of = "" if job.total_steps is None else f" of {job.total_steps}"
    known = [
        (name, joint, f"{shown}{of * (name == 'step')}")
        for name, joint, value, shown in (
            ("step", "", job.step, job.step),
            ("epoch", "in epoch", job.epoch, f"{job.epoch or 0:g}"),
            ("loss", "with a loss of", job.loss, figure(job.loss)),
        )
        if value is not None
    ]
    rest = "".join(f", {joint} {shown}" for _, joint, shown in known[1:])
    return f"Its last {known[0][0]} was {known[0][2]}{rest}." if known else None


def output_words(job: JobDocument) -> str | None:
    """Say why a job's output tells nothing of its progress, and what to do about that."""
    output = job.output
    is_read = job.output_status in (OutputStatus.READ, OutputStatus.NO_PROGRESS_LINES)
    if is_read and output and output.problem:
        return f"Its output is long, so {output.problem}. `traintrace scan` reads all of it."
    if job.output_status in (None, OutputStatus.READ):
        return None
    paths = " and ".join(output.paths) if output else ""
    named = f"Its output, {paths}," if paths else "Its output"
    problem = f" ({output.problem})" if output and output.problem else ""
    return f"{named} {_UNREAD[OutputStatus(job.output_status or '')].format(problem=problem)}"


def last_line_of(job: JobDocument) -> str | None:
    """Give the last line of a job's output, where that helps to tell what it is doing."""
    is_quiet = any(c.holds and c.condition in ("silent", "no_progress") for c in job.conditions)
    is_puzzling = is_quiet or (job.failure and job.failure.root_cause == RootCause.UNKNOWN)
    return job.output.last_line if job.output and is_puzzling else None


def stretch_of(
    job: ListedJob, now: float, name: str, began: float, ended: float | None, attempt: int = 0
) -> Period:
    if ended:
        return Period(name, began, max(began, ended), length(ended - began), False, attempt)
    if job.active:
        return Period(name, began, max(began, now), f"{length(now - began)} so far", True, attempt)
    heard = job.ended_at or job.last_seen_at or job.last_activity_at or began
    lasted = "end not known"
    if job.last_seen_at and heard - began >= 1:
        lasted = f"at least {length(heard - began)}"
    return Period(name, began, max(began, heard), lasted, True, attempt)


def stretches_of(job: ListedJob, now: float) -> list[Period]:
    """Give the job's phases and the times in which it was stopping, in order."""
    phases = sorted([*job.phases, *job.stopping], key=lambda p: (p.attempt, p.start))
    stretches: list[Period] = []
    for phase, following in zip_longest(phases, phases[1:]):
        name, attempt = phase.phase, phase.attempt
        before = stretches[-1] if stretches else None
        if name == "pending" and before and (before.name, before.attempt) == ("running", attempt):
            name = "suspended"
        stretch = stretch_of(job, now, name, phase.start, phase.end, attempt)
        if following and stretch.open:  # we lost sight of the job for a while
            end = following.start
            stretch = Period(name, stretch.start, end, "end not known", True, attempt)
        stretches.append(stretch)
    return stretches


def events_of(job: JobView) -> list[RecordLine]:
    """Give the job's record, oldest first."""
    events = [RecordLine(job.submitted_at, "step", "Submitted")] if job.submitted_at else []
    events += _earlier_ends(job)
    # A restart comes before the phase that it began, and after the end that caused it.
    ended_at = job.ended_at or math.inf
    restarts = [_restart(job, restart) for restart in _own_restarts(job)]
    events += (event for event in restarts if (event.at or math.inf) < ended_at)
    events += _phases(job)
    events += _sub_phases(job)
    if job.final:
        observed = any(c.observed and c.at == job.ended_at for c in job.transitions)
        note = job.end_note or (job.failure.message if job.failure else None) or ""
        word = state_word(job)
        title = word.capitalize() if word == job.state else "Failed, though it exited with 0"
        events.append(RecordLine(job.ended_at, word, title, note, observed))
    elif job.last_seen_at:
        events.append(RecordLine(job.last_seen_at, "unknown", "Last seen"))
    events += (event for event in restarts if (event.at or math.inf) >= ended_at)
    return sorted(events, key=lambda event: event.at or math.inf)


def _own_restarts(job: JobView) -> list[RestartEntry]:
    """Give the job's restarts and the one that followed it. Its run's page has the others."""
    first = job.run_attempts.get(job.job_id, 0)
    around = (first, first + job.attempts[-1].attempt + 1)
    return [r for r in job.run_restarts if r.job_id == job.job_id or r.run_attempt in around]


def _lasting(stretch: Period) -> str:
    return stretch.length if stretch.length == "end not known" else f"for {stretch.length}"


def _phases(job: JobView) -> Iterator[RecordLine]:
    noticed = {(p.start, p.phase == "running") for p in (*job.phases, *job.stopping) if p.observed}
    for stretch in _with_wait_for_turn(job, stretches_of(job, job.now)):
        attempt = f", attempt {stretch.attempt + 1}" if len(job.attempts) > 1 else ""
        observed = (stretch.start, stretch.name == "running") in noticed
        name = stretch.name
        yield RecordLine(
            Time(stretch.start),
            "pending" if name.startswith(_BEHIND) else name,
            name[:1].upper() + name[1:],
            _lasting(stretch) + attempt,
            observed,
        )


def _with_wait_for_turn(job: JobView, stretches: list[Period]) -> list[Period]:
    """In a chain, tell a job's wait for the one before it from its wait in the queue."""
    before = next((r.job_id for r in job.relations if r.kind == RelationKind.FOLLOWS), None)
    if not (before and stretches and stretches[0].name == "pending"):
        return stretches
    first, name, turn_at = stretches[0], f"{_BEHIND} {before}", job.turn_at or math.inf
    if turn_at <= first.start:
        return stretches
    if turn_at >= first.end:
        return [replace(first, name=name), *stretches[1:]]
    queued = stretch_of(job, job.now, "pending", turn_at, None if first.open else first.end)
    return [stretch_of(job, job.now, name, first.start, turn_at), queued, *stretches[1:]]


def _sub_phases(job: JobView) -> Iterator[RecordLine]:
    # A long run saves hundreds of checkpoints, which would bury everything else.
    saves = [step for step in job.sub_phases if step.name == SAVING_CHECKPOINT]
    others = [step for step in job.sub_phases if step.name != SAVING_CHECKPOINT]
    if earlier := saves[:-_LISTED_SAVES]:
        note = f"{counted(len(earlier), 'save')} from here on; the JSON has them as sub_phases"
        yield RecordLine(earlier[0].start, "step", "Earlier checkpoints", note)
    for step in others + saves[-_LISTED_SAVES:]:
        name = step.name
        stretch = stretch_of(job, job.now, name, step.start, step.end)
        note = ": ".join(filter(None, [_lasting(stretch), step.note]))
        yield RecordLine(step.start, "step", name[:1].upper() + name[1:], note)


def _earlier_ends(job: JobView) -> Iterator[RecordLine]:
    """Give the ends after which the job was requeued."""
    for attempt in job.attempts[:-1]:
        if (outcome := attempt.outcome) and outcome in FINAL:
            outcome = outcome_word(outcome, attempt.failure)
            title = f"Attempt {attempt.attempt + 1} {outcome}"
            yield RecordLine(attempt.ended_at, outcome, title, attempt_words(attempt))


def _restart(job: JobView, restart: RestartEntry) -> RecordLine:
    cause = "cause not known" if restart.cause == "unknown" else words(restart.cause)
    title = cause.capitalize() if cause in ("preempted", "rescheduled") else f"Restarted ({cause})"
    began = _what_began(job, restart)
    note = "" if restart.note == f"It was {cause}" else restart.note or ""
    if began:
        note = f"{note.removesuffix('.')}; then {began}" if note else f"then {began}"
    return RecordLine(restart.at, "restart", title, note)


def _what_began(job: JobView, restart: RestartEntry) -> str:
    if restart.run_attempt is not None:
        which = "this job" if restart.job_id == job.job_id else f"job {restart.job_id}"
        return f"the run's attempt {restart.run_attempt + 1} began with {which}"
    return f"attempt {restart.job_attempt + 1} began" if restart.job_attempt else ""

"""A job in its three stages: resolved from its evidence, placed among others, and judged."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from agent.model.causes import RootCause
from agent.model.conditions import Condition, ConditionName
from agent.model.forecast import Deadline, Forecast
from agent.model.journal import Journal
from agent.model.observations import (
    Checkpoint,
    Failure,
    JobFacts,
    LogText,
    Output,
    Restart,
    SubJobFacts,
    Transition,
)
from agent.model.reasons import REASONS
from agent.model.states import (
    Kind,
    Origin,
    Outcome,
    OutputStatus,
    PendingReason,
    RelationKind,
    RestartCause,
    RunShape,
    State,
)
from agent.model.totals import OperationTotals
from agent.model.users import Owner
from agent.model.values import latest

BLOCKERS = "{blockers}"  # in a finding, where the jobs in the way are to be named

# The condition that gives the deadline of each phase.
_DEADLINES = (ConditionName.STUCK_PENDING, ConditionName.STUCK_PREPARING, ConditionName.NO_PROGRESS)
_LEAST_MEASURED_SECONDS = 1.0


class Phase(Struct, frozen=True, gc=False):
    name: State
    start: float
    end: float | None  # None while it lasts, or when its end was never learned
    attempt: int = 0
    observed: bool = False  # it began at or before `start`, which is when we noticed


def start_of(name: State, phases: Iterable[Phase]) -> float | None:
    """Give when the first phase of a kind began."""
    for phase in phases:
        if phase.name is name:
            return phase.start
    return None


def placed_phase(phases: Iterable[Phase]) -> Phase | None:
    """Give the phase with which a job or an attempt left the queue."""
    for phase in phases:
        if phase.name is not State.PENDING:
            return phase
    return None


def _closed_seconds(phases: Iterable[Phase]) -> dict[State, float]:
    seconds: dict[State, float] = {}
    for phase in phases:
        if phase.end is not None:
            seconds[phase.name] = seconds.get(phase.name, 0.0) + phase.end - phase.start
    return seconds


class Attempt(Struct, frozen=True, gc=False):
    """One pass through pending, preparing and running."""

    number: int  # from 0
    phases: tuple[Phase, ...]
    accelerators: int | None
    outcome: Outcome | None  # None while it lasts
    ended_at: float | None
    failure: Failure | None = None
    # These are set only for an earlier attempt. For the last, read the job's facts.
    accelerator_type: str | None = None
    eligible_at: float | None = None
    interrupted: RestartCause | None = None
    is_last: bool = False
    nodes: tuple[str, ...] = ()  # all that it ran on, as far as the platform names them

    @property
    def ended_the_job(self) -> bool:
        """The job reached a final state here, even if it was requeued afterwards."""
        return self.outcome not in (None, Outcome.PREEMPTED, Outcome.RESTARTED)

    @property
    def root_cause(self) -> RootCause | None:
        """Why it failed or was cut short, if it is over and did."""
        if self.outcome is None or self.outcome is Outcome.CANCELLED:
            return None
        if self.failure:
            return self.failure.root_cause or RootCause.UNKNOWN
        if self.outcome is Outcome.PREEMPTED:
            return RootCause.PREEMPTED
        return RootCause.UNKNOWN if self.outcome is Outcome.FAILED else None

    @property
    def extent(self) -> tuple[float, float]:
        """The times between which the job's journal is about this attempt."""
        start = self.phases[0].start if self.phases and self.number else 0.0
        return start, math.inf if self.is_last else self.ended_at or math.inf

    def closed_seconds(self) -> dict[State, float]:
        return _closed_seconds(self.phases)


class SubJob(Struct, frozen=True):
    facts: SubJobFacts
    state: State
    operations: dict[str, OperationTotals]
    first_operation_at: float | None
    last_operation_at: float | None


class Relation(Struct, frozen=True, array_like=True, gc=False):
    """Another job that this one is tied to, and how we know."""

    kind: RelationKind
    job_id: str
    method: str


class ChainPlace(Struct, frozen=True, omit_defaults=True, gc=False):
    """How a job stands to those before and after it in a chain."""

    follows: Relation | None = None
    turn_at: float | None = None  # when the job that it follows ended
    next_job_id: str | None = None
    next_step: int | None = None  # the first that the next job logged


class Correlation(NamedTuple):
    """What a platform concludes about a job from the jobs around it."""

    fed_by: Relation | None = None
    restart: Restart | None = None


class QueueKey(NamedTuple):
    """Names a queue: by pool and accelerator type if we know its capacity, or by pool and kind."""

    pool: str
    accelerator_type: str | None = None
    kind: Kind | None = None


class Diagnosis(Struct, frozen=True):
    """Why a job is pending."""

    reason: PendingReason
    finding: str = ""  # what we see for ourselves, in a sentence or two
    blocked_by: tuple[str, ...] = ()  # job ids
    without_capacity: bool = False  # there were no fresh capacity figures to judge by
    conclusive: bool = False  # it comes from a platform that explains every wait
    more_blockers: int = 0  # beyond those in `blocked_by`
    words: LogText | None = None  # the platform's own account
    names_blockers: bool = False  # the platform's reason needs `blocked_by` to explain it
    own_advice: str | None = None  # for the platform's exact reason

    @property
    def advice(self) -> str:
        return self.own_advice or REASONS[self.reason].advice


class LastKnownReason(Struct, frozen=True, array_like=True, gc=False):
    """The last reason that had evidence behind it. Alerts use it, so an outage moves none."""

    reason: PendingReason
    since: float


class Estimate(NamedTuple):
    at: float
    is_lower_bound: bool


class ResolvedJob(Struct, frozen=True, gc=False):
    """What a job's own evidence shows."""

    source: str
    platform: str
    job_id: str
    kind: Kind
    state: State
    active: bool  # these two follow from the state, and are read more often than anything else
    final: bool
    facts: JobFacts  # for each field, the best report's value
    labels: dict[str, str]  # only those that the source allow-lists, and `team` if users have teams
    team: str | None
    stated_owner: Owner  # before the map of users, which `facts.user` and `team` have been through
    confirmed: bool  # the state comes from the platform, and not from a client's files
    missing: bool  # the platform no longer knows this job

    submitted_at: float | None
    started_at: float | None
    ended_at: float | None
    last_progress_at: float | None
    last_error_at: float | None
    last_activity_at: float | None  # the latest of all the job's own times
    transitions: tuple[Transition, ...]
    phases: tuple[Phase, ...]
    sub_jobs: dict[str, SubJob]
    journal: Journal
    attempts: tuple[Attempt, ...]  # never empty
    own_restarts: tuple[Restart, ...]  # those that its own evidence shows
    needs_accelerators: bool
    next_progress_by: float | None  # for a running job whose progress we can see
    client_heard_at: float | None  # when its own log last reported on it
    trusted_until: float | None  # when a state that only a client gave turns unknown
    waiting_for: tuple[str, ...]  # those of the jobs that it depends on that are still active
    predates_agent: bool  # it ended before its source was first watched
    run_shape: RunShape
    output_status: OutputStatus | None  # None until it has been looked for

    @property
    def failure(self) -> Failure | None:
        """Why it failed. A job whose script exited with 0 can have crashed or diverged too."""
        return self.attempts[-1].failure

    @property
    def has_failed(self) -> bool:
        return self.final and (self.state is State.FAILED or self.failure is not None)

    @property
    def output(self) -> Output | None:
        return self.journal.output_of(self.attempts[-1].number)

    @property
    def sound_checkpoints(self) -> list[Checkpoint]:
        """Those from which it could resume: none that was saved after its loss had diverged."""
        ruined = [
            (at, each.extent[1])
            for each in self.attempts
            if self.journal.checkpoints and (at := self.journal.diverged_at(*each.extent))
        ]
        saved = self.journal.checkpoints
        return [each for each in saved if not any(at < each.at <= end for at, end in ruined)]

    @property
    def open_phase(self) -> Phase | None:
        if self.active and self.phases and self.phases[-1].end is None:
            return self.phases[-1]
        return None

    @property
    def suspended(self) -> bool:
        """It has run in this attempt, and waits to go on where it was."""
        ran = (phase.name is State.RUNNING for phase in self.attempts[-1].phases)
        return self.state is State.PENDING and any(ran)

    def stands_for(self, task: int) -> bool:
        """Say whether that task of its array waits under this job's id."""
        ranges = self.facts.task_ranges if (self.facts.tasks or 1) > 1 else None
        return any(task in range(*each) for each in ranges or ())

    @property
    def last_seen_at(self) -> float | None:
        """When the platform or a log last told of a job that we have since lost sight of."""
        if self.state is not State.UNKNOWN or self.confirmed:
            return None
        # A file that tells of several jobs is rewritten long after some of them.
        told_at = None if self.facts.origin is Origin.FILE else self.facts.at
        return latest(self.last_activity_at, told_at or None)

    @property
    def times_out_at(self) -> float | None:
        """When the platform will end the job if nothing changes."""
        facts = self.facts
        if self.state is State.PENDING and facts.pending_timeout and self.submitted_at:
            return self.submitted_at + facts.pending_timeout
        if facts.time_limit and (phase := self.open_phase) and phase.name is State.RUNNING:
            ran = self.attempts[-1].closed_seconds().get(State.RUNNING, 0.0)
            return phase.start + facts.time_limit - ran
        # Without a feed of progress, we cannot tell when it was last busy.
        if self.state is State.RUNNING and facts.idle_timeout and self.last_progress_at:
            return max(self.last_progress_at, self.started_at or 0.0) + facts.idle_timeout
        return None

    @property
    def estimated_end(self) -> Estimate | None:
        """When it will finish: at the pace that we measure, or else by its own estimate."""
        points = self.journal.training[-1:] + self.journal.evaluation[-1:]
        if not (points and self.active):
            return None
        if measured := self._measured_end():
            return Estimate(measured, is_lower_bound=False)
        point = max(points, key=lambda point: point.at)
        if point.at >= self.attempts[-1].extent[0] and point.remaining is not None:
            return Estimate(point.at + point.remaining, point.remaining_is_lower_bound)
        return None

    def _measured_end(self) -> float | None:
        """Go by the later half of the attempt's steps, evaluations and saves included."""
        total, since = self.output and self.output.total_steps, self.attempts[-1].extent[0]
        steps: list[tuple[float, int]] = []  # latest first, back to where the program last began
        for point in reversed(self.journal.training if total else ()):
            if point.at < since or point.step is None or (steps and point.step > steps[-1][1]):
                break
            steps.append((point.at, point.step))
        if not total or not steps:
            return None
        (at, step), (earlier_at, earlier_step) = steps[0], steps[len(steps) // 2]
        if step == earlier_step or at - earlier_at < _LEAST_MEASURED_SECONDS:
            return None
        return at + max(0, total - step) * (at - earlier_at) / (step - earlier_step)

    @property
    def more_jobs_needed(self) -> int | None:
        """How many more jobs with the same time limit it will take to finish, if any."""
        limit, ends_at = self.facts.time_limit, self.times_out_at
        estimate = self.estimated_end if limit and self.state is State.RUNNING else None
        if not (limit and ends_at and estimate and estimate.at > ends_at):
            return None
        began = ends_at - limit
        first_at = next((p.at for p in self.journal.training if p.at >= began), began)
        return math.ceil((estimate.at - ends_at) / max(limit / 2, ends_at - first_at))

    @property
    def step(self) -> int | None:
        """Its last step, which counts within its epoch if the program counts no others."""
        training, output = self.journal.training, self.output
        return (output and output.step_in_epoch) or (training[-1].step if training else None)

    @property
    def platform_estimated_start(self) -> float | None:
        wait = self.facts.wait
        return wait.expected_start if wait and self.state is State.PENDING else None

    def closed_seconds(self) -> dict[State, float]:
        """Give the time spent in each phase, over its closed occurrences."""
        return _closed_seconds(self.phases)


class PlacedJob(ResolvedJob, frozen=True):
    """A job with what follows from its neighbours: its run and its queue."""

    run_id: str
    fed_by: Relation | None
    inferred_restart: Restart | None  # it follows a failed job of its run
    chain: ChainPlace
    superseded_by: str | None  # it failed, and its run has gone on in that job
    queue: QueueKey | None  # only while active
    diagnosis: Diagnosis | None  # only while pending
    group_keys: tuple[str, ...]  # under which its neighbours find it

    @property
    def relations(self) -> list[Relation]:
        found = list(filter(None, (self.fed_by, self.chain.follows)))
        if stated := self.facts.depends_on:
            found += (Relation(RelationKind.DEPENDS_ON, id_, "stated") for id_ in stated)
        return found

    @property
    def restarts(self) -> tuple[Restart, ...]:
        inferred = self.inferred_restart
        return (inferred, *self.own_restarts) if inferred else self.own_restarts


class Job(PlacedJob, frozen=True):
    """A job with all that has been decided about it. Only these are published."""

    conditions: tuple[Condition, ...]  # gravest first
    last_known_reason: LastKnownReason | None
    eligible_at: float | None  # when its hold, dependency or begin time was over
    forecast: Forecast | None  # only while pending
    deadline: Deadline | None  # only while pending, and if the site has set no limit for its wait
    trace_id: str
    traced: bool  # a span of it has been queued or sent, so there is a trace to link to
    changed_at: float  # when we last learned something new
    failure_seen_at: float | None
    counted: bool  # it is final, and the counters have it

    @property
    def stuck_at(self) -> float | None:
        """When the current phase becomes overdue."""
        for condition in self.conditions:
            if condition.name in _DEADLINES:
                return condition.due_at
        return None

    @property
    def gravest_condition(self) -> Condition | None:
        for condition in self.conditions:
            if condition.holds:
                return condition
        return None

    @property
    def attention(self) -> str | None:
        return condition.name.about.attention if (condition := self.gravest_condition) else None

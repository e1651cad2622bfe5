"""Everything a source may say. Observations are immutable, and repeating one is harmless."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Struct

from agent.model.budget import WorkLog
from agent.model.causes import RootCause
from agent.model.idleness import Idleness
from agent.model.inventory import Inventory
from agent.model.states import (
    Bound,
    FailureReason,
    InTheWay,
    Kind,
    Origin,
    OutputStatus,
    PendingReason,
    RejectReason,
    RestartCause,
    State,
)
from agent.model.totals import OperationTotals

# Text that may quote a job's own output. `web.hide_log_text` empties every field of this type.
LogText = Annotated[str, "log text"]

LIVE_FEED = ""  # the `log_id` of a live tail, which overlaps all of its sub-job's files
SAVING_CHECKPOINT = "checkpoint"  # the name of the interval in which a checkpoint is saved


class Failure(Struct, frozen=True, omit_defaults=True):
    reason: FailureReason = FailureReason.UNKNOWN
    message: LogText | None = None
    exit_code: int | None = None
    node: str | None = None
    # Of several reports of one failure, the most specific gives the message. Below 0 is a symptom.
    specificity: int = 0
    root_cause: RootCause | None = None  # None leaves it to the words of `message`
    exception: str | None = None  # the name of its type
    rank: int | None = None


class Wait(Struct, frozen=True, omit_defaults=True, gc=False):
    """The platform's own account of why a job is pending. An empty one withdraws an earlier."""

    reason: PendingReason | None = None  # `UNKNOWN` if it gives one that we cannot map
    words: LogText | None = None
    blocked_by: tuple[str, ...] = ()  # job ids
    expected_start: float | None = None  # the platform's own estimate
    advice: str | None = None  # what to do, where the usual advice for `reason` does not fit
    in_the_way: InTheWay | None = None
    limit_label: str | None = None  # the jobs under its limit have the same value of this label


class JobFacts(Struct, frozen=True, omit_defaults=True, gc=False):
    """One report on a job. None means "not stated", and never erases what is known."""

    job_id: str
    origin: Origin
    at: float  # when this was true; the later report of an origin wins

    state: State | None = None
    platform_state: str | None = None
    kind: Kind | None = None
    name: str | None = None
    user: str | None = None
    namespace: str | None = None
    model: str | None = None
    pool: str | None = None
    folder: str | None = None  # where it keeps its results, or else the path of its log
    workflow_id: str | None = None
    labels: dict[str, str] | None = None
    systems: tuple[str, ...] | None = None
    accelerators: int | None = None
    accelerator_type: str | None = None
    submitted_at: float | None = None
    eligible_at: float | None = None  # when its hold, dependency or begin time was over
    ended_at: float | None = None
    failure: Failure | None = None
    end_note: LogText | None = None  # for people: why a job that did not fail is over
    nodes: int | None = None
    priority: int | None = None  # lower goes first
    wait: Wait | None = None
    queue_position: int | None = None  # jobs ahead of it, so 0 is next
    cache_hit: bool | None = None  # a compile that found its result ready
    pending_timeout: float | None = None  # seconds until the platform ends a wait
    idle_timeout: float | None = None  # seconds without progress until the platform ends the job
    depends_on: tuple[str, ...] | None = None  # jobs that must end before it can go on
    family: str | None = None  # equal for the jobs that may carry on each other's training
    one_at_a_time: bool | None = None  # it waits until the earlier jobs of its name have ended
    provisional_until: float | None = None  # until then, the same input may yet change its outcome
    auto_restart: bool | None = None  # its client will submit another job if this one fails
    time_limit: float | None = None  # seconds for which an attempt may run
    tasks: int | None = None  # how many of an array's tasks wait under this id
    task_ranges: tuple[tuple[int, int, int], ...] | None = None  # their numbers, as for `range`
    recurring: bool | None = None  # it runs again by a timetable, and that is no restart
    # With a final state: why the platform cut the attempt short. If another attempt follows, this
    # one counts as a restart, and not as an end of the job.
    interrupted: RestartCause | None = None

    # These three merge key by key.
    details: dict[str, str] = {}  # for people; views show them and never branch on them
    links: dict[str, str] = {}
    hints: dict[str, str | float] = {}  # for the platform's own correlation; never shown


class SubJobFacts(Struct, frozen=True, omit_defaults=True):
    """One report on a sub-job. It merges as `JobFacts` does."""

    job_id: str
    origin: Origin
    at: float
    sub_job_id: str

    state: State | None = None
    type: str | None = None
    platform_state: str | None = None
    model: str | None = None
    accelerators: int | None = None
    reason: str | None = None  # a label value, so a short code; "" withdraws an earlier one


class JobMissing(Struct, frozen=True):
    """The platform was asked for this job, and does not know it."""

    job_id: str
    at: float


class Transition(Struct, frozen=True, order=True, omit_defaults=True, gc=False):
    """The job entered a state. A phase lasts from one transition to the next."""

    job_id: str
    origin: Origin
    at: float
    state: State
    attempt: int = 0
    observed: bool = False  # `at` is when we noticed, because the platform gave no time
    bound: Bound = Bound.EXACT


class Interval(Struct, frozen=True, array_like=True, gc=False):
    """A stretch within a phase. To close it, report the same name and start with an `end`."""

    job_id: str
    name: str  # becomes a span's name, so it holds no id
    start: float
    end: float | None = None
    note: LogText | None = None


class Restart(Struct, frozen=True, array_like=True, gc=False):
    """A run began again. Reports of one `attempt` count once, whichever job they come with."""

    job_id: str
    attempt: int  # the attempt that this began: 1 for the first restart
    at: float | None
    cause: RestartCause = RestartCause.UNKNOWN
    note: LogText | None = None


class Notice(Struct, frozen=True, order=True, array_like=True, gc=False):
    """A warning or an error from the job's own log, for people to read."""

    job_id: str
    at: float
    text: LogText
    sub_job_id: str = ""  # empty where it is not known which one


class Progress(Struct, frozen=True, array_like=True, gc=False):
    """The job is working. With no figures it is only a sign of life."""

    job_id: str
    at: float
    step: int | None = None
    loss: float | None = None  # may be NaN or infinite
    samples_per_second: float | None = None
    remaining: float | None = None  # seconds, by the job's own estimate
    remaining_is_lower_bound: bool = False
    evaluation: bool = False
    starting: bool = False  # it is setting up a loop, whose first step may take much longer
    sub_job_id: str = ""  # where each of a job's sub-jobs has its own steps and loss


class Checkpoint(Struct, frozen=True, array_like=True, gc=False):
    job_id: str
    checkpoint_id: LogText
    at: float
    step: int | None = None
    loss: float | None = None
    type: str | None = None


class Output(Struct, frozen=True, omit_defaults=True):
    """How an attempt's own output stands. A later report replaces an earlier one."""

    job_id: str
    at: float
    attempt: int
    status: OutputStatus
    paths: tuple[str, ...] = ()
    problem: str | None = None  # why it cannot be read, or which part of it was not
    read_through: float | None = None  # while it cannot: when it last could
    grew_at: float | None = None
    gaps: tuple[float, ...] = ()  # the latest between two arrivals of lines, which may be bursts
    last_line: LogText | None = None
    epoch: float | None = None
    step_in_epoch: int | None = None  # where the program counts no steps from its start
    total_steps: int | None = None
    busy: bool = False  # with something other than steps, so that any growth is a sign of life
    finished: bool = False  # its training
    diverged_at: float | None = None  # may be before the first loss that is not finite
    failure: Failure | None = None
    crashed: bool = False  # that failure surely ended the program, whatever its script returns


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """The latest use of a job's hardware. Ratios are means over its devices, and amounts sums."""

    job_id: str
    sub_job_id: str  # empty for a job that has none
    at: float
    accelerator_ratio: float | None = None
    accelerator_memory_ratio: float | None = None
    accelerator_memory_bytes: float | None = None
    power_watts: float | None = None
    cpu_ratio: float | None = None
    memory_ratio: float | None = None


class Operation(Struct, frozen=True, array_like=True, gc=False):
    name: str
    start: float
    duration: float
    error: str | None = None
    request_bytes: int | None = None
    response_bytes: int | None = None


class OperationLog(Struct, frozen=True, omit_defaults=True):
    """The totals of one feed of a sub-job's operations, from its start."""

    job_id: str
    sub_job_id: str
    log_id: str  # equal for copies of one log
    totals: dict[str, OperationTotals]
    first_at: float | None = None
    last_at: float | None = None
    last_error_at: float | None = None
    caught_up: bool = True  # False while the reader is still behind the feed's end


class OperationSamples(Struct, frozen=True):
    """Single operations that may deserve a span. They are not counted."""

    job_id: str
    sub_job_id: str
    operations: tuple[Operation, ...]


Observation = (
    JobFacts
    | SubJobFacts
    | JobMissing
    | Transition
    | Interval
    | Restart
    | Notice
    | Progress
    | Checkpoint
    | Output
    | Usage
    | Idleness
    | OperationLog
    | OperationSamples
    | WorkLog
)


class Rejection(Struct, frozen=True, gc=False):
    """A record that was skipped. `detail` names the cause and never quotes the record."""

    reason: RejectReason
    detail: str
    line: int | None = None
    where: str = ""  # the file or command; the reader fills it in


class ReadBack(Struct, frozen=True):
    """With this batch, every job that ended in this time has been read from the platform's past."""

    since: float | None  # None is when the source was first watched
    until: float


@dataclass(slots=True)
class Batch:
    """What a collector found. The engine commits all of it or none of it."""

    observations: list[Observation] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    cursors: dict[str, bytes | None] = field(default_factory=dict)  # None forgets a cursor
    inventories: list[Inventory] = field(default_factory=list)
    read_back: ReadBack | None = None

    def __bool__(self) -> bool:
        return bool(self.observations or self.rejections or self.cursors or self.inventories)

    def extend(self, other: "Batch") -> None:
        self.observations += other.observations
        self.rejections += other.rejections
        self.cursors |= other.cursors
        self.inventories += other.inventories
        self.read_back = other.read_back or self.read_back

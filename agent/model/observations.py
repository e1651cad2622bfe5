"""Everything a source may say. Observations are immutable, and repeating one is harmless."""

from dataclasses import dataclass, field

from msgspec import Struct

from agent.model.states import FailureReason, Kind, Origin, RejectReason, State
from agent.model.totals import OperationTotals

LIVE_FEED = ""  # the `log_id` of a live tail, which overlaps all of its sub-job's files


class Failure(Struct, frozen=True, omit_defaults=True):
    reason: FailureReason = FailureReason.UNKNOWN
    message: str | None = None
    exit_code: int | None = None
    node: str | None = None


class JobFacts(Struct, frozen=True, omit_defaults=True):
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
    workflow_id: str | None = None
    labels: dict[str, str] | None = None
    systems: tuple[str, ...] | None = None
    accelerators: int | None = None
    accelerator_type: str | None = None
    submitted_at: float | None = None
    ended_at: float | None = None
    failure: Failure | None = None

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


Observation = JobFacts | SubJobFacts | JobMissing | Transition | OperationLog | OperationSamples


@dataclass(frozen=True, slots=True)
class Rejection:
    """A record that was skipped. `detail` names the cause and never quotes the record."""

    reason: RejectReason
    detail: str
    line: int | None = None
    where: str = ""  # the file or command; the reader fills it in


@dataclass(slots=True)
class Batch:
    """What a collector found. The engine commits all of it or none of it."""

    observations: list[Observation] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    cursors: dict[str, bytes | None] = field(default_factory=dict)  # None forgets a cursor

    def extend(self, other: "Batch") -> None:
        self.observations += other.observations
        self.rejections += other.rejections
        self.cursors |= other.cursors

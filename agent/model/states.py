"""The closed sets that describe a job's life."""

from enum import IntEnum, StrEnum
from typing import Any, Self


class Described(StrEnum):
    """A set in which each member is written as its name, and what is known about it."""

    about: Any

    def __new__(cls, name: str, about: object = None) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.about = name, about
        return member


class State(StrEnum):
    PENDING = "pending"
    PREPARING = "preparing"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    ENDED = "ended"  # over, outcome not known
    UNKNOWN = "unknown"


PHASES = (State.PENDING, State.PREPARING, State.RUNNING)
ACTIVE = (*PHASES, State.STOPPING)
FINAL = (State.SUCCEEDED, State.FAILED, State.CANCELLED, State.ENDED)


class InTheWay(StrEnum):
    """Which jobs a platform's reason for a wait points to, without naming them."""

    HOLDERS = "holders"  # those that run in its pool
    JOBS_AHEAD = "jobs_ahead"
    OWN_JOBS = "own_jobs"  # its owner's, under the same limit
    SHARED_LIMIT = "shared_limit"  # anyone's, under the same limit


class Outcome(StrEnum):
    """How an attempt ended: in one of the final states, or by giving way to the next attempt."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    ENDED = "ended"
    PREEMPTED = "preempted"
    RESTARTED = "restarted"


class Kind(StrEnum):
    COMPILE = "compile"
    EXECUTE = "execute"
    IMAGE_BUILD = "image_build"
    JOB = "job"


class RunShape(StrEnum):
    """How the jobs of one run stand to each other."""

    ONE_AFTER_ANOTHER = "one_after_another"  # stages and restarts of one training
    SIDE_BY_SIDE = "side_by_side"  # peers, as an array's tasks are: none takes over from another


class Origin(IntEnum):
    """Where evidence came from. The higher origin wins a disagreement."""

    FILE = 1
    LOG = 2
    API = 3


class Bound(IntEnum):
    """How well the time of a transition marks the moment at which the state began."""

    EXACT = 0
    NOT_BEFORE = 1  # it may include the start-up that came first
    NOT_AFTER = 2  # something that happened at this time shows that the state had begun


class FailureReason(StrEnum):
    OUT_OF_MEMORY = "out_of_memory"
    HARDWARE = "hardware"
    STALLED = "stalled"
    NOT_SCHEDULED = "not_scheduled"
    START_UP = "start_up"
    ERROR_EXIT = "error_exit"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    UNKNOWN = "unknown"


class OutputStatus(StrEnum):
    """What a job's own output has told, or why it has told nothing."""

    READ = "read"
    NO_PROGRESS_LINES = "no_progress_lines"
    EMPTY = "empty"
    MISSING = "missing"
    UNREADABLE = "unreadable"
    NOT_WATCHED = "not_watched"
    SHARED = "shared"


class RejectReason(StrEnum):
    MALFORMED = "malformed"  # not the syntax that the format has
    INVALID = "invalid"  # the right syntax, but a needed field is missing or wrong
    TOO_LARGE = "too_large"
    UNKNOWN_STATE = "unknown_state"  # the job is kept, as unknown
    FUTURE_TIME = "future_time"  # well ahead of the moment at which it was read


class PendingReason(StrEnum):
    """Why a job waits. `agent.model.reasons` says what each means."""

    CAPACITY = "capacity"
    QUOTA = "quota"
    CONCURRENCY_LIMIT = "concurrency_limit"
    UNSCHEDULABLE = "unschedulable"
    IDLE_CAPACITY = "idle_capacity"
    INTENDED = "intended"
    UNKNOWN = "unknown"


class RelationKind(StrEnum):
    FED_BY = "fed_by"  # it runs what the other job built
    FOLLOWS = "follows"  # it carries on the other job's training, as the next attempt of its run
    DEPENDS_ON = "depends_on"  # it cannot go on until the other job has ended


class RestartCause(StrEnum):
    PREEMPTED = "preempted"
    RESCHEDULED = "rescheduled"
    OUT_OF_MEMORY = "out_of_memory"
    HARDWARE = "hardware"
    STALLED = "stalled"
    FAILURE = "failure"
    UNKNOWN = "unknown"

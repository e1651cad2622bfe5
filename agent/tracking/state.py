"""What is remembered about a source. Published values are never changed, only replaced."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from agent.collect.plugin.collectors import JOBS_COLLECTOR
from agent.collect.plugin.source import FILES_COLLECTOR, Source
from agent.model.conditions import Clock, ConditionName
from agent.model.counters import SourceCounters
from agent.model.events import Notification, Subscription
from agent.model.forecast import Deadline, Forecast
from agent.model.job import ChainPlace, Job, LastKnownReason, QueueKey, Relation, ResolvedJob
from agent.model.ledger import LedgerRow
from agent.model.observations import Rejection, Restart
from agent.model.spans import Span
from agent.model.totals import Histogram
from agent.model.users import Users
from agent.tracking.evidence.merge import Evidence
from agent.tracking.inventory import InventoryCache
from agent.tracking.traces.waits import WaitRecord

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

TimeRange = tuple[float, float]  # a start and an end


class Place(Struct, frozen=True, omit_defaults=True, gc=False):
    """A job's place in its run. It is kept so that the job can be read without its neighbours."""

    run_id: str | None = None  # None until it has been placed
    fed_by: Relation | None = None
    inferred_restart: Restart | None = None
    superseded_by: str | None = None
    chain: ChainPlace = ChainPlace()


class Waiting(Struct, frozen=True, omit_defaults=True, gc=False):
    """What has been concluded and forecast about a job's wait in the queue."""

    last_known_reason: LastKnownReason | None = None
    released_at: float | None = None  # when we saw its hold, dependency or begin time end
    forecast: Forecast | None = None
    first_forecast: Forecast | None = None  # of this wait; it is the one that is scored
    deadline: Deadline | None = None


class Counting(Struct, frozen=True, omit_defaults=True, gc=False):
    """Which of a job's attempts and operations have been counted, so that none is twice."""

    final_seen_at: float | None = None
    failure_seen_at: float | None = None
    counted_attempts: int = 0  # the counters have every attempt with a lower number
    counted_through: float = 0.0  # the end of the last of those
    counted_operations: dict[str, Histogram] = {}
    ledger_offset: int = 0  # the ledger's rows below this are of a pruned job with the same id


class Tracing(Struct, frozen=True, omit_defaults=True, gc=False):
    """Which of a job's spans have gone to the outbox."""

    trace_id: str | None = None  # frozen once the job has a span
    announced_at: float | None = None  # the time on its `submitted` marker
    spans_pending_since: float | None = None  # it has phases or sub-phases that are yet to be sent
    phases_sent_through: float = 0.0
    first_attempt_of_span: int = 0  # a job that ended and was requeued begins a new span
    span_sent: bool = False  # the job's own span: it goes once it is counted or given up on
    traced: bool = False  # tracing was on when that span was due
    run_idle: bool = False  # it no longer holds back its run's root span
    has_spans: bool = False  # at least one has gone to the outbox
    waits: dict[int, WaitRecord] = {}  # by attempt
    marked: tuple[ConditionName, ...] = ()  # the conditions that hold, and have had their marker
    markers: int = 0


class JobRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """The stored form of a job: its evidence, and what has been decided and done about it."""

    evidence: Evidence = Evidence()
    changed_at: float = 0.0
    rejected_times: tuple[float, ...] = ()  # so that a poll that repeats one counts it once
    place: Place = Place()
    waiting: Waiting = Waiting()
    counting: Counting = Counting()
    tracing: Tracing = Tracing()
    notified: dict[str, str] = {}  # by kind of event: the last occasion that was notified


class SourceRecord(Struct, frozen=True, omit_defaults=True):
    """The stored form of a source."""

    first_start: float
    forgotten_through: float = 0.0  # jobs this old have left the ledger, and are not added again
    counters: SourceCounters = SourceCounters()
    last_success: dict[str, float] = {}  # by collector: when its last good pass began
    capacity_read_at: float = 0.0
    jobs_seen: int = 0  # counted only up to the number from which a deadline may be learned
    covered: tuple[TimeRange, ...] = ()  # in order; every job that was under way in them is known
    read_back: TimeRange | None = None  # how much of the platform's past has been read


class LastRow(NamedTuple):
    attempt: int
    last_seen_at: float | None
    has_outcome: bool


class Archive(Protocol):
    """The jobs of one source that are on disk and not in memory."""

    def record(self, job_id: str) -> JobRecord | None: ...

    def members(self, key: str) -> Collection[str]:
        """Give the ids of the jobs that have this among their `group_keys`."""

    def last_row(self, job_id: str) -> LastRow | None:
        """Say what the ledger has for a job, which may have been pruned."""


@dataclass(frozen=True, slots=True)
class SourceState:
    """The jobs in memory: those that are active, or may yet change, or finished recently."""

    source: Source
    record: SourceRecord
    records: dict[str, JobRecord] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    inventory: InventoryCache = field(default_factory=InventoryCache)
    restarts: dict[str, tuple[Restart, ...]] = field(default_factory=dict)  # by run

    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    queues: dict[QueueKey, tuple[str, ...]] = field(default_factory=dict)
    due: dict[str, float] = field(default_factory=dict)  # when time alone changes it
    first_due: float = math.inf  # no later than the earliest of those
    awaiting_pass: dict[str, bool] = field(default_factory=dict)
    # Jobs that may leave memory, the oldest first by these times. `history` predates the agent.
    finished: dict[str, float] = field(default_factory=dict)
    history: dict[str, float] = field(default_factory=dict)

    @property
    def next_change_at(self) -> float:
        return min(self.inventory.next_change_at, self.first_due)


@dataclass(frozen=True, slots=True)
class Policy:
    tracing: bool = False
    backfill: float = 86400.0
    close_run_after: float = 900.0
    count_after: float = 600.0  # the longest wait for a collector, before a job is counted
    give_up_after: float = 86400.0
    keep_history: float = 30 * 86400.0
    keep_ledger: float = 400 * 86400.0
    idle_capacity_after: float = 300.0
    unschedulable_after: float = 300.0
    users: Users = field(default_factory=Users)
    subscriptions: tuple[Subscription, ...] = ()
    forecasting: bool = False  # a forecaster runs, so an "auto" deadline waits for its word
    doubts_clock: bool = False  # the clock has leapt, so nothing is pruned or archived by age
    starting: bool = False  # the disk may be full, so nothing leaves memory yet
    is_scan: bool = False  # saved output is taken as it stands, and every job stays in memory
    quotes_private_text: bool = False  # lines may be kept from files that not everyone may read
    close_all: bool = False  # no more evidence will come, so every job's spans are due


@dataclass(frozen=True, slots=True)
class StepContext:
    """What is the same for every job of a source at one moment."""

    source: Source
    record: SourceRecord
    policy: Policy
    now: float

    def read_through(self, clock: Clock) -> float:
        """Give the time up to which the inputs behind a kind of deadline have been read."""
        successes = self.record.last_success
        polled_at = successes.get(JOBS_COLLECTOR, 0.0)
        if clock is Clock.CAPACITY:
            return min(polled_at, self.record.capacity_read_at)
        if clock is Clock.PROGRESS and self.source.reads_files:
            return min(polled_at, successes.get(FILES_COLLECTOR, polled_at))
        return polled_at

    def is_recent(self, job: ResolvedJob) -> bool:
        return (job.last_activity_at or 0.0) >= self.now - self.policy.backfill

    def is_traced(self, job: ResolvedJob) -> bool:
        watched = job.active or (job.last_activity_at or 0.0) >= self.record.first_start
        return self.policy.tracing and (watched or self.is_recent(job))


@dataclass(slots=True)
class Changes:
    """What one step must write, in one transaction."""

    records: dict[str, JobRecord] = field(default_factory=dict)
    ledger: dict[str, tuple[LedgerRow, ...]] = field(default_factory=dict)  # all of a job's rows
    restored: list[str] = field(default_factory=list)  # taken out of the archive
    archived: list[tuple[Job, JobRecord]] = field(default_factory=list)
    pruned: list[str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    operation_spans: list[Span] = field(default_factory=list)  # these compete for a budget
    complete_traces: set[str] = field(default_factory=set)  # all of their operations are known
    notifications: list[Notification] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)  # found by tracking, for the log

    @property
    def touches_spans(self) -> bool:
        return bool(self.spans or self.operation_spans or self.complete_traces)

    @property
    def touches_archive(self) -> bool:
        return bool(self.restored or self.archived)

    def __bool__(self) -> bool:
        writes = self.records or self.ledger or self.pruned or self.rejections
        return bool(writes) or self.touches_archive or self.touches_spans


class Draft(Generic[Key, Value]):
    """Changes to a published table, which other threads go on reading. Putting None deletes.

    The first change copies the table, so many changes belong in one step. A persistent map would
    save the copy, but would cost more than that each time that a page or a scrape reads it through.
    """

    def __init__(self, published: dict[Key, Value]) -> None:
        self.table = self._published = published

    def put(self, key: Key, value: Value | None) -> None:
        if self.table.get(key) is value:
            return
        if self.table is self._published:
            self.table = self.table.copy()
        if value is None:
            del self.table[key]
        else:
            self.table[key] = value


class IndexDraft(Generic[Key]):
    """Changes to a published index, which gives the ids of the jobs that have each key."""

    def __init__(self, published: dict[Key, tuple[str, ...]]) -> None:
        self._draft = Draft(published)
        self._opened: dict[Key, set[str]] = {}  # most keys have one job, and never need a set

    def members(self, key: Key) -> Collection[str]:
        return self._opened[key] if key in self._opened else self._draft.table.get(key) or ()

    def move(self, job_id: str, old_keys: Collection[Key], new_keys: Collection[Key]) -> None:
        for key in old_keys:
            if key not in new_keys:
                self._open(key).discard(job_id)
        for key in new_keys:
            if key in old_keys:
                continue
            if key in self._opened or self._draft.table.get(key):
                self._open(key).add(job_id)
            else:
                self._draft.put(key, (job_id,))

    def _open(self, key: Key) -> set[str]:
        if key not in self._opened:
            self._opened[key] = set(self._draft.table.get(key) or ())
        return self._opened[key]

    def publish(self) -> dict[Key, tuple[str, ...]]:
        for key, members in self._opened.items():
            self._draft.put(key, tuple(members) or None)
        return self._draft.table

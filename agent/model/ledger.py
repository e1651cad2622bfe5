"""One row of the ledger: an attempt, as reports and forecasts need it."""

from typing import NamedTuple

from msgspec import Struct

from agent.model.causes import RootCause
from agent.model.states import FailureReason, Kind, Outcome, State


class LedgerRow(Struct, frozen=True, array_like=True, gc=False):
    """The fields are the table's columns, in order. None always means "not known"."""

    source: str
    job_id: str
    attempt: int
    run_id: str
    kind: Kind
    name: str | None
    user: str | None  # this and `team` are as the platform gave them; apply `Users.owner`
    team: str | None
    namespace: str | None
    pool: str | None
    model: str | None
    accelerator_type: str | None
    accelerators: int | None
    nodes: int | None
    cache_hit: bool | None

    queued_at: float | None
    placed_at: float | None  # when it left the queue, and began to hold its accelerators
    ended_at: float | None
    last_seen_at: float | None  # the latest of its times; None while it is active

    outcome: Outcome | None  # None while it is active, or if we lost sight of it
    failure_reason: FailureReason | None

    # What a report sums. These include a phase that is still open, as far as it has been seen.
    state: State | None  # only while it is active
    job_attempts: int
    needs_accelerators: bool
    first_at: float | None
    known_until: float | None  # its end, or else the last sign that it was under way
    held_until: float | None
    held_seconds: float | None  # preparing and running
    times_known: bool  # False if `held_seconds` is missing or too low
    wait_seconds: float | None  # from when it was free to start, if it has started

    # Parts of the attempt's time budget. An active attempt's are counted up to `known_until`.
    startup_seconds: float | None = None
    training_seconds: float | None = None
    evaluation_seconds: float | None = None
    stalled_seconds: float | None = None
    lost_seconds: float | None = None
    unaccounted_seconds: float | None = None

    eligible_at: float | None = None  # when a hold, a dependency or a begin time was over
    time_limit: float | None = None  # seconds for which it was allowed to run

    node_list: str | None = None  # the nodes that it ran on; `nodes.unfolded` gives their names
    # Why it failed or was cut short. One that exited with 0 after a crash has a cause too.
    root_cause: RootCause | None = None
    failed_node: str | None = None  # the node that its failure names
    expected: bool = False  # its failure is among the source's `expected_failures`
    unused_seconds: float | None = None  # for which its accelerators were measured to do nothing


class Ending(NamedTuple):
    """How an attempt ended, and where: what it takes to judge the nodes."""

    at: float
    job_id: str
    user: str | None
    name: str | None
    accelerators: int | None
    nodes: tuple[str, ...]
    cause: RootCause | None  # None if it ended well
    failed_node: str | None

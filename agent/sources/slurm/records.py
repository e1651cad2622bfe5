"""One attempt of a job, as `squeue` or `sacct` tells it, and the observations that follow."""

import hashlib
from functools import lru_cache
from operator import attrgetter

from msgspec import Struct

from agent.collect.plugin.readings import stated
from agent.model.job import Job
from agent.model.observations import Failure, JobFacts, Observation, Rejection, Transition, Wait
from agent.model.states import FINAL, FailureReason, Origin, PendingReason, RejectReason, State
from agent.sources.slurm import fields
from agent.sources.slurm.fields import Gpus
from agent.sources.slurm.mappings import (
    FAILURES,
    HELD,
    INTERRUPTIONS,
    STATES,
    explain_wait,
    in_the_way,
)
from agent.sources.slurm.settings import SlurmSettings

# Thousands of jobs have the same, and none changes it.
_shared, _shared_wait = lru_cache(maxsize=4096)(stated), lru_cache(maxsize=256)(Wait)
_AS_NUMBERS = attrgetter("start", "stop", "step")


class Record(Struct, kw_only=True, gc=False):
    slurm_id: str  # 14, the array task 15_3, or the component 16+1
    group: str | None = None  # the id of its array or heterogeneous job
    waiting_tasks: list[range] = []  # an array's share one row, which takes the last one's id
    task_count: int | None = None  # of those, where the row no longer lists them
    word: str  # Slurm's name for the state
    state: State
    reason: str | None = None
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    submitted_at: float
    eligible_at: float | None = None
    started_at: float | None = None  # only if it has started
    ended_at: float | None = None  # only if it has ended
    expected_start: float | None = None
    time_limit: float | None = None
    gpus: Gpus | None = None  # None if it is not known
    asks_for_no_gpus: bool = False  # as far as `squeue` shows; `sacct` does not show the request
    lists_resources: bool = False  # `sacct` gave its TRES
    nodes: int | None = None
    work_dir: str = ""
    is_singleton: bool = False
    node_list: str = ""
    exit_status: str = ""
    depends_on: tuple[str, ...] | None = None
    blocked_by: tuple[str, ...] = ()
    restarts: int | None = None  # `sacct` does not say


def state_of(word: str) -> State:
    return STATES.get(word, State.UNKNOWN)


def is_wanted(record: Record, settings: SlurmSettings) -> bool:
    partitions = (record.partition or "").split(",")
    return (
        (not settings.users or record.user in settings.users)
        and (not settings.accounts or record.account in settings.accounts)
        and (not settings.partitions or any(name in settings.partitions for name in partitions))
        and (not settings.gpu_jobs_only or may_use_gpus(record))
    )


def may_use_gpus(record: Record) -> bool:
    return bool(record.gpus.number) if record.gpus else not record.asks_for_no_gpus


def facts_of(record: Record, job_id: str, at: float, settings: SlurmSettings) -> JobFacts:
    gpus, final = record.gpus, record.state in FINAL
    # Where an id has been used before, its array or its components take the same suffix.
    suffix = job_id.removeprefix(record.slurm_id)
    tasks = record.task_count or sum(map(len, record.waiting_tasks))
    # A job that is completing lists only the nodes that it has yet to leave.
    lists_all_nodes = record.node_list and record.state is not State.STOPPING
    team = record.account if settings.account_as_team else None
    return JobFacts(
        job_id,
        Origin.API,
        at,
        state=record.state,
        platform_state=record.word,
        name=record.name,
        user=record.user,
        namespace=record.account,
        pool=record.partition,
        workflow_id=record.group and record.group + suffix,
        labels=_shared(team=team, account=record.account, qos=record.qos) or None,
        systems=fields.node_names(record.node_list) if lists_all_nodes else None,
        accelerators=gpus.number if gpus else None,
        accelerator_type=gpus.type if gpus else None,
        nodes=record.nodes,
        submitted_at=record.submitted_at,
        # A begin time is given as soon as it is set, and can still be changed.
        eligible_at=record.eligible_at if (record.eligible_at or 0.0) <= at else None,
        ended_at=record.ended_at,
        failure=_failure(record) if record.state is State.FAILED else _requeued_exit(record),
        end_note=f"This stands for {tasks} tasks of its array" if final and tasks > 1 else None,
        wait=_wait(record) if record.state is State.PENDING else None,
        depends_on=record.depends_on,
        family=_family(record),
        one_at_a_time=record.is_singleton or None,
        time_limit=record.time_limit,
        tasks=tasks or (1 if "_" in record.slurm_id else None),
        task_ranges=tuple(map(_AS_NUMBERS, record.waiting_tasks)) or None,
        interrupted=INTERRUPTIONS.get(record.word) if final else None,
        details=_shared(qos=record.qos),
        links=_shared(),
    )


def _family(record: Record) -> str | None:
    """Jobs of one user, name and working folder may form a chain. An array's tasks do not."""
    if record.group or not (record.user and record.name and record.work_dir):
        return None
    alike = "\0".join((record.user, record.name, record.work_dir))
    return hashlib.blake2b(alike.encode(errors="replace"), digest_size=8).hexdigest()


def transitions_of(record: Record, job_id: str, *, ran_from_start: bool) -> list[Observation]:
    """Give an attempt's transitions. From `sacct`, which has no numbers, all are attempt 0."""
    attempt = record.restarts or 0
    steps: list[Observation] = [
        Transition(job_id, Origin.API, record.submitted_at, State.PENDING, attempt)
    ]
    if record.started_at:
        first = State.RUNNING if ran_from_start else State.PREPARING
        steps.append(Transition(job_id, Origin.API, record.started_at, first, attempt))
    if record.ended_at:
        steps.append(Transition(job_id, Origin.API, record.ended_at, record.state, attempt))
    return steps


def was_prepared(record: Record, known: Job | None) -> bool:
    """Say whether we saw this attempt's nodes boot. Slurm counts that time as running."""
    return known is not None and any(
        phase.name is State.PREPARING and phase.start == record.started_at for phase in known.phases
    )


def unknown_state(record: Record, job_id: str, where: str) -> list[Rejection]:
    if record.state is not State.UNKNOWN:
        return []
    detail = f"job {job_id} has the unknown state {record.word!r}"
    return [Rejection(RejectReason.UNKNOWN_STATE, detail, where=where)]


def _wait(record: Record) -> Wait:
    if record.word in HELD:
        return Wait(PendingReason.INTENDED, record.reason or record.word)
    reason, advice = explain_wait(
        record.reason,
        several_partitions="," in (record.partition or ""),
        has_account=bool(record.account),
    )
    whom, limit_label = in_the_way(record.reason)
    return _shared_wait(
        reason, record.reason, record.blocked_by, record.expected_start, advice, whom, limit_label
    )


def _requeued_exit(record: Record) -> Failure | None:
    """Give the error of an attempt that Slurm requeued after it, as `RequeueExit` does."""
    code = fields.exit_status(record.exit_status)[0] if record.state is State.ENDED else None
    return Failure(FailureReason.ERROR_EXIT, None, code) if code else None


def _failure(record: Record) -> Failure:
    reason, message = FAILURES[record.word]
    if reason is FailureReason.NOT_SCHEDULED and record.started_at:
        reason = FailureReason.TIME_LIMIT
    if message:
        nodes = fields.node_names(record.node_list) if reason is FailureReason.HARDWARE else ()
        return Failure(reason, message, node=nodes[0] if len(nodes) == 1 else None)
    if not record.started_at:
        return Failure(FailureReason.NOT_SCHEDULED, record.reason)
    code, signal = fields.exit_status(record.exit_status)
    return Failure(reason, f"It was killed by signal {signal}" if signal else None, code)

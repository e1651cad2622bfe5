"""Reads the jobs that `csctl get jobs` and `csctl get job` print, as objects or table rows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from agent.collect.plugin.collectors import FormatError, require_few_faults
from agent.collect.plugin.readings import noticed_change, stated, unmapped_reason, web_link
from agent.model import values
from agent.model.job import Job
from agent.model.observations import Batch, Failure, JobFacts, Rejection, Transition, Wait
from agent.model.states import (
    ACTIVE,
    FINAL,
    FailureReason,
    Kind,
    Origin,
    PendingReason,
    RejectReason,
    State,
)
from agent.sources.cerebras import mappings
from agent.sources.cerebras.csctl.tables import Row, Table
from agent.sources.cerebras.failures import Specificity, combined, failure_of
from agent.sources.cerebras.settings import dashboard_link

_MAX_LABELS = 64
_PRIORITY = re.compile(r"(?:\w+ ?\()?(\d{1,9})\)?")

_MAX_BLOCKERS = 1000
# The scheduler's wording is not published, so only plain statements count.
_REASONS = {
    PendingReason.CAPACITY: r"(?:insufficient|not.?enough).?(?:free )?(?:system|resource|capacity)",
    PendingReason.QUOTA: r"quota",
    PendingReason.CONCURRENCY_LIMIT: r"concurrency.?limit|max\w*.?concurrent",
    PendingReason.UNSCHEDULABLE: r"unschedulable",
}

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
_AGE_PART = r"(\d{1,9})([smhdy])"


class Listed(NamedTuple):
    """The times of the first and the latest full listing."""

    first: float
    last: float


@dataclass(frozen=True, slots=True)
class JobContext:
    jobs: Mapping[str, Job]
    now: float
    dashboard_url: str | None = None
    listed: Listed | None = None
    hints: dict[str, str | float] = field(default_factory=dict)


def read_job_objects(items: Iterable[object], context: JobContext) -> Batch:
    batch, nameless = Batch(), 0
    for index, item in enumerate(items):
        job_id = mappings.job_id_of(values.mapping(values.mapping(item).get("meta")).get("name"))
        if job_id is None:
            detail = f"items[{index}] has no `meta.name`"
            batch.rejections.append(Rejection(RejectReason.INVALID, detail))
            nameless += 1
            require_few_faults(nameless, detail)
        else:
            batch.extend(_read_job(job_id, values.mapping(item), context))
    if batch.rejections and not batch.observations:
        raise FormatError("none of the items is a job with a `meta.name`")
    return batch


def facts_of(
    job_id: str,
    context: JobContext,
    *,
    phase: object,
    kind: object,
    user: object,
    namespace: object,
    workflow: object,
    priority: object,
    labels: Mapping[str, object] | None,
    systems: Sequence[object],
    dashboard: object = None,
    submitted_at: float | None = None,
) -> JobFacts:
    """Give the facts that an object and a table row can both state."""
    job_kind, held = mappings.kind_of(values.text(kind)), values.texts(list(systems))
    rank = _PRIORITY.fullmatch(values.text(priority) or "")
    kept = {
        name: values.text(value) or ""
        for key, value in list((labels or {}).items())[:_MAX_LABELS]
        if (name := values.text(key))
    }
    link = web_link(dashboard) or dashboard_link(context.dashboard_url, job_id, submitted_at)
    return JobFacts(
        job_id,
        Origin.API,
        context.now,
        state=mappings.state_of(values.text(phase)),
        platform_state=values.text(phase),
        kind=job_kind,
        name=kept.get("name") or None,
        user=values.text(user),
        namespace=values.text(namespace),
        model=kept.get("model") or None,
        pool=values.text(namespace),
        workflow_id=values.text(workflow),
        labels=None if labels is None else kept,
        systems=held or None,
        accelerators=len(held) or None,
        accelerator_type=mappings.ACCELERATOR_TYPE if held or job_kind is Kind.EXECUTE else None,
        submitted_at=submitted_at,
        priority=int(rank[1]) if rank else None,
        details=stated(priority=values.text(priority)),
        links=stated(cluster_dashboard=link),
        hints=context.hints,
    )


def unknown_phase(facts: JobFacts, context: JobContext) -> list[Rejection]:
    """Report a phase that we have no state for, once for each job."""
    known = context.jobs.get(facts.job_id)
    reported = known and known.confirmed and known.state is State.UNKNOWN
    if facts.state is not State.UNKNOWN or reported:
        return []
    detail = f"job {facts.job_id} has the unknown phase {facts.platform_state!r}"
    return [Rejection(RejectReason.UNKNOWN_STATE, detail)]


def _read_job(job_id: str, item: Mapping[str, object], context: JobContext) -> Batch:
    meta, spec, status = (values.mapping(item.get(key)) for key in ("meta", "spec", "status"))
    user = values.mapping(spec.get("user"))
    submitted_at = values.instant(meta.get("createTime"))
    facts = facts_of(
        job_id,
        context,
        phase=status.get("phase"),
        kind=spec.get("type"),
        user=user.get("username"),
        namespace=meta.get("namespace"),
        workflow=meta.get("workflow"),
        priority=spec.get("priority"),
        labels=values.mapping(meta.get("labels")),
        systems=values.sequence(status.get("systems")),
        submitted_at=submitted_at,
    )
    state = facts.state or State.UNKNOWN
    conditions = _conditions(status)
    ended_at = values.instant(status.get("completionTime")) or values.latest(
        *(at for at, to in conditions if to is state)
    )
    details = stated(
        uid=values.text(user.get("uid")), work_folder=values.message(spec.get("clientWorkdir"))
    )
    facts = replace(
        facts,
        ended_at=ended_at if state in FINAL else None,
        failure=_failure(status) if state is State.FAILED else None,
        wait=wait_of(status),
        details=facts.details | details,
    )
    entered = [(at, to) for at, to in conditions if to in ACTIVE]
    started_at = values.instant(status.get("executionTime"))
    if started_at and all(to is not State.RUNNING for _, to in entered):
        entered.append((started_at, State.RUNNING))
    if submitted_at and (entered or state is State.PENDING):
        entered.append((min([submitted_at, *(at for at, _ in entered)]), State.PENDING))
    batch = Batch([facts], unknown_phase(facts, context))
    batch.observations += (Transition(job_id, Origin.API, at, to) for at, to in entered)
    reached_at = max((at for at, _ in entered), default=None)
    if (reached_at, state) not in entered and facts.ended_at is None:
        batch.observations += noticed_change(job_id, state, context.jobs, context.now)
    return batch


def _conditions(status: Mapping[str, object]) -> list[tuple[float, State]]:
    return [
        (at, mappings.state_of(values.text(condition.get("type"))))
        for condition in map(values.mapping, values.sequence(status.get("conditions")))
        if (at := values.instant(condition.get("lastTransitionTime")))
    ]


def _failure(status: Mapping[str, object]) -> Failure:
    # One replica's exit brings down the others, so the earliest is the cause.
    replica = min(
        map(values.mapping, values.sequence(status.get("errorReplicas"))),
        key=lambda replica: values.instant(replica.get("exitTime")) or float("inf"),
        default=values.mapping(None),
    )
    conditions = map(values.mapping, values.sequence(status.get("conditions")))
    notes = (c.get("message") for c in conditions if str(c.get("type")).lower().startswith("fail"))
    exit_code = values.integer(replica.get("exitCode"))
    reason = FailureReason.ERROR_EXIT if exit_code else FailureReason.UNKNOWN
    # A condition's message is only a summary, so it ranks below a replica's or the client's.
    failure = combined(
        failure_of(replica.get("message"), Specificity.CLUSTER_ERROR, reason),
        failure_of(next(notes, None), Specificity.GENERIC, reason),
    )
    return replace(
        failure,
        exit_code=failure.exit_code if exit_code is None else exit_code,
        node=values.text(replica.get("node")),
    )


def wait_of(status: Mapping[str, object]) -> Wait | None:
    """Give why a job waits, or None if this release does not say. 2.9 has it below `lock`."""
    if "lock" not in status and "jobPendingStatus" not in status:
        return None
    pending = values.mapping(
        values.mapping(status.get("lock")).get("jobPendingStatus") or status.get("jobPendingStatus")
    )
    every_detail = values.sequence(pending.get("allPendingDetails") or pending.get("allErrors"))
    details = values.message(pending.get("pendingDetails")) or "; ".join(
        filter(None, map(values.message, every_detail))
    )
    parts = dict.fromkeys(filter(None, [values.message(pending.get("pendingReason")), details]))
    words = values.message(": ".join(parts))
    meant = [
        reason for reason, said in _REASONS.items() if re.search(said, words or "", re.IGNORECASE)
    ]
    blockers = set(
        filter(None, map(mappings.job_id_of, values.mapping(pending.get("blockingJobs"))))
    )
    # With blocking jobs to show, the reason need not be marked as unknown.
    otherwise = None if blockers else unmapped_reason(words)
    return Wait(
        meant[0] if len(meant) == 1 else otherwise, words, tuple(sorted(blockers)[:_MAX_BLOCKERS])
    )


class Age(NamedTuple):
    at_least: int
    below: int


def age_of(cell: str) -> Age | None:
    if not re.fullmatch(f"(?:{_AGE_PART})+", cell):
        return None
    parts = re.findall(_AGE_PART, cell)
    seconds = sum(int(count) * _SECONDS[unit] for count, unit in parts)
    return Age(seconds, seconds + _SECONDS[parts[-1][1]])


def read_job_table(table: Table, context: JobContext) -> Batch:
    batch = Batch()
    for row in table.rows.values():
        if job_id := mappings.job_id_of(row["NAME"]):
            batch.extend(_read_row(job_id, row, context))
    return batch


def _read_row(job_id: str, row: Row, context: JobContext) -> Batch:
    pairs = (pair.partition("=") for pair in row.get("LABELS", "").split(","))
    labels = {key: value for key, equals, value in pairs if equals}
    facts = facts_of(
        job_id,
        context,
        phase=row["PHASE"],
        kind=row.get("TYPE"),
        user=row.get("USER"),
        namespace=row.get("SESSION") or row["NAME"].rpartition("/")[0],
        workflow=row.get("WORKFLOW"),
        priority=row.get("PRIORITY"),
        labels=labels if "LABELS" in row else None,
        systems=row.get("SYSTEMS", "").split(","),
        dashboard=row.get("DASHBOARD"),
    )
    state = facts.state or State.UNKNOWN
    changes = noticed_change(job_id, state, context.jobs, context.now)
    if not changes and state in FINAL and _is_new(job_id, age_of(row["AGE"]), context):
        changes = [Transition(job_id, Origin.API, context.now, state, observed=True)]
    return Batch([facts, *changes], unknown_phase(facts, context))


def _is_new(job_id: str, age: Age | None, context: JobContext) -> bool:
    """Say whether a job began and ended between listings, so that it is not taken for history."""
    known, listed = context.jobs.get(job_id), context.listed
    if age is None or listed is None or (known and known.facts.origin is Origin.API):
        return False
    # An older job was in the last listing, and is unknown only because it has been pruned.
    return context.now - age.below >= listed.first and context.now - age.at_least >= listed.last

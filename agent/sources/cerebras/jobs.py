"""Parses the job objects that `csctl get jobs` and `csctl get job` print."""

import re
from collections.abc import Mapping

from agent.model import values
from agent.model.job import Job
from agent.model.observations import Batch, Failure, JobFacts, Rejection, Transition
from agent.model.states import ACTIVE, FINAL, FailureReason, Origin, RejectReason, State
from agent.readers.jsontext import parse_json_document
from agent.seam.collectors import DocumentFormat, FormatError
from agent.seam.readings import failure_reason, noticed_change, stated
from agent.sources.cerebras import terms

_MAX_LABELS = 64


def items_of(document: object) -> list[object]:
    """Give the objects in a reply, which is a list or one bare object."""
    fields = values.mapping(document)
    if "items" in fields and isinstance(fields["items"], list | None):
        return values.sequence(fields["items"])
    if "meta" in fields:
        return [document]
    raise FormatError("expected an object with `items` or `meta`")


def parse_jobs(data: bytes, jobs: Mapping[str, Job], now: float) -> Batch:
    batch = Batch()
    items = items_of(parse_json_document(data))
    for index, item in enumerate(items):
        job_id = terms.job_id_of(values.mapping(values.mapping(item).get("meta")).get("name"))
        if job_id is None:
            detail = f"items[{index}] has no `meta.name`"
            batch.rejections.append(Rejection(RejectReason.INVALID, detail))
        else:
            batch.extend(_read_job(job_id, values.mapping(item), jobs, now))
    if items and not batch.observations:
        raise FormatError("none of the items is a job with a `meta.name`")
    return batch


def _read_job(
    job_id: str, item: Mapping[str, object], jobs: Mapping[str, Job], now: float
) -> Batch:
    meta, spec, status = (values.mapping(item.get(key)) for key in ("meta", "spec", "status"))
    word = values.text(status.get("phase"))
    state = terms.state_of(word)
    labels = {
        name: values.text(value) or ""
        for key, value in list(values.mapping(meta.get("labels")).items())[:_MAX_LABELS]
        if (name := values.text(key))
    }
    user = values.mapping(spec.get("user"))
    systems = values.texts(status.get("systems"))
    submitted_at = values.instant(meta.get("createTime"))
    conditions = _conditions(status)
    ended_at = values.instant(status.get("completionTime")) or values.latest(
        *(at for at, to in conditions if to is state)
    )
    facts = JobFacts(
        job_id,
        Origin.API,
        now,
        state=state,
        platform_state=word,
        kind=terms.kind_of(values.text(spec.get("type"))),
        name=labels.get("name") or None,
        user=values.text(user.get("username")),
        namespace=values.text(meta.get("namespace")),
        model=labels.get("model") or None,
        workflow_id=values.text(meta.get("workflow")),
        labels=labels,
        systems=systems or None,
        accelerators=len(systems) or None,
        accelerator_type=terms.ACCELERATOR_TYPE if systems else None,
        submitted_at=submitted_at,
        ended_at=ended_at if state in FINAL else None,
        failure=_failure(status) if state is State.FAILED else None,
        details=stated(
            priority=values.text(spec.get("priority")), uid=values.text(user.get("uid"))
        ),
    )
    entered = [(at, to) for at, to in conditions if to in ACTIVE]
    started_at = values.instant(status.get("executionTime"))
    if started_at and all(to is not State.RUNNING for _, to in entered):
        entered.append((started_at, State.RUNNING))
    if submitted_at and (entered or state is State.PENDING):
        entered.append((min([submitted_at, *(at for at, _ in entered)]), State.PENDING))
    batch = Batch([facts])
    batch.observations += (Transition(job_id, Origin.API, at, to) for at, to in entered)
    reached_at = max((at for at, _ in entered), default=None)
    if (reached_at, state) not in entered and facts.ended_at is None:
        batch.observations += noticed_change(job_id, state, jobs, now)
    known = jobs.get(job_id)
    if state is State.UNKNOWN and not (known and known.confirmed and known.state is state):
        detail = f"job {job_id} has the unknown phase {word!r}"
        batch.rejections.append(Rejection(RejectReason.UNKNOWN_STATE, detail))
    return batch


def _conditions(status: Mapping[str, object]) -> list[tuple[float, State]]:
    return [
        (at, terms.state_of(values.text(condition.get("type"))))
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
    message = values.message(replica.get("message")) or values.message(next(notes, None))
    exit_code = values.integer(replica.get("exitCode"))
    return Failure(
        failure_reason(message, FailureReason.ERROR_EXIT if exit_code else FailureReason.UNKNOWN),
        message,
        exit_code,
        values.text(replica.get("node")),
    )


SAVED_OUTPUT = DocumentFormat(
    name="csctl output",
    file_names=(),
    recognises=lambda head: re.search(rb'"(items|meta)"\s*:', head) is not None,
    parse=lambda data, context: parse_jobs(data, context.jobs, context.modified_at),
)

"""Reads the service's jobs and capacity, from its replies or from its client's saved output."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

from agent.collect.plugin.collectors import (
    DocumentFormat,
    FileContext,
    FormatError,
    require_few_faults,
)
from agent.collect.plugin.readings import failure_reason, noticed_change, stated, unmapped_reason
from agent.model import values
from agent.model.inventory import Inventory, Pool
from agent.model.job import Job, placed_phase
from agent.model.observations import (
    Batch,
    Failure,
    JobFacts,
    Rejection,
    SubJobFacts,
    Transition,
    Wait,
)
from agent.model.states import FINAL, FailureReason, Origin, RejectReason, State
from agent.readers.jsontext import parse_json_document
from agent.sources.cortex import mappings
from agent.sources.cortex.api.client import Fields, read_error

_DEFAULT_TIMEOUTS = {"pending_timeout": 24 * 3600.0, "idle_timeout": 30 * 60.0}
_ASSUMED = "(the documented default, not stated)"
_NO_ID = "a job has no `job_id`"
_CONFIG_KEYS = ("training_config", "inference_config", "sampling_config")

_FIGURES = ("max_total_gpus", "in_use_gpus", "pending_gpus", "available_gpus")
_KEYS = {*_FIGURES, "has_reservation", "reserved_gpus", "breakdown"}
_NO_LIMIT = -1

_MARKS = re.compile(
    rb'"(?:sub_jobs|capacity_by_hardware|has_reservation|max_total_gpus)"\s*:'
    rb'|\{\s*"jobs"\s*:\s*\[\s*(?:\]\s*\}|\{\s*"job_id"\s*:\s*")'
)
_HTTP_ERROR = re.compile(rb"^error: (\d{3}) (?:Client|Server) Error", re.MULTILINE)


def rows_of(listing: Fields) -> list[object]:
    """Give a listing's jobs. The service omits an empty list; any other layout is an error."""
    rows = listing.get("jobs")
    if isinstance(rows, list):
        return rows
    if rows is None and listing.keys() <= {"jobs", "next_page_token"}:
        return []
    raise FormatError("it is not a list of jobs")


def read_jobs(rows: Iterable[object], jobs: Mapping[str, Job], now: float) -> Batch:
    """Read rows that were true at `now`. Of two rows for one job, the later counts."""
    by_id, nameless = {}, 0
    for row in map(values.mapping, rows):
        if job_id := values.text(row.get("job_id")):
            by_id[job_id] = row
        else:
            nameless += 1
            require_few_faults(nameless, _NO_ID)
    batch = Batch(rejections=[Rejection(RejectReason.INVALID, _NO_ID)] if nameless else [])
    for job_id, row in by_id.items():
        facts, known = _facts(job_id, row, now), jobs.get(job_id)
        batch.observations += [facts, *_sub_jobs(job_id, row, now), *_changes(facts, row, jobs)]
        word = facts.platform_state
        if facts.state is State.UNKNOWN and not (known and known.facts.platform_state == word):
            detail = f"job {job_id} has the unknown status {word!r}"
            batch.rejections.append(Rejection(RejectReason.UNKNOWN_STATE, detail))
    return batch


def _facts(job_id: str, row: Fields, now: float) -> JobFacts:
    word, reason = mappings.status_word(row.get("status")), mappings.reason_code(row.get("reason"))
    state = mappings.state_of(word, reason)
    sub_jobs = [values.mapping(sub_job) for sub_job in values.sequence(row.get("sub_jobs"))]
    # A row from a failed look-up is not whole, so what it omits is not the default.
    timeouts, timeout_notes = _timeouts(row) if state else ({}, {})
    hardware = _hardware(row)
    assumed = mappings.DEFAULT_HARDWARE if state and not hardware else None
    wait = Wait() if state else None
    if state is State.PENDING:
        words = _words(row)
        wait = Wait(mappings.PENDING_REASONS.get(reason) or unmapped_reason(words), words)
    return JobFacts(
        job_id,
        Origin.API,
        now,
        state=state,
        platform_state=word,
        user=values.text(row.get("submitted_by")),
        model=next(filter(None, (values.text(sub.get("model_name")) for sub in sub_jobs)), None),
        pool=mappings.POOL,
        accelerators=_total_gpus(sub_jobs),
        accelerator_type=hardware or assumed,
        submitted_at=values.instant(row.get("created_at")),
        ended_at=_ended_at(row) if state in FINAL else None,
        failure=_failure(row, sub_jobs) if state is State.FAILED else None,
        end_note=_end_note(state, reason, _words(row)),
        wait=wait,
        pending_timeout=timeouts.get("pending_timeout"),
        idle_timeout=timeouts.get("idle_timeout"),
        details=timeout_notes
        | stated(
            hardware=assumed and f"{assumed} {_ASSUMED}",
            owner_role=values.text(row.get("owner_role")),
            image_tag=values.text(row.get("image_tag")),
            comment=values.message(row.get("comment")),
        ),
    )


def _hardware(row: Fields) -> str | None:
    hardware = values.text(row.get("hardware"), 32)
    return hardware and hardware.upper()


def _ended_at(row: Fields) -> float | None:
    return values.instant(row.get("state_changed_at")) or values.instant(row.get("updated_at"))


def _words(row: Fields) -> str | None:
    parts = (values.message(row.get(key)) for key in ("reason", "reason_details"))
    return values.message(": ".join(filter(None, parts)))


def _timeouts(row: Fields) -> tuple[dict[str, float], dict[str, str]]:
    seconds, notes = {}, {}
    for name, default in _DEFAULT_TIMEOUTS.items():
        given = values.number(row.get(f"{name}_seconds"))
        if given is None:
            seconds[name] = default
            notes[name] = f"{values.brief_duration(default)} {_ASSUMED}"
        elif values.duration(given):
            seconds[name], notes[name] = given, values.brief_duration(given)
    return seconds, notes


def _failure(row: Fields, sub_jobs: list[Fields]) -> Failure | None:
    """Give a job's failure. Its sub-jobs' reasons are added, since they often name the cause."""
    failed = [sub for sub in sub_jobs if _state(sub) is State.FAILED]
    accounts = dict.fromkeys(filter(None, map(_words, [row, *failed])))
    if not accounts:
        return None  # leaves room for what the job's own log says
    words = values.message("; ".join(accounts))
    coded = mappings.FAULTS.get(mappings.reason_code(row.get("reason")), FailureReason.UNKNOWN)
    reason = failure_reason(words, coded)
    # A bare code such as `sub_job_readiness` says that something failed, and the log says what.
    only_codes = all(map(mappings.reason_code, accounts))
    vague = only_codes and reason in (FailureReason.UNKNOWN, FailureReason.START_UP)
    return Failure(reason, words, specificity=-1 if vague else 0)


def _end_note(state: State | None, reason: str, words: str | None) -> str | None:
    if state is State.CANCELLED and reason in ("", mappings.CANCELLED_BY_CLIENT):
        return "A normal end: a client releases its GPUs by cancelling the job."
    if state in (State.CANCELLED, State.ENDED) and reason == "idle_timeout":
        return "A normal end: the service released the GPUs once the job was idle."
    if state is State.CANCELLED and reason not in mappings.FAULTS:
        return f"Cancelled ({words}), which is a normal end on this platform."
    if state in (State.CANCELLED, State.ENDED) and words:
        return f"The service ended the job: {words}"
    return None


def _state(row: Fields) -> State | None:
    word = mappings.status_word(row.get("status"))
    return mappings.state_of(word, mappings.reason_code(row.get("reason")))


def _type(sub_job: Fields) -> str | None:
    _, from_id = mappings.split_sub_job_id(values.text(sub_job.get("sub_job_id")) or "")
    written = (values.text(sub_job.get("job_type"), 32) or "").lower()
    return from_id or written.replace("log_probability", "log_prob") or None


def _gpus(sub_job: Fields) -> int | None:
    """Give a sub-job's own GPUs: 0 for log-probability and multiplexed ones, which borrow them."""
    configs = [values.mapping(sub_job.get(key)) for key in _CONFIG_KEYS]
    if _type(sub_job) == "log_prob" or any(config.get("multiplex_job_id") for config in configs):
        return 0
    counts = (values.integer(config.get("n_gpus")) for config in configs)
    return next((count for count in counts if count is not None and count >= 0), None)


def _total_gpus(sub_jobs: list[Fields]) -> int | None:
    counts = [count for count in map(_gpus, sub_jobs) if count is not None]
    return values.integer(sum(counts)) if counts and len(counts) == len(sub_jobs) else None


def _sub_jobs(job_id: str, row: Fields, now: float) -> Iterator[SubJobFacts]:
    for sub_job in map(values.mapping, values.sequence(row.get("sub_jobs"))):
        if sub_job_id := values.text(sub_job.get("sub_job_id")):
            state = _state(sub_job)
            yield SubJobFacts(
                job_id,
                Origin.API,
                now,
                sub_job_id,
                state=state,
                type=_type(sub_job),
                platform_state=mappings.status_word(sub_job.get("status")),
                model=values.text(sub_job.get("model_name")),
                accelerators=_gpus(sub_job),
                reason=mappings.reason_code(sub_job.get("reason")) if state else None,
            )


def _changes(facts: JobFacts, row: Fields, jobs: Mapping[str, Job]) -> list[Transition]:
    """Give the transition into the present state. The service keeps no earlier ones."""
    state, known = facts.state, jobs.get(facts.job_id)
    if state is None or state is State.UNKNOWN:
        return []
    since = facts.ended_at or values.instant(row.get("state_changed_at"))
    has_left_queue = known and placed_phase(known.phases)
    if state is State.PENDING and not has_left_queue:
        since = facts.submitted_at or since
    if since is None:
        return noticed_change(facts.job_id, state, jobs, facts.at)
    return [Transition(facts.job_id, Origin.API, since, state)]


def read_pool(hardware: str, reply: Fields) -> Pool:
    """Give one hardware type's pool. Zeros are omitted, and only a reservation shows supply."""
    if reply and not reply.keys() & _KEYS:
        raise FormatError("it is not a report of capacity")
    limit, in_use, pending, available = (values.number(reply.get(key, 0)) for key in _FIGURES)
    reserved = reply.get("has_reservation") is True
    return Pool(
        mappings.POOL,
        hardware,
        limit=math.inf if limit == _NO_LIMIT else _count(limit) if reserved else None,
        in_use=_count(in_use),
        pending=_count(pending),
        available=_count(available) if reserved else None,
    )


def _count(figure: float | None) -> float | None:
    return figure if figure is not None and figure >= 0 else None


def _parse(data: bytes, context: FileContext) -> Batch:
    if failed := _HTTP_ERROR.search(data):
        error = read_error(int(failed[1]), data.partition(b"response body:")[2])
        raise FormatError(f"the command failed with {error}")
    document = parse_json_document(data)
    if not isinstance(document, dict):
        raise FormatError("it is not a JSON object")
    if "capacity_by_hardware" in document:
        replies = values.mapping(document["capacity_by_hardware"]).items()
        pools = [read_pool(values.text(name, 32) or "", values.mapping(r)) for name, r in replies]
        return Batch(inventories=[Inventory(pools=tuple(pools))])
    if document.keys() & {"has_reservation", "max_total_gpus"}:
        # `capacity --hardware TYPE` does not repeat the type.
        return Batch(inventories=[Inventory(pools=(read_pool("", document),))])
    rows = [document] if "job_id" in document else rows_of(document)
    return read_jobs(rows, context.jobs, context.modified_at)


SAVED_OUTPUT = DocumentFormat(
    name="cortex-training output",
    file_names=(),
    recognises=lambda head: bool(_MARKS.search(head) or _HTTP_ERROR.search(head)),
    parse=_parse,
)

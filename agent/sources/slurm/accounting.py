"""Reads the rows of `sacct`, of which there is one for each attempt."""

import re
from collections.abc import Iterable, Mapping
from datetime import tzinfo
from itertools import pairwise
from sys import intern

from agent.model import values
from agent.model.job import Job
from agent.model.observations import Batch, Observation, Rejection
from agent.model.states import FINAL, RejectReason, State
from agent.sources.slurm import fields
from agent.sources.slurm.fields import Gpus
from agent.sources.slurm.identity import Identities
from agent.sources.slurm.mappings import INTERRUPTIONS
from agent.sources.slurm.records import (
    Record,
    facts_of,
    may_use_gpus,
    state_of,
    transitions_of,
    unknown_state,
    was_prepared,
)
from agent.sources.slurm.settings import SlurmSettings

COLUMNS = (
    "JobID", "State", "ExitCode", "Partition", "User", "Account", "QOS", "Submit", "Eligible",
    "Start", "End", "Timelimit", "NNodes", "NodeList", "ReqTRES", "AllocTRES", "WorkDir",
    "JobName",
)  # fmt: skip

Row = Mapping[str, str]  # by the column's name in lower case

JOB_ID = re.compile(r"(\d{1,10})(?:_(\d{1,10})|_\[([\d,:%.-]*)\]?|\+(\d{1,4}))?(\.\S+)?", re.ASCII)
_RESIZE_SECONDS = 0.001
_NO_GPUS, _NO_TASKS = Gpus(0), list[range]()  # shared by every record that has none


def read_rows(
    rows: Iterable[Row], *, tracks_gpus: bool = False
) -> tuple[list[Record], list[Rejection]]:
    records, rejections = [], []
    for row in rows:
        try:
            if record := read_row(row):
                records.append(record)
        except ValueError as error:
            rejections.append(Rejection(RejectReason.INVALID, f"a row: {error}", where="sacct"))
    return with_zero_gpus(records, tracks_gpus=tracks_gpus), rejections


def read_row(row: Row, zone: tzinfo | None = None) -> Record | None:
    """Give a row's attempt, or None for a job's step. Raises `ValueError` for a bad row."""
    if not (parts := JOB_ID.fullmatch(row.get("jobid") or row.get("jobidraw", ""))):
        raise ValueError("its JobID is not an id")
    number, task, waiting, component, step = parts.groups()
    if step:
        return None
    ranges = fields.task_ranges(waiting) if waiting else _NO_TASKS
    task = str(max(tasks[-1] for tasks in ranges)) if ranges else task
    submitted_at = _moment(row, "submit", zone)
    if submitted_at is None:
        raise ValueError(f"job {number} has no Submit time")
    word = row["state"].partition(" ")[0].rstrip("+")  # CANCELLED by 1000
    state = state_of(word)
    started_at = _moment(row, "start", zone, submitted_at)
    ended_at = _moment(row, "end", zone, started_at or submitted_at)
    if ended_at and word in INTERRUPTIONS and state not in FINAL:
        state = State.ENDED
    # Older releases give a job that never ran the same start as its end.
    unplaced = row.get("nodelist") == "None assigned" or row.get("alloctres") == ""
    if word == "PENDING" or (unplaced and started_at == ended_at):
        started_at = None
    # A compute node's clock can be behind the controller's.
    started_at = started_at and max(started_at, submitted_at)
    ended_at = ended_at and max(ended_at, started_at or submitted_at)
    minutes = fields.count(row.get("timelimitraw", ""))
    tres = row.get("alloctres") or row.get("reqtres", "")
    gpus = fields.gpus_in_tres(tres)
    # Text that repeats is interned, since a report holds a year of these.
    return Record(
        slurm_id=number + (f"_{task}" if task else f"+{component}" if component else ""),
        group=number if task or component else None,
        waiting_tasks=ranges,
        word=fields.word(word[:40]) or "",
        state=state,
        name=intern(values.text(row.get("jobname")) or "") or None,
        user=fields.word(row.get("user", "")),
        account=fields.word(row.get("account", "")),
        partition=fields.word(row.get("partition", "")),
        qos=fields.word(row.get("qos", "")),
        submitted_at=submitted_at,
        eligible_at=_moment(row, "eligible", zone, submitted_at),
        started_at=started_at,
        ended_at=ended_at if state in FINAL else None,
        time_limit=minutes * 60.0 if minutes else fields.seconds(row.get("timelimit", "")),
        gpus=gpus if gpus.number else None,
        lists_resources=bool(tres),
        nodes=fields.count(row.get("nnodes") or row.get("allocnodes", "")),
        work_dir=intern(row.get("workdir", "")),
        node_list=intern(row.get("nodelist", "")) if started_at else "",
        exit_status=intern(row.get("exitcode", "")),
    )


def _moment(
    row: Row, column: str, zone: tzinfo | None, not_before: float | None = None
) -> float | None:
    try:
        return fields.moment(row.get(column, ""), zone, not_before)
    except ValueError:
        name = column.capitalize()
        raise ValueError(f"its {name} is neither an epoch nor like 2026-01-31T09:30:00") from None


def with_zero_gpus(records: list[Record], *, tracks_gpus: bool = False) -> list[Record]:
    """Count 0 for jobs that show no GPUs, if the site tracks them, as any job with some proves."""
    if tracks_gpus or any(record.gpus for record in records):
        for record in records:
            if record.lists_resources and not record.gpus:
                record.gpus = _NO_GPUS
    return records


def attempts_by_job(records: Iterable[Record], identities: Identities) -> dict[str, list[Record]]:
    attempts: dict[str, list[Record]] = {}
    for record in sorted(with_zero_gpus(list(records)), key=lambda record: record.submitted_at):
        attempts.setdefault(identities.job_id(record), []).append(record)
    for own in attempts.values():
        for earlier, later in pairwise(own):
            _keep_apart(earlier, later)
    return attempts


def observe(
    record: Record, job_id: str, known: Job | None, at: float, settings: SlurmSettings
) -> Batch:
    """Give an attempt's observations. An ended one is dated by its end, so later reports win."""
    if settings.gpu_jobs_only and not known and not may_use_gpus(record):
        return Batch()
    # A requeue after the job's end overwrites how and when it ended. If we saw that, we keep it.
    if known and record.word == "REQUEUED":
        starts = (a.phases[0].start for a in known.attempts if a.ended_the_job and a.phases)
        if record.submitted_at in starts:
            return Batch()
    return Batch(
        [
            facts_of(record, job_id, record.ended_at or at, settings),
            *transitions_of(record, job_id, ran_from_start=not was_prepared(record, known)),
        ],
        unknown_state(record, job_id, "sacct"),
    )


def final_facts(
    record: Record, known: Job, at: float, settings: SlurmSettings
) -> list[Observation]:
    """Give the facts that end a job which `squeue` has dropped, or none if it has a later attempt.

    This is dated now, since `squeue` may have shown it after its end, as `COMPLETING`.
    """
    is_last = record.ended_at and record.submitted_at >= (known.facts.submitted_at or 0.0)
    return [facts_of(record, known.job_id, at, settings)] if is_last else []


def _keep_apart(earlier: Record, later: Record) -> None:
    """Make each attempt end before the next begins, as a job that is resized does not."""
    if earlier.ended_at and earlier.submitted_at < later.submitted_at:
        earlier.ended_at = min(earlier.ended_at, later.submitted_at)
        earlier.started_at = earlier.started_at and min(earlier.started_at, earlier.ended_at)
        if later.started_at == earlier.ended_at and later.ended_at != later.started_at:
            later.started_at = earlier.ended_at + _RESIZE_SECONDS

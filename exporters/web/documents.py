"""Jobs as JSON. Times are RFC 3339 in UTC, and null means "not known"."""

import math

from msgspec.structs import asdict
from prometheus_client.utils import floatToGoString

from agent.model.inventory import Inventory
from agent.model.job import Job, Phase, SubJob
from agent.model.journal import Journal
from agent.model.observations import Checkpoint, Notice, Progress, Restart, Usage
from agent.model.states import State
from agent.model.values import iso

Document = dict[str, object]


def _time(at: float | None) -> str | None:
    return None if at is None else iso(at)


def job_document(job: Job) -> Document:
    facts = job.facts
    failure = facts.failure if job.state is State.FAILED else None
    return {
        "source": job.source,
        "platform": job.platform,
        "job_id": job.job_id,
        "kind": job.kind,
        "state": job.state,
        "platform_state": facts.platform_state,
        "name": facts.name,
        "user": facts.user,
        "namespace": facts.namespace,
        "model": facts.model,
        "pool": facts.pool,
        "labels": job.labels,
        "systems": facts.systems or (),
        "accelerators": facts.accelerators,
        "accelerator_type": facts.accelerator_type,
        "run_id": job.run_id,
        "trace_id": job.trace_id,
        "compile_job_id": job.relation.compile_job_id if job.relation else None,
        "correlation_method": job.relation.method if job.relation else None,
        "submitted_at": _time(job.submitted_at),
        "started_at": _time(job.started_at),
        "ended_at": _time(job.ended_at),
        "last_progress_at": _time(job.last_progress_at),
        "last_error_at": _time(job.last_error_at),
        "stuck_at": _time(job.stuck_at),
        "phases": [_phase(phase) for phase in job.phases],
        "diagnosis": job.diagnosis
        and {
            "reason": job.diagnosis.reason,
            "evidence": job.diagnosis.evidence,
            "blocked_by": job.diagnosis.blocked_by,
        },
        "times_out_at": _time(job.times_out_at),
        "end_note": facts.end_note if job.final else None,
        "nodes": facts.nodes,
        "priority": facts.priority,
        "queue_position": facts.queue_position if job.state is State.PENDING else None,
        "cache_hit": facts.cache_hit,
        **_journal(job.journal),
        "failure": failure
        and {
            "reason": failure.reason,
            "message": failure.message,
            "exit_code": failure.exit_code,
            "node": failure.node,
        },
        "sub_jobs": [_sub_job(sub_job) for sub_job in job.sub_jobs.values()],
        "details": dict(sorted(facts.details.items())),
        "links": dict(sorted(facts.links.items())),
    }


def _journal(journal: Journal) -> Document:
    return {
        "sub_phases": [
            {"name": i.name, "start": _time(i.start), "end": _time(i.end), "note": i.note}
            for i in journal.intervals
        ],
        "restarts": [_entry(restart) for restart in journal.restarts],
        "checkpoints": [_entry(checkpoint) for checkpoint in journal.checkpoints],
        "training": [_entry(point) for point in journal.training],
        "evaluation": [_entry(point) for point in journal.evaluation],
        "usage": [_entry(usage) for usage in journal.usage],
        "notices": [_entry(notice) for notice in journal.notices],
    }


def _entry(entry: Restart | Checkpoint | Progress | Usage | Notice) -> Document:
    fields = asdict(entry) | {"at": _time(entry.at)}
    return {k: _spelt(v) for k, v in fields.items() if k not in ("job_id", "evaluation")}


def _spelt(value: object) -> object:
    """JSON has no NaN or infinity, and null would hide a loss that has diverged."""
    if isinstance(value, float) and not math.isfinite(value):
        return floatToGoString(value)
    return value


def inventory_document(inventory: Inventory) -> dict[str, list[Document]]:
    return {
        part: [{name: _spelt(value) for name, value in asdict(item).items()} for item in items]
        for part, items in asdict(inventory).items()
        if items is not None
    }


def _phase(phase: Phase) -> Document:
    return {
        "phase": phase.name,
        "attempt": phase.attempt,
        "start": _time(phase.start),
        "end": _time(phase.end),
        "seconds": None if phase.end is None else round(phase.end - phase.start, 6),
        "observed": phase.observed,
    }


def _sub_job(sub_job: SubJob) -> Document:
    return {
        "sub_job_id": sub_job.facts.sub_job_id,
        "type": sub_job.facts.type,
        "state": sub_job.state,
        "platform_state": sub_job.facts.platform_state,
        "reason": sub_job.facts.reason or None,
        "model": sub_job.facts.model,
        "accelerators": sub_job.facts.accelerators,
        "operations": {
            name: {
                "count": totals.durations.count,
                "errors": totals.errors,
                "seconds": round(totals.durations.sum, 6),
                "request_bytes": _whole(totals.request_bytes),
                "response_bytes": _whole(totals.response_bytes),
            }
            for name, totals in sub_job.operations.items()
        },
    }


def _whole(size: float | None) -> int | None:
    return None if size is None else min(int(size), 2**63 - 1)

"""Has jobs worked out again when the settings change, or the wall clock is set back."""

import dataclasses
from typing import TypeVar

from msgspec.structs import replace

from agent.collect.plugin.source import Source
from agent.model.observations import JobFacts, SubJobFacts
from agent.model.states import Origin
from agent.tracking.state import JobRecord, Policy, SourceState

Report = TypeVar("Report", JobFacts, SubJobFacts)

_APART_SECONDS = 1e-5
# The times in each group of a job's record that our own clock gave.
_OWN_TIMES = {
    "counting": ("final_seen_at", "failure_seen_at"),
    "waiting": ("released_at",),
    "tracing": ("spans_pending_since",),
}


def all_due(state: SourceState) -> SourceState:
    """Give the state with every job due, so that the next step works each out again."""
    return dataclasses.replace(state, due=dict.fromkeys(state.records, 0.0), first_due=0.0)


def reconfigured(state: SourceState, old: Policy, source: Source, new: Policy) -> SourceState:
    """Give the state under new settings. The next step works out the jobs that they may change."""
    same_source = (
        source.settings == state.source.settings and source.collectors == state.source.collectors
    )
    # Receivers hear only of what is new, and the map of users matters only to its jobs.
    same_policy = dataclasses.replace(new, subscriptions=old.subscriptions, users=old.users) == old
    if same_source and same_policy and old.users.has_teams == new.users.has_teams:
        owners = {job.stated_owner for job in state.jobs.values()}
        if all(old.users.owner(*owner) == new.users.owner(*owner) for owner in owners):
            return dataclasses.replace(state, source=source)
    return all_due(SourceState(source, state.record, state.records, inventory=state.inventory))


def rewound(state: SourceState, now: float) -> SourceState:
    """Give the state with our own clock's times moved before `now`, so that new reports win."""
    successes = {
        collector: min(at, now - _APART_SECONDS)
        for collector, at in state.record.last_success.items()
    }
    records = {job_id: _rewound_job(record, now) for job_id, record in state.records.items()}
    capacity_read_at = min(state.record.capacity_read_at, now)
    record = replace(state.record, last_success=successes, capacity_read_at=capacity_read_at)
    return all_due(dataclasses.replace(state, record=record, records=records))


def _rewound_job(record: JobRecord, now: float) -> JobRecord:
    evidence = record.evidence
    reports: list[JobFacts | SubJobFacts] = [*evidence.reports]
    for of_sub_job in evidence.sub_job_reports.values():
        reports += of_sub_job
    stamps = {report.at for report in reports if report.origin is Origin.API}
    stamps |= {step.at for step in evidence.transitions if step.observed}
    noted = {
        group: {name: getattr(getattr(record, group), name) for name in names}
        for group, names in _OWN_TIMES.items()
    }
    reason = record.waiting.last_known_reason
    stamps |= {at or 0.0 for times in noted.values() for at in times.values()}
    stamps |= {evidence.missing_at or 0.0, reason.since if reason else 0.0, record.changed_at}
    ahead = sorted((at for at in stamps if at > now), reverse=True)
    if not ahead:
        return record
    # They keep their order, since the later of two reports wins.
    moved = {at: now - rank * _APART_SECONDS for rank, at in enumerate(ahead, start=1)}

    def back(reports: tuple[Report, ...]) -> tuple[Report, ...]:
        return tuple(
            replace(r, at=moved.get(r.at, r.at)) if r.origin is Origin.API else r for r in reports
        )

    transitions = (
        replace(step, at=moved.get(step.at, step.at)) if step.observed else step
        for step in evidence.transitions
    )
    evidence = replace(
        evidence,
        reports=back(evidence.reports),
        sub_job_reports={key: back(each) for key, each in evidence.sub_job_reports.items()},
        transitions=tuple(sorted(transitions)),
        missing_at=moved.get(evidence.missing_at or 0.0, evidence.missing_at),
    )
    changes = {
        group: {name: at and min(at, now) for name, at in times.items()}
        for group, times in noted.items()
    }
    changes["waiting"]["last_known_reason"] = reason and replace(
        reason, since=min(reason.since, now)
    )
    groups = {group: replace(getattr(record, group), **own) for group, own in changes.items()}
    return replace(record, evidence=evidence, changed_at=min(record.changed_at, now), **groups)

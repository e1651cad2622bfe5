"""What the overview shows: how well each source can be read, and which jobs need attention."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agent.collect.plugin.collectors import JOBS_COLLECTOR
from agent.collect.plugin.source import FILES_COLLECTOR
from agent.collect.runner.health import Health
from agent.model.causes import RootCause
from agent.model.conditions import ATTENTIONS, ConditionName
from agent.model.inventory import Inventory
from agent.model.job import Job
from agent.model.states import OutputStatus, State
from agent.model.values import brief_duration, counted, first_few, text
from agent.snapshot import JobReader
from agent.store.archive import ArchiveCount
from agent.tracking.state import SourceState
from exporters.views.building import build
from exporters.views.jobs import inventory_document
from exporters.views.schema import (
    CollectorEntry,
    Problem,
    SourceEntry,
    SuspectEntry,
    UnreadableEntry,
)
from exporters.views.words.jobs import forecasts_scored
from exporters.views.words.nodes import node_evidence

_STALE_INTERVALS = 5
_LONGEST_PATH = 4096
_UNREAD = (OutputStatus.UNREADABLE, OutputStatus.MISSING)


@dataclass(frozen=True, slots=True)
class SourceStatus:
    state: SourceState
    health: Health
    now: float

    @property
    def name(self) -> str:
        return self.state.source.name

    def jobs(self, archived: Sequence[ArchiveCount]) -> int:
        return len(self.state.jobs) + sum(c.jobs for c in archived if c.source == self.name)

    @property
    def stale(self) -> bool:
        """Its jobs are not being read."""
        source, record = self.state.source, self.state.record
        if self.health.collectors.get((source.name, JOBS_COLLECTOR)):
            return True
        intervals = [s.interval for s in source.schedules if s.poller.name == JOBS_COLLECTOR]
        patience = _STALE_INTERVALS * max([source.settings.interval, *intervals])
        polled_at = record.last_success.get(JOBS_COLLECTOR, record.first_start)
        return self.now - polled_at > patience + source.settings.timeout

    def entry(self, archived: Sequence[ArchiveCount], *, spare: bool) -> SourceEntry:
        state, source, inventory = self.state, self.state.source, self.state.inventory.fresh
        overlapping = {pool.accelerator_type for pool in inventory.pools or () if pool.overlaps}
        totals = tuple(t for t in inventory.totals or () if t.accelerator_type in overlapping)
        capacity = inventory_document(Inventory(inventory.pools or (), totals))
        return build(
            SourceEntry,
            name=source.name,
            platform=source.platform.name,
            stale=self.stale,
            spare=spare,
            jobs=self.jobs(archived),
            watch=source.settings.watched,
            collectors=[self._collector(name) for name in source.collectors],
            pools=capacity["pools"],
            totals=capacity["totals"],
            capacity_read_at=state.record.capacity_read_at or None,
            capacity_stale=self._capacity_is_stale(),
            unhealthy_nodes=[node for node in inventory.nodes or () if node.healthy is False],
            suspect_nodes=suspects_in(state),
            unreadable=self._unreadable(),
            forecasts_scored=forecasts_scored(state),
        )

    def problems(self) -> Iterator[Problem]:
        source = self.state.source
        for name in source.collectors:
            collector = self._collector(name)
            message = collector.fault
            # Many users may never make some calls. To lose one that worked is news.
            if collector.last_success_at:
                message = message or collector.unavailable
            if name == JOBS_COLLECTOR and (asked_at := self.health.unanswered.get(source.name)):
                message = (
                    message or f"A poll has had no answer for {brief_duration(self.now - asked_at)}"
                )
            if name == JOBS_COLLECTOR and self.stale:
                message = message or "No poll has finished in time"
            if name == source.file_collector and (paths := self._unreadable()):
                message = message or (
                    f"{counted(len(paths), 'path')} cannot be read, so jobs may be missing: "
                    f"{paths[0].path} ({paths[0].cause})"
                    + f" and {len(paths) - 1} more"
                    * (len(paths) > 1)
                )
            if name == FILES_COLLECTOR:
                message = message or self._unread_output()
            if message:
                yield Problem(
                    source=source.name,
                    collector=name,
                    message=text(message, 2 * _LONGEST_PATH) or "",
                    last_success_at=collector.last_success_at,
                )

    def _unread_output(self) -> str | None:
        """Name the running jobs whose output is closed to us, or has gone since it was read."""
        unread = [
            (job.job_id, output.problem)
            for job in self.state.jobs.values()
            if job.output_status in _UNREAD
            and job.state is State.RUNNING
            and (output := job.output)
            and (output.grew_at or output.status is OutputStatus.UNREADABLE)
        ]
        if not unread:
            return None
        ids = first_few(sorted(job_id for job_id, _ in unread))
        return (
            f"The output of {counted(len(unread), 'running job')} cannot be read, so a hang or a "
            f"NaN would go unseen: {ids} ({min(unread)[1]})"
        )

    def _collector(self, name: str) -> CollectorEntry:
        key = (self.state.source.name, name)
        return build(
            CollectorEntry,
            name=name,
            last_success_at=self.state.record.last_success.get(name),
            fault=self.health.collectors.get(key),
            unavailable=self.health.unavailable.get(key),
        )

    def _capacity_is_stale(self) -> bool:
        inventory = self.state.inventory
        if inventory.fresh.pools is None:
            return bool(self.state.record.capacity_read_at)
        collector = self._collector(inventory.read_by.get("pools") or "")
        return bool(collector.fault or collector.unavailable)

    def _unreadable(self) -> list[UnreadableEntry]:
        causes = {
            path: cause
            for (source, _), root in self.health.roots.items()
            if source == self.state.source.name
            for path, cause in root.causes.items()
        }
        # A file's name need not be valid Unicode.
        return [
            UnreadableEntry(text(path, _LONGEST_PATH) or "", causes[path])
            for path in sorted(causes)
        ]


def spare_among(sources: Sequence[SourceStatus], archived: Sequence[ArchiveCount]) -> set[str]:
    """Name the sources that poll nothing, have no jobs, and watch only what another does.

    `--watch` makes a source for each platform, and most people have only one of those.
    """
    empty = [s for s in sources if not (s.state.source.pollers or s.jobs(archived))]
    names = {source.name for source in empty}
    covered = {p for s in sources if s.name not in names for p in s.state.source.settings.watched}
    spare = set()
    for source in empty:
        if covered.issuperset(watched := source.state.source.settings.watched):
            spare.add(source.name)
        covered.update(watched)
    return spare


def suspects_in(state: SourceState) -> list[SuspectEntry]:
    drain = state.source.platform.drain_command
    return [
        SuspectEntry(node.name, node_evidence(node), node.job_ids, drain(node.name))
        for node in state.inventory.fresh.suspect_nodes or ()
    ]


_NEW_SECONDS = 3600.0
_LEAST_FOLDED = 3
_GRAVITY = {name: rank for rank, name in enumerate(ConditionName)}


class Case(NamedTuple):
    """Enough of a job to rank it, since thousands of failures may lie on disk."""

    source: str
    job_id: str
    user: str | None
    condition: ConditionName
    since: float
    reason: str | None = None  # why it waits or failed

    @property
    def attention(self) -> str:
        return self.condition.about.attention


def cases_of(reader: JobReader) -> list[Case]:
    """What began in the last hour comes first. Then the gravest does, and then the newest."""
    cases = [
        Case(
            job.source,
            job.job_id,
            job.facts.user,
            condition.name,
            condition.due_at,
            _reason_of(job),
        )
        for job in reader.in_memory()
        if (condition := job.gravest_condition)
    ]
    name_of = reader.snapshot.policy.users.name
    cases += (
        Case(
            each.source,
            each.job_id,
            name_of(each.user) or None,
            ConditionName.FAILED,
            each.at,
            each.root_cause or RootCause.UNKNOWN.value,
        )
        for each in reader.archived_failures()
    )
    new_since = reader.now - _NEW_SECONDS
    return sorted(
        cases,
        key=lambda c: (
            c.since < new_since,
            _GRAVITY[c.condition],
            -c.since,
            len(c.job_id),
            c.job_id,
        ),
    )


def _reason_of(job: Job) -> str | None:
    reason = job.diagnosis.reason if job.diagnosis else job.attempts[-1].root_cause
    return reason.value if reason else None


def counts_of(cases: Sequence[Case]) -> dict[str, int]:
    counts = Counter(case.attention for case in cases)
    return {attention: counts[attention] for attention in ATTENTIONS if counts[attention]}


def folded(cases: Sequence[Case]) -> list[list[Case]]:
    """Group by what a listing can filter by, so that a link gives just a group's jobs."""
    keys = [(case.attention, case.source, case.user) for case in cases]
    sizes = Counter(keys)
    groups: dict[object, list[Case]] = {}
    for key, case in zip(keys, cases, strict=True):
        groups.setdefault(key if sizes[key] >= _LEAST_FOLDED else case, []).append(case)
    return list(groups.values())

"""The answer to each question that the API takes. The pages are made from the same documents."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agent.collect.runner.health import Health
from agent.model.job import Job
from agent.model.states import Kind, State
from agent.model.values import number
from agent.snapshot import JobReader
from agent.tracking.queues.blockers import Blockers
from agent.tracking.runs.attempts import are_side_by_side, numbered, restarts_of, start_order
from agent.tracking.runs.run import budget_clock, follower_due, outcome_of
from exporters.views import runs
from exporters.views.building import build
from exporters.views.jobs import job_document, listed_job, restart_entry
from exporters.views.links import GrafanaSettings, dashboard_link, page_path, run_path, trace_link
from exporters.views.query import Query, QueryError, refuse_others
from exporters.views.schema import (
    AttentionGroup,
    BlockingJob,
    JobList,
    JobView,
    ListedJob,
    RunStatus,
    RunView,
    Status,
    Time,
)
from exporters.views.search import find_run, find_standing, read_through
from exporters.views.status import (
    Case,
    SourceStatus,
    cases_of,
    counts_of,
    folded,
    spare_among,
    suspects_in,
)
from exporters.views.sweeps import tasks_of
from exporters.views.words.jobs import (
    Names,
    blocker_names,
    deadline_note,
    headline,
    likely_start,
    next_step,
    start_outlook,
)

_ATTENTION_ENTRIES = 20
_NAMED_IN_GROUP = 3
_RUN_JOBS = 40
_PEERS = 10  # more are a sweep, whose other tasks say nothing about this one
_LONGEST_WAIT = 30 * 86400


@dataclass(frozen=True, slots=True)
class Views:
    reader: JobReader
    health: Health
    grafana: GrafanaSettings

    @property
    def now(self) -> Time:
        return Time(self.reader.now)

    def _live_fields(self, job: Job) -> dict[str, object]:
        stale = self._status_of(job.source).stale
        # Nothing is known to have gone on since the source was last read.
        read_at = read_through(self.reader.snapshot.sources[job.source])
        frozen = stale and job.active and read_at
        return {
            "headline": f"{headline(job, read_at)}, when last read"
            if frozen
            else headline(job, self.now),
            "next_step": next_step(job),
            "likely_start": likely_start(job, self.now),
            "start_outlook": start_outlook(job, self.reader.snapshot.sources[job.source], self.now),
            "deadline_note": deadline_note(job, self.now),
            "stale": stale,
            "page": page_path(job.source, job.job_id),
            "dashboard_url": dashboard_link(job, self.grafana, self.now),
            "trace_url": trace_link(job, self.grafana, self.now),
        }

    def _blocker_names(self, job: Job) -> Names:
        return blocker_names(job.diagnosis, self.reader.snapshot.sources[job.source])

    def summary(self, job: Job) -> ListedJob:
        return listed_job(job, self._live_fields(job), self._blocker_names(job))

    def jobs(self, query: Query) -> JobList:
        jobs, total = self.reader.page(query, query.offset, query.limit)
        return JobList(self.now, total, query.offset, query.limit, list(map(self.summary, jobs)))

    def job(self, source: str, job_id: str) -> JobView | None:
        if (job := self.reader.job(source, job_id)) is None:
            return None
        state = self.reader.snapshot.sources[source]
        job = Blockers(state).named_in(job)
        around = self.reader.group(source, job.run_id, job_id, *(r.job_id for r in job.relations))
        run = sorted((other for other in around if _belong_together(job, other)), key=_in_order)
        members = [other for other in run if other.run_id == job.run_id]
        peers = are_side_by_side(members)
        at, always = job.submitted_at or 0.0, (job_id, job.fed_by and job.fed_by.job_id)
        shown = heapq.nsmallest(
            1 if peers and len(members) > _PEERS else _RUN_JOBS,
            run,
            key=lambda other: (other.job_id not in always, abs((other.submitted_at or at) - at)),
        )
        shown.sort(key=_in_order)
        blocked_by = job.diagnosis.blocked_by if job.diagnosis else job.waiting_for
        blockers = {id_: self.reader.job(source, id_) for id_ in blocked_by}
        arrays = {other.run_id for other in around}
        return build(
            JobView,
            job_document(job, self._live_fields(job), self._blocker_names(job)),
            now=self.now,
            run_jobs=map(self.summary, shown),
            run_jobs_total=len(run),
            run_attempts={} if peers else _first_attempts(members, shown),
            run_restarts=[restart_entry(r, job) for r in restarts_of([job] if peers else members)],
            blocking_jobs=[
                build(BlockingJob, self.summary(other), other)
                for other in blockers.values()
                if other
            ],
            unlisted_blockers=[
                id_ for id_, other in blockers.items() if not (other or id_ in arrays)
            ],
            fed_job_ids=[o.job_id for o in run if o.fed_by and o.fed_by.job_id == job_id],
            suspect_nodes=[
                node
                for node in suspects_in(state)
                if job_id in node.job_ids or any(node.name in each.nodes for each in job.attempts)
            ],
            watched_since=state.record.first_start,
            problems=self._status_of(source).problems(),
        )

    def run(self, source: str, run_id: str) -> RunView | None:
        if (run := find_run(self.reader, source, run_id)) is None:
            return None
        until = budget_clock(self.reader.snapshot.sources[source], self.now)
        return build(
            RunView,
            runs.run_document(run, until),
            now=self.now,
            page=run_path(source, run.run_id),
            tasks=tasks_of(run),
            current_job=self.summary(run.current),
            timeline=runs.timeline(run, until),
            training=runs.curve(run, evaluation=False),
            evaluation=runs.curve(run, evaluation=True),
        )

    def run_status(self, parameters: Mapping[str, str]) -> RunStatus | None:
        """Give the little that `traintrace wait` needs each second, for the run of a job."""
        refuse_others(parameters, ("source", "job_id", "restart_within"))
        within = number(parameters.get("restart_within"))
        if "restart_within" in parameters and (within is None or not 0 <= within <= _LONGEST_WAIT):
            raise QueryError(f"restart_within must be from 0 to {_LONGEST_WAIT} seconds")
        job = self.reader.job(parameters.get("source", ""), parameters.get("job_id", ""))
        if job is None or (run := find_standing(self.reader, job)) is None:
            return None
        outcome = outcome_of(run, read_through(self.reader.snapshot.sources[run.source]), within)
        return build(
            RunStatus,
            run,
            now=self.now,
            page=run_path(run.source, run.run_id),
            compiled=any(j.state is State.SUCCEEDED and j.kind is Kind.COMPILE for j in run.jobs),
            running=any(j.state is State.RUNNING and j.needs_accelerators for j in run.jobs),
            outcome=outcome,
            failed_job_ids=[each.job_id for each in run.failed_jobs],
            next_job_by=None if outcome else follower_due(run.current, within),
            summary=runs.run_document(run, self.now).summary if outcome else None,
            current_job=self.summary(run.current),
        )

    def status(self) -> Status:
        cases = cases_of(self.reader)
        sources = [self._status_of(name) for name in self.reader.snapshot.sources]
        spare = spare_among(sources, self.reader.snapshot.archived)
        used = [source for source in sources if source.name not in spare]
        return Status(
            now=self.now,
            attention=self._summaries(cases[:_ATTENTION_ENTRIES]),
            attention_total=len(cases),
            attention_counts=counts_of(cases),
            attention_groups=list(map(self._group, folded(cases)[:_ATTENTION_ENTRIES])),
            problems=[problem for source in used for problem in source.problems()],
            agent_faults=self.health.agent_faults(),
            sources=[
                source.entry(self.reader.snapshot.archived, spare=source.name in spare)
                for source in sources
            ],
            users=self.reader.user_names(),
        )

    def _status_of(self, source: str) -> SourceStatus:
        return SourceStatus(self.reader.snapshot.sources[source], self.health, self.now)

    def _summaries(self, cases: Sequence[Case]) -> list[ListedJob]:
        jobs = (self.reader.job(case.source, case.job_id) for case in cases)
        return [self.summary(job) for job in jobs if job]

    def _group(self, cases: Sequence[Case]) -> AttentionGroup:
        # The first of each reason is named before the rest, so that none hides behind another.
        firsts = {case.reason: case for case in reversed(cases)}
        named = sorted(cases, key=lambda case: case is not firsts[case.reason])
        return build(
            AttentionGroup,
            cases[0],
            total=len(cases),
            reasons=dict(Counter(case.reason for case in cases if case.reason).most_common()),
            jobs=self._summaries(named[: max(_NAMED_IN_GROUP, len(firsts))]),
        )


def _first_attempts(run: Sequence[Job], shown: Sequence[Job]) -> dict[str, int]:
    """Give the attempt of the run in which each shown job began."""
    attempts = reversed(list(numbered(sorted(run, key=start_order))))
    numbers = {job.job_id: number for number, job, _, _ in attempts}
    return {job.job_id: numbers[job.job_id] for job in shown if job.job_id in numbers}


def _in_order(job: Job) -> tuple[float, int, str]:
    return job.submitted_at or 0.0, len(job.job_id), job.job_id


def _belong_together(job: Job, other: Job) -> bool:
    """Say whether two jobs share a run, or are a compile and an execute job that it fed."""
    return (
        other.run_id == job.run_id
        or (job.fed_by is not None and job.fed_by.job_id == other.job_id)
        or (other.fed_by is not None and other.fed_by.job_id == job.job_id)
    )

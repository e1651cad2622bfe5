"""Works out what depends on a job's neighbours, for the runs and queues that a step touched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from msgspec.structs import replace

from agent.model.inventory import Pool
from agent.model.job import ChainPlace, Correlation, PlacedJob
from agent.model.observations import Restart
from agent.tracking.queues.diagnosis import as_told, diagnose
from agent.tracking.queues.membership import pool_of, queue_of
from agent.tracking.runs.attempts import restarts_of, superseded
from agent.tracking.runs.chains import (
    family_key,
    first_step,
    followers_key,
    id_order,
    link_of,
    may_follow,
    nearest,
)
from agent.tracking.state import Draft, SourceState, StepContext
from agent.tracking.working_set import WorkingSet, restarts_key

NO_CHAIN = ChainPlace()
_UNRELATED = Correlation()


def correlate(jobs: WorkingSet, moved: Collection[str], context: StepContext) -> set[str]:
    """Put each job that `moved` may affect in its run. Give the ids of those that changed."""
    platform = context.source.platform

    def keys_of(members: Iterable[PlacedJob | None]) -> set[str]:
        return {key for job in members if job for key in platform.correlation_keys(job)}

    affected = {job_id: job for job_id in moved if (job := jobs.job(job_id))}
    found: dict[str, Correlation] = {}
    nearby: dict[str, PlacedJob] = {}
    if platform.correlate and moved:
        keys = {*moved, *keys_of(affected.values()), *keys_of(map(jobs.committed_job, moved))}
        affected = jobs.members(keys)
        nearby = affected | jobs.members(keys_of(affected.values()) - keys)
        found = platform.correlate(nearby)

    changed = set()
    for job_id, job in affected.items():
        if job.chain != NO_CHAIN:
            continue
        fed_by, restart = found.get(job_id, _UNRELATED)
        leader = (jobs.job(fed_by.job_id) if fed_by else None) or job
        run_id = job.facts.workflow_id or leader.facts.workflow_id or leader.job_id
        if _place(jobs, job, run_id=run_id, fed_by=fed_by, inferred_restart=restart):
            changed.add(job_id)
    unchained = [job_id for job_id, job in affected.items() if job.chain == NO_CHAIN]
    return changed | _supersede(jobs, unchained, nearby) | _Chaining(jobs).link(moved)


class _Chaining:
    """Links the jobs of chains, and tells each what it must know of its two neighbours."""

    def __init__(self, jobs: WorkingSet) -> None:
        self._jobs = jobs
        self._ids = cache(lambda key: sorted(jobs.member_ids(key), key=id_order))
        self._changed: set[str] = set()

    def link(self, moved: Iterable[str]) -> set[str]:
        """Give the ids of the jobs that changed."""
        waiting: set[str] = set()
        for job in filter(None, map(self._jobs.job, moved)):
            if family := job.facts.family:
                if followers := self._ids(followers_key(family)):
                    waiting.update(nearest(followers, job.job_id, later=True))
                if job.chain.follows or may_follow(job):
                    waiting.add(job.job_id)
                if job.chain.next_job_id:
                    waiting.add(job.chain.next_job_id)
        for job_id in sorted(waiting, key=id_order):
            following: str | None = job_id
            while following:
                following = self._follow(following)
        return self._changed

    def _follow(self, job_id: str) -> str | None:
        """Put a job after its predecessor. Give a neighbour, if that must be placed again."""
        job = self._jobs.job(job_id)
        link = job and (job.chain.follows or link_of(job, self._candidates(job)))
        before = self._jobs.job(link.job_id) if link else None
        if not (job and before):
            return None
        own = replace(job.chain, follows=link, turn_at=before.ended_at)
        self._place(job, chain=own, run_id=before.run_id)
        if job.final and not (job.started_at or job.chain.next_job_id):  # it never had its turn
            if before.chain.next_job_id != job_id:
                return None
            self._place(before, chain=replace(before.chain, next_job_id=None))
            return before.job_id if before.chain.follows else None
        self._place(
            before,
            chain=replace(before.chain, next_job_id=job_id, next_step=first_step(job)),
            superseded_by=job_id if before.has_failed and job.started_at else None,
        )
        return job.chain.next_job_id if job.run_id != before.run_id else None

    def _candidates(self, job: PlacedJob) -> list[PlacedJob]:
        """Give earlier jobs of its family that nothing follows yet, since a chain has no forks."""
        family, facts = job.facts.family or "", job.facts
        ids = {*nearest(self._ids(family_key(family)), job.job_id, later=False)}
        ids.update(id_ for id_ in facts.depends_on or () if id_order(id_) < id_order(job.job_id))
        found = filter(None, map(self._jobs.job, ids))
        return [
            each for each in found if each.facts.family == family and not each.chain.next_job_id
        ]

    def _place(self, job: PlacedJob, **fields: object) -> None:
        if _place(self._jobs, job, **fields):
            self._changed.add(job.job_id)


def _supersede(jobs: WorkingSet, affected: Iterable[str], nearby: Iterable[str]) -> set[str]:
    runs: defaultdict[str, list[PlacedJob]] = defaultdict(list)
    for job in filter(None, map(jobs.job, nearby)):
        runs[job.run_id].append(job)
    successors = {id_: by for run in runs.values() for id_, by in superseded(run).items()}
    return {
        job.job_id
        for job in filter(None, map(jobs.job, affected))
        if job.superseded_by != successors.get(job.job_id)
        and _place(jobs, job, superseded_by=successors.get(job.job_id))
    }


def _place(jobs: WorkingSet, job: PlacedJob, **fields: object) -> bool:
    """Change a job's place in its run, and say whether that differs from the one it had."""
    record = jobs.record(job.job_id)
    if record is None or (place := replace(record.place, **fields)) == record.place:
        return False
    moved, record = replace(job, **fields), replace(record, place=place)
    if moved == job:  # most are placed where they were
        jobs.put(moved, record)
    else:
        jobs.place(moved, record)
    return True


def diagnose_queues(jobs: WorkingSet, moved: Iterable[str], pools: Sequence[Pool]) -> set[str]:
    """Diagnose the queues that these jobs are in or have left. Give the ids that changed."""
    changed, touched = set(), set()

    def change(job: PlacedJob, **fields: object) -> None:
        if record := jobs.record(job.job_id):
            jobs.put(replace(job, **fields), record)
            changed.add(job.job_id)

    for job in filter(None, map(jobs.job, moved)):
        queue = queue_of(job, pools)
        touched |= {job.queue, queue}
        if queue != job.queue:
            change(job, queue=queue, diagnosis=None)
    for queue in filter(None, touched):
        members = list(filter(None, map(jobs.job, jobs.queues.members(queue))))
        diagnoses = diagnose(members, pool_of(queue, pools))
        for job in members:
            if (diagnosis := diagnoses.get(job.job_id)) != job.diagnosis:
                change(job, diagnosis=diagnosis)
    return changed


def diagnose_as_told(jobs: WorkingSet, moved: Iterable[str]) -> set[str]:
    """Diagnose these jobs by the platform's own reasons alone. Give the ids that changed."""
    changed = set()
    for job in filter(None, map(jobs.job, moved)):
        queue, diagnosis = queue_of(job, ()), as_told(job)
        if (queue, diagnosis) != (job.queue, job.diagnosis) and (record := jobs.record(job.job_id)):
            jobs.put(replace(job, queue=queue, diagnosis=diagnosis), record)
            changed.add(job.job_id)
    return changed


def restarts_of_runs(
    jobs: WorkingSet, before: SourceState, touched: Iterable[str]
) -> dict[str, tuple[Restart, ...]]:
    """Give the restarts of each run that has a job in memory, those of archived jobs included."""
    runs: set[str] = set()
    for job_id in touched:
        old, new = before.jobs.get(job_id), jobs.jobs.table.get(job_id)
        if not (old and new and old.run_id == new.run_id and old.restarts == new.restarts):
            runs.update([job.run_id for job in (old, new) if job])
    restarts = Draft(before.restarts)
    for run_id in runs:
        is_in_memory = jobs.groups.members(run_id) or jobs.jobs.table.get(run_id)
        if is_in_memory and (ids := jobs.member_ids(restarts_key(run_id))):
            restarts.put(run_id, restarts_of(filter(None, map(jobs.job, sorted(ids)))) or None)
        else:
            restarts.put(run_id, None)
    return restarts.table

"""Turns the rows of `squeue` that have changed into observations."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import filterfalse

from msgspec import Struct
from msgspec.structs import replace

from agent.collect.plugin.collectors import PollContext
from agent.model.inventory import Inventory
from agent.model.job import Job
from agent.model.observations import (
    Batch,
    JobFacts,
    JobMissing,
    Observation,
    Rejection,
    Restart,
    Transition,
)
from agent.model.states import ACTIVE, Bound, Origin, RejectReason, State
from agent.sources.slurm import listing
from agent.sources.slurm.commands import named
from agent.sources.slurm.gpu_use import RAW_ID
from agent.sources.slurm.gpus import UNKNOWN_SITE, Site
from agent.sources.slurm.identity import Identities, array_of, slurm_id_of
from agent.sources.slurm.mappings import PAUSED
from agent.sources.slurm.output_paths import hints_of
from agent.sources.slurm.records import (
    Record,
    facts_of,
    is_wanted,
    transitions_of,
    unknown_state,
    was_prepared,
)
from agent.sources.slurm.settings import SlurmSettings

# Backfill moves its estimates at every pass. A move under this share of the wait is ignored.
_ESTIMATE_SHARE = 0.1
_ESTIMATE_SECONDS = 120.0


class Listed(Struct, gc=False):
    """What is kept of a row, so that it need not be read again while it stays the same."""

    job_id: str
    active: bool
    array: Record | None  # if it stands for several waiting tasks


Hints = dict[str, str | float]
_NO_HINTS: Hints = {}
Memory = dict[int, Listed | None]  # by the hash of a row; None for one that is left out


class QueueReading:
    def __init__(
        self,
        rows: list[str],
        before: Memory,
        context: PollContext,
        settings: SlurmSettings,
        site: Site = UNKNOWN_SITE,
    ) -> None:
        self._context, self._settings, self._site = context, settings, site
        self.identities = Identities(context.jobs, context.last_seen_at)
        self.batch = Batch()
        self.memory: Memory = {}
        # Only `sacct` knows how these jobs' earlier attempts ended. Each has its time of requeue.
        self.requeued: dict[str, float] = {}
        # Jobs that were active and are no longer listed, with what to say if `sacct` says nothing.
        self.gone: dict[str, Observation] = {}

        changed: deque[tuple[str, Record, Hints]] = deque()
        for row in rows:
            if (key := hash(row)) in before:
                self.memory[key] = before[key]
            elif news := self._read(key, named(row, listing.COLUMNS)):
                changed.append(news)
        self._listed = {each.job_id: each for each in self.memory.values() if each}
        self._by_slurm_id: dict[str, str] = {}
        while changed:  # each is let go once it has been read, as a first poll has them all
            self._observe(*changed.popleft())
        self._find_gone()
        order = tuple([job_id for job_id, each in self._listed.items() if each.active])
        self.batch.inventories.append(Inventory(queue_order=order))

    def _read(self, key: int, row: Mapping[str, str]) -> tuple[str, Record, Hints] | None:
        self.memory[key] = None
        try:
            record = listing.read_row(row, self._site)
        except ValueError as error:
            self.batch.rejections.append(
                Rejection(RejectReason.INVALID, str(error), None, "squeue")
            )
            return None
        if record.state is State.CANCELLED and not (record.started_at or record.group):
            self._restore_tasks(record)
        if not is_wanted(record, self._settings) and not self._is_followed(record.slurm_id):
            return None
        if record.waiting_tasks and (known := self._is_followed(record.slurm_id)):
            # The row may have the times of a requeued task that was folded into it.
            record.submitted_at = known.facts.submitted_at or record.submitted_at
        job_id = self.identities.job_id(record)
        self.memory[key] = Listed(
            job_id, record.state in ACTIVE, record if record.waiting_tasks else None
        )
        is_read = self._settings.reads_output and record.started_at
        hints = hints_of(row) if is_read else _NO_HINTS
        if self._settings.gpu_metrics and record.started_at:
            hints = {**hints, RAW_ID: row["jobid"]}
        return job_id, record, hints

    def _restore_tasks(self, record: Record) -> None:
        """Fill in which waiting tasks a cancelled row stands for, since Slurm may name none."""
        waited = [
            job
            for job in self._unstarted_tasks.get(record.slurm_id, ())
            if job.facts.name == record.name and job.ended_at in (None, record.ended_at)
        ]
        if job := max(waited, key=lambda job: (job.facts.tasks or 0, job.job_id), default=None):
            record.group, record.slurm_id = record.slurm_id, slurm_id_of(job.job_id)
            record.task_count = job.facts.tasks
            record.submitted_at = job.facts.submitted_at or record.submitted_at

    @cached_property
    def _unstarted_tasks(self) -> dict[str, list[Job]]:
        by_array: dict[str, list[Job]] = {}
        for job_id in self._context.jobs:
            if "_" in job_id and not (job := self._context.jobs[job_id]).started_at:
                by_array.setdefault(array_of(job_id), []).append(job)
        return by_array

    def _is_followed(self, job_id: str) -> Job | None:
        job = self._context.jobs.get(job_id)
        return job if job and job.active else None

    def _observe(self, job_id: str, record: Record, hints: Hints) -> None:
        known, now = self._context.jobs.get(job_id), self._context.now
        record.depends_on = self._dependencies(record, known)
        earlier = known.facts.wait.expected_start if known and known.facts.wait else None
        if earlier and record.expected_start:
            slack = max(_ESTIMATE_SECONDS, _ESTIMATE_SHARE * (earlier - now))
            if abs(record.expected_start - earlier) < slack:
                record.expected_start = earlier
        facts = facts_of(record, job_id, now, self._settings)
        self.batch.observations.append(
            replace(facts, hints=hints, recurring=_recurs(record, known))
        )
        self.batch.rejections += unknown_state(record, job_id, "squeue")
        # While a requeued job is cleaned up, its row mixes the old attempt with the new.
        if record.state is State.STOPPING and record.restarts:
            return
        self.batch.observations += _steps(record, job_id, known, now)
        if record.restarts and (not known or known.attempts[-1].number < record.restarts):
            self.batch.observations.append(Restart(job_id, record.restarts, record.submitted_at))
            self.requeued[job_id] = record.submitted_at

    def _dependencies(self, record: Record, known: Job | None) -> tuple[str, ...] | None:
        """Give the jobs that it depends on.

        Slurm drops those that are met, so keep any that ended.
        """
        earlier = known.facts.depends_on if known else None
        if not (record.depends_on or earlier):
            return None
        if not self._by_slurm_id:
            for job_id in self._listed:
                slurm_id = slurm_id_of(job_id)
                # One of its jobs stands for a whole array, or a whole heterogeneous job.
                self._by_slurm_id.setdefault(slurm_id.replace("+", "_").partition("_")[0], job_id)
                self._by_slurm_id[slurm_id] = job_id
        unmet = [self._by_slurm_id.get(id_, id_) for id_ in record.depends_on or ()]
        record.blocked_by = tuple(map(_as_named, record.depends_on or (), unmet))
        met = (
            id_ for id_ in earlier or () if not (id_ in self._listed and self._listed[id_].active)
        )
        return tuple(dict.fromkeys([*unmet, *met]))

    def _find_gone(self) -> None:
        now = self._context.now
        arrays = [each.array for each in self._listed.values() if each.array]
        for job_id in filterfalse(self._listed.__contains__, self._context.jobs):
            job = self._context.jobs[job_id]
            if job.final or job.missing:
                continue
            group, _, task = slurm_id_of(job_id).partition("_")
            own = [array for array in arrays if array.group == group and task]
            folded = (array for array in own if any(int(task) in r for r in array.waiting_tasks))
            if array := next(folded, None):
                self._observe_folded(job, array)
            elif not job.started_at and any(a.waiting_tasks[-1][-1] < int(task) for a in own):
                # Tasks start in order, so it has not run. Slurm keeps no record of such a cancel.
                facts = JobFacts(job_id, Origin.API, now, State.CANCELLED, "CANCELLED")
                self.gone[job_id] = replace(facts, ended_at=now, tasks=1)
            else:
                self.gone[job_id] = JobMissing(job_id, now)

    def _observe_folded(self, job: Job, array: Record) -> None:
        """Report a requeued task, which Slurm puts back in its array's row of waiting tasks."""
        job_id, now = job.job_id, self._context.now
        record = replace(array, slurm_id=slurm_id_of(job_id), waiting_tasks=[], gpus=None)
        facts = replace(
            facts_of(record, job_id, now, self._settings), submitted_at=None, eligible_at=None
        )
        if (facts.state, facts.wait) != (job.state, job.facts.wait):
            self.batch.observations.append(facts)
        if array.state is State.PENDING and job.state is not State.PENDING:
            attempt = job.attempts[-1].number + 1
            self.batch.observations += [
                Transition(job_id, Origin.API, now, State.PENDING, attempt, observed=True),
                Restart(job_id, attempt, now),
            ]
            self.requeued[job_id] = now


def _as_named(named_id: str, job_id: str) -> str:
    """Give the id of the array's run, if `job_id` is only the task that stands for a whole one."""
    slurm_id = slurm_id_of(job_id)
    is_whole = slurm_id.startswith(f"{named_id}_")
    return named_id + job_id.removeprefix(slurm_id) if is_whole else job_id


def _recurs(record: Record, known: Job | None) -> bool | None:
    """Say whether it is a `scrontab` job, which Slurm requeues after each run.

    No field says so before 25.05. But every run of one is set to begin on a later whole minute,
    while an ordinary requeue begins a fixed delay after it was made.
    """
    if record.state is State.STOPPING or not record.eligible_at:
        return None
    is_timetabled = record.eligible_at > record.submitted_at and record.eligible_at % 60 == 0
    return is_timetabled and not (known and known.facts.recurring is False)


def _steps(record: Record, job_id: str, known: Job | None, now: float) -> Iterator[Observation]:
    """Give an attempt's transitions. Boots and pauses, which Slurm does not time, are dated now."""
    ran_from_start = record.state is not State.PREPARING and not was_prepared(record, known)
    yield from transitions_of(record, job_id, ran_from_start=ran_from_start)
    if record.started_at and (record.word in PAUSED or record.state is State.RUNNING):
        since = [p.name for p in known.phases if p.start > record.started_at] if known else []
        phase = since[-1] if since else State.RUNNING if ran_from_start else State.PREPARING
        if phase is not record.state:
            at, attempt = max(now, record.started_at + 1), record.restarts or 0
            yield Transition(job_id, Origin.API, at, record.state, attempt, True, Bound.NOT_AFTER)

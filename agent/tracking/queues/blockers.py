"""Names the jobs that are in a pending job's way, where the platform says only what kind they are.

Tracking does not keep this, since one start would change every job of a long queue. It is worked
out when a job is viewed or needs attention.
"""

import math
from collections import Counter, defaultdict
from functools import cached_property
from heapq import nsmallest

from msgspec.structs import replace

from agent.model.job import Diagnosis, Job
from agent.model.observations import Wait
from agent.model.states import InTheWay, State
from agent.model.values import counted
from agent.tracking.queues.diagnosis import MAX_BLOCKERS
from agent.tracking.queues.forecasts import takes_a_turn
from agent.tracking.state import SourceState


class Blockers:
    """Answers for one moment of a source. Share one among many jobs: it lists the queues once."""

    def __init__(self, state: SourceState) -> None:
        self._state = state
        self._holding: dict[tuple[object, ...], tuple[str, tuple[str, ...], int]] = {}

    def named_in(self, job: Job) -> Job:
        """Give the job with a diagnosis that says who is in its way, as far as that is known."""
        diagnosis, wait = job.diagnosis, job.facts.wait
        if not (diagnosis and diagnosis.conclusive and wait):
            return job
        if wait.in_the_way is InTheWay.JOBS_AHEAD:
            return replace(job, diagnosis=self._with_jobs_ahead(job, diagnosis))
        if wait.in_the_way:
            return replace(job, diagnosis=self._with_holders(job, wait, diagnosis))
        return replace(job, diagnosis=self._with_arrays(diagnosis))

    @cached_property
    def _active(self) -> list[Job]:
        return [job for job in self._state.jobs.values() if job.active]

    @cached_property
    def _holders(self) -> list[Job]:
        return [job for job in self._active if job.state is not State.PENDING]

    @cached_property
    def _tasks_left(self) -> Counter[str]:
        """By the id of their array."""
        left: Counter[str] = Counter()
        for job in self._active:
            left[job.run_id] += job.facts.tasks or 0
        return left

    @cached_property
    def _places(self) -> dict[str, tuple[int, int, list[str]]]:
        """For each job: the jobs ahead of it, the rows that they fill, and its pool's whole line.

        A job that names several pools is placed in the one where the fewest are ahead of it.
        """
        lines: defaultdict[str, list[str]] = defaultdict(list)
        tasks: defaultdict[str, int] = defaultdict(int)
        places = {}
        for job_id in self._state.inventory.fresh.queue_order or ():
            if (job := self._state.jobs.get(job_id)) and takes_a_turn(job):
                pools = _pools_of(job)
                best = min(pools, key=tasks.__getitem__)
                places[job_id] = tasks[best], len(lines[best]), lines[best]
                for pool in pools:
                    lines[pool].append(job_id)
                    tasks[pool] += job.facts.tasks or 1
        return places

    def _with_jobs_ahead(self, job: Job, diagnosis: Diagnosis) -> Diagnosis:
        ahead, rows, line = self._places.get(job.job_id, (0, 0, []))
        if not ahead:  # the platform says that some are, so they are out of our sight
            return diagnosis
        finding = f"It is behind {counted(ahead, 'job')} that traintrace sees in {job.facts.pool}."
        return _naming(diagnosis, finding, tuple(line[: min(rows, MAX_BLOCKERS)]), rows)

    def _with_holders(self, job: Job, wait: Wait, diagnosis: Diagnosis) -> Diagnosis:
        facts, label = job.facts, wait.limit_label
        value = _label(job, label)
        if wait.in_the_way is InTheWay.HOLDERS:
            key: tuple[object, ...] = (facts.pool, bool(facts.accelerators), facts.accelerator_type)
        elif value is None or facts.user is None:
            return diagnosis
        else:
            key = (wait.in_the_way, label, value, facts.user)
        if key not in self._holding:
            self._holding[key] = self._summary(job, wait)
        return _naming(diagnosis, *self._holding[key]) if self._holding[key][2] else diagnosis

    def _summary(self, job: Job, wait: Wait) -> tuple[str, tuple[str, ...], int]:
        label, value = wait.limit_label, _label(job, wait.limit_label)
        if wait.in_the_way is InTheWay.HOLDERS:
            found = [other for other in self._holders if _competes(job, other)]
            where = f"in {job.facts.pool}"
        else:
            own = wait.in_the_way is InTheWay.OWN_JOBS
            found = [
                other
                for other in self._holders
                if _label(other, label) == value and (not own or other.facts.user == job.facts.user)
            ]
            where = f"{f'of {job.facts.user} ' * own}under the {label} {value}"
        sizes = [other.facts.accelerators for other in found]
        held = sum(filter(None, sizes))
        holding = f", holding {'at least ' * (None in sizes)}{counted(held, 'accelerator')}"
        finding = (
            f"traintrace sees {counted(len(found), 'running job')} {where}{holding * bool(held)}."
        )
        first = nsmallest(MAX_BLOCKERS, found, key=_worth_a_look)
        return finding, tuple(other.job_id for other in first), len(found)

    def _with_arrays(self, diagnosis: Diagnosis) -> Diagnosis:
        sentences = [
            f"The array {id_} has {counted(left, 'task')} still to end."
            for id_ in diagnosis.blocked_by
            if id_ not in self._state.jobs and (left := self._tasks_left[id_])
        ]
        return replace(diagnosis, finding=" ".join(sentences)) if sentences else diagnosis


def _naming(diagnosis: Diagnosis, finding: str, first: tuple[str, ...], total: int) -> Diagnosis:
    more = total - len(first)
    return replace(diagnosis, finding=finding, blocked_by=first, more_blockers=more)


def _pools_of(job: Job) -> list[str]:
    return (job.facts.pool or "").split(",")


def _label(job: Job, name: str | None) -> str | None:
    return (job.facts.labels or {}).get(name or "")


def _competes(job: Job, holder: Job) -> bool:
    """Say whether a job holds some of what this one waits for. One of unknown size may."""
    if holder.facts.pool not in _pools_of(job):
        return False
    types = {job.facts.accelerator_type, holder.facts.accelerator_type} - {None}
    return not job.facts.accelerators or (holder.facts.accelerators != 0 and len(types) <= 1)


def _worth_a_look(holder: Job) -> tuple[bool, float, str]:
    """Order those that need attention first, and then those that must end soonest."""
    return not holder.attention, holder.times_out_at or math.inf, holder.job_id

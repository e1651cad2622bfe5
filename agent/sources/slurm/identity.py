"""Tells a requeued job from a new one that has been given an old id."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count

from agent.model.job import Job
from agent.model.states import State
from agent.sources.slurm.mappings import INTERRUPTIONS
from agent.sources.slurm.records import Record

# A job can be requeued after its end only while the controller lists it: 5 minutes by default.
_REQUEUE_SECONDS = 3600.0


@dataclass(slots=True)
class _Holder:
    """What is known of the job that has an id."""

    user: str | None
    name: str | None
    submissions: tuple[float, ...]  # each requeue resets the time of submission
    last_at: float
    may_go_on: bool  # it was active, or was cut short, when last seen
    lacks_attempts: bool  # it had been requeued before we first saw it


def slurm_id_of(job_id: str) -> str:
    return job_id.partition("~")[0]


def array_of(job_id: str) -> str:
    """Give `15` for the task `15_3`. Any other job is its own array."""
    return slurm_id_of(job_id).partition("_")[0]


class Identities:
    """The first job that we meet with the id 14 is `14`, and the next is `14~2`."""

    def __init__(
        self, jobs: Mapping[str, Job], last_seen_at: Callable[[str], float | None] = lambda _: None
    ) -> None:
        self._jobs, self._last_seen_at = jobs, last_seen_at
        self._holders: dict[str, _Holder | None] = {}

    def job_id(self, record: Record) -> str:
        """Give our id for a row's job. Pass the rows of one Slurm id in order of submission."""
        # Met first in `squeue` after their cancel, an array's waiting tasks look like a plain job.
        plain = self._holder(record.group) if record.group and record.waiting_tasks else None
        if record.group and plain and _is_same_attempt(record, plain):
            record.slurm_id = record.group
        if self._holder(record.slurm_id) is None:
            return self._hold(record.slurm_id, record)
        names = (record.slurm_id + (f"~{number}" if number > 1 else "") for number in count(1))
        earlier: dict[str, _Holder] = {}
        while holder := self._holder(unused := next(names)):
            earlier[unused] = holder
        same = [name for name, holder in earlier.items() if _is_same_attempt(record, holder)]
        same = same or [name for name, holder in earlier.items() if _is_same_job(record, holder)]
        return self._hold(same[-1] if same else unused, record)

    def _hold(self, job_id: str, record: Record) -> str:
        holder = self._holders[job_id] or _Holder(None, None, (), 0.0, False, False)
        if record.submitted_at not in holder.submissions:
            holder.submissions += (record.submitted_at,)
        if (last_at := record.ended_at or record.submitted_at) >= holder.last_at:
            holder.user, holder.name, holder.last_at = record.user, record.name, last_at
            holder.may_go_on = record.word in INTERRUPTIONS
        self._holders[job_id] = holder
        return job_id

    def _holder(self, job_id: str) -> _Holder | None:
        if job_id not in self._holders:
            holder = None
            if job := self._jobs.get(job_id):
                holder = _holder_of(job)
            elif last_at := self._last_seen_at(job_id):  # only the ledger remembers it
                holder = _Holder(None, None, (0.0,), last_at, may_go_on=False, lacks_attempts=False)
            self._holders[job_id] = holder
        return self._holders[job_id]


def _holder_of(job: Job) -> _Holder:
    waits = {step.at for step in job.transitions if step.state is State.PENDING}
    return _Holder(
        job.facts.user,
        job.facts.name,
        (*waits, job.facts.submitted_at or 0.0),
        job.last_activity_at or 0.0,
        may_go_on=not job.final or job.facts.platform_state in INTERRUPTIONS,
        lacks_attempts=len(job.attempts) <= job.attempts[-1].number,
    )


def _is_same_attempt(record: Record, holder: _Holder) -> bool:
    return record.submitted_at in holder.submissions and _agree(record.user, holder.user)


def _is_same_job(record: Record, holder: _Holder) -> bool:
    if not _agree(record.user, holder.user) or record.restarts == 0:
        return False
    if record.restarts:
        return holder.may_go_on or _agree(record.name, holder.name)
    first = min(holder.submissions)
    if record.submitted_at < first:
        follows = first - (record.ended_at or 0.0) <= _REQUEUE_SECONDS
        return (follows or holder.lacks_attempts) and _agree(record.name, holder.name)
    if record.submitted_at - holder.last_at <= _REQUEUE_SECONDS:
        return holder.may_go_on or _agree(record.name, holder.name)
    return False


def _agree(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other

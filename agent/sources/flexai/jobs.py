"""The jobs collector: finds names, and inspects those whose job may have changed."""

import asyncio
from collections.abc import Container, Mapping

import msgspec
from msgspec.structs import replace

from agent.collect.plugin.collectors import JOBS_COLLECTOR, PollContext
from agent.collect.plugin.cursors import decoded, decoded_by_name, encoded
from agent.collect.plugin.polls import PollClock, Turns
from agent.collect.plugin.readings import noticed_change
from agent.model.job import Job
from agent.model.observations import Batch, JobFacts, JobMissing, ReadBack, Rejection, Transition
from agent.model.states import FINAL, Origin, RejectReason, State
from agent.sources.flexai.cli import CallError, Cli, NotFoundError, Read
from agent.sources.flexai.replies import (
    Inspection,
    JobTable,
    parse_inspection,
    parse_listing,
    state_of,
)
from agent.sources.flexai.settings import FlexaiSettings

_PREFIX = "flexai:name:"

# Calls in one poll that are not about active or new jobs.
_MAX_BACKLOG = 10
_MAX_RECHECKS = 2
# A finished job is asked about again only to learn whether its name has been reused.
_RECHECK_SECONDS = 300.0
_RECHECK_SECONDS_WITH_LISTED_STATUS = 6 * 3600.0
_REMEMBER_UNLISTED_SECONDS = 90 * 86400.0
_PRUNE_SECONDS = 86400.0
_FAILURES_UNTIL_UNKNOWN = 3
_LISTED_CURSOR = "flexai:first-complete-listing"
_WHERE = "flexai training inspect"


class Holder(msgspec.Struct, frozen=True, omit_defaults=True):
    """The latest job with a name. It is kept after the job, so that reuse makes a new job."""

    generation: int = 0  # 0 until a job of this name has been inspected
    uid: str | None = None
    status: str | None = None
    listed_as: str | None = None  # the list's status when we last inspected; None if not in it
    absent_at: float | None = None  # the name was not in use then, so its job is newer
    gone_at: float | None = None  # when FlexAI first said that it has no such job
    unlisted_at: float | None = None  # since when it has been neither listed nor live

    @property
    def finished(self) -> bool:
        return state_of(self.status) in FINAL

    @property
    def live(self) -> bool:
        return self.generation > 0 and not self.finished and self.gone_at is None

    def job_id(self, name: str) -> str:
        # No name holds a dot, so this is never another job's name.
        return name if self.generation <= 1 else f"{name}.{self.generation}"

    def after(self, seen: Inspection) -> "Holder":
        if self.generation == 0 or self._is_replaced_by(seen):
            return Holder(self.generation + 1, seen.uid, seen.status, absent_at=self.absent_at)
        status = self.status if self.finished else seen.status
        return replace(self, uid=seen.uid or self.uid, status=status, gone_at=None)

    def _is_replaced_by(self, seen: Inspection) -> bool:
        if self.uid and seen.uid and self.uid != seen.uid:
            return True
        known_status = seen.state is not State.UNKNOWN
        if self.uid and seen.uid:
            # A job that has ended has been counted, so a further run of it is another job.
            return self.finished and known_status and seen.state not in FINAL
        ended_otherwise = self.finished and known_status and seen.status != self.status
        return self.gone_at is not None or ended_otherwise


def load_holders(cursors: Mapping[str, bytes]) -> dict[str, Holder]:
    return decoded_by_name(cursors, _PREFIX, Holder, msgspec.json.Decoder(Holder).decode)


def changed_cursors(
    before: Mapping[str, Holder], after: Mapping[str, Holder]
) -> dict[str, bytes | None]:
    return {
        _PREFIX + name: encoded(after[name]) if name in after else None
        for name in before.keys() | after.keys()
        if before.get(name) != after.get(name)
    }


class JobsPoll:
    def __init__(self, cli: Cli, settings: FlexaiSettings) -> None:
        self._cli = cli
        self._settings = settings
        self._turns = Turns(tolerated=CallError)
        self._pruned_at = 0.0

    async def __call__(self, context: PollContext) -> Batch:
        clock = PollClock(context.now, self._settings.timeout_of(JOBS_COLLECTOR))
        before = load_holders(context.cursors)
        findings = _Findings(context.jobs, before)
        listed = await self._find_names(context, findings)

        async def visit(name: str) -> None:
            try:
                seen = await self._cli.read(Read.JOB, parse_inspection, name)
                findings.found(name, seen, listed.get(name), clock.now)
            except NotFoundError:
                findings.not_found(name, listed.get(name), clock.now)

        queue = self._queue(findings.holders, listed, context.now)
        for name, error in (await self._turns.visit(queue, visit, clock)).items():
            lost = self._turns.failures[name] >= _FAILURES_UNTIL_UNKNOWN
            findings.unreadable(name, str(error), clock.now, lost=lost)
        inspected = (findings.holders[name].listed_as == status for name, status in listed.items())
        if all(inspected) and not findings.batch.rejections:  # a job is listed until it is deleted
            findings.batch.read_back = ReadBack(None, context.now)
        if abs(context.now - self._pruned_at) >= _PRUNE_SECONDS:
            self._pruned_at = context.now
            await asyncio.to_thread(findings.forget_old_names, listed, context.now)
        findings.batch.cursors |= changed_cursors(before, findings.holders)
        return findings.batch

    async def _find_names(self, context: PollContext, findings: "_Findings") -> dict[str, str]:
        cursor = context.cursors.get(_LISTED_CURSOR)
        if self._settings.jobs:
            listing, absent_at = JobTable(dict.fromkeys(self._settings.jobs, ""), []), None
            if cursor:
                findings.batch.cursors[_LISTED_CURSOR] = None
        else:
            listing = await self._cli.read(Read.LIST, parse_listing)
            absent_at = decoded(cursor, float, msgspec.json.Decoder(float).decode)
            if not listing.rejections and absent_at is None:
                findings.batch.cursors[_LISTED_CURSOR] = encoded(context.now)
        findings.batch.rejections += listing.rejections
        for name in listing.statuses:
            findings.holders.setdefault(name, Holder(absent_at=absent_at))
        return listing.statuses

    def _queue(
        self, holders: Mapping[str, Holder], listed: Mapping[str, str], now: float
    ) -> list[str]:
        """Give the names to inspect: the most pressing first, and otherwise in rotation."""
        urgent: list[str] = []
        backlog: list[str] = []
        rechecks: list[str] = []
        for name in self._turns.order(holders):
            holder, status = holders[name], listed.get(name)
            awaited = holder.gone_at is not None and name in self._settings.jobs
            if holder.live or awaited:
                urgent.append(name)
            elif status != holder.listed_as:
                looks_active = bool(status) and state_of(status) not in FINAL
                is_new = holder.generation == 0 and holder.absent_at is not None
                pressing = looks_active or is_new or name in self._settings.jobs
                (urgent if pressing else backlog).append(name)
            elif status is not None:
                pause = _RECHECK_SECONDS_WITH_LISTED_STATUS if status else _RECHECK_SECONDS
                if now - self._turns.visited_at.setdefault(name, now) >= pause:
                    rechecks.append(name)
        return urgent + backlog[:_MAX_BACKLOG] + rechecks[:_MAX_RECHECKS]


class _Findings:
    """Turns one poll's answers into a batch."""

    def __init__(self, jobs: Mapping[str, Job], holders: Mapping[str, Holder]) -> None:
        self._jobs = jobs
        self.batch = Batch()
        self.holders = dict(holders)

    def forget_old_names(self, listed: Container[str], now: float) -> None:
        """Drop long-unlisted names once their job is gone, so that no two jobs share an id."""
        for name, holder in list(self.holders.items()):
            since = None if name in listed or holder.live else holder.unlisted_at or now
            self.holders[name] = replace(holder, unlisted_at=since)
            old = since is not None and now - since >= _REMEMBER_UNLISTED_SECONDS
            if old and holder.job_id(name) not in self._jobs:
                del self.holders[name]

    def found(self, name: str, seen: Inspection, listed_as: str | None, at: float) -> None:
        previous = self.holders[name]
        holder = self.holders[name] = replace(previous.after(seen), listed_as=listed_as)
        is_another = holder.generation != previous.generation
        if previous.finished and not is_another:
            return
        if previous.live and is_another:
            self.batch.observations.append(JobMissing(previous.job_id(name), at))
        job_id = holder.job_id(name)
        changes = noticed_change(job_id, seen.state, self._jobs, at)
        if seen.state in FINAL and not changes and _ended_while_polled(previous, seen):
            changes = [Transition(job_id, Origin.API, at, seen.state, observed=True)]
        self.batch.observations += [seen.facts(job_id, name, at), *changes]
        if seen.state is State.UNKNOWN and seen.status != previous.status:
            self._reject(RejectReason.UNKNOWN_STATE, f"{name} has a status that is not known")

    def not_found(self, name: str, listed_as: str | None, at: float) -> None:
        holder = self.holders[name]
        if holder.live:
            self.batch.observations.append(JobMissing(holder.job_id(name), at))
        elif holder.generation == 0 and holder.gone_at is None:
            self._reject(RejectReason.INVALID, f"FlexAI has no job named {name}")
        self.holders[name] = replace(
            holder,
            listed_as=listed_as,
            absent_at=holder.absent_at or at,
            gone_at=holder.gone_at or at,
        )

    def unreadable(self, name: str, why: str, at: float, *, lost: bool) -> None:
        self._reject(RejectReason.MALFORMED, why)
        holder = self.holders[name]
        if lost and holder.live:
            # The collector looks healthy, so nothing else would show that this state is stale.
            facts = JobFacts(holder.job_id(name), Origin.API, at, state=State.UNKNOWN)
            self.batch.observations.append(facts)

    def _reject(self, reason: RejectReason, detail: str) -> None:
        self.batch.rejections.append(Rejection(reason, detail, where=_WHERE))


def _ended_while_polled(previous: Holder, seen: Inspection) -> bool:
    if previous.generation > 0:
        return True
    if previous.absent_at is None:
        return False
    # If the list is paged, an old job can enter it.
    return seen.created_at is None or seen.created_at >= previous.absent_at

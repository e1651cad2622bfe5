"""Divides the wall time of an attempt, or of a run's jobs together, among the categories."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from msgspec.structs import replace

from agent.model.budget import Category, Seconds, Stretch, WorkLog
from agent.model.conditions import ConditionName
from agent.model.job import Attempt, Job, placed_phase
from agent.model.states import Kind, Outcome, State
from agent.model.values import earliest, latest

_BUILDS = (Kind.COMPILE, Kind.IMAGE_BUILD)
# What a phase counts as, where no log says more.
_CATEGORIES = {
    State.PENDING: Category.QUEUE,
    State.PREPARING: Category.STARTUP,
    State.RUNNING: Category.UNACCOUNTED,
}
_BUILD_CATEGORIES = dict.fromkeys(_CATEGORIES, Category.COMPILE) | {State.PENDING: Category.QUEUE}
_CUT_SHORT = (Outcome.FAILED, Outcome.PREEMPTED, Outcome.RESTARTED)
_GRAIN_SECONDS = 1.0  # some inputs give whole seconds
# Where two stretches overlap, the category that comes later here says what the run was doing.
_PRECEDENCE = (
    Category.BETWEEN_JOBS,
    Category.QUEUE,
    Category.STALLED,
    Category.UNACCOUNTED,
    Category.STARTUP,
    Category.COMPILE,
    Category.CHECKPOINT,
    Category.EVALUATION,
    Category.LOST,
    Category.TRAINING,
)
_RANKS = {category: float(rank) for rank, category in enumerate(_PRECEDENCE)}
# While a job waits for a compile, the compile's own job knows better whether it is still queued.
_WAITING_RANK = 0.5
_OUT_OF_SIGHT_RANK = 0.25
_NOTHING = dict.fromkeys(Category, 0.0)

_Layer = tuple[float, Stretch]


@dataclass(frozen=True)
class Part:
    """One attempt of one job."""

    job: Job
    attempt: Attempt

    @cached_property
    def stretches(self) -> list[Stretch]:
        return attempt_stretches(self.job, self.attempt)


def attempt_stretches(job: Job, attempt: Attempt) -> list[Stretch]:
    """Cover an attempt from its start to its end. If it is active, the last stretch has no end."""
    if (extent := _extent(job, attempt)) is None:
        return []
    start, end = extent
    is_build = job.kind in _BUILDS
    phases = []
    for phase in attempt.phases:
        until = phase.end if phase.end is not None else end if phase is job.phases[-1] else start
        category = (_BUILD_CATEGORIES if is_build else _CATEGORIES)[phase.name]
        if until > phase.start:
            phases.append(Stretch.of(category, phase.start, until))
    has_work = job.journal.work and not is_build
    if not has_work and _fill(phases, start, end):
        return phases
    # Without phases, a wait cannot be told from work. Image builds alone have no queue.
    unknown = Category.COMPILE if job.kind is Kind.IMAGE_BUILD else Category.UNACCOUNTED
    layers = [(-3.0, Stretch.of(unknown, start, end)), *((-2.0, each) for each in phases)]
    if not has_work:
        return _overlay(layers, start, end)

    placed = placed_phase(attempt.phases)
    if placed is None and attempt is job.attempts[-1] and job.state is State.PENDING:
        return _overlay(layers, start, end)
    # A change that we noticed late, or not at all, may have come well before.
    placed_at = placed.start if placed and not placed.observed else start
    if placed or len(job.attempts) == 1:
        layers += _work(job, attempt, placed_at, end)
    stretches = _overlay(layers, start, end)
    kept_until = _kept_until(job, attempt, stretches[0].start, stretches[-1].end)
    return stretches if kept_until is None else _with_loss(stretches, kept_until)


def _fill(stretches: Sequence[Stretch], start: float, end: float) -> bool:
    """Say whether the stretches follow each other from the start to the end."""
    for stretch in stretches:
        if stretch.start != start:
            return False
        start = stretch.end
    return bool(stretches) and start == end


def _extent(job: Job, attempt: Attempt) -> tuple[float, float] | None:
    start = attempt.phases[0].start if attempt.phases else None
    if attempt is job.attempts[0]:
        start = earliest(start, job.submitted_at)
        if job.chain.follows and start:  # to wait for one's predecessor is not to queue
            placed = (each.start for each in attempt.phases if each.name is not State.PENDING)
            turn_at = earliest(job.chain.turn_at, *placed, attempt.ended_at)
            start = turn_at and max(start, turn_at)
        if job.submitted_at is None:
            start = earliest(start, *(log.start for log in job.journal.work))
            start = earliest(start, *(sub.first_operation_at for sub in job.sub_jobs.values()))
    end = attempt.ended_at
    if end is None and attempt is job.attempts[-1]:
        end = math.inf if job.active else job.last_activity_at
    return None if start is None or end is None else (start, max(start, end))


def _work(job: Job, attempt: Attempt, start: float, end: float) -> Iterator[_Layer]:
    """Give what the job's logs show between the time that it left the queue and its end."""
    logs = [log for log in job.journal.work if log.at >= start and log.start <= end]
    for log in sorted(logs, key=lambda log: log.start - log.at):  # the longest wins a tie
        if log.from_start and log.start > start and _began_by(attempt, start):
            yield -1.0, Stretch.of(Category.STARTUP, start, log.start)
        for stretch in log.stretches:
            if stretch.end > start and stretch.start < end:
                told = _within_attempt(job, attempt, stretch, start, end)
                yield _rank(told), told
    last = max(logs, key=lambda log: log.at, default=None)
    if last and last.at < end:
        yield from ((-1.0, stretch) for stretch in _after(job, attempt, last, end))


def _began_by(attempt: Attempt, at: float) -> bool:
    return any(phase.name is not State.PENDING and phase.start <= at for phase in attempt.phases)


def _within_attempt(
    job: Job, attempt: Attempt, stretch: Stretch, start: float, end: float
) -> Stretch:
    """Give an attempt's part of a stretch. A gap that spans two attempts is split between them."""
    stalled = Category.STALLED in stretch.seconds
    if stretch.silent and stretch.start < start and attempt is not job.attempts[0]:
        return Stretch.of(Category.STARTUP, start, min(end, stretch.end))
    if stretch.silent and stretch.end > end and attempt is not job.attempts[-1]:
        limits = (log.allowed_silence or 0.0 for log in job.journal.work)
        stalled = stalled and end - stretch.start > max(limits)
        return Stretch.of(Category.STALLED if stalled else Category.UNACCOUNTED, stretch.start, end)
    if stretch.silent and stalled and _shows_life(job, stretch):
        return Stretch.of(Category.UNACCOUNTED, stretch.start, stretch.end)
    return _cut(stretch, start, end)


def _shows_life(job: Job, stretch: Stretch) -> bool:
    """Say whether another input shows progress during this log's silence."""
    times = (*job.journal.step_times, *(point.at for point in job.journal.training))
    return any(stretch.start + _GRAIN_SECONDS < at < stretch.end - _GRAIN_SECONDS for at in times)


def _after(job: Job, attempt: Attempt, log: WorkLog, end: float) -> Iterator[Stretch]:
    """Give the stretch from a log's last line to the attempt's end."""
    heard_at = latest(log.at, job.last_progress_at if attempt is job.attempts[-1] else None) or 0.0
    if heard_at > log.at + _GRAIN_SECONDS and log.allowed_silence is not None:
        category, since = Category.UNACCOUNTED, min(heard_at, end)
    else:
        category, since = log.afterwards, log.at
    if end == math.inf:
        stalled = any(c.holds and c.name is ConditionName.NO_PROGRESS for c in job.conditions)
    elif attempt.outcome is Outcome.SUCCEEDED:
        # It did get to its end, so a long silence shows only that our copy of its log is short.
        category, stalled = Category.UNACCOUNTED, False
    else:
        stalled = log.allowed_silence is not None and end - since > log.allowed_silence
    yield Stretch.of(Category.STALLED if stalled else category, since, end)


def is_loss_unknown(job: Job, attempt: Attempt) -> bool:
    """Say whether an attempt was cut short with nothing to show how much of its work was saved."""
    if not job.journal.training:
        return False
    journal, (start, end) = job.journal, attempt.extent
    trained = any(start <= point.at <= end for point in journal.training)
    is_hit = attempt.outcome in _CUT_SHORT or attempt.failure is not None
    unlogged = bool(journal.outputs) and not journal.checkpoints
    return trained and is_hit and unlogged and _resumed_at(job, attempt) is None


def _resumed_at(job: Job, attempt: Attempt) -> float | None:
    """Give the time of the step from which the next attempt went on, if one has."""
    (start, end), points = attempt.extent, job.journal.training
    step = next((point.step for point in points if point.at > end), job.chain.next_step)
    if step is None:
        return None
    kept = (p.at for p in points if start <= p.at <= end and p.step is not None and p.step < step)
    saves = (
        c.at for c in job.sound_checkpoints if start <= c.at <= end and (c.step or step) < step
    )
    return max((*kept, *saves), default=start)


def _kept_until(job: Job, attempt: Attempt, start: float, end: float) -> float | None:
    """Give the time after which the attempt's training was lost, if any is known to be."""
    journal = job.journal
    ruined_at = journal.diverged_at(*attempt.extent)
    resumed_at = _resumed_at(job, attempt) if journal.outputs else None
    is_cut_short = ruined_at or attempt.failure or attempt.outcome in _CUT_SHORT
    # After a job that ended well, one that begins from nothing is another experiment.
    if resumed_at is not None and (is_cut_short or resumed_at > attempt.extent[0]):
        return max(start, min(resumed_at, ruined_at or end))
    if not is_cut_short or (journal.outputs and not journal.checkpoints):
        return ruined_at  # many programs save without a word
    saves = [each.end for log in journal.work for each in log.stretches if each.saved]
    saves += (checkpoint.at for checkpoint in journal.checkpoints)
    return max(
        (at for at in saves if start < at <= (ruined_at or end + _GRAIN_SECONDS)), default=start
    )


def _with_loss(stretches: Sequence[Stretch], saved_at: float) -> list[Stretch]:
    start, end = stretches[0].start, stretches[-1].end
    kept = [_cut(each, start, saved_at) for each in stretches if each.start < saved_at]
    for each in (_cut(each, saved_at, end) for each in stretches if each.end > saved_at):
        seconds = {
            Category.LOST if category is Category.TRAINING else category: spent
            for category, spent in each.seconds.items()
        }
        kept.append(replace(each, seconds=seconds))
    return kept or list(stretches)


def run_stretches(parts: Sequence[Part]) -> list[Stretch]:
    """Cover a run from the start of its first job to the end of its last, each moment once."""
    if len(parts) == 1:
        return parts[0].stretches
    layers: list[_Layer] = []
    out_of_sight = []
    for part in parts:
        job, stretches = part.job, part.stretches
        if stretches and not (job.active or part.attempt.ended_at or job.kind is Kind.IMAGE_BUILD):
            out_of_sight.append(stretches[-1].end)
        for stretch in stretches:
            waits = job.kind not in _BUILDS and stretch.seconds.keys() == {Category.COMPILE}
            layers.append((_WAITING_RANK if waits else _rank(stretch), stretch))
    if not layers:
        return []
    starts = sorted(each.start for _, each in layers)
    start, end = starts[0], max(each.end for _, each in layers)
    for since in out_of_sight:  # a job whose end we never learned may have lasted until the next
        if (index := bisect_right(starts, since)) < len(starts):
            unknown = Stretch.of(Category.UNACCOUNTED, since, starts[index])
            layers.append((_OUT_OF_SIGHT_RANK, unknown))
    return _overlay([*layers, (0.0, Stretch.of(Category.BETWEEN_JOBS, start, end))], start, end)


def totals(stretches: Iterable[Stretch], until: float) -> Seconds:
    """Give seconds by category, in whole milliseconds. An endless stretch counts up to `until`."""
    spent = _NOTHING.copy()
    for stretch in stretches:
        for category, seconds in stretch.seconds.items():
            spent[category] += seconds if seconds < math.inf else max(0.0, until - stretch.start)
    # Rounding the running sum keeps the parts equal to the whole.
    so_far, given = 0.0, 0
    for category, seconds in spent.items():
        if seconds:
            so_far += seconds
            due = round(so_far * 1000)
            spent[category], given = (due - given) / 1000, due
    return spent


def _rank(stretch: Stretch) -> float:
    return max(map(_RANKS.__getitem__, stretch.seconds))


def _cut(stretch: Stretch, start: float, end: float) -> Stretch:
    """Give the part within those times. Its categories are taken to be evenly spread."""
    if start <= stretch.start and stretch.end <= end:
        return stretch
    start, end = max(start, stretch.start), min(end, stretch.end)
    if len(stretch.seconds) == 1:
        return Stretch(start, end, dict.fromkeys(stretch.seconds, end - start))
    share = (end - start) / stretch.length
    return Stretch(start, end, {name: spent * share for name, spent in stretch.seconds.items()})


def _overlay(layers: Sequence[_Layer], start: float, end: float) -> list[Stretch]:
    """Give each moment to the stretch of the highest rank, or of those to the first listed."""
    if start == end:  # such as a job of which only the submission is known
        return [Stretch.of(Category.UNACCOUNTED, start, end)]
    waiting = sorted(
        ((each.start, -rank, index) for index, (rank, each) in enumerate(layers)), reverse=True
    )
    edges = {at for _, each in layers for at in (each.start, each.end) if start < at < end}
    begun: list[tuple[float, int]] = []
    pieces: list[tuple[int, float, float]] = []
    for since, until in pairwise(sorted({start, *edges, end})):
        while waiting and waiting[-1][0] <= since:
            heapq.heappush(begun, waiting.pop()[1:])
        while layers[begun[0][1]][1].end <= since:
            heapq.heappop(begun)
        index = begun[0][1]
        goes_on = pieces and pieces[-1][0] == index
        pieces.append((index, pieces.pop()[1] if goes_on else since, until))
    return [_cut(layers[index][1], since, until) for index, since, until in pieces]

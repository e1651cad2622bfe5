"""Merges entries into a job's journal. Order and repetition make no difference."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from agent.model.budget import WorkLog
from agent.model.idleness import Idleness
from agent.model.journal import RECENT_TIMES, Journal
from agent.model.observations import (
    Checkpoint,
    Interval,
    Notice,
    Observation,
    Output,
    Progress,
    Restart,
    Usage,
)
from agent.model.states import RestartCause
from agent.model.values import earliest, latest
from agent.tracking.evidence.thinning import kept_indexes, thin

Entry = TypeVar("Entry")

MAX_INTERVALS = 200
_MAX_RESTARTS = 1000
MAX_NOTICES = 20
MAX_CHECKPOINTS = 50
_MAX_WORK_LOGS = 200
_MAX_OUTPUTS = 50
_MAX_TALLIES = 1000
_RECENT_MINUTES = 15
_VAGUE_CAUSES = {RestartCause.UNKNOWN: -2, RestartCause.FAILURE: -1}


def merge_journal(journal: Journal, observations: Sequence[Observation]) -> Journal:
    def new(type_: type[Entry]) -> list[Entry]:
        return [seen for seen in observations if isinstance(seen, type_)]

    progress = new(Progress)
    measured = [
        point
        for point in progress
        if (point.step, point.loss, point.samples_per_second) != (None, None, None)
    ]
    training = [point for point in measured if not point.evaluation]
    return Journal(
        intervals=_best_of_each(
            journal.intervals,
            new(Interval),
            identity=lambda interval: (interval.start, interval.name),
            merit=lambda interval: interval.end or 0.0,
        )[-MAX_INTERVALS:],
        restarts=with_restarts(journal.restarts, new(Restart))[-_MAX_RESTARTS:],
        notices=tuple(sorted({*journal.notices, *new(Notice)})[-MAX_NOTICES:]),
        training=thin(journal.training, training),
        evaluation=thin(journal.evaluation, [point for point in measured if point.evaluation]),
        checkpoints=_best_of_each(
            journal.checkpoints, new(Checkpoint), lambda saved: (saved.at, saved.checkpoint_id)
        )[-MAX_CHECKPOINTS:],
        usage=_best_of_each(
            journal.usage, new(Usage), lambda usage: usage.sub_job_id, lambda usage: usage.at
        ),
        work=_best_of_each(
            journal.work, new(WorkLog), lambda log: (log.start, log.feed), lambda log: log.marks
        )[-_MAX_WORK_LOGS:],
        outputs=_best_of_each(
            journal.outputs, new(Output), lambda output: output.attempt, lambda output: output.at
        )[-_MAX_OUTPUTS:],
        idleness=_best_of_each(
            journal.idleness,
            new(Idleness),
            identity=lambda tally: (tally.running_since, tally.sub_job_id),
            merit=lambda tally: tally.at,
        )[-_MAX_TALLIES:],
        last_progress_at=latest(journal.last_progress_at, *(point.at for point in progress)),
        minutes=_last_of_each_minute(journal.minutes, training),
        step_times=_recent(
            journal.step_times, [p.at for p in progress if not (p.evaluation or p.starting)]
        ),
        evaluation_times=_recent(
            journal.evaluation_times, [p.at for p in progress if p.evaluation and not p.starting]
        ),
        starting_times=_recent(journal.starting_times, [p.at for p in progress if p.starting]),
    )


def worth_keeping(points: Sequence[Progress]) -> list[Progress]:
    """Give those of one job's points that a journal would keep anything of.

    A parser may thin with this as it goes, and where it happens to stop makes no difference.
    """
    if not points:
        return []
    journal = merge_journal(Journal(), points)
    times = {*journal.step_times, *journal.evaluation_times, *journal.starting_times}
    times.update(point.at for point in (*journal.training, *journal.evaluation, *journal.minutes))
    return [point for point in points if point.at in times]


def indexes_worth_keeping(
    times: Sequence[float], losses: Sequence[float | None], rates: Sequence[float | None]
) -> list[int]:
    """As `worth_keeping`, for the columns of training points whose times and steps are in order."""
    kept = kept_indexes(times, losses, rates)
    for count, unit in ((RECENT_TIMES, 0), (_RECENT_MINUTES, 60)):
        end = len(times)
        for _ in range(count):
            if end:
                kept.add(end - 1)
                at = times[end - 1]
                end = bisect_left(times, at // unit * unit if unit else at)
    return sorted(kept)


def _recent(known: tuple[float, ...], new: list[float]) -> tuple[float, ...]:
    return tuple(sorted({*known, *new})[-RECENT_TIMES:]) if new else known


def _last_of_each_minute(known: tuple[Progress, ...], new: list[Progress]) -> tuple[Progress, ...]:
    minutes = sorted({point.at // 60 for point in new})[-_RECENT_MINUTES:]
    return _best_of_each(
        known,
        [point for point in new if point.at // 60 >= minutes[0]],
        identity=lambda point: point.at // 60,
        merit=lambda point: (point.at, point.step or 0),
    )[-_RECENT_MINUTES:]


def with_restarts(known: tuple[Restart, ...], new: Sequence[Restart]) -> tuple[Restart, ...]:
    """Give each attempt the most telling cause, and the earliest time, that any report has."""
    if not new:
        return known
    times: dict[int, float | None] = {}
    for restart in (*known, *new):
        times[restart.attempt] = earliest(times.get(restart.attempt), restart.at)
    return _best_of_each(
        (),
        [replace(restart, at=times[restart.attempt]) for restart in (*known, *new)],
        identity=lambda restart: restart.attempt,
        merit=lambda restart: (_VAGUE_CAUSES.get(restart.cause, 0), restart.note is not None),
    )


def _best_of_each(
    known: tuple[Entry, ...],
    new: Sequence[Entry],
    identity: Callable[[Entry], Any],
    merit: Callable[[Entry], Any] = lambda _: 0,
) -> tuple[Entry, ...]:
    """Keep one entry of each identity, in their order. Ties go by content, never by arrival."""
    if not new:
        return known
    best: dict[Hashable, Entry] = {}
    for entry in (*known, *new):
        rival = best.setdefault(identity(entry), entry)
        if rival is not entry and (merit(entry), msgpack.encode(entry)) > (
            merit(rival),
            msgpack.encode(rival),
        ):
            best[identity(entry)] = entry
    return tuple(sorted(best.values(), key=identity))

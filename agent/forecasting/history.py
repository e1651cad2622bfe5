"""Replays a source's attempts in time order, and forecasts from what has been replayed."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

from agent.forecasting.cases import AGES, ASKED_AFTER, CASES_KEPT, Case, Cases, compare, nearest_age
from agent.forecasting.entries import Entry
from agent.forecasting.queue_state import QueueState, seconds_of
from agent.model.forecast import FEWEST_STARTS
from agent.model.job import QueueKey
from agent.model.states import Kind

FEWEST_WAITS = 10  # that have ended, before there is any forecast
_MOST_SEARCHES = 250  # at once; beyond that, jobs that are much alike share one
_BURST_SECONDS = 3600.0
_LONGEST_SECONDS = 400 * 86400.0


class Range(NamedTuple):
    """Quantiles of the remaining wait, in seconds."""

    p10: float
    p50: float
    p90: float
    cases: int


class _Change(IntEnum):
    """What can happen to an entry, in the order in which changes at the same time apply."""

    RELEASE = 0
    JOIN = 1
    STOP_WAITING = 2
    AGE = 3


class History:
    def __init__(
        self, entries: Iterable[Entry], *, only_at: float | None = None, oldest: float = math.inf
    ) -> None:
        """Prepare a replay. With `only_at`, replay up to then, and keep only what that time needs.

        No cases are kept for waits longer than `oldest` seconds. Both only save work.
        """
        self.now = -math.inf
        self.queues: defaultdict[QueueKey, QueueState] = defaultdict(QueueState)
        self._cases: defaultdict[tuple[Kind, int], Cases] = defaultdict(Cases)
        self._waits_ended: Counter[tuple[Kind, int]] = Counter()  # by the oldest age reached
        self._starts: Counter[Kind] = Counter()
        self._longest_wait: defaultdict[Kind, float] = defaultdict(float)
        ordered = sorted(entries, key=lambda entry: entry.start_order)
        events = []
        for number, entry in enumerate(ordered):
            events.append((entry.joined_at, _Change.JOIN, number, 0, entry))
            if entry.waits_until < math.inf:
                events.append((entry.waits_until, _Change.STOP_WAITING, number, 0, entry))
            if entry.started_at < entry.left_at < math.inf:
                events.append((entry.left_at, _Change.RELEASE, number, 0, entry))
        for age, seconds in enumerate(AGES[: nearest_age(min(oldest, AGES[-1])) + 1]):
            ordered = [e for e in ordered if e.joined_at + seconds < e.waits_until and e.wait_seen]
            if only_at is not None:
                ordered = [e for e in ordered if e.joined_at + seconds <= only_at]
            cases = _thinned(ordered) if only_at is None else _latest(_thinned(ordered))
            events += ((e.joined_at + seconds, _Change.AGE, n, age, e) for n, e in enumerate(cases))
        self._events = sorted(events, reverse=True)
        if only_at is not None:
            self.advance(only_at)
            for key, queue in self.queues.items():
                self.queues[key] = queue.emptied()  # who waits now is for the asker to say

    def advance(self, now: float) -> None:
        """Take in all that happened up to and including this time."""
        events = self._events
        while events and events[-1][0] <= now:
            at, event, _, age, entry = events.pop()
            queue = self.queues[entry.queue]
            if event is _Change.JOIN:
                queue.join(entry)
            elif event is _Change.AGE:
                self._cases[entry.kind, age].add(Case.of(entry, queue.situation(entry, at), at))
            elif event is _Change.RELEASE:
                queue.release(entry)
            else:
                queue.stop_waiting(entry)
                if entry.started_at == at:
                    self._start(entry, queue)
        self.now = now

    def _start(self, entry: Entry, queue: QueueState) -> None:
        queue.note_start(entry)
        if entry.left_at > entry.started_at:
            queue.hold(entry)
        if entry.wait_seen:
            waited = entry.started_at - entry.joined_at
            self._waits_ended[entry.kind, bisect_left(AGES, waited) - 1] += 1
            self._starts[entry.kind] += 1
            self._longest_wait[entry.kind] = max(self._longest_wait[entry.kind], waited)

    def usual_wait(self, kind: Kind, early_range: Range | None) -> float | None:
        """Give `Deadline.usual` from a job's range at `ASKED_AFTER`, if there is enough history."""
        if self._starts[kind] < FEWEST_STARTS:
            return None
        # With so many starts and no range, nearly every job here starts at once.
        return ASKED_AFTER + early_range.p90 if early_range else self._longest_wait[kind]

    def forecast(self, jobs: Sequence[Case]) -> list[Range | None]:
        """Give a range for each job, or None where too few waits have ended."""
        ranges: list[Range | None] = [None] * len(jobs)
        for group in _groups(jobs):
            middle = jobs[group[len(group) // 2]]
            if cases := self._cases_for(middle):
                likeness = compare(middle, cases, self.now)
                for index in group:
                    p10, p50, p90 = (
                        min(seconds_of(quantile + jobs[index].scale), _LONGEST_SECONDS)
                        for quantile in likeness.quantiles
                    )
                    ranges[index] = Range(p10, p50, p90, likeness.cases)
        return ranges

    def _cases_for(self, job: Case) -> list[Cases]:
        """Give the cases that had waited as long as the job, and younger ones if those are few."""
        kind, cases = job.entry.kind, list[Cases]()
        for age in range(nearest_age(job.at - job.entry.joined_at), -1, -1):
            ended = sum(self._waits_ended[kind, older] for older in range(age, len(AGES)))
            cases.append(self._cases[kind, age])
            if ended >= FEWEST_WAITS:
                return cases
        return []


def _thinned(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Give only the 1st, 2nd, 4th, 8th and so on of alike jobs that a user submits together.

    Such a burst says little more than one of its jobs would.
    """
    bursts: dict[tuple[object, ...], tuple[float, int]] = {}
    for entry in entries:
        shape = (entry.kind, entry.queue, entry.user, entry.size, entry.time_limit)
        began_at, jobs = bursts.get(shape, (-math.inf, 0))
        if entry.joined_at - began_at >= _BURST_SECONDS:
            began_at, jobs = entry.joined_at, 0
        bursts[shape] = began_at, jobs + 1
        if (jobs + 1).bit_count() == 1:
            yield entry


def _latest(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Give the entries, without those that newer cases would push out."""
    kept: defaultdict[Kind, deque[Entry]] = defaultdict(lambda: deque(maxlen=CASES_KEPT))
    for entry in entries:
        kept[entry.kind].append(entry)
    return chain.from_iterable(kept.values())


def _groups(jobs: Sequence[Case]) -> Iterable[list[int]]:
    """Give the jobs' indexes in groups of alike ones, few enough for one search each."""
    if len(jobs) <= _MOST_SEARCHES:
        return [[index] for index in range(len(jobs))]
    ages = [nearest_age(job.at - job.entry.joined_at) for job in jobs]
    for width, by_user in ((0.5, True), (2.0, True), (1.0, False), (2.0, False), (math.inf, False)):
        groups: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            entry = job.entry
            cell = [figure // width for figure in job.point]
            groups[entry.kind, entry.queue, ages[index], by_user and entry.user, *cell].append(
                index
            )
            if len(groups) > _MOST_SEARCHES and width < math.inf:
                break
        else:
            break
    return groups.values()

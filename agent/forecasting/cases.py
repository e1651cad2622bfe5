"""Earlier waits, and what the most alike of them say about a job that waits now."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import mul, ne
from typing import NamedTuple

from msgspec import Struct

from agent.forecasting.entries import Entry
from agent.forecasting.queue_state import Situation, log_time

# Each wait is looked at when it reaches these ages, from 7.5 seconds to 23 days.
AGES = tuple(120.0 * 4.0**power for power in range(-2, 8))
ASKED_AFTER = 120.0  # the age at which a job is given its deadline, and a backtest its forecast
CASES_KEPT = 1500  # for each age
_NEIGHBOURS = 100
_NEWEST = 2 * _NEIGHBOURS
LEVELS = (0.1, 0.5, 0.9)  # of the quantiles that a forecast gives

# How much a difference in each figure makes two jobs unalike. Another user or queue counts as 1.
_WEIGHTS = Situation(
    size=0.8,
    time_limit=0.8,
    age=0.4,
    jobs_ahead=0.4,
    own_jobs_ahead=0.4,
    work_ahead=0.2,
    turn_in=0.2,
    own_turn_in=0.2,
    last_start=0.4,
    room_in=0.2,
    load=2.0,
)
_AGE = Situation._fields.index("age")
_STALENESS = [math.sqrt(0.5 * math.log1p(newer / 20)) for newer in range(CASES_KEPT)]
# A case's wait is scaled to the job in question by these powers of the ratios between the two.
_POWERS = Situation(
    size=0.2,
    time_limit=0.2,
    age=0.5,
    jobs_ahead=0.0,
    own_jobs_ahead=0.0,
    work_ahead=0.2,
    turn_in=0.0,
    own_turn_in=0.2,
    last_start=0.0,
    room_in=0.2,
    load=0.0,
)


class Case(Struct, frozen=True, gc=False):
    """A job as it stood at one moment of its wait."""

    entry: Entry
    at: float
    point: tuple[float, ...]
    scale: float  # a logarithm

    @classmethod
    def of(cls, entry: Entry, situation: Situation, at: float) -> "Case":
        point = tuple(map(mul, situation, _WEIGHTS))
        return cls(entry, at, point, sum(map(mul, situation, _POWERS)))

    def at_age(self, seconds: float) -> "Case":
        """Give the case as if the job had waited this long, in the same queue."""
        age, point = log_time(seconds), list(self.point)
        point[_AGE] = age * _WEIGHTS.age
        scale = self.scale + (age - log_time(self.at - self.entry.joined_at)) * _POWERS.age
        return Case(self.entry, self.entry.joined_at + seconds, tuple(point), scale)


class Likeness(NamedTuple):
    quantiles: Sequence[float]  # of the remaining wait's logarithm, less the job's `scale`
    cases: int


def nearest_age(seconds: float) -> int:
    """Give the index of the one of `AGES` that is nearest, by ratio."""
    return min(len(AGES) - 1, round(math.log(max(seconds, AGES[0]) / AGES[0], 4)))


class Cases:
    """The latest cases, newest first. They are in columns, so that a search runs at C's speed."""

    def __init__(self) -> None:
        self._cases: deque[Case] = deque(maxlen=CASES_KEPT)
        self._points: deque[tuple[float, ...]] = deque(maxlen=CASES_KEPT)
        self._users: deque[str] = deque(maxlen=CASES_KEPT)
        self._queues: deque[int] = deque(maxlen=CASES_KEPT)  # hashes, which compare faster

    def add(self, case: Case) -> None:
        self._cases.appendleft(case)
        self._points.appendleft(case.point)
        self._users.appendleft(case.entry.user)
        self._queues.appendleft(hash(case.entry.queue))

    def nearest(self, job: Case) -> list[tuple[float, Case]]:
        """Give the most alike, each with its distance."""
        apart = list(map(math.dist, self._points, repeat(job.point)))

        def distances_of(chosen: Sequence[bool]) -> list[float]:
            return list(
                map(
                    math.hypot,
                    compress(apart, chosen),
                    map(ne, compress(self._users, chosen), repeat(job.entry.user)),
                    map(ne, compress(self._queues, chosen), repeat(hash(job.entry.queue))),
                    compress(_STALENESS, chosen),
                )
            )

        # The newest bound the answer. That rules out most older ones by their figures alone.
        chosen = [True] * _NEWEST
        distances = distances_of(chosen)
        room = math.sqrt(max(0.0, _furthest(distances) ** 2 - _STALENESS[_NEWEST] ** 2 + 1e-9))
        older = [False] * _NEWEST + [each <= room for each in apart[_NEWEST:]]
        distances += distances_of(older)
        cases = compress(self._cases, chosen + older[_NEWEST:])
        furthest = _furthest(distances)
        return [each for each in zip(distances, cases, strict=True) if each[0] <= furthest]


def _furthest(distances: list[float]) -> float:
    return max(sorted(distances)[:_NEIGHBOURS], default=0.0)


def compare(job: Case, stores: Iterable[Cases], known_through: float) -> Likeness:
    """Give the quantiles of the most alike waits, as they were known at `known_through`."""
    waits, so_far = [], min(known_through, job.at)
    for store in stores:
        for distance, case in store.nearest(job):
            entry = case.entry
            # A wait that goes on counts only as far as the job's own moment. That moment is long
            # past when a deadline is learned late, and the job must not be its own excuse.
            ended_at = min(entry.left_at, entry.started_at)
            waited = (ended_at if ended_at <= known_through else so_far) - case.at
            weight = (distance * distance + 0.5) ** -2
            waits.append((log_time(waited) - case.scale, entry.started_at > known_through, weight))
    return Likeness(quantiles(waits), len(waits))


def quantiles(waits: Sequence[tuple[float, bool, float]]) -> list[float]:
    """Give the quantiles at `LEVELS` by a weighted Kaplan-Meier estimate, as some waits go on.

    Each wait is its logarithm, whether it is still going on, and its weight.
    """
    total = sum([weight for _, _, weight in waits])
    at_risk = total + total / len(waits)  # the job in question may outlast them all
    surviving, longest = 1.0, 0.0
    found: list[float] = []
    for longest, unfinished, weight in sorted(waits):
        if not unfinished:
            surviving *= 1 - weight / at_risk
            while 1 - surviving >= LEVELS[len(found)]:
                found.append(longest)
                if len(found) == len(LEVELS):
                    return found
        at_risk -= weight
    # Beyond the longest known wait, assume that half of those still waiting last twice as long.
    return found + [longest + math.log(surviving / (1 - level)) for level in LEVELS[len(found) :]]

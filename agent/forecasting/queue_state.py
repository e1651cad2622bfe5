"""A queue at one moment, and the figures that describe a waiting job's place in it."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from agent.forecasting.entries import Entry

_FEWEST_STARTS = 5  # from which to judge a queue's pace
_ASKS_WORTH_A_TABLE = 8
_PACE_UNKNOWN = 3600.0  # seconds for each job, where none has started yet


def log_time(seconds: float) -> float:
    """Give a logarithm, so that waits compare by ratio. The first minute counts for little."""
    return math.log(seconds + 60 if seconds > 0 else 60)


def seconds_of(log: float) -> float:
    return max(0.0, math.exp(log) - 60)


class Situation(NamedTuple):
    """The figures by which waiting jobs are compared. All but `load` are logarithms."""

    size: float
    time_limit: float
    age: float
    jobs_ahead: float
    own_jobs_ahead: float
    work_ahead: float  # how long the jobs ahead would keep the whole queue busy, at their limits
    turn_in: float  # how long the queue last took to start as many jobs as are ahead
    own_turn_in: float  # the same, among the user's own jobs
    last_start: float  # how long ago
    room_in: float  # how long until the holders have left it room, at their limits
    load: float  # the share in use of the most that has been in use


class _Column:
    """Whole numbers, with the sum of those before any place."""

    def __init__(self) -> None:
        self._values: list[int] = []
        self._total = 0
        self._sums: list[int] | None = None
        self._asked = 0  # since it last changed

    def insert(self, index: int, value: int) -> None:
        self._values.insert(index, value)
        self._total, self._sums, self._asked = self._total + value, None, 0

    def remove(self, index: int) -> None:
        self._total, self._sums, self._asked = self._total - self._values.pop(index), None, 0

    def sum_before(self, index: int) -> int:
        values, self._asked = self._values, self._asked + 1
        if self._asked < _ASKS_WORTH_A_TABLE:  # so add up from the nearer end
            is_early = 2 * index < len(values)
            return sum(values[:index]) if is_early else self._total - sum(values[index:])
        if self._sums is None:
            self._sums = [0, *accumulate(values)]
        return self._sums[index]


class _Line:
    """Waiting jobs in their order, and when earlier ones started."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self._order: list[tuple[float, int, str, int]] = []
        self._tasks, self._work = _Column(), _Column()

    def add(self, entry: Entry) -> None:
        index = bisect_left(self._order, key := entry.start_order)
        self._order.insert(index, key)
        self._tasks.insert(index, entry.tasks)
        self._work.insert(index, round(entry.tasks * entry.size * entry.time_limit))

    def remove(self, entry: Entry) -> None:
        index = bisect_left(self._order, entry.start_order)
        del self._order[index]
        self._tasks.remove(index)
        self._work.remove(index)

    def ahead_of(self, entry: Entry) -> tuple[int, int]:
        """Give the number of jobs, and their accelerator-seconds."""
        index = bisect_left(self._order, entry.start_order)
        return self._tasks.sum_before(index), self._work.sum_before(index)

    def seconds_to_start(self, jobs: int, now: float) -> float:
        recent = min(len(self.starts), max(jobs, _FEWEST_STARTS))
        return jobs * ((now - self.starts[-recent]) / recent if recent else _PACE_UNKNOWN)


class QueueState:
    def __init__(self) -> None:
        self._everyone = _Line()
        self._by_user: defaultdict[str, _Line] = defaultdict(_Line)
        self._holders: dict[tuple[str, int], tuple[float, int]] = {}  # when each ends, and its size
        self._ends: list[tuple[float, int]] = []  # the same, soonest first
        self._room: dict[int, float] = {}  # by size, until the holders change
        # Each start, with its place in line, until a job from further ahead starts after it.
        self._turns: list[tuple[tuple[float, int, str, int], float]] = []
        self._in_use = 0
        self._most_in_use = 0  # stands for the queue's size, which a history does not state

    def emptied(self) -> "QueueState":
        """Give a queue that has this one's past, and no jobs."""
        queue = QueueState()
        queue._most_in_use = self._most_in_use
        queue._turns = self._turns.copy()
        queue._everyone.starts = self._everyone.starts.copy()
        for user, line in self._by_user.items():
            queue._by_user[user].starts = line.starts.copy()
        return queue

    def join(self, entry: Entry) -> None:
        self._everyone.add(entry)
        self._by_user[entry.user].add(entry)

    def stop_waiting(self, entry: Entry) -> None:
        self._everyone.remove(entry)
        self._by_user[entry.user].remove(entry)

    def note_start(self, entry: Entry) -> None:
        self._everyone.starts.append(entry.started_at)
        self._by_user[entry.user].starts.append(entry.started_at)
        self._turns[bisect_left(self._turns, (entry.start_order,)) :] = [
            (entry.start_order, entry.started_at)
        ]

    def last_turn_before(self, entry: Entry) -> float:
        """Give the time at which a job that came before this one last started, or 0."""
        index = bisect_left(self._turns, (entry.start_order,))
        return self._turns[index - 1][1] if index else 0.0

    def hold(self, entry: Entry) -> None:
        end = min(entry.started_at + entry.time_limit, entry.expected_end or math.inf)
        self._holders[entry.job_id, entry.attempt] = end, entry.size
        insort(self._ends, (end, entry.size))
        self._in_use += entry.size
        self._most_in_use = max(self._most_in_use, self._in_use)
        self._room.clear()

    def release(self, entry: Entry) -> None:
        holder = self._holders.pop((entry.job_id, entry.attempt))
        del self._ends[bisect_left(self._ends, holder)]
        self._in_use -= entry.size
        self._room.clear()

    def jobs_ahead_of(self, entry: Entry) -> int:
        return self._everyone.ahead_of(entry)[0]

    def situation(self, entry: Entry, now: float) -> Situation:
        everyone, own = self._everyone, self._by_user[entry.user]
        ahead, work = everyone.ahead_of(entry)
        own_ahead, _ = own.ahead_of(entry)
        return Situation(
            math.log1p(entry.size),
            log_time(entry.time_limit),
            log_time(now - entry.joined_at),
            math.log1p(ahead),
            math.log1p(own_ahead),
            log_time(work / max(self._most_in_use, entry.size)),
            log_time(everyone.seconds_to_start(ahead + 1, now)),
            log_time(own.seconds_to_start(own_ahead + 1, now)),
            log_time(now - everyone.starts[-1] if everyone.starts else _PACE_UNKNOWN),
            log_time(self._room_at(entry.size) - now),
            self._in_use / max(1, self._most_in_use),
        )

    def _room_at(self, size: int) -> float:
        if size not in self._room:
            at, free = 0.0, self._most_in_use - self._in_use
            for end, freed in self._ends:
                if free >= size:
                    break
                at, free = end, free + freed
            self._room[size] = at
        return self._room[size]

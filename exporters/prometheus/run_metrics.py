"""The metrics of one run. Each also has `source` and `run_id`."""

from __future__ import annotations

import math
import sqlite3
from collections.abc import Container
from typing import NamedTuple

from agent.model.budget import Category, Seconds
from agent.snapshot import Snapshot
from agent.tracking.budget.stretches import attempt_stretches, totals
from agent.tracking.runs.run import budget_clock, last_heard_at, run_of
from exporters.prometheus.metric import Metric, label_text

RUN_TIME: Metric[Seconds] = Metric(
    "training_run_time_seconds",
    "gauge",
    "The run's wall time so far, by where it went. A category with no time has no series.",
    ("category",),
    lambda spent: [((category,), seconds) for category, seconds in spent.items()],
)
RUN_METRICS = (RUN_TIME,)
_NOTHING_CLOSED: Seconds = {}  # shared by all the runs of a long queue


class _Budget(NamedTuple):
    """A run's seconds. A category still growing is apart, since each scrape adds its value."""

    closed: Seconds
    growing: Category | None = None
    since: float = 0.0  # when that category began to grow
    offset: float = 0.0  # its value is the clock plus this

    @property
    def series(self) -> int:
        return len(self.closed) + bool(self.growing)


class RunTimes:
    """Renders the budgets of the runs with a job in the scrape. Only changed runs are redone."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._runs: dict[str, _Budget] = {}
        self._texts: dict[str, bytes] = {}  # of those that have had room, up to the growing value
        self._lines: list[tuple[bytes, _Budget]] | None = None  # in order, until one changes
        self._unread: set[str] = set()
        self.series = 0  # before the cap

    def update(
        self, snapshot: Snapshot, shown: Container[str], changed: set[str], now: float
    ) -> None:
        run_ids, self._unread = changed | self._unread, set()
        for run_id in sorted(run_ids):
            self._lines = None
            self._texts.pop(run_id, None)
            if old := self._runs.pop(run_id, None):
                self.series -= old.series
            try:
                if run_id in shown:
                    self._runs[run_id] = new = _budget(snapshot, self._source, run_id, now)
                    self.series += new.series
            except sqlite3.Error:  # leave the run out, since a partial budget would look whole
                self._unread.add(run_id)

    def text(self, snapshot: Snapshot, room: int, now: float) -> tuple[bytes, int]:
        """Give the budgets that fit in `room` series, and the number of series in them."""
        if room <= 0:
            return b"", 0
        if self._lines is None:
            self._lines = [(self._render(id_), self._runs[id_]) for id_ in sorted(self._runs)]
        lines, series = self._lines, self.series
        if series > room:
            lines, series = [], 0
            for line in self._lines:
                if series + line[1].series <= room:
                    lines.append(line)
                    series += line[1].series
        clock = budget_clock(snapshot.sources[self._source], now)
        texts = [
            b"%b%.3f\n" % (text, (max(since, clock)) + offset) if growing else text
            for text, (_, growing, since, offset) in lines
        ]
        return b"".join(texts), series

    def _render(self, run_id: str) -> bytes:
        if run_id in self._texts:
            return self._texts[run_id]
        closed, growing, _, _ = self._runs[run_id]
        identity = label_text([("source", self._source), ("run_id", run_id)])
        text = RUN_TIME.render(closed, identity)
        if growing:
            text += RUN_TIME.render({growing: 1}, identity).removesuffix(b"1\n")
        self._texts[run_id] = text
        return text


def _budget(snapshot: Snapshot, source: str, run_id: str, now: float) -> _Budget:
    jobs, is_scan = snapshot.run_jobs(source, run_id, now), snapshot.policy.is_scan
    if len(jobs) == 1 and len(jobs[0].attempts) == 1:  # as most are
        stretches = attempt_stretches(jobs[0], jobs[0].attempts[0])
    else:
        stretches = run_of(jobs).stretches
    spent = totals(stretches, last_heard_at(jobs) if is_scan else 0.0)
    closed = {category: seconds for category, seconds in spent.items() if seconds}
    if is_scan or not stretches or stretches[-1].end < math.inf:
        return _Budget(closed)
    growing, since = next(iter(stretches[-1].seconds)), stretches[-1].start
    offset = closed.pop(growing, 0.0) - since
    return _Budget(closed or _NOTHING_CLOSED, growing, since, offset)

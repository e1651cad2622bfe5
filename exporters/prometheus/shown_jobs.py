"""The text of one source's jobs.

A scrape renders only the jobs that changed since the last, and only counts what the cap hides.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import compress, islice
from operator import attrgetter

from agent.model.job import Job
from agent.model.states import Kind, State
from agent.tracking.jobs import retention
from agent.tracking.queues.blockers import Blockers
from agent.tracking.queues.membership import QueueSummary, summarise_queues
from agent.tracking.state import SourceState
from exporters.prometheus.job_metrics import JOB_METRICS
from exporters.prometheus.metric import Sample, label_text
from exporters.views.redaction import redacted

_MOST_EXPLAINED = 1000  # stuck jobs whose blockers are named anew whenever any job changes
_NEEDS = tuple({metric.needs for metric in JOB_METRICS} - {""})
_PARTS = attrgetter(*_NEEDS)

Shape = bytes  # for each of a job's samples, its metric's index in `JOB_METRICS`


@lru_cache(maxsize=1024)
def _samplers(has_part: tuple[bool, ...]) -> list[tuple[int, Callable[[Job], Iterable[Sample]]]]:
    """Give the metrics that may have samples. A waiting job has nothing for most."""
    met = {"", *compress(_NEEDS, has_part)}
    return [(index, each.samples) for index, each in enumerate(JOB_METRICS) if each.needs in met]


@lru_cache(maxsize=1024)  # most jobs have the shape of many others
def limited(shape: Shape, names: frozenset[str]) -> tuple[Shape, int]:
    """Give the samples of the named metrics, and the number of series in all the others."""
    kept = bytes(index for index in shape if JOB_METRICS[index].name in names)
    return kept, _series_in(shape) - _series_in(kept)


_shared: Callable[[Shape], Shape] = lru_cache(maxsize=1024)(bytes)


@lru_cache(maxsize=1024)
def _series_in(shape: Shape) -> int:
    return sum(JOB_METRICS[index].series_per_sample for index in shape)


class Row:
    """One job in the scrape."""

    __slots__ = ("importance", "is_pending", "job", "may_alert", "shape", "wanted", "written")

    def __init__(self, job: Job) -> None:
        self.job = job
        samplers = _samplers(tuple(map(bool, _PARTS(job))))
        found = [i for i, samples in samplers for _, value in samples(job) if value is not None]
        self.shape = _shared(bytes(found))
        self.wanted = self.shape  # what the next scrape is to have. The cap may cut this down
        self.written: Shape | None = None
        # An alert may be about this job or its run, and so need its owner.
        self.may_alert = bool(
            job.attention or job.failure_seen_at or job.last_error_at or job.restarts
        )
        # Pending jobs rank lowest, the newest first, then finished jobs, the oldest first.
        self.is_pending = job.state is State.PENDING
        if self.is_pending:
            self.importance = 0, -(job.submitted_at or 0.0), job.source, job.job_id
        else:
            self.importance = 1 + job.active, job.changed_at, job.source, job.job_id


class ShownJobs:
    """The jobs in a scrape. Tracking replaces a job that changes, so `id(job)` detects a change."""

    def __init__(self, *, expire: bool, hide_log_text: bool) -> None:
        self._expire, self._hide_log_text = expire, hide_log_text
        self._table: object = None
        self._known: dict[int, Job] = {}
        self._inactive: dict[int, Job] = {}
        self._stuck: dict[str, Job] = {}
        self._order: tuple[str, ...] | None = None
        self._expired: set[int] = set()
        self._columns: list[dict[str, bytes]] = [{} for _ in JOB_METRICS]  # texts by job id
        self._joined: dict[int, bytes] = {}  # each column as one text, until it changes
        self._queues: list[QueueSummary] | None = None

        self.rows: dict[str, Row] = {}  # the jobs in the scrape
        self.runs: Counter[str] = Counter()  # how many of those each run has
        self.counts: Counter[tuple[Kind, State]] = Counter()  # includes jobs that have left it
        self.series = 0  # before the cap

    def update(self, state: SourceState, now: float) -> set[str]:
        """Take in the source's present jobs, and give the ids of the runs that changed."""
        before = known = self._known
        gone = new = set[int]()
        if state.jobs is not self._table:
            known = dict(zip(map(id, state.jobs.values()), state.jobs.values(), strict=True))
            gone, new = before.keys() - known.keys(), known.keys() - before.keys()
        for key in gone:
            self.counts[before[key].kind, before[key].state] -= 1
            self._inactive.pop(key, None)
        for key in new:
            self.counts[known[key].kind, known[key].state] += 1
            if not known[key].active:
                self._inactive[key] = known[key]
        was_expired, expired = self._expired, self._expired_at(now, state.record.first_start)
        leaving = [before[key] for key in (gone | (expired - new)) - was_expired]
        coming = [known[key] for key in (new | (was_expired - gone)) - expired]
        self._table, self._known, self._expired = state.jobs, known, expired
        if leaving or coming:
            self._queues = None

        replaced = {job.job_id for job in coming}
        for job in leaving:
            self.runs[job.run_id] -= 1
            if not self.runs[job.run_id]:
                del self.runs[job.run_id]
            if job.job_id not in replaced:
                self._remove(job.job_id)
        self.runs.update(job.run_id for job in coming)
        for job in sorted(coming, key=attrgetter("job_id")):
            self._put(job)
        self._name_blockers(state, leaving, coming)
        return {job.run_id for job in (*leaving, *coming)}

    def _name_blockers(self, state: SourceState, leaving: list[Job], coming: list[Job]) -> None:
        """Render again each stuck job whose blockers have changed, although it has not."""
        order = state.inventory.fresh.queue_order
        if not (leaving or coming) and order == self._order:
            return
        for job in leaving:
            self._stuck.pop(job.job_id, None)
        self._stuck |= {
            j.job_id: j for j in coming if j.diagnosis and j.diagnosis.conclusive and j.attention
        }
        self._order, blockers = order, Blockers(state)
        for job in map(blockers.named_in, islice(self._stuck.values(), _MOST_EXPLAINED)):
            shown = redacted(job) if self._hide_log_text else job
            if shown.diagnosis != self.rows[job.job_id].job.diagnosis:
                self._put(job)

    def _expired_at(self, now: float, first_start: float) -> set[int]:
        if not self._expire:
            return set()
        old = {key for key, job in self._inactive.items() if retention.leaves_at(job) <= now}
        past = {
            job.job_id: key
            for key, job in self._inactive.items()
            if key not in old and retention.predates(job, first_start)
        }
        ranks = {id_: self._inactive[key].last_activity_at or 0.0 for id_, key in past.items()}
        return old | {past[id_] for id_ in retention.surplus(ranks, retention.MAX_HISTORY_JOBS)}

    def _put(self, job: Job) -> None:
        row = Row(redacted(job) if self._hide_log_text else job)
        old = self.rows.get(job.job_id)
        self.series += _series_in(row.shape) - (_series_in(old.shape) if old else 0)
        self.rows[job.job_id] = row
        if old:
            self._erase(job.job_id, {*old.shape} - {*row.shape})

    def _remove(self, job_id: str) -> None:
        row = self.rows.pop(job_id)
        self.series -= _series_in(row.shape)
        self._erase(job_id, {*row.shape})

    def _erase(self, job_id: str, indexes: set[int]) -> None:
        for index in indexes:
            if self._columns[index].pop(job_id, None):
                self._joined.pop(index, None)

    def _write(self, row: Row) -> None:
        job, wanted = row.job, {*row.wanted}
        identity = label_text((("source", job.source), ("job_id", job.job_id)))
        self._erase(job.job_id, {*row.shape} - wanted)
        for index in wanted:
            column, text = self._columns[index], JOB_METRICS[index].render(job, identity)
            if text != column.get(job.job_id):
                column[job.job_id] = text
                self._joined.pop(index, None)
        row.written = row.wanted

    def series_cut(self) -> int:
        return self.series - sum(map(_series_in, map(attrgetter("wanted"), self.rows.values())))

    def texts(self) -> list[bytes]:
        """Give the text of each of `JOB_METRICS`, with what is wanted of each row this time."""
        for row in self.rows.values():
            if row.written != row.wanted:
                self._write(row)
            row.wanted = row.shape
        for index, column in enumerate(self._columns):
            if index not in self._joined:
                self._joined[index] = b"".join(map(column.__getitem__, sorted(column)))
        return [self._joined[index] for index in range(len(self._columns))]

    def queues(self) -> list[QueueSummary]:
        if self._queues is None:
            self._queues = summarise_queues([row.job for row in self.rows.values()])
        return self._queues

"""The metrics of a source as a whole. Each also has `source`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from agent.model.states import FINAL, PHASES, Kind, RejectReason, State
from agent.model.totals import OPERATION_BOUNDS, PHASE_BOUNDS, Histogram
from agent.runner.health import Health
from agent.tracking.state import SourceState
from exporters.prometheus.metric import Metric, Sample, single

Key = TypeVar("Key", bound=tuple[str, ...])


@dataclass(frozen=True, slots=True)
class SourceView:
    state: SourceState
    health: Health
    hidden_series: int

    @property
    def name(self) -> str:
        return self.state.source.name

    @property
    def kinds(self) -> Sequence[Kind]:
        return self.state.source.platform.kinds


def _from_zero(
    counts: Mapping[Key, float] | Mapping[Key, Histogram],
    expected: Iterable[Key],
    zero: float | Histogram = 0,
) -> list[Sample]:
    """Give the expected series before their first event too, or `rate` would miss that event."""
    return [(key, counts.get(key, zero)) for key in dict.fromkeys([*expected, *counts])]


def _jobs(view: SourceView) -> list[Sample]:
    counts = Counter([(job.kind, job.state) for job in view.state.jobs.values()])
    return _from_zero(counts, product(view.kinds, State))


def _operations(view: SourceView) -> list[Sample]:
    counted = view.state.record.fleet.operation_durations
    return _from_zero(
        {(name,): histogram for name, histogram in counted.items()},
        product(view.state.source.platform.operations),
        Histogram.of((), OPERATION_BOUNDS),
    )


def _up(view: SourceView) -> Iterator[Sample]:
    for (source, collector), fault in sorted(view.health.collectors.items()):
        if source == view.name:
            yield (collector,), int(fault is None)


def _last_success(view: SourceView) -> Iterator[Sample]:
    successes = view.state.record.last_success
    for collector in view.state.source.collectors:
        yield (collector,), successes.get(collector)


def _roots(view: SourceView, figure: str) -> Iterator[Sample]:
    for (source, root), status in view.health.roots.items():
        if source == view.name:
            yield (root,), getattr(status, figure)


SOURCE_METRICS: tuple[Metric[SourceView], ...] = (
    Metric(
        "training_jobs",
        "gauge",
        "Jobs that the agent knows of. Finished ones count until they are pruned.",
        ("kind", "state"),
        _jobs,
    ),
    Metric(
        "training_jobs_finished_total",
        "counter",
        "Jobs that have finished since the source was first watched.",
        ("kind", "state"),
        lambda view: _from_zero(view.state.record.fleet.finished, product(view.kinds, FINAL)),
    ),
    Metric(
        "training_phase_duration_seconds",
        "histogram",
        "Length of the phases of finished jobs.",
        ("kind", "phase"),
        lambda view: _from_zero(
            view.state.record.fleet.phase_durations,
            product(view.kinds, PHASES),
            Histogram.of((), PHASE_BOUNDS),
        ),
        bounds=PHASE_BOUNDS,
    ),
    Metric(
        "training_operation_duration_seconds",
        "histogram",
        "Length of operations, over all jobs but history.",
        ("operation",),
        _operations,
        bounds=OPERATION_BOUNDS,
    ),
    Metric(
        "training_accelerator_seconds_total",
        "counter",
        "Accelerators times seconds, added when a job finishes. Pending time is demand, not use.",
        ("user", "phase", "accelerator_type"),
        lambda view: view.state.record.fleet.accelerator_seconds.items(),
    ),
    Metric(
        "traintrace_collector_up",
        "gauge",
        "1 if the collector's latest attempt worked, else 0.",
        ("collector",),
        _up,
    ),
    Metric(
        "traintrace_collector_last_success_timestamp_seconds",
        "gauge",
        "When the collector's latest good pass began. Its figures are at least this fresh.",
        ("collector",),
        _last_success,
    ),
    Metric(
        "traintrace_records_rejected_total",
        "counter",
        "Records that could not be used.",
        ("reason",),
        lambda view: [((r,), view.state.record.fleet.rejected.get(r, 0)) for r in RejectReason],
    ),
    Metric(
        "traintrace_watched_files",
        "gauge",
        "Files being followed below a watched path.",
        ("root",),
        lambda view: _roots(view, "files"),
        stable=False,
    ),
    Metric(
        "traintrace_unreadable_paths",
        "gauge",
        "Folders and files below a watched path that the agent may not read.",
        ("root",),
        lambda view: _roots(view, "unreadable"),
        stable=False,
    ),
    Metric(
        "traintrace_series_hidden",
        "gauge",
        "Per-job series left out to stay under the series cap.",
        (),
        single(lambda view: view.hidden_series),
    ),
)

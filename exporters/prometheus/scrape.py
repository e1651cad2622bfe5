"""Builds a scrape from a snapshot, and keeps it under the series cap."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from agent.collect.runner.health import Health
from agent.model.inventory import Inventory
from agent.snapshot import Snapshot
from exporters.prometheus.agent_metrics import AGENT_METRICS, CONFIG_METRICS, NOTIFY_METRICS
from exporters.prometheus.explanation_metrics import EXPLANATION_METRICS
from exporters.prometheus.inventory_metrics import INVENTORY_METRICS
from exporters.prometheus.job_metrics import JOB_METRICS, OPERATION_METRICS
from exporters.prometheus.metric import Metric, label_text
from exporters.prometheus.run_metrics import RUN_TIME, RunTimes
from exporters.prometheus.shown_jobs import Row, ShownJobs, limited
from exporters.prometheus.source_metrics import SOURCE_METRICS, SourceView

# The series cap never hides these. Without one, an alert would be missed or would last too long.
_START_OR_END_ALERTS = frozenset(
    {
        "training_job_stuck_at_timestamp_seconds",
        "training_job_condition_since_timestamp_seconds",
        "training_job_failure_seen_timestamp_seconds",
        "training_job_last_error_timestamp_seconds",
        "training_job_restarts_total",
    }
)
_USED_BY_ALERTS = _START_OR_END_ALERTS | {
    "training_job_info",
    "training_job_labels",
    "training_job_run_info",
    "training_job_state",
    "training_job_pending_reason",
    "training_job_phase_start_timestamp_seconds",
    "training_job_last_progress_timestamp_seconds",
    *(metric.name for metric in EXPLANATION_METRICS),
}
_WITHOUT_OPERATIONS = frozenset(m.name for m in JOB_METRICS if m not in OPERATION_METRICS)


class _InventoryTexts:
    """A source's inventory, which is rendered again only when it has been replaced."""

    def __init__(self, source: str) -> None:
        self._identity = label_text([("source", source)])
        self._inventory: Inventory | None = None
        self._texts: list[bytes] = []

    def of(self, inventory: Inventory) -> list[bytes]:
        """Give the text of each of `INVENTORY_METRICS`."""
        if inventory is not self._inventory:
            self._texts = [metric.render(inventory, self._identity) for metric in INVENTORY_METRICS]
            self._inventory = inventory
        return self._texts


_Cache = dict[str, tuple[ShownJobs, RunTimes, _InventoryTexts]]


class Scraper:
    def __init__(
        self, max_series: int, *, expire: bool = True, hide_log_text: bool = False
    ) -> None:
        self._max_series = max_series
        self._new_jobs = partial(ShownJobs, expire=expire, hide_log_text=hide_log_text)
        self._cache: _Cache = {}
        self._lock = threading.Lock()

    def scrape(
        self, snapshot: Snapshot, health: Health, now: float, *, openmetrics: bool = False
    ) -> list[bytes]:
        """Give the scrape in parts, without OpenMetrics' closing line."""
        with self._lock:
            # If this fails half way, the next scrape starts afresh.
            held, self._cache = self._cache, {}
            cache = {
                name: held.get(name) or (self._new_jobs(), RunTimes(name), _InventoryTexts(name))
                for name in snapshot.sources
            }
            families = list(_of_sources(snapshot, health, now, cache, self._max_series))
            self._cache = cache
        families += [
            *((metric, [metric.render(snapshot)]) for metric in AGENT_METRICS),
            *((m, [m.render(health.config)]) for m in CONFIG_METRICS if health.config),
            *((metric, [metric.render(health)]) for metric in NOTIFY_METRICS),
        ]
        return [
            part
            for metric, texts in families
            if any(texts)
            for part in (metric.header(openmetrics=openmetrics), *filter(None, texts))
        ]


def _of_sources(
    snapshot: Snapshot,
    health: Health,
    now: float,
    cache: _Cache,
    max_series: int,
) -> Iterator[tuple[Metric[Any], Sequence[bytes]]]:
    shown, budgets, inventories = {}, {}, []
    for name, (jobs, run_times, inventory) in cache.items():
        inventories.append(inventory.of(snapshot.sources[name].inventory.fresh))
        run_times.update(snapshot, jobs.runs, jobs.update(snapshot.sources[name], now), now)
        shown[name], budgets[name] = jobs, run_times
    room = max_series - sum(jobs.series for jobs in shown.values())
    hidden: Counter[str] = Counter()
    if room < 0:
        _shed([row for jobs in shown.values() for row in jobs.rows.values()], room)
        hidden.update({name: jobs.series_cut() for name, jobs in shown.items()})
    columns = zip(*(jobs.texts() for jobs in shown.values()), strict=True)
    yield from zip(JOB_METRICS, columns, strict=False)
    texts = []
    for name, run_times in budgets.items():
        text, series = run_times.text(snapshot, room, now)
        texts.append(text)
        room -= series
        hidden[name] += run_times.series - series
    yield RUN_TIME, texts
    views = [
        (
            SourceView(state, health, shown[name], hidden[name], snapshot.archived),
            label_text([("source", name)]),
        )
        for name, state in snapshot.sources.items()
    ]
    for of_source in SOURCE_METRICS:
        yield of_source, [of_source.render(*view) for view in views]
    yield from zip(INVENTORY_METRICS, zip(*inventories, strict=True), strict=False)


def _shed(rows: list[Row], room: int) -> None:
    """Cut down what is wanted of the rows until they fit the cap.

    `room` is negative by the number of series to drop. What alerts need stays, even over the cap.
    """
    rows.sort(key=attrgetter("importance"))
    healthy = [row for row in rows if not row.may_alert]
    for chosen, kept in (
        ((row for row in healthy if row.is_pending), _START_OR_END_ALERTS),
        ((row for row in rows if row.job.sub_jobs), _WITHOUT_OPERATIONS),
        ((row for row in healthy if not row.is_pending), _START_OR_END_ALERTS),
        ((row for row in rows if row.may_alert), _USED_BY_ALERTS),
    ):
        for row in chosen:
            if room >= 0:
                return
            row.wanted, cut = limited(row.wanted, kept)
            room += cut

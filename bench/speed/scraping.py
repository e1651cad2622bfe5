"""A scrape of 10,000 live jobs, against a plain prometheus-client collector."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from bench.speed.measuring import MB, OPERATIONS, Figure, Measured, measured, times, under
from tests.support.stories import running_job
from traintrace.demo.cerebras import CerebrasCluster
from traintrace.demo.cortex import ExecutionLog

JOBS = 10_000
WITH_OPERATIONS = 500
CHANGED = JOBS // 100


class PlainCollector:
    """Builds its families afresh for each scrape, from values that it already holds."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for known in self._families:
            family = Metric(known.name, known.documentation, known.type)
            for sample in known.samples:
                family.add_sample(sample.name, sample.labels, sample.value)
            yield family


def run(folder: Path) -> Iterator[Figure]:
    cluster = CerebrasCluster(folder / "cluster")
    with cluster.at_once():
        for number in range(JOBS - WITH_OPERATIONS):
            running_job(cluster, cluster.new_run(f"run-{number}", writes_files=False))
    logs = [ExecutionLog(folder / "logs") for _ in range(WITH_OPERATIONS)]
    for log in logs:
        for operation in ("create-job", "fwd-bwd", "step", "save-checkpoint"):
            log.append(operation)

    with measured(folder / "daemon") as daemon:
        daemon.launch(
            {"type": "cerebras", "csctl": cluster.csctl_argv, "interval": "1h"},
            {"type": "cortex", "watch": [folder / "logs"]},
        )
        daemon.await_total(b"training_jobs{", JOBS)
        daemon.await_spans_sent()
        ours = []
        for turn in range(10):
            for log in logs[turn % 5 * CHANGED :][:CHANGED]:
                log.append("step")
            time.sleep(2.5)  # asking whether they have arrived would render them before the timing
            began = time.perf_counter()
            text = daemon.get("/metrics").body.decode()
            ours.append(time.perf_counter() - began)
            counted = [line for line in text.splitlines() if line.startswith(OPERATIONS.decode())]
            assert sum(int(line.split()[-1]) for line in counted) == 4 * len(logs) + CHANGED * (
                turn + 1
            )
        assert daemon.total(b"traintrace_series_hidden") == 0
        peak = daemon.peak_rss()
        first = _first_scrape(daemon)

    families = list(text_string_to_metric_families(text))
    registry, theirs = CollectorRegistry(), []
    registry.register(PlainCollector(families))
    for _ in range(3):
        began = time.perf_counter()
        plain = generate_latest(registry)
        theirs.append(time.perf_counter() - began)
    series = _series(families)
    if _series(list(text_string_to_metric_families(plain.decode()))) != series:
        raise SystemExit("the plain collector gave other series")
    our_time, their_time = statistics.median(ours), statistics.median(theirs)
    yield times(
        f"Scrape {JOBS:,} live jobs, {len(series):,} series",
        f"{their_time / our_time:.0f} times quicker: {1000 * our_time:.0f} ms over HTTP, against "
        f"{1000 * their_time:.0f} ms in process",
        their_time / our_time,
        goal=25,
        floor=20,
    )
    yield Figure("Peak RSS in that", f"{peak / MB:.0f} MB", "under 250 MB", peak < 250 * MB)
    yield first


def _first_scrape(daemon: Measured) -> Figure:
    """After a start every job has to be rendered. Meanwhile, ask for something else."""
    daemon.stop()
    daemon.start_again()
    others = []
    with ThreadPoolExecutor(1) as pool:
        scrape = pool.submit(daemon.timed_scrape)
        while not scrape.done():
            began = time.perf_counter()
            assert daemon.get("/api/v1/jobs/cortex/none").status == 404
            others.append(time.perf_counter() - began)
            time.sleep(0.02)
    return under(
        "The first scrape after a start",
        f"{scrape.result():.1f} s; the slowest of {len(others)} other requests during it took "
        f"{1000 * max(others):.0f} ms",
        1000 * max(others),
        "ms for others",
        goal=250,
        floor=350,
    )


def _series(families: list[Metric]) -> set[tuple[object, ...]]:
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name, *sorted(sample.labels.items()), sample.value) for sample in samples}

"""Reading execution.jsonl: speed against mtail, memory, re-downloads, and an append's delay."""

import os
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import orjson

from bench.speed.measuring import (
    MB,
    OPERATIONS,
    Figure,
    Measured,
    measured,
    percentile,
    slowdown,
)
from bench.speed.mtail import against_mtail, require_agreement, run_mtail
from tests.support.scrape import Scrape
from traintrace.demo.cortex import ExecutionLog

RECORDS = 1_000_000
OTHER_LINES = {
    "plain text": b"[rank0] INFO engine.py:412: took batch %d from the loader, 4096 tokens\n",
    "other JSON": b'{"ts": "2026-11-03T09:05:01.250000+00:00", "level": "INFO", '
    b'"logger": "app.engine", "msg": "took batch %d from the loader", "host": "head-sim"}\n',
}
Answers = dict[tuple[str, str], float]


def write_records(log: ExecutionLog, count: int, ended: float) -> None:
    """Mostly full-length records, with a long tail of durations and one error in a thousand."""
    chance = random.Random(count)
    for number in range(count):
        error = "RuntimeError: simulated" if number % 1000 == 999 else None
        duration = round(0.001 + chance.lognormvariate(-1, 1), 6)
        operation = "step" if number % 8 == 7 else "fwd-bwd"
        add = log.append if number % 10_000 == 0 or number == count - 1 else log.stage
        add(operation, duration, error=error, at=ended - (count - number) / 1000)


def run(folder: Path) -> Iterator[Figure]:
    log = ExecutionLog(folder / "logs")
    write_records(log, RECORDS, time.time())
    mtail_cpu, mtail_answers = _mtail(log.path)
    yield _beside_a_bare_loop(folder / "beside", folder / "logs", log.path)

    with measured(folder / "once") as daemon:
        cpu = _ingest(daemon, folder / "logs", RECORDS)
        peak = daemon.peak_rss()
        require_agreement(_our_answers(daemon.scrape()), mtail_answers)
        size = log.path.stat().st_size
        work = f"Ingest {RECORDS:,} records, {size / MB:.0f} MB"
        yield against_mtail(work, cpu, mtail_cpu, ", start-up included", goal=7, floor=4.6)
        yield Figure("Peak RSS in that", f"{peak / MB:.0f} MB", "under 120 MB", peak < 120 * MB)
        yield _re_download(daemon, log, cpu)
        yield _append_delay(daemon, log)
        yield _restart(daemon, log)
    yield from _ten_times(folder, log.path, size, cpu)


def run_mixed(folder: Path) -> Iterator[Figure]:
    log = ExecutionLog(folder / "whole")
    write_records(log, RECORDS // 2, time.time())
    for name, other in OTHER_LINES.items():
        path = folder / name / "logs" / log.sub_job_id / log.path.name
        path.parent.mkdir(parents=True)
        with log.path.open("rb") as records, path.open("wb") as mixed:
            mixed.writelines(record + other % number for number, record in enumerate(records))
        mtail_cpu, mtail_answers = _mtail(path)
        with measured(folder / name / "daemon") as daemon:
            cpu = _ingest(daemon, folder / name / "logs", RECORDS // 2)
            require_agreement(_our_answers(daemon.scrape()), mtail_answers)
        work = f"Ingest {RECORDS:,} lines, half of them {name}"
        yield against_mtail(work, cpu, mtail_cpu, ", start-up included", goal=5, floor=2.7)


def run_scraped(folder: Path) -> Iterator[Figure]:
    """A daemon that has started is given the log, and is scraped ten times a second.

    Operations and their durations are drawn at random, and one in a hundred fails. They begin at a
    steady rate, so they overlap and their ends are out of order. The CPU time runs from the log's
    arrival until its last span has been sent, and includes the scrapes.
    """
    log, chance, began = ExecutionLog(folder / "staged"), random.Random(1), time.time() - 86400
    for number in range(RECORDS):
        operation = chance.choice(("fwd-bwd", "fwd-bwd", "fwd-bwd", "step", "generate"))
        duration = round(0.001 + chance.lognormvariate(-1, 1), 6)
        error = "RuntimeError: simulated" if chance.random() < 0.01 else None
        add = log.append if number % 10_000 == 9999 else log.stage
        add(operation, duration, error=error, at=began + number / 20 + duration)
    mtail_cpu, mtail_answers = _mtail(log.path)
    (watched := folder / "logs").mkdir()
    with measured(folder / "daemon") as daemon:
        daemon.launch({"type": "cortex", "watch": [watched]})
        daemon.timed_scrape()
        time.sleep(2)  # the sender of spans is imported after the daemon is ready
        before = daemon.cpu_seconds()
        log.path.parent.rename(watched / log.sub_job_id)
        daemon.await_total(OPERATIONS, RECORDS, every=0.1)
        daemon.await_total(b"traintrace_spans_pending", 0, every=0.1)
        cpu = daemon.cpu_seconds() - before
        require_agreement(_our_answers(daemon.scrape()), mtail_answers)
    work = f"Ingest {RECORDS:,} random records, 1% failing, scraped ten times a second"
    yield against_mtail(work, cpu, mtail_cpu, ", without start-up", goal=6, floor=3.5)


def _ingest(daemon: Measured, watched: Path, records: int) -> float:
    """Start the daemon on a folder, and give its CPU-seconds once all is read and traced."""
    daemon.launch({"type": "cortex", "watch": [watched]})
    daemon.await_total(OPERATIONS, records)
    daemon.await_spans_sent()
    return daemon.cpu_seconds()


def _mtail(path: Path) -> tuple[float, Answers]:
    cpu, scrape = run_mtail("operations.mtail", path)
    answers = {}
    for name in ("duration_count", "duration_sum", "errors", "request_bytes", "response_bytes"):
        samples = scrape.select(name) or scrape.select(f"{name}_total")
        answers |= {(name, sample.labels["op"]): sample.value for sample in samples}
    for sample in scrape.select("duration_bucket"):
        answers[str(float(sample.labels["le"])), sample.labels["op"]] = sample.value
    return cpu, answers


def _our_answers(scrape: Scrape) -> Answers:
    names = {
        "duration_count": "duration_seconds_count",
        "duration_sum": "duration_seconds_sum",
        "errors": "errors_total",
        "request_bytes": "request_bytes_total",
        "response_bytes": "response_bytes_total",
    }
    answers = {
        (theirs, sample.labels["operation"]): sample.value
        for theirs, ours in names.items()
        for sample in scrape.select(f"training_job_operation_{ours}")
    }
    for sample in scrape.select("training_operation_duration_seconds_bucket"):
        answers[str(float(sample.labels["le"])), sample.labels["operation"]] = sample.value
    return answers


def _beside_a_bare_loop(folder: Path, watched: Path, path: Path) -> Figure:
    """The two share one core at the same time, so the machine's changes of speed cancel out."""
    cores, done = os.sched_getaffinity(0), threading.Event()
    with measured(folder) as daemon, ThreadPoolExecutor(1) as pool:
        os.sched_setaffinity(0, {min(cores)})  # for this thread, and what it starts
        try:
            loop = pool.submit(_orjson_loop, path, done)
            cpu = _ingest(daemon, watched, RECORDS)
        finally:
            done.set()
            os.sched_setaffinity(0, cores)
    ratio = cpu / (RECORDS * loop.result())
    text = f"{ratio:.2f} times its CPU, start-up included"
    work = f"Ingest {RECORDS:,} records beside a bare orjson loop"
    return Figure(work, text, floor="under 2.55 times", cleared=ratio < 2.55)


def _orjson_loop(path: Path, done: threading.Event) -> float:
    """Parse the file again and again until `done`, and give the CPU-seconds for one line."""
    began, count = time.thread_time(), 0
    while not done.is_set():
        with path.open("rb") as file:
            while not done.is_set() and (lines := list(islice(file, 300))):
                for line in lines:
                    orjson.loads(line)
                count += len(lines)
    return (time.thread_time() - began) / count


def _re_download(daemon: Measured, log: ExecutionLog, first_cpu: float) -> Figure:
    before = daemon.cpu_seconds()
    for _ in range(RECORDS // 100):
        log.stage("fwd-bwd")
    log.download_in_place()
    daemon.await_total(OPERATIONS, log.counts.total())
    share = (daemon.cpu_seconds() - before) / first_cpu
    text = f"{share:.0%} of the first ingest's CPU"
    return Figure("A re-download in place that adds 1%", text, "under 25%", share < 0.25)


def _append_delay(daemon: Measured, log: ExecutionLog) -> Figure:
    delays = []
    for _ in range(100):
        time.sleep(random.uniform(0.02, 0.1))
        began = time.perf_counter()
        log.append("step")
        daemon.await_total(OPERATIONS, log.counts.total(), every=0.003)
        delays.append(1000 * (time.perf_counter() - began))
    worst = percentile(delays, 0.99)
    text = f"p99 {worst:.0f} ms, median {percentile(delays, 0.5):.0f} ms, of 100"
    return Figure("An append, until it shows in /metrics", text, "p99 under 250 ms", worst < 250)


def _restart(daemon: Measured, log: ExecutionLog) -> Figure:
    daemon.stop()
    daemon.start_again()
    log.append("step")
    daemon.await_total(OPERATIONS, log.counts.total())
    read = daemon.bytes_read()
    text = f"{read / MB:.0f} MB read in all, Python's own modules included"
    return Figure(
        "Restart on that log", text, "not parsed again", read < log.path.stat().st_size / 10
    )


def _ten_times(folder: Path, path: Path, size: int, first_cpu: float) -> Iterator[Figure]:
    staged = folder / "staged" / path.parent.name / path.name
    staged.parent.mkdir(parents=True)
    with path.open("rb") as original, staged.open("wb") as copy:
        block = original.read(size)
        copy.writelines([block] * 10)
    del block
    for scraped in (False, True):
        watched = folder / f"watched-{scraped}"
        watched.mkdir()
        with measured(folder / f"ten-{scraped}") as daemon:
            daemon.launch({"type": "cortex", "watch": [watched]})
            idle = [daemon.timed_scrape() for _ in range(300 * scraped)]
            (watched / path.name).hardlink_to(staged)
            if scraped:
                daemon.wait_for(lambda s: s.select("training_job_state"), "the first round")
                busy = [_paced_scrape(daemon) for _ in range(300)]
                assert daemon.total(OPERATIONS) == 0, "the backfill ended too soon to measure"
                yield slowdown("Scrape during a large backfill", idle, busy)
                continue
            daemon.await_total(OPERATIONS, 10 * RECORDS)
            growth, peak = daemon.cpu_seconds() / first_cpu, daemon.peak_rss()
            text = f"{growth:.1f} times the CPU, peak RSS {peak / MB:.0f} MB"
            small = peak < 120 * MB
            goal = "11 times, under 120 MB", small and growth <= 11
            floor = "15 times, under 120 MB", small and growth <= 15
            yield Figure("Ten times the input", text, *goal, *floor)


def _paced_scrape(daemon: Measured) -> float:
    time.sleep(0.005)
    return daemon.timed_scrape()

"""A daemon that holds half a million finished jobs: its start, its size, its rest and its pages."""

import gc
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from agent.engine import Engine
from agent.model.observations import Batch, JobFacts, Observation, Transition
from agent.model.states import Kind, Origin, State
from agent.store import database
from agent.store.store import Store
from agent.tracking.state import Policy
from agent.tracking.step import Pass
from bench.speed.measuring import MB, Figure, measured, only_waiting, under
from tests.support.rig import make_source
from traintrace.demo.cerebras import CerebrasCluster

JOBS = 500_000
IDLE_SECONDS = 60
_RUNS_PER_BATCH = 2500
# With the number of jobs that each must find.
PAGES = {
    "user=user-7&state=failed": JOBS // 2 // 50,
    "state=cancelled": 0,
    "q=model-3": JOBS // 10,
    "q=run-249999": 2,
    "q=no+such+job": 0,
    f"id_prefix=wsjob-e{123456:021}": 1,
    "offset=400000": JOBS,
}


def _run(number: int, at: float) -> Iterator[Observation]:
    for kind, start in ((Kind.COMPILE, at), (Kind.EXECUTE, at + 300)):
        job_id, executes = f"wsjob-{kind[0]}{number:021}", kind is Kind.EXECUTE
        yield JobFacts(
            job_id,
            Origin.API,
            start + 290,
            State.FAILED if executes and number % 50 == 7 else State.SUCCEEDED,
            kind=kind,
            name=f"run-{number}",
            user=f"user-{number % 50}",
            model=f"model-{number % 10}",
            pool="ml",
            workflow_id=f"wflow-{number:022}",
            accelerators=2 if executes else None,
            submitted_at=start,
            ended_at=start + 290,
        )
        for offset, state in ((0, State.PENDING), (10, State.PREPARING), (20, State.RUNNING)):
            yield Transition(job_id, Origin.API, start + offset, state)


def prepare(folder: Path) -> None:
    """Put a year of runs through the real engine. No platform lists so many at once."""
    state = folder / "daemon" / "state"
    state.mkdir(parents=True)
    now, source = time.time(), make_source("cerebras", csctl=["csctl"], watch=[])
    engine = Engine(
        Store(database.connect(state / database.STATE_FILE), 1), [source], Policy(), now
    )
    gc.disable()  # jobs hold no cycles, and the search for some is slow
    for first in range(0, JOBS // 2, _RUNS_PER_BATCH):
        numbers = range(first, first + _RUNS_PER_BATCH)
        batch = Batch([seen for n in numbers for seen in _run(n, now - 2 * 86400 - 120 * n)])
        engine.apply(source.name, batch, now, completed=Pass("jobs", now))
    gc.enable()
    engine.close()


def run(folder: Path) -> Iterator[Figure]:
    cluster = CerebrasCluster(folder / "cluster")
    with measured(folder / "daemon") as daemon:
        daemon.launch({"type": "cerebras", "csctl": cluster.csctl_argv})
        daemon.stop()
        began = time.monotonic()
        daemon.start_again()
        ready = time.monotonic() - began
        assert daemon.total(b"training_jobs{") == JOBS
        size = (folder / "daemon" / "state" / database.STATE_FILE).stat().st_size
        work = f"Restart with {JOBS:,} finished jobs, {size / MB:.0f} MB of state"
        yield under(work, f"ready in {ready:.2f} s", ready, "s", goal=2, floor=2)

        with only_waiting():
            before = daemon.cpu_seconds()
            time.sleep(IDLE_SECONDS)
            share = (daemon.cpu_seconds() - before) / IDLE_SECONDS
        text = f"{share:.2%} of a core"
        yield under("Idle with that state", text, 100 * share, "%", goal=1, floor=1.6)

        medians = {}
        for query, total in PAGES.items():
            assert json.loads(daemon.get(f"/api/v1/jobs?{query}").body)["total"] == total, query
            times = []
            for _ in range(5):
                began = time.perf_counter()
                assert daemon.get(f"/?{query}").status == 200
                times.append(1000 * (time.perf_counter() - began))
            medians[query] = statistics.median(times)
        slowest = max(medians, key=medians.__getitem__)
        yield under(
            f"The overview page with each of {len(PAGES)} filters",
            f"{min(medians.values()):.0f} to {medians[slowest]:.0f} ms, the slowest with {slowest}",
            medians[slowest],
            "ms",
            goal=200,
            floor=400,
        )
        peak = daemon.peak_rss()
        yield Figure("Peak RSS in all that", f"{peak / MB:.0f} MB", "under 120 MB", peak < 120 * MB)

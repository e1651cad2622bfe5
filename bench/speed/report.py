"""A report on a year of half a million attempts: how long it takes, and how much memory."""

import json
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from agent.model.causes import RootCause
from agent.model.ledger import LedgerRow
from agent.model.observations import JobFacts, Transition
from agent.model.states import Kind, Origin, Outcome, State
from agent.store import database, ledger
from bench.speed.measuring import MB, Figure, measured, under
from tests.support.rig import Rig, make_source
from traintrace.demo.cerebras import CerebrasCluster

ATTEMPTS = 500_000
YEAR = 365 * 86400
GROUPINGS = ("user", "team,month", "day", "pool,outcome,week")


def _pattern() -> LedgerRow:
    rig = Rig(make_source("cerebras"))
    rig.observe(
        JobFacts("job", Origin.API, rig.now, State.SUCCEEDED, ended_at=rig.now),
        Transition("job", Origin.API, rig.now - 60, State.RUNNING),
    )
    return rig.ledger[0]


def _jobs(now: float) -> Iterator[list[LedgerRow]]:
    """A quarter are compiles. Lengths go from seconds to weeks, and one job in 20 is retried."""
    chance, pattern, made = random.Random(1), _pattern(), 0
    while made < ATTEMPTS:
        at, user = now - YEAR + (YEAR - 86400) * made / ATTEMPTS, chance.randrange(50)
        compiles = chance.random() < 0.25
        rows, attempts = [], min(ATTEMPTS - made, 1 + (chance.random() < 0.05))
        for attempt in range(attempts):
            wait = min(chance.lognormvariate(5, 1.5), 20_000)
            held = min(chance.lognormvariate(7.5, 1.8), (now - at) / 4)
            failed = attempt < attempts - 1 or chance.random() < 0.1
            end = at + wait + held
            rows.append(
                replace(
                    pattern,
                    job_id=f"wsjob-{made:022}",
                    attempt=attempt,
                    job_attempts=attempts,
                    run_id=f"wflow-{made:022}",
                    name=f"run-{made}",
                    kind=Kind.COMPILE if compiles else Kind.EXECUTE,
                    user=f"user-{user}",
                    team=f"team-{user % 8}",
                    pool=f"pool-{made % 3}",
                    needs_accelerators=not compiles,
                    accelerator_type=None if compiles else "CSX",
                    accelerators=None if compiles else chance.choice((1, 2, 4)),
                    cache_hit=chance.random() < 0.5 if compiles else None,
                    outcome=Outcome.FAILED if failed else Outcome.SUCCEEDED,
                    root_cause=RootCause.EXCEPTION if failed else None,
                    placed_at=at + wait,
                    wait_seconds=wait,
                    held_seconds=held,
                    training_seconds=0.6 * held,
                    startup_seconds=0.05 * held,
                    lost_seconds=0.2 * held * failed,
                    stalled_seconds=0.1 * held * failed,
                    **dict.fromkeys(("queued_at", "first_at"), at),
                    **dict.fromkeys(("ended_at", "last_seen_at", "known_until", "held_until"), end),
                )
            )
            at = end
        made += attempts
        yield rows


def prepare(folder: Path) -> None:
    """Write the ledger's rows directly, and note the jobs and accelerator-hours that they hold."""
    state = folder / "daemon" / "state"
    state.mkdir(parents=True)
    now, jobs, seconds = time.time(), 0, 0.0
    db = database.connect(state / database.STATE_FILE)
    with db:
        for rows in _jobs(now):
            ledger.add(db, rows, now)
            jobs += 1
            seconds += sum(row.held_seconds * (row.accelerators or 0) for row in rows)
    db.close()
    (folder / "totals.json").write_text(json.dumps([jobs, seconds / 3600]))


def run(folder: Path) -> Iterator[Figure]:
    jobs, hours = json.loads((folder / "totals.json").read_text())
    with measured(folder / "daemon") as daemon:
        daemon.launch({"type": "cerebras", "csctl": CerebrasCluster(folder / "cluster").csctl_argv})
        idle_peak = daemon.peak_rss()
        paths = {f"by {by}": f"/api/v1/report?tz=Europe/Paris&by={by}" for by in GROUPINGS}
        for name, path in (paths | {"as the Usage page": "/usage?since="}).items():
            before, began = daemon.cpu_seconds(), time.perf_counter()
            response = daemon.get(path)
            took, cpu = time.perf_counter() - began, daemon.cpu_seconds() - before
            assert response.status == 200
            if name in paths:
                report = json.loads(response.body)
                assert sum(row["jobs"] for row in report["totals"]) == jobs
                assert math.isclose(sum(row["accelerator_hours"] for row in report["rows"]), hours)
            yield under(
                f"Report on a year of {ATTEMPTS:,} attempts, {name}",
                f"{took:.2f} s, {cpu:.2f} CPU-seconds",
                took,
                "s",
                goal=2,
                floor=4.5,
            )
        peak = daemon.peak_rss()
        measured_text = f"{peak / MB:.0f} MB, against {idle_peak / MB:.0f} MB before"
        yield Figure("Peak RSS in those reports", measured_text, "under 120 MB", peak < 120 * MB)

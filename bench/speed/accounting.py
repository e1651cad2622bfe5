"""Slurm's past: a month of history behind a long queue, and a report on a year of saved `sacct`."""

import asyncio
import contextlib
import json
import math
import pty
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.speed.measuring import MB, Figure, run_measured, under
from tests.support.daemon import TRAINTRACE
from tests.support.rig import PollingRig
from traintrace.demo.slurm import SlurmCluster

DAY = 86400
WAITING, ENDED, DAYS = 10_000, 300, 30
JOBS_OF_A_YEAR = 400_000
_MOST_POLLS = 120


def run_history(folder: Path) -> Iterator[Figure]:
    """The source is polled in process, and its polls are counted until the history has been read.

    `sacct` lists the waiting jobs in every window. `squeue` leaves them out, to save time. The
    figure is those polls at the default interval, and every job that ended must be in the ledger.
    """
    cluster, now = SlurmCluster(folder / "cluster"), time.time()
    with cluster.at_once():
        for _ in range(WAITING):
            cluster.submit("waiting", now - (DAYS + 1) * DAY)
        for number in range(ENDED):
            job = cluster.submit("ended", now - DAYS * DAY * (number + 1) / (ENDED + 1))
            cluster.start(job, job.submitted_at + 60)
            cluster.finish(job, "COMPLETED", job.submitted_at + 3600)
        cluster.listed.clear()
    rig = PollingRig("slurm", folder, {**cluster.settings, "history": f"{DAYS}d"})

    async def count_polls() -> int:
        await rig.poll("jobs")
        for polls in range(1, _MOST_POLLS + 1):
            await rig.poll("history")
            if len(rig.ledger) == ENDED and rig.state.record.read_back[1] > now - 600:
                return polls
        raise SystemExit(f"the history was not read in {_MOST_POLLS} polls")

    polls = asyncio.run(count_polls())
    hours = polls * rig.state.source.settings.interval / 3600
    work = f"{DAYS} days of history behind {WAITING:,} waiting jobs"
    yield under(work, f"{hours:.1f} hours, in {polls} polls", hours, "hours", goal=2, floor=1)


def _write_year(path: Path) -> float:
    """Give the GPU-hours that it holds."""
    chance, began, seconds = random.Random(1), int(time.time()) - 366 * DAY, 0
    endings = ["COMPLETED|0:0"] * 17 + ["FAILED|1:0", "TIMEOUT|0:0", "CANCELLED by 1000|0:15"]
    with path.open("w") as file:
        file.write("JobID|State|ExitCode|Partition|User|Account|QOS|Submit|Eligible|Start|End|")
        file.write("Timelimit|NNodes|NodeList|ReqTRES|AllocTRES|WorkDir|JobName\n")
        for number in range(JOBS_OF_A_YEAR):
            at, user = began + number * 365 * DAY // JOBS_OF_A_YEAR, chance.randrange(300)
            start, held = at + chance.randrange(3600), chance.randrange(10, 36_000)
            moments = map(time.gmtime, (at, at, start, start + held))
            times = "|".join(time.strftime("%Y-%m-%dT%H:%M:%S", each) for each in moments)
            gpus = chance.choice((1, 2, 4, 8))
            tres = f"billing=16,cpu=16,gres/gpu={gpus},mem=128G,node=1"
            file.write(
                f"{10**6 + number}|{chance.choice(endings)}|gpu|user{user}|account{user % 40}"
                f"|normal|{times}|2-00:00:00|1|gpu{chance.randrange(500):03}|{tres}|{tres}"
                f"|/home/user{user}|run-{chance.randrange(5000)}\n"
            )
            seconds += gpus * held
    return seconds / 3600


def run_year(folder: Path) -> Iterator[Figure]:
    """The whole command, with a terminal as its standard error. No two jobs have the same times.

    The report's jobs and hours are checked against the file's, and its bar must have been shown.
    """
    path, (ours, theirs) = folder / "year.txt", pty.openpty()
    hours = _write_year(path)
    command = [*TRAINTRACE, "report", path, "--format", "json"]
    with ThreadPoolExecutor(1) as pool, open(theirs, "wb") as terminal:
        shown = pool.submit(_read_terminal, ours)
        output, cpu, peak = run_measured(
            command, stderr=terminal, env={"TZ": "UTC", "TERM": "xterm"}
        )
    assert b"Reading" in shown.result()
    (total,) = json.loads(output)["totals"]
    assert total["jobs"] == JOBS_OF_A_YEAR
    assert math.isclose(total["accelerator_hours"], hours)
    size = path.stat().st_size
    work = f"`report` on a year of saved sacct, {JOBS_OF_A_YEAR:,} jobs, {size / MB:.0f} MB"
    yield under(work, f"{cpu:.0f} CPU-s", cpu, "CPU-s", goal=30, floor=105)
    yield Figure("Peak RSS in that", f"{peak / MB:.0f} MB", "under 300 MB", peak < 300 * MB)


def _read_terminal(descriptor: int) -> bytes:
    shown = bytearray()
    with open(descriptor, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while block := terminal.read(2**16):  # its end shows as an error
            shown += block
    return bytes(shown)

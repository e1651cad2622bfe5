"""Scanning a job's own output: lines of steps against mtail, and lines that say nothing."""

import json
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

from agent.model import values
from bench.speed.measuring import MB, Figure, run_measured
from bench.speed.mtail import against_mtail, require_agreement, run_mtail
from tests.support.daemon import TRAINTRACE

STEPS = 1_000_000
OTHER_BYTES = 1000 * MB


def run(folder: Path) -> Iterator[Figure]:
    yield _steps(folder / "slurm-1.out")
    yield _other_lines(folder / "slurm-2.out")


def _steps(path: Path) -> Figure:
    chance, began = random.Random(0), time.time() - STEPS - 10
    with path.open("w") as file:
        for step in range(1, STEPS + 1):
            stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(began + step))
            loss, rate = 2 + 9 / step**0.2 + chance.random(), 900 + 50 * chance.random()
            file.write(f"{stamp},250 INFO step {step} | loss {loss:.5f} | {rate:.2f} samples/s\n")
    mtail_cpu, theirs = run_mtail("job_output.mtail", path)
    job, cpu, _ = _scan(path)
    last = job["training"][-1]
    ours = {name: last[name] for name in ("step", "loss", "samples_per_second")}
    ours["last_step_at"] = values.instant(last["at"]) // 1
    require_agreement(ours, {name: theirs.total(name) for name in ours})
    work = f"Scan a job's output of {STEPS:,} steps, {path.stat().st_size / MB:.0f} MB"
    return against_mtail(work, cpu, mtail_cpu, ", start-up included", goal=2, floor=1.8)


def _other_lines(path: Path) -> Figure:
    chance = random.Random(0)
    block = "".join(
        f"node{chance.randrange(64)}:{chance.randrange(10**6)} [{chance.randrange(8)}] NCCL INFO "
        f"AllReduce: opCount {chance.getrandbits(20):x} sendbuff 0x{chance.getrandbits(48):x} "
        f"count {chance.randrange(10**7)} datatype 7 op 0 root 0\n"
        for _ in range(100_000)
    )
    with path.open("w") as file:
        while file.tell() < OTHER_BYTES:
            file.write(block)
        file.write("step 7 loss 0.5\n")
    job, cpu, peak = _scan(path)
    assert job["step"] == 7, "the file was not read to its end"
    return Figure(
        f"Scan {path.stat().st_size / MB:,.0f} MB of output that says nothing",
        f"{cpu:.2f} CPU-s with start-up, peak RSS {peak / MB:.0f} MB",
        "under 10 CPU-s and 120 MB",
        cpu < 10 and peak < 120 * MB,
    )


def _scan(path: Path) -> tuple[dict, float, int]:
    """Give the job, and the CPU-seconds and the bytes of memory that the scan took."""
    command = [*TRAINTRACE, "scan", "--format", "json", str(path)]
    output, cpu, peak = run_measured(command, env=os.environ | {"TZ": "UTC"})
    (job,) = json.loads(output)["jobs"]
    return job, cpu, peak

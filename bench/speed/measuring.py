"""A daemon under measurement, read through /proc."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.daemon import Daemon
from tests.support.otlp_receiver import OtlpReceiver

MB = 10**6
LAST_POLL = (
    b'traintrace_collector_last_success_timestamp_seconds{source="cerebras",collector="jobs"'
)
OPERATIONS = b"training_operation_duration_seconds_count"
# Held by the one part in this process that may work, so that none disturbs another's figures.
TURN = threading.Lock()


@dataclass(frozen=True)
class Figure:
    """One row of the table. Missing the goal is reported, and missing the floor fails the run.

    A floor is what today's code clears despite noise: CPU times vary up to twofold from run to
    run. A row with no floor, such as a count or a peak of memory, is held to its goal.
    """

    work: str
    measured: str
    goal: str = ""
    met: bool | None = None
    floor: str = ""
    cleared: bool | None = None

    @property
    def failed(self) -> bool:
        return (self.cleared if self.floor else self.met) is False


def under(work: str, text: str, value: float, unit: str, *, goal: float, floor: float) -> Figure:
    """A row for a cost, in which less is better."""
    goal_text, floor_text = (f"under {limit:g} {unit}" for limit in (goal, floor))
    return Figure(work, text, goal_text, value < goal, floor_text, value < floor)


def times(work: str, text: str, ratio: float, *, goal: float, floor: float) -> Figure:
    """A row for how many times quicker we are than a peer."""
    return Figure(work, text, f"{goal:g} times", ratio >= goal, f"{floor:g} times", ratio >= floor)


@contextmanager
def only_waiting() -> Iterator[None]:
    """Let another part run meanwhile. For a stretch that needs next to no CPU."""
    TURN.release()
    try:
        yield
    finally:
        TURN.acquire()


class Measured(Daemon):
    receiver: OtlpReceiver

    def launch(self, *sources: dict[str, object]) -> None:
        self.start(*sources, otlp={"endpoint": self.receiver.url})

    @property
    def _proc(self) -> Path:
        return Path(f"/proc/{self._process.pid}")

    def cpu_seconds(self) -> float:
        """User and system time of all its threads, from its very start."""
        fields = (self._proc / "stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def runs_a_command(self) -> bool:
        return any(path.read_text() for path in self._proc.glob("task/*/children"))

    def peak_rss(self) -> int:
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", (self._proc / "status").read_text())[1])

    def bytes_read(self) -> int:
        return int(re.search(r"rchar: (\d+)", (self._proc / "io").read_text())[1])

    def bytes_written(self) -> int:
        """To files, by its threads. The process's own figure includes what its commands print."""
        counts = (path.read_text() for path in self._proc.glob("task/*/io"))
        return sum(int(re.search(r"wchar: (\d+)", text)[1]) for text in counts)

    def descriptors_and_watches(self) -> tuple[int, int]:
        infos = [path.read_text() for path in (self._proc / "fdinfo").iterdir() if path.exists()]
        return len(infos), sum(info.count("inotify wd:") for info in infos)

    def total(self, prefix: bytes) -> float:
        """Add up the series that begin so, without parsing the rest of a large scrape."""
        pattern = rb"\n" + re.escape(prefix) + rb"[^ \n]* (\S+)"
        return sum(map(float, re.findall(pattern, self.get("/metrics").body)))

    def await_total(self, prefix: bytes, value: float, every: float = 0.25) -> None:
        await_true(lambda: self.total(prefix) == value, f"{prefix.decode()} = {value}", every)

    def await_spans_sent(self) -> None:
        self.await_total(b"traintrace_spans_pending", 0)

    def timed_scrape(self) -> float:
        began = time.perf_counter()
        assert self.get("/metrics").status == 200
        return time.perf_counter() - began


@contextmanager
def measured(folder: Path) -> Iterator[Measured]:
    with OtlpReceiver() as receiver, Measured(folder) as daemon:
        receiver.start()
        daemon.receiver = receiver
        yield daemon
        assert "Traceback" not in daemon.log(), daemon.log()


# A process's peak begins at its parent's, so a small parent stands between it and this one.
_SMALL_PARENT = """import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=open(sys.argv[1], "w"))"""


def run_measured(command: Sequence[object], **options: Any) -> tuple[bytes, float, int]:
    """Give a command's output, its CPU-seconds, and its peak memory in bytes."""
    with tempfile.NamedTemporaryFile("r") as usage:
        argv = [sys.executable, "-S", "-c", _SMALL_PARENT, usage.name, *map(str, command)]
        output = subprocess.check_output(argv, **options)
        cpu, kilobytes = usage.read().split()
    return output, float(cpu), 1024 * int(kilobytes)


def await_true(condition: Callable[[], object], what: str, every: float) -> None:
    deadline = time.monotonic() + 150
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(every)


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def slowdown(work: str, idle: Sequence[float], busy: Sequence[float]) -> Figure:
    before, during = 1000 * percentile(idle, 0.99), 1000 * percentile(busy, 0.99)
    measured_text = f"p99 {during:.0f} ms against {before:.0f} ms idle, {len(busy)} scrapes"
    return under(work, measured_text, during - before, "ms slower", goal=100, floor=200)

"""Outside programs, and the processes that tests start."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable
from pathlib import Path

import pytest

from tests.support.waiting import PATIENCE_SECONDS


def require_program(name: str, *, package: str) -> str:
    """The program's path. Without it the test is skipped."""
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"{name} is missing: install the package {package}")
    return path


def isolated_environment() -> dict[str, str]:
    """Ours, without what would send a child's traffic elsewhere or change what it imports."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("OTEL_")
        and not name.lower().endswith("_proxy")
        and name != "PYTHONPATH"
    }


def run_to_success(*argv: str | Path, cwd: Path | None = None) -> str:
    """Return the command's stdout, or fail with everything it printed."""
    result = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, f"{argv} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def stop(process: subprocess.Popen, stop_signal: signal.Signals = signal.SIGTERM) -> int:
    """Signal the process and return its exit status. One that does not stop is killed."""
    process.send_signal(stop_signal)
    try:
        return process.wait(PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        raise


def command_line(pid: int) -> str:
    """Empty for a process that has ended, also while it waits to be reaped."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def children_of(pid: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            _state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if int(parent) == pid:
                children.append(int(stat.parent.name))
    return children


def require_procfs() -> None:
    if not command_line(os.getpid()):
        pytest.skip("watching other processes needs Linux's /proc")


def kill_survivors(pids: Iterable[int], *, started_with: str) -> None:
    """Clean up after a failed test. `started_with` guards against a process id being reused."""
    for pid in pids:
        if started_with in command_line(pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

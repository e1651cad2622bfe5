"""Fixtures shared by every test folder, and the switch that makes a skip an error."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.otlp_receiver import OtlpReceiver
from tests.support.processes import kill_survivors
from traintrace.demo.cerebras import CerebrasCluster


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--fail-on-skip", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session: pytest.Session) -> None:
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--fail-on-skip") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nSkipped tests count as failures (--fail-on-skip).", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[CerebrasCluster]:
    cluster = CerebrasCluster(tmp_path / "cerebras")
    yield cluster
    kill_survivors(cluster.hung_pids(), started_with=cluster.csctl_argv[-1])


@pytest.fixture
def downloads(tmp_path: Path) -> Path:
    """An empty folder for Cortex execution logs."""
    directory = tmp_path / "downloads"
    directory.mkdir()
    return directory


@pytest.fixture
def daemon(tmp_path: Path, cluster: CerebrasCluster) -> Iterator[Daemon]:
    """A daemon that is not started yet. It depends on `cluster` so that it stops first."""
    with Daemon(tmp_path / "daemon") as daemon:
        yield daemon
    log = daemon.log()
    print(log)  # pytest shows it when the test has failed.
    assert "Traceback (most recent call last)" not in log


@pytest.fixture
def receiver() -> Iterator[OtlpReceiver]:
    with OtlpReceiver() as receiver:
        receiver.start()
        yield receiver

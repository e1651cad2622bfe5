"""A real daemon on a disk that misbehaves."""

import os
import stat
import sys
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, cortex_source
from tests.support.execution_log import SUB_JOB, records
from tests.support.waiting import wait_for

LAUNCHER = Path(__file__).parents[1] / "support/faulty_disk.py"
UNREADABLE = "traintrace_unreadable_paths"


@pytest.fixture
def log(downloads):
    (downloads / "execution.jsonl").write_bytes(records(0, 2))
    return downloads / "execution.jsonl"


@pytest.fixture
def daemon(tmp_path, log):
    with Daemon(tmp_path / "daemon", (sys.executable, "-P", LAUNCHER, tmp_path)) as daemon:
        daemon.start({**cortex_source(log.parent), "timeout": "1s"})
        wait_for_steps(daemon, 2)
        yield daemon
    assert "Traceback" not in daemon.log()


def wait_for_steps(daemon, count):
    daemon.wait_for(lambda s: s.operation_counts(SUB_JOB) == {"step": count}, f"{count} steps")


def wait_for_up(daemon, up):
    return daemon.wait_for(lambda s: s.value("traintrace_collector_up") == up, f"up to be {up}")


def test_a_hung_read_is_reported_heals_and_does_not_hold_up_the_exit(daemon, log, tmp_path):
    (tmp_path / "hang").touch()
    log.write_bytes(records(0, 3))
    assert wait_for_up(daemon, 0).operation_counts(SUB_JOB) == {"step": 2}
    assert "has not answered within 1s" in daemon.log()

    (tmp_path / "hang").unlink()
    wait_for_steps(daemon, 3)
    wait_for_up(daemon, 1)

    (tmp_path / "hang").touch()
    log.write_bytes(records(0, 4))
    wait_for_up(daemon, 0)
    assert daemon.stop() == 0


def test_a_stale_handle_and_zeros_that_fill_in_lose_nothing(daemon, log, tmp_path):
    (tmp_path / "stale").touch()
    log.write_bytes(records(0, 3) + b"\0" * len(records(3, 4)) + records(4, 5))
    daemon.wait_for(lambda s: s.total(UNREADABLE) == 1, "the log to be unreadable")
    (tmp_path / "stale").unlink()
    wait_for_steps(daemon, 3)

    with log.open("r+b") as file:
        file.write(records(0, 5))
    wait_for_steps(daemon, 5)

    scrape = daemon.wait_for(lambda s: s.total(UNREADABLE) == 0, "the log to be readable")
    assert scrape.total("traintrace_records_rejected_total") == 0
    assert daemon.log().count("Stale file handle") == 1
    assert daemon.stop() == 0


def test_special_files_links_and_a_closed_folder_harm_nothing(daemon, log, downloads, tmp_path):
    (tmp_path / "private").write_bytes(records(50, 60))
    for name in ("fifo", "device", "loop", "outward"):
        (downloads / name).mkdir()
    os.mkfifo(downloads / "fifo" / log.name)
    try:
        os.mknod(
            downloads / "device" / log.name, stat.S_IFCHR | 0o600, os.stat("/dev/zero").st_rdev
        )
    except PermissionError:
        (downloads / "device" / log.name).symlink_to("/dev/zero")
    (downloads / "loop" / log.name).symlink_to(log.name)
    (downloads / "loop/again").symlink_to(downloads)
    (downloads / "outward" / log.name).symlink_to(tmp_path / "private")
    (downloads / "closed").mkdir(mode=0)

    daemon.wait_for(
        lambda s: (s.total(UNREADABLE), s.total("traintrace_records_rejected_total")) == (2, 3),
        "two unreadable paths and three refusals",
    )
    log.write_bytes(records(0, 3))

    wait_for_steps(daemon, 3)
    for cause in ("not a regular file", "leads out", "Too many levels", "Permission denied"):
        wait_for(lambda cause=cause: cause in daemon.log(), cause)
    assert daemon.stop() == 0
    (downloads / "closed").rmdir()


def test_a_rotation_that_leaves_no_log_for_a_while_loses_nothing(daemon, log):
    rotated = log.rename(f"{log}.1")
    daemon.wait_for(lambda s: s.value("traintrace_watched_files") == 0, "the log to be missed")
    rotated.write_bytes(records(0, 4))
    log.write_bytes(records(4, 5))

    wait_for_steps(daemon, 5)

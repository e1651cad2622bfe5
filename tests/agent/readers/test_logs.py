import gzip
import json
import os

import pytest

from agent.model.values import iso
from agent.readers.logs import MAX_LINE_BYTES
from tests.support.rig import Rig, make_source


def records(first, last):
    return b"".join(
        json.dumps(
            {
                "ts": iso(1_790_000_000 + n),
                "event": "job_metrics",
                "job_id": "j:training:0",
                "op": "step",
                "duration_s": 0.5,
                "error": None,
            }
        ).encode()
        + b"\n"
        for n in range(first, last)
    )


@pytest.fixture
def log(downloads):
    return downloads / "execution.jsonl"


@pytest.fixture
def rig(tmp_path):
    return Rig(make_source("cortex"), state=tmp_path / "state.db", backfill=float("inf"))


@pytest.fixture
def count(rig, downloads):
    def read_and_count(**options):
        rig.read(downloads, **options)
        counted = rig.jobs["j"].sub_jobs["j:training:0"].operations["step"].durations.count
        assert rig.fleet.operation_durations["step"].count == counted
        return counted

    return read_and_count


@pytest.mark.parametrize("size", [10, 5000], ids=["small", "larger than a chunk"])
def test_a_re_download_caught_half_way_neither_lowers_nor_doubles(size, log, count, rig):
    whole = b"torn\n" + records(0, size + 3)
    log.write_bytes(b"torn\n" + records(0, size))
    assert count() == size

    for written in (0, 3, len(whole) // 2):
        log.write_bytes(whole[:written])
        assert count() == size
    log.write_bytes(whole)

    assert count() == size + 3
    assert rig.fleet.rejected == {"malformed": 1}


def test_a_longer_copy_renamed_into_place_adds_only_its_new_records(log, count, downloads):
    log.write_bytes(records(0, 5))
    count()
    (downloads / ".partial").write_bytes(records(0, 8))
    (downloads / ".partial").rename(log)

    assert count() == 8


def test_a_shorter_copy_that_stays_keeps_the_count(log, count):
    log.write_bytes(records(0, 5000))
    count()
    log.write_bytes(records(0, 3000))
    assert count(at_rest=True) == 5000

    log.write_bytes(records(0, 5001))
    assert count() == 5001


def test_a_different_log_at_the_same_path_adds(log, count):
    log.write_bytes(records(0, 5))
    count()
    log.write_bytes(records(100, 102))

    assert count() == 7


def test_copies_in_other_folders_and_encodings_count_once(log, count, downloads):
    log.write_bytes(records(0, 5))
    copies = {
        "é b:c/execution.jsonl": records(0, 6).replace(b"\n", b"\r\n"),
        "zipped/execution.jsonl.gz": gzip.compress(records(0, 7)),
        "wide/execution.jsonl": records(0, 8).decode().encode("utf-16"),
        "marked/execution.jsonl": records(0, 9).decode().encode("utf-8-sig").rstrip(),
    }
    for expected, (name, content) in enumerate(copies.items(), start=6):
        (downloads / name).parent.mkdir()
        (downloads / name).write_bytes(content)
        assert count() == expected


def test_a_restart_resumes_from_the_cursor(log, count, rig):
    log.write_bytes(records(0, 5) + b"torn\n")
    count()
    rig.restart()
    log.write_bytes(records(0, 5) + b"torn\n" + records(5, 6) + b"torn\n")

    assert count() == 6
    assert [fault.line for fault in rig.rejections] == [6, 8]
    assert len(rig.spans("step")) == 6


def test_zeros_are_waited_for_until_the_data_arrives(log, count, rig):
    log.write_bytes(records(0, 2) + b"\0" * len(records(2, 3)) + records(3, 4))
    assert count() == 2

    log.write_bytes(records(0, 4))

    assert (count(), rig.rejections) == (4, [])


def test_a_line_past_the_limit_is_skipped_and_the_rest_is_read(log, count, rig):
    log.write_bytes(records(0, 1) + b"x" * 3 * MAX_LINE_BYTES + b"\n" + records(1, 3))

    assert count() == 3
    assert [(fault.line, fault.reason) for fault in rig.rejections] == [(2, "too_large")]


def test_only_regular_files_inside_the_root_are_read(rig, downloads, tmp_path):
    (tmp_path / "private.jsonl").write_bytes(records(0, 1))
    for name in ("fifo", "outward", "loop"):
        (downloads / name).mkdir()
    os.mkfifo(downloads / "fifo/execution.jsonl")
    (downloads / "outward/execution.jsonl").symlink_to(tmp_path / "private.jsonl")
    (downloads / "loop/execution.jsonl").symlink_to("execution.jsonl")
    (downloads / "loop/again").symlink_to(downloads)

    problems = rig.read(downloads)

    assert rig.jobs == {}
    assert {path.split("/")[-2]: problem for path, problem in problems.items()} == {
        "fifo": "not a regular file",
        "outward": "a link that leads out of the watched folders",
        "loop": "Too many levels of symbolic links",
    }

import dataclasses
import json
import math
import time

import pytest
from msgspec import msgpack

from agent.collect.plugin.collectors import FileContext
from agent.collect.plugin.cursors import restore
from agent.collect.plugin.source import Source
from agent.model.observations import Usage
from agent.sources import cortex
from agent.sources.cortex.logs.execution import EXECUTION_LOG
from agent.sources.cortex.logs.gpu import GPU_LOG, MAX_DEVICES
from agent.sources.cortex.logs.training import TRAINING_LOG
from tests.support.rig import Rig, make_source
from tests.support.samples import SAMPLES, expected

FOLDER = SAMPLES / "cortex"
SUB_JOB = "j:training:0"
START = 1_790_000_000
OPERATION = {"ts": START, "msg": "job_metrics", "op": "step", "duration_s": 1, "error": None}
CONTEXT = FileContext("file", START, {}, make_source("cortex").settings, START)


@pytest.fixture
def rig():
    platform = dataclasses.replace(cortex.PLATFORM, formats=(EXECUTION_LOG, GPU_LOG, TRAINING_LOG))
    return Rig(Source(platform, make_source("cortex").settings), now=START)


def row(second, **fields):
    return {"sub_job_id": SUB_JOB, "sample_ts": START + second, **fields}


def gpu(second, index, use=50, **fields):
    figures = {"fb_used_bytes": 10, "fb_free_bytes": 30, "power_watts": 100, **fields}
    return row(second, global_gpu_index=index, gpu_util_pct=use, **figures)


def call(second, loss, step=None):
    return row(second, kind="training", op="fwd_bwd", step=step, metrics={"avg_loss": loss})


def step(second, number):
    return row(second, kind="training", op="step", step=number, metrics={})


def lines(rows):
    return "".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows).encode()


def append(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(lines(rows))


def journal(rig):
    (job,) = rig.jobs.values()
    return job.journal


def points(rig):
    return [(point.step, point.loss) for point in journal(rig).training]


def test_the_gpu_sample_gives_its_expected_values(rig):
    want = expected("cortex")["metrics/gpu.jsonl"]["expect"]
    rig.now = time.time()
    rig.read(FOLDER / "metrics/gpu.jsonl")

    (usage,) = journal(rig).usage
    assert usage.accelerator_ratio == want["gpu_util_pct"] / 100
    assert usage.cpu_ratio == want["cpu_util_pct"] / 100
    total = usage.accelerator_memory_bytes / usage.accelerator_memory_ratio
    assert total == pytest.approx(want["gpu_memory_total_bytes"])
    assert (usage.power_watts, usage.memory_ratio, rig.rejections) == (512.5, 0.25, [])


def test_the_training_sample_gives_its_expected_values(rig):
    want = expected("cortex")["metrics/training.jsonl"]["expect"]
    rig.now = time.time()
    rig.read(FOLDER / "metrics/training.jsonl")

    assert points(rig) == [(None, 2.5), (1, 2.5), (want["last_step"], want["last_avg_loss"])]


def test_usage_is_of_the_latest_sample_of_each_gpu_that_still_reports(rig, tmp_path):
    rows = [gpu(0, 9), gpu(590, 0, 1), gpu(600, 0, 80), gpu(595, 0, 2), gpu(540, 1, 40)]
    append(tmp_path / SUB_JOB / "gpu.jsonl", *rows)
    rig.read(tmp_path)

    about = pytest.approx
    want = Usage("j", SUB_JOB, about(START + 600, abs=1e-3), about(0.6), 0.25, 20, 200)
    assert journal(rig).usage == (want,)


def test_null_is_not_zero(rig, tmp_path):
    append(tmp_path / SUB_JOB / "gpu.jsonl", gpu(0, 0, 80), gpu(0, 1, None, power_watts=None))
    rig.read(tmp_path)

    (usage,) = journal(rig).usage
    assert (usage.accelerator_ratio, usage.power_watts, usage.cpu_ratio) == (0.8, None, None)


def test_a_gpu_that_arrives_later_with_the_same_time_counts(rig, tmp_path):
    for arrived in (gpu(0, 0, 100), gpu(0, 1, 0)):
        append(tmp_path / SUB_JOB / "gpu.jsonl", arrived)
        rig.read(tmp_path)

    assert journal(rig).usage[0].accelerator_ratio == 0.5


def test_the_number_of_devices_is_bounded():
    parser = GPU_LOG.resume(None, CONTEXT)
    rejections = parser.feed(lines(gpu(0, index) for index in range(MAX_DEVICES + 1)))

    assert [(fault.reason, fault.line) for fault in rejections] == [("too_large", MAX_DEVICES)]


def test_a_step_takes_the_loss_of_the_call_before_it_across_reads(rig, tmp_path):
    for arrived in (call(0, 3.0), step(1, 1), call(2, 2.0, step=2), step(3, 2)):
        append(tmp_path / SUB_JOB / "training.jsonl", arrived)
        rig.read(tmp_path)

    assert points(rig)[1::2] == [(1, 3.0), (2, 2.0)]


@pytest.mark.parametrize("loss", [math.nan, math.inf, "NaN", "-Infinity"])
def test_a_loss_that_is_not_finite_is_kept(rig, tmp_path, loss):
    append(tmp_path / SUB_JOB / "training.jsonl", call(0, 1.0), call(1, loss), step(2, 1))
    rig.read(tmp_path)

    assert repr(points(rig)[-1]) == repr((1, float(loss)))


def test_one_sub_jobs_sound_loss_does_not_hide_that_anothers_diverged(rig, tmp_path):
    path, other = tmp_path / SUB_JOB / "training.jsonl", {"sub_job_id": "j:training:1"}
    append(path.with_name("execution.jsonl"), OPERATION)
    append(path, call(0, 1.0), call(1, "NaN"), call(2, 0.5) | other, call(3, "NaN"))
    append(path, call(4, 0.4) | other)
    rig.read(tmp_path)

    assert journal(rig).diverged_at() == START + 1
    assert "loss_not_finite" in [each.name for each in rig.jobs["j"].conditions]

    append(path, call(5, 0.9))
    rig.read(tmp_path)

    assert journal(rig).diverged_at() is None
    assert "loss_not_finite" not in [each.name for each in rig.jobs["j"].conditions]


def test_a_drain_is_bounded_and_keeps_the_first_and_the_latest():
    parser = TRAINING_LOG.resume(None, CONTEXT)
    for base in range(0, 5000, 1000):
        parser.feed(lines(step(number, number) for number in range(base, base + 1000)))
    drained = parser.drain(caught_up=True)

    assert len(drained) <= 201
    assert (drained[0].step, drained[-1].step) == (0, 4999)


def test_reading_again_in_other_pieces_changes_nothing(rig, tmp_path):
    for folder, size in (("pieces", 170), ("whole", 1000)):
        before = rig.jobs and journal(rig)
        for base in range(0, 1000, size):
            seconds = range(base, min(base + size, 1000))
            rows = [r for s in seconds for r in (call(s, 1 / (s + 1)), step(s + 0.5, s))]
            append(tmp_path / folder / SUB_JOB / "training.jsonl", *rows)
            append(tmp_path / folder / SUB_JOB / "gpu.jsonl", *(gpu(s, s % 3) for s in seconds))
            rig.read(tmp_path / folder)

    assert journal(rig) == before


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("gpu.jsonl", gpu(0, 0), gpu(1, 0, 101)),
        ("gpu.jsonl", gpu(0, 0), gpu(1, None)),
        ("gpu.jsonl", gpu(0, 0), gpu(1, 0, kind="disk")),
        ("training.jsonl", step(0, 1), step(1, 2) | {"kind": "other"}),
        ("training.jsonl", step(0, 1), call(1, "high")),
        ("training.jsonl", step(0, 1), step(1, 2) | {"sample_ts": "soon"}),
    ],
)
def test_bad_rows_are_rejected_with_their_line(rig, tmp_path, name, good, bad):
    append(tmp_path / SUB_JOB / name, good, "", "{oops", bad)
    rig.read(tmp_path)

    assert [(f.line, f.reason) for f in rig.rejections] == [(3, "malformed"), (4, "invalid")]
    assert list(rig.jobs) == ["j"]


def test_a_file_is_read_once_an_execution_log_lies_beside_it(rig, tmp_path):
    append(tmp_path / "training.jsonl", step(0, 7))
    rig.read(tmp_path)
    assert not rig.jobs

    (tmp_path / "execution.jsonl").touch()
    rig.read(tmp_path)
    assert points(rig) == [(7, None)]


@pytest.mark.parametrize("folder", ["datasets", SUB_JOB])
def test_a_dataset_is_left_alone(rig, tmp_path, folder):
    append(tmp_path / folder / "training.jsonl", {"prompt": "hello"}, "not JSON")

    assert (rig.read(tmp_path), rig.rejections, dict(rig.jobs)) == ({}, [], {})


def test_a_dataset_that_the_user_names_is_refused_whole(rig, tmp_path):
    append(tmp_path / "training.jsonl", {"prompt": "hello"}, {"prompt": "again"})

    (problem,) = rig.read(tmp_path / "training.jsonl").values()
    assert "not a format that traintrace reads" in problem


def test_each_format_recognises_only_its_own_samples():
    samples = [path for path in FOLDER.rglob("*") if path.is_file()]
    for format_ in (GPU_LOG, TRAINING_LOG):
        claimed = [path.name for path in samples if format_.recognises(path.read_bytes())]
        assert claimed == [format_.name]


def test_an_unversioned_cursor_dated_in_the_future_does_not_hide_later_rows():
    years = 10**8
    misled = GPU_LOG.resume(None, dataclasses.replace(CONTEXT, read_at=START + years))
    misled.feed(lines([gpu(years, 0, 100)]))

    parser = GPU_LOG.resume(msgpack.encode(restore(misled.save(), dict)), CONTEXT)
    parser.feed(lines([gpu(0, 0, 50)]))

    usage, idleness = parser.drain(caught_up=True)
    assert idleness.at == usage.at
    assert [(usage.at, usage.accelerator_ratio)] == [(START, 0.5)]

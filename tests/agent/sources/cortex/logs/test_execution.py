import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.model.values import iso
from agent.sources.cortex.logs.records import Record, read_carefully, read_records
from tests.support.rig import read_sample
from tests.support.samples import SAMPLES, epoch, expected

FOLDER = SAMPLES / "cortex"
LOGS = {k: v["expect"] for k, v in expected("cortex").items() if k.startswith("execution/")}
OPERATION = {
    "ts": "2026-11-03T09:05:01+00:00",
    "event": "job_metrics",
    "job_id": "j:training:0",
    "op": "step",
    "duration_s": 0.5,
    "error": None,
}


def read_lines(tmp_path, *records):
    (tmp_path / "execution.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return read_sample("cortex", tmp_path)


def without(*keys):
    return {key: value for key, value in OPERATION.items() if key not in keys}


@pytest.mark.parametrize("name", LOGS)
def test_samples_give_their_expected_values(name):
    want, rig = LOGS[name], read_sample("cortex", FOLDER / name)

    (job,) = rig.jobs.values()
    ((sub_job_id, sub_job),) = job.sub_jobs.items()
    assert {
        op: {"count": t.durations.count, "errors": t.errors, "duration_s": t.durations.sum}
        for op, t in sub_job.operations.items()
    } == want["operations"]
    assert len(rig.rejections) == want.get("unusable_lines", 0)
    if "job_id" in want:
        assert (job.job_id, sub_job_id) == (want["job_id"], want["sub_job_id"])
    for size in want.keys() & {"request_bytes", "response_bytes"}:
        assert sum(getattr(t, size) or 0 for t in sub_job.operations.values()) == want[size]
    spans = sorted((s for s in rig.spans() if s.name in want["operations"]), key=lambda s: s.start)
    if first := want.get("first_span"):
        assert (spans[0].start, spans[0].end) == (epoch(first["start"]), epoch(first["end"]))
    elif "first_span" in want:
        assert spans == []
    if "error_type" in want:
        assert spans[0].error.startswith(want["error_type"])


def test_a_torn_last_line_is_held_back_until_it_is_whole(tmp_path):
    torn = (FOLDER / "execution/torn.jsonl").read_bytes()
    assert len(torn.rpartition(b"\n")[2]) == LOGS["execution/torn.jsonl"]["held_back_bytes"]
    (tmp_path / "execution.jsonl").write_bytes(torn)
    rig = read_sample("cortex", tmp_path)
    assert [fault.line for fault in rig.rejections] == [3, 4]

    with (tmp_path / "execution.jsonl").open("ab") as log:
        log.write(b'msg": "job_metrics", "op": "generate", "duration_s": 2}\n')
    rig.read(tmp_path)

    assert rig.counters.operation_durations["generate"].count == 1
    assert len(rig.rejections) == 2


def test_a_record_with_no_id_belongs_to_the_sub_job_that_names_its_folder(tmp_path):
    folder = tmp_path / "abc:sampling:1"
    folder.mkdir()

    rig = read_lines(folder, without("job_id"))

    assert rig.jobs["abc"].sub_jobs["abc:sampling:1"].facts.type == "sampling"


@pytest.mark.parametrize(
    "record",
    [
        without("event") | {"msg": "job_metrics"},
        without("event") | {"message": "job_metrics"},
        without("error"),
        without("ts") | {"timestamp": "2026-11-03T17:05:01+08:00"},
        without("ts") | {"asctime": "2026-11-03 09:05:01,000"},
        without("ts") | {"time": 1793696701},
        without("ts") | {"op_start": "2026-11-03T09:05:00.500000Z"},
        OPERATION | {"duration_s": "0.5", "loss": float("nan")},
        OPERATION | {"level": "ERROR", "err": "only `error` tells"},
    ],
)
def test_every_spelling_of_an_operation_gives_the_same_span(record, tmp_path):
    (span,) = read_lines(tmp_path, record).spans("step")

    assert (span.start, span.end) == (epoch(OPERATION["ts"]) - 0.5, epoch(OPERATION["ts"]))
    assert span.error is None


def test_a_line_with_an_op_is_not_always_an_operation(tmp_path):
    drain = OPERATION | {"event": "drain-metrics", "op": "drain-metrics"}

    assert read_lines(tmp_path, drain, OPERATION).counters.operation_durations.keys() == {"step"}


@pytest.mark.parametrize("duration", [None, -1, "soon", float("inf"), True])
def test_an_operation_without_a_usable_duration_is_rejected(duration, tmp_path):
    rig = read_lines(tmp_path, OPERATION, OPERATION | {"duration_s": duration})

    assert [(fault.line, fault.reason) for fault in rig.rejections] == [(2, "invalid")]
    assert rig.counters.operation_durations["step"].count == 1


@pytest.mark.parametrize(
    ("name", "state"), [("training.jsonl", "ended"), ("failed_start.jsonl", "failed")]
)
def test_the_last_operation_tells_how_the_job_ended(name, state):
    (job,) = read_sample("cortex", FOLDER / "execution" / name).jobs.values()

    assert (job.state, job.ended_at) == (state, job.last_progress_at)


def test_operation_names_past_the_limit_are_counted_as_other(tmp_path):
    rig = read_lines(tmp_path, *(OPERATION | {"op": f"op-{n}"} for n in range(100)))

    assert rig.jobs["j"].sub_jobs["j:training:0"].operations["other"].durations.count == 36


USUAL = OPERATION | {"msg": "job_metrics"}
odd_values = st.sampled_from([None, "", " ", "7", 7, -1, 0.25, True, [], {}, "job_metrics", 2**70])
field_names = st.sampled_from([*OPERATION, "msg", "message", "op_start", "request_bytes", "err"])
records = st.builds(
    lambda dropped, changed: json.dumps(
        {k: v for k, v in USUAL.items() if k not in dropped} | changed
    ).encode(),
    st.sets(field_names, max_size=2),
    st.dictionaries(field_names, odd_values, max_size=2),
)
lines = st.one_of(
    records,
    records.map(lambda line: line + b"\r"),
    st.tuples(records, st.integers(0, 120)).map(lambda pair: pair[0][: pair[1]]),
    st.tuples(records, records).map(b" ".join),
    st.tuples(records, records).map(b",".join),
    st.tuples(records, st.integers(0, 120)).map(lambda pair: pair[0][pair[1] :]),
    st.sampled_from([b"", b"[1]", b"null", b"\xff", b"{", b"}"]),
)
PLAIN = json.dumps(USUAL).encode()
usual_lines = st.sampled_from(
    [
        PLAIN,
        b'{"ts": 1.5, "msg": "loaded \\u00e9", "op": "load"}',
        b"2026-11-03 09:05:01 INFO loaded",
        b"[rank0]: job_metrics",
        b" \t",
        b"\x0c",
        b"\x1b[31mred text",
        b" " + PLAIN,
        PLAIN.replace(b"job_metrics", b"JOB_metrics"),
        b'{"message": " Job\\u005Fmetrics"}',
        PLAIN.replace(b"job_metrics", b"job\\u005Fmetrics"),
    ]
)


@given(st.lists(lines, min_size=1, max_size=8) | st.lists(usual_lines, min_size=1, max_size=5))
def test_the_fast_path_agrees_with_the_careful_one(lines):
    def meaning(record):
        figures = (record.duration_s, record.request_bytes, record.response_bytes)
        return record.job_id, record.op, record.error or None, record.ts, record.op_start, figures

    careful = [read_carefully(line) for line in lines]

    operations, rejections, _ = read_records(b"\n".join(lines) + b"\n")

    assert [*map(meaning, operations)] == [meaning(r) for r in careful if isinstance(r, Record)]
    assert [fault.line for fault in rejections] == [
        index for index, result in enumerate(careful) if isinstance(result, tuple)
    ]


def test_the_slowest_operations_get_spans_however_the_log_arrives(tmp_path):
    durations = [(n * 7919 % 9000 + 1) / 1000 for n in range(9000)]
    rig = read_lines(tmp_path)
    for start in range(0, 9000, 1500):
        with (tmp_path / "execution.jsonl").open("a") as log:
            for duration in durations[start : start + 1500]:
                print(
                    json.dumps(OPERATION | {"duration_s": duration, "ts": iso(rig.now)}), file=log
                )
        rig.read(tmp_path)
    rig.wait(2 * 86400)
    rig.read(tmp_path)

    sent = {round(span.end - span.start, 3) for span in rig.spans("step")}
    assert len(sent) == 2000
    assert sent >= set(sorted(durations)[-1500:])

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import time

import pytest

from agent import engine
from tests.support import client_logs as logs
from tests.support.golden import assert_matches_committed
from tests.support.job_output import trainer
from tests.support.otlp_receiver import Answer
from tests.support.records import ledger_in
from tests.support.samples import SAMPLES, traintrace
from traintrace.config import Flags, load_config
from traintrace.demo.cortex import ExecutionLog
from traintrace.scan.command import read_paths

RESTART = SAMPLES / "cerebras/run_meta_2.10_restart.json"
INPUT = [
    RESTART,
    SAMPLES / "cerebras/jobs_list.json",
    SAMPLES / "cortex/execution/training.jsonl",
    SAMPLES / "cortex/execution/failed_start.jsonl",
]


def scan(*arguments, **options):
    result = traintrace("scan", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_golden_scrape():
    text = scan(*INPUT, "--format", "prometheus")

    clock = r"(?m)^(\w+(?:last_success|failure_seen|changed)_timestamp_seconds{.*}) .*"
    steady = re.sub(clock, r"\1 NOW", re.sub(r"(?m)^traintrace_build_info.*\n", "", text))
    assert_matches_committed("tests/golden/scrape.prom", steady)


def test_the_golden_trace():
    document = json.loads(scan(*INPUT, "--format", "otlp-json"))

    spans = [s for r in document["resourceSpans"] for c in r["scopeSpans"] for s in c["spans"]]
    ids = {span["spanId"] for span in spans}
    assert len(ids) == len(spans)
    assert all(s["parentSpanId"] in ids for s in spans if s["name"] != "training run")
    for resource in document["resourceSpans"]:
        resource["scopeSpans"][0]["spans"].sort(key=lambda s: (s["startTimeUnixNano"], s["spanId"]))
    assert_matches_committed("tests/golden/trace.json", json.dumps(document, indent=1) + "\n")


def test_the_golden_table():
    assert_matches_committed("tests/golden/table.txt", scan(*INPUT))


def test_the_order_of_the_paths_makes_no_difference():
    assert scan(*INPUT, "--format", "json") == scan(*reversed(INPUT), "--format", "json")


def test_standard_input_is_read_by_its_content():
    piped = scan("-", "--format", "json", input=RESTART.read_text())

    assert piped == scan(RESTART, "--format", "json")


def test_bad_records_are_reported_with_file_and_line_and_the_rest_is_read():
    torn = SAMPLES / "cortex/execution/torn.jsonl"

    result = traintrace("scan", torn, "--format", "json")

    document = json.loads(result.stdout)
    assert (result.returncode, document["rejected_records"], len(document["jobs"])) == (0, 2, 1)
    assert f"{torn}:4: the line is not a JSON object" in result.stderr
    assert f"{torn}:6: 90 bytes left unread" in result.stderr


@pytest.mark.parametrize(
    ("path", "code", "cause"),
    [
        ("cerebras/run_meta_torn.json", 1, "cut off"),
        ("cerebras/run_meta_empty.json", 1, "empty"),
        ("cerebras/error_unknown_flag.txt", 1, "not a format that traintrace reads"),
        ("cortex/cli", 1, "found none of run_meta.json"),
        ("absent", 2, "No such file or directory"),
    ],
)
def test_input_that_gives_nothing_is_an_error_that_names_the_cause(path, code, cause):
    result = traintrace("scan", SAMPLES / path)

    assert (result.returncode, result.stdout) == (code, "")
    assert cause in result.stderr


def test_spans_are_sent_when_an_endpoint_is_given(receiver):
    scan(RESTART, "--otlp-endpoint", receiver.url)

    assert receiver.wait_for_span("training run")
    assert {span.name for span in receiver.spans_of("wsjob-e1xxxxxxxxxxxxxxxxxxxx")} >= {
        "submitted",
        "pending",
        "running",
        "execute",
    }


@pytest.mark.parametrize(
    ("statuses", "exit_code"), [([503, 413, 429], 0), ([503] * 4, 1), ([401], 1)]
)
def test_sending_retries_an_outage_four_times_and_a_refusal_never(receiver, statuses, exit_code):
    answers = [Answer(status) for status in statuses]
    receiver.answer = lambda _: answers.pop(0) if answers else Answer()

    result = traintrace("scan", RESTART, "--otlp-endpoint", receiver.url)

    assert (result.returncode, answers) == (exit_code, [])
    assert bool(receiver.spans) == (exit_code == 0)
    assert f"sent {len(receiver.spans)} " in result.stderr


def test_long_input_shows_a_progress_bar_on_a_terminal(downloads):
    ExecutionLog(downloads).append_many(100_000)
    terminal, device = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "traintrace", "scan", downloads],
        stdout=subprocess.DEVNULL,
        stderr=device,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(device)
    shown = b""
    with contextlib.suppress(OSError):  # how a terminal reports its end
        while block := os.read(terminal, 4096):
            shown += block

    assert process.wait() == 0
    assert b"Reading" in shown


def test_reading_for_the_ledger_alone_gives_the_same_rows(tmp_path):
    silent = [*logs.started("execute", "wsjob-silent"), *logs.steps(5, 60)]
    logs.write(tmp_path / "run.log", silent)
    paths = [*map(str, INPUT), str(tmp_path)]
    config = load_config(None, Flags(watch=paths))

    def rows(**options):
        with read_paths(paths, config, **options).engine.reading(time.time()) as reader:
            return ledger_in(reader.db)

    whole = rows(close_open_jobs=True)
    assert any(row.state for row in whole)
    assert rows(ledger_only=True) == whole


def test_many_saved_outputs_take_few_steps_since_each_step_copies_the_jobs(tmp_path, monkeypatch):
    paths = [tmp_path / f"slurm-{number}.out" for number in range(1, 101)]
    for number, path in enumerate(paths, 1):
        path.write_text(trainer(number, number + 10))
    config = load_config(None, Flags(watch=[str(paths[0])]), locate_credentials=False)
    steps, advance = [], engine.advance
    monkeypatch.setattr(engine, "advance", lambda *a, **k: steps.append(1) or advance(*a, **k))

    read = read_paths(list(map(str, paths)), config)

    jobs = read.engine.snapshot.sources["slurm"].jobs
    assert [jobs[str(n)].journal.training[-1].step for n in range(1, 101)] == [*range(11, 111)]
    assert not read.problems
    assert len(steps) < 25

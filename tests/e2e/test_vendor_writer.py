"""run_meta.json as Cerebras' own client writes it, while the daemon reads it."""

import json
import subprocess
from datetime import datetime

import pytest

from tests.support import REPOSITORY
from tests.support.daemon import INTERVAL
from tests.support.processes import isolated_environment
from tests.support.vendor import cerebras_appliance_python

WRITER = REPOSITORY / "tests" / "support" / "vendor_run_meta_writer.py"


@pytest.fixture
def run_meta(tmp_path):
    path = tmp_path / "model" / "cerebras_logs" / "run_meta.json"
    path.parent.mkdir(parents=True)
    return path


@pytest.fixture
def vendor_client(run_meta):
    """A function that has the vendor's client take one step, and returns once it is written."""
    with subprocess.Popen(
        [cerebras_appliance_python(), "-I", WRITER, run_meta],
        cwd=run_meta.parent,
        env=isolated_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as writer:

        def step(*words):
            print(json.dumps(words), file=writer.stdin, flush=True)
            assert writer.stdout.readline() == "done\n"

        yield step


def test_a_run_is_followed_as_the_client_writes_it(daemon, vendor_client, run_meta):
    daemon.start_with_flags("--watch", run_meta.parents[1], "--interval", INTERVAL)

    vendor_client("submit", "wsjob-compile", "COMPILE", "wflow-one")
    daemon.wait_for_state("wsjob-compile", "unknown")
    vendor_client("schedule", "wsjob-compile")
    vendor_client("compiled", "wsjob-compile")
    vendor_client("end", "wsjob-compile")
    daemon.wait_for_state("wsjob-compile", "succeeded")
    vendor_client("submit", "wsjob-execute", "EXECUTE", "wflow-one")
    vendor_client("schedule", "wsjob-execute")
    vendor_client("end", "wsjob-execute")

    scrape = daemon.wait_for_state("wsjob-execute", "ended")
    link = scrape.labels("training_job_compile_info", job_id="wsjob-execute")
    assert link["compile_job_id"] == "wsjob-compile"
    assert scrape.labels("training_job_run_info", job_id="wsjob-execute")["run_id"] == "wflow-one"
    (record,) = json.loads(run_meta.read_text())["execute_jobs"]
    for event, key in [("submitted", "start_time"), ("ended", "end_time")]:
        exported = scrape.value(f"training_job_{event}_timestamp_seconds", job_id="wsjob-execute")
        assert exported == datetime.fromisoformat(record[key]).timestamp()


def test_rewrites_at_full_speed_lose_no_job_and_reject_no_record(daemon, vendor_client, run_meta):
    daemon.start_with_flags("--watch", run_meta.parents[1], "--interval", "20ms")
    job_ids = [f"wsjob-{number}" for number in range(150)]

    for job_id in job_ids:
        vendor_client("submit", job_id, "EXECUTE", f"wflow-{job_id}")
        vendor_client("schedule", job_id)
        vendor_client("end", job_id)

    finished = "training_jobs_finished_total"
    daemon.wait_for(lambda scrape: scrape.total(finished) >= len(job_ids), "every job to count")
    scrape = daemon.wait_for_fresh_poll("cerebras")
    assert scrape.total(finished) == len(job_ids)
    assert {scrape.state(job_id) for job_id in job_ids} == {"ended"}
    assert scrape.total("traintrace_records_rejected_total") == 0

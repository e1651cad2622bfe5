"""The simulator keeps the platform habits that the end-to-end tests rely on."""

import json
import subprocess
from collections import Counter

from tests.support import REPOSITORY
from tests.support.stories import running_job
from traintrace.demo.cerebras import CerebrasCluster
from traintrace.demo.cortex import ExecutionLog

SAMPLES = REPOSITORY / "tests" / "samples"


def csctl(cluster, command):
    argv = [*cluster.csctl_argv, *command.split()]
    return subprocess.run(argv, capture_output=True, text=True, check=False)


def listed_ids(cluster, flags):
    items = json.loads(csctl(cluster, f"get jobs {flags}").stdout)["items"]
    return items and [item["meta"]["name"] for item in items]


def test_finished_jobs_are_listed_only_on_request(cluster):
    first, second = running_job(cluster), running_job(cluster)
    cluster.finish(first)
    cluster.finish(second, "failed")

    assert listed_ids(cluster, "--output json") is None
    assert listed_ids(cluster, "-a -ojson --max-jobs 0") == [first.id, second.id]
    assert listed_ids(cluster, "--all-states --output=json --max-jobs 1") == [first.id]
    found = json.loads(csctl(cluster, f"get job {second.id} -o json").stdout)
    assert found["status"]["phase"] == "FAILED"
    assert cluster.csctl_calls()[0] == ["get", "jobs", "--output", "json"]


def test_an_old_csctl_refuses_max_jobs_as_the_real_one_does(tmp_path):
    result = csctl(CerebrasCluster(tmp_path, release=(2, 4)), "get jobs -o json --max-jobs 0")

    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (SAMPLES / "cerebras" / "error_unknown_flag.txt").read_text()


def test_an_undecodable_reply_exits_zero_with_no_output(cluster):
    cluster.begin_outage("empty_output")
    result = csctl(cluster, "get jobs -o json")

    assert (result.returncode, result.stdout) == (0, "")


def test_run_meta_is_rewritten_in_place_with_the_keys_of_the_sample(cluster):
    job = running_job(cluster, kind="compile")
    inode = job.run.run_meta.stat().st_ino
    cluster.finish(job)

    sample = json.loads((SAMPLES / "cerebras" / "run_meta_2.10_restart.json").read_text())
    (record,) = json.loads(job.run.run_meta.read_text())["compile_jobs"]
    assert list(record) == list(sample["compile_jobs"][0])
    assert job.run.run_meta.stat().st_ino == inode


def test_each_download_extends_the_last_with_records_shaped_like_the_sample(downloads):
    log = ExecutionLog(downloads)
    log.append_many(10)
    first_copy, inode = log.path.read_bytes(), log.path.stat().st_ino

    log.stage("step", error='RuntimeError: "quoted"')
    log.download_in_place()
    assert log.path.stat().st_ino == inode
    log.stage("save-checkpoint")
    log.download_by_rename()
    assert log.path.stat().st_ino != inode

    assert log.path.read_bytes().startswith(first_copy)
    records = [json.loads(line) for line in log.path.read_text().splitlines()]
    assert Counter(record["op"] for record in records) == log.counts
    sample = (SAMPLES / "cortex" / "execution" / "training.jsonl").read_text().splitlines()[1]
    assert list(records[0]) == list(json.loads(sample))

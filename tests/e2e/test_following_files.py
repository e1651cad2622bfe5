"""Job files alone, with no poller behind them."""

import json
import math

import pytest

from tests.support.daemon import INTERVAL, cerebras_source, cortex_source
from tests.support.stories import running_job, stuck_job
from traintrace.demo.cortex import REQUEST_BYTES, ExecutionLog


def wait_for_counts(daemon, log):
    return daemon.wait_for(
        lambda scrape: scrape.operation_counts(log.sub_job_id) == log.counts, str(log.counts)
    )


def test_one_watch_flag_finds_both_kinds_of_file_when_they_appear_later(daemon, cluster):
    daemon.start_with_flags("--watch", cluster.runs_directory, "--interval", INTERVAL)
    assert daemon.wait_for_fresh_poll("cerebras").select("training_job_info") == []

    job = running_job(cluster, kind="compile")
    cluster.finish(job)
    log = ExecutionLog(cluster.runs_directory / "new" / "folder")
    log.append("fwd-bwd")

    daemon.wait_for_state(job.id, "succeeded")
    scrape = wait_for_counts(daemon, log)
    assert scrape.labels("training_job_info", job_id=job.id)["source"] == "cerebras"
    assert scrape.labels("training_job_info", job_id=log.job_id)["source"] == "cortex"


def test_a_watched_folder_may_be_created_after_the_start(daemon, tmp_path):
    daemon.start(cortex_source(tmp_path / "not-yet"))

    log = ExecutionLog(tmp_path / "not-yet")
    log.append("step")

    assert wait_for_counts(daemon, log).operation_counts(log.sub_job_id) == {"step": 1}


def test_files_link_a_run_but_do_not_know_how_its_execute_job_ended(daemon, cluster):
    daemon.start(cerebras_source(cluster, csctl=False))
    run = cluster.new_run("llama")
    compile_job = running_job(cluster, run, "compile")
    cluster.finish(compile_job)
    execute_job = cluster.submit(run, "execute")
    cluster.start(execute_job)
    daemon.wait_for_state(execute_job.id, "unknown")

    cluster.finish(execute_job, "failed")

    scrape = daemon.wait_for_state(execute_job.id, "ended")
    assert scrape.state(compile_job.id) == "succeeded"
    link = scrape.labels("training_job_compile_info", job_id=execute_job.id)
    assert (link["compile_job_id"], link["method"]) == (compile_job.id, "workflow")
    runs = scrape.select("training_job_run_info", run_id=run.workflow_id)
    assert {sample.labels["job_id"] for sample in runs} == {compile_job.id, execute_job.id}


def test_an_open_record_alone_is_never_stuck(daemon, cluster):
    job = stuck_job(cluster)
    daemon.start(cerebras_source(cluster, csctl=False))

    scrape = daemon.wait_for_state(job.id, "unknown")

    deadlines = scrape.select("training_job_stuck_at_timestamp_seconds", job_id=job.id)
    assert [sample for sample in deadlines if sample.value != math.inf] == []


@pytest.mark.parametrize("kept_bytes", [0, 120])
def test_a_run_meta_caught_mid_rewrite_changes_nothing(daemon, cluster, kept_bytes):
    job = running_job(cluster)
    daemon.start(cerebras_source(cluster, csctl=False))
    before = daemon.wait_for_state(job.id, "unknown").job_samples(job.id)

    job.run.run_meta.write_bytes(job.run.run_meta.read_bytes()[:kept_bytes])
    assert daemon.wait_for_fresh_poll("cerebras").job_samples(job.id) == before

    cluster.finish(job)
    daemon.wait_for_state(job.id, "ended")


def test_operations_reach_the_metrics_with_their_times_sizes_and_errors(daemon, downloads):
    daemon.start(cortex_source(downloads))
    log = ExecutionLog(downloads)
    log.append("fwd-bwd", 0.5)
    log.append("fwd-bwd", 0.25, error="RuntimeError: shape mismatch")
    log.append("step", 2.0)

    scrape = wait_for_counts(daemon, log)

    fwd_bwd = {"job_id": log.job_id, "operation": "fwd-bwd"}
    assert scrape.value("training_job_operation_duration_seconds_sum", **fwd_bwd) == 0.75
    assert scrape.value("training_job_operation_errors_total", **fwd_bwd) == 1
    request_bytes = scrape.value("training_job_operation_request_bytes_total", **fwd_bwd)
    assert request_bytes == 2 * REQUEST_BYTES
    assert scrape.value("training_operation_duration_seconds_sum", operation="step") == 2.0


@pytest.mark.parametrize(
    "download", [ExecutionLog.download_in_place, ExecutionLog.download_by_rename]
)
def test_downloading_a_log_again_counts_only_its_new_records(daemon, downloads, download):
    daemon.start(cortex_source(downloads))
    log = ExecutionLog(downloads)
    log.append_many(1000)
    wait_for_counts(daemon, log)

    for _ in range(3):
        log.stage("save-checkpoint")
        download(log)
        wait_for_counts(daemon, log)

    scrape = daemon.wait_for_fresh_poll("cortex")
    assert scrape.operation_counts(log.sub_job_id) == log.counts
    assert scrape.total("training_operation_duration_seconds_count") == log.counts.total()


def test_counts_hold_while_a_download_is_half_written(daemon, downloads):
    log = ExecutionLog(downloads)
    log.append_many(100)
    daemon.start(cortex_source(downloads))
    wait_for_counts(daemon, log)
    whole = log.path.read_bytes()

    log.path.write_bytes(whole[: len(whole) // 2 + 7])
    assert daemon.wait_for_fresh_poll("cortex").operation_counts(log.sub_job_id) == log.counts

    log.path.write_bytes(whole)
    log.append("step")
    assert wait_for_counts(daemon, log).total("traintrace_records_rejected_total") == 0


def test_a_bad_record_is_counted_and_logged_and_the_rest_is_read(daemon, downloads):
    daemon.start(cortex_source(downloads))
    log = ExecutionLog(downloads)
    log.append("fwd-bwd")
    bad_record = {"event": "job_metrics", "op": "step", "duration_s": "slow"}
    with log.path.open("a") as file:
        print(json.dumps(bad_record), file=file)
    log.append("step")

    wait_for_counts(daemon, log)

    assert daemon.wait_for_fresh_poll("cortex").total("traintrace_records_rejected_total") == 1
    assert f"{log.path}:2" in daemon.log()

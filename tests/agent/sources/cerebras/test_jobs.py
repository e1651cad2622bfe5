import json

import pytest

from tests.support.rig import read_sample
from tests.support.samples import SAMPLES, epoch, expected

FOLDER = SAMPLES / "cerebras"
JOB_SAMPLES = {
    name: entry["expect"]["jobs"]
    for name, entry in expected("cerebras").items()
    if entry["kind"] in ("job_object", "job_list") and name.endswith(".json")
}


@pytest.mark.parametrize("name", JOB_SAMPLES)
def test_job_objects_give_their_expected_values(name):
    rig = read_sample("cerebras", FOLDER / name)

    assert rig.problems == {}
    assert rig.jobs.keys() == {want["id"] for want in JOB_SAMPLES[name]}
    for want in JOB_SAMPLES[name]:
        job = rig.jobs[want["id"]]
        facts, reached = job.facts, want["condition_times"]
        assert (facts.kind, facts.platform_state) == (want["type"], want["phase"])
        assert (facts.namespace, facts.workflow_id) == (want["namespace"], want["workflow_id"])
        assert (facts.user, facts.details["uid"]) == (want["user"], str(want["uid"]))
        assert f"({want['priority_value']})" in facts.details.get("priority", "(None)")
        assert (facts.labels, list(facts.systems or ())) == (want["labels"], want["systems"])
        assert job.submitted_at == epoch(want["create_time"])
        assert job.started_at == epoch(want["execution_time"])
        assert job.ended_at == epoch(want["completion_time"])
        assert [phase.start for phase in job.phases] == [
            epoch(reached[name]) for name in ("Created", "Scheduled", "Running") if name in reached
        ]
        assert ([facts.failure.exit_code] if facts.failure else []) == want["exit_codes"]


def test_the_cluster_beats_the_clients_file_field_by_field():
    rig = read_sample("cerebras", FOLDER / "run_meta_2.10_restart.json", FOLDER / "jobs_list.json")

    failed = rig.jobs["wsjob-e1xxxxxxxxxxxxxxxxxxxx"]
    assert failed.state == "failed"
    assert failed.closed_seconds() == {"pending": 17, "preparing": 80, "running": 1100}
    assert failed.facts.details["client_version"] == "2.10.0"
    queued = rig.jobs["wsjob-e2xxxxxxxxxxxxxxxxxxxx"]
    assert queued.stuck_at == epoch("2026-03-04T10:26:39Z") + 1800


@pytest.mark.parametrize(
    ("phase", "state"),
    [
        ("CREATED", "pending"),
        ("queued", "pending"),
        ("SCHEDULED", "preparing"),
        ("INITIALIZING", "preparing"),
        ("FAILING", "stopping"),
        ("SUCCEDED", "succeeded"),
        ("CANCELLED", "cancelled"),
        ("HIBERNATING", "unknown"),
    ],
)
def test_phases_map_to_states_and_a_new_word_is_counted(phase, state, tmp_path):
    path = tmp_path / "job.json"
    path.write_text(json.dumps({"meta": {"name": "ml/wsjob-a"}, "status": {"phase": phase}}))

    rig = read_sample("cerebras", path)

    assert (rig.jobs["wsjob-a"].state, rig.jobs["wsjob-a"].facts.platform_state) == (state, phase)
    assert rig.fleet.rejected == ({"unknown_state": 1} if state == "unknown" else {})


def test_an_unknown_layout_is_an_error_and_not_an_empty_list(tmp_path):
    path = tmp_path / "jobs.json"
    path.write_text('{"items": [{"id": "wsjob-a"}]}')

    assert "meta.name" in read_sample("cerebras", path).problems[str(path)]


def test_a_requeued_job_waits_from_its_latest_queueing(tmp_path):
    times = {"Created": "10:00", "Scheduled": "10:05", "Queueing": "10:09"}
    conditions = [{"type": k, "lastTransitionTime": f"2026-03-04T{v}Z"} for k, v in times.items()]
    job = {"meta": {"name": "wsjob-a"}, "status": {"phase": "QUEUED", "conditions": conditions}}
    (tmp_path / "job.json").write_text(json.dumps(job))

    job = read_sample("cerebras", tmp_path / "job.json").jobs["wsjob-a"]

    assert [phase.name for phase in job.phases] == ["pending", "preparing", "pending"]
    assert job.stuck_at == epoch("2026-03-04T10:39Z")

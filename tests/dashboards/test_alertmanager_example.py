"""The example's routes, as amtool follows them, and its inhibit rules in a real Alertmanager."""

import pytest

from tests.support.alertmanager import EXAMPLE, running_alertmanager
from tests.support.processes import require_program, run_to_success
from tests.support.waiting import wait_for


@pytest.fixture
def amtool():
    return require_program("amtool", package="prometheus-alertmanager")


def test_the_example_is_valid(amtool):
    assert "SUCCESS" in run_to_success(amtool, "check-config", EXAMPLE)


@pytest.mark.parametrize(
    ("labels", "receivers"),
    [
        ("severity=warning user=alice team=vision", "alice"),
        ("severity=warning user=bob team=vision", "team-vision"),
        ("severity=warning user=bob", "platform"),
        ("severity=critical user=alice", "on-call,alice"),
        ("severity=critical", "on-call"),
    ],
)
def test_only_critical_alerts_page_and_owners_hear_of_their_jobs(amtool, labels, receivers):
    test = ["config", "routes", "test", f"--config.file={EXAMPLE}", *labels.split()]
    assert run_to_success(amtool, *test).strip() == receivers


def test_inhibition_mutes_only_what_another_alert_explains(tmp_path):
    def alert(name, source, **labels):
        return {"alertname": name, "source": source, **labels}

    heard = [
        alert("TrainingJobStuckPending", "well", job_id="b"),
        alert("TraintraceSourceStale", "well"),
        alert("TraintraceAgentAbsent", "unwatched"),
        alert("TraintraceSourceStale", "dark", collector="jobs"),
        alert("TrainingJobFailed", "dark", job_id="c"),
        alert("TrainingJobPendingWithIdleCapacity", "well", job_id="a"),
    ]
    muted = [
        alert("TrainingJobStuckPending", "well", job_id="a"),
        alert("TrainingJobOperationErrors", "dark", job_id="c"),
        alert("TrainingQueueStalled", "dark"),
        alert("TrainingNodeUnhealthy", "unwatched"),
    ]
    with running_alertmanager(tmp_path / "alertmanager") as alertmanager:
        alertmanager.post(*heard, *muted)

        wait_for(
            lambda: all(labels in alertmanager.inhibited() for labels in muted),
            "inhibition",
            explain=alertmanager.inhibited,
        )
        assert len(alertmanager.inhibited()) == len(muted)

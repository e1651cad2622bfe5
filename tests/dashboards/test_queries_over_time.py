"""What the demo is too short to show: the committed queries over hours, run by promtool."""

import subprocess

import pytest
import yaml

from tests.support import processes
from tests.support.dashboards import DASHBOARDS, interpolate, panels

HOUR_MS = 3_600_000
MARGIN_MS = 300_000


def expression(uid, title, ref_id, **values):
    (panel,) = (panel for panel in panels(DASHBOARDS[uid]) if panel["title"] == title)
    (target,) = (target for target in panel["targets"] if target["refId"] == ref_id)
    return interpolate(target["expr"], __range="3h", __from=str(HOUR_MS), **values)


def assert_at_four_hours(directory, series, expected):
    """Two agents report `series`, a sample a minute. The range is the last three hours."""
    inputs = [
        {"series": name.replace("{", f'{{job="t",instance="{agent}",source="s",'), "values": values}
        for name, values in series.items()
        for agent in "ab"
    ]
    checks = [
        {
            "expr": query,
            "eval_time": "4h",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in want.items()],
        }
        for query, want in expected.items()
    ]
    file = directory / "test.yml"
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    file.write_text(yaml.safe_dump({"tests": [test]}))
    promtool = processes.require_program("promtool", package="prometheus")
    result = subprocess.run(
        [promtool, "test", "rules", file], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_job_whose_series_have_left_keeps_its_last_state_and_its_time_range(tmp_path):
    series = {
        'training_job_info{job_id="gone"}': "_x70 1x100 stale",
        'training_job_state{job_id="gone",state="pending"}': "_x70 1x9 stale",
        'training_job_state{job_id="gone",state="running"}': "_x80 1x29 stale",
        'training_job_state{job_id="gone",state="failed"}': "_x110 1x60 stale",
        'training_job_submitted_timestamp_seconds{job_id="gone"}': "_x70 4200x100 stale",
        'training_job_changed_timestamp_seconds{job_id="gone"}': "_x110 6600x60 stale",
        # This one fell silent and came back, and nobody knows when it was submitted.
        'training_job_info{job_id="back"}': "1x240",
        'training_job_state{job_id="back",state="unknown"}': "1x199 stale",
        'training_job_state{job_id="back",state="running"}': "_x200 1x40",
        'training_job_changed_timestamp_seconds{job_id="back"}': "60x199 stale",
        'training_job_phase_start_timestamp_seconds{job_id="back"}': "_x200 12000x40",
        'training_job_info{job_id="just"}': "_x238 1x2",
        'training_job_changed_timestamp_seconds{job_id="just"}': "_x238 14280x2",
    }
    gone, back = '{source="s",job_id="gone"}', '{source="s",job_id="back"}'
    just = '{source="s",job_id="just"}'  # five minutes after its end is still in the future

    def column(ref_id):
        return expression("traintrace-overview", "Jobs", ref_id)

    expected = {
        f"group by (job_id, state) ({column('labels_1')})": {
            '{job_id="gone",state="failed"}': 1,
            '{job_id="back",state="running"}': 1,
        },
        column("job_id_from"): {gone: 4_200_000 - MARGIN_MS, back: HOUR_MS, just: HOUR_MS},
        column("job_id_to"): {gone: 6_600_000 + MARGIN_MS, back: 0, just: 0},
    }
    assert_at_four_hours(tmp_path, series, expected)


def test_usage_counts_a_users_first_job_and_nothing_from_before_the_range(tmp_path):
    def seconds(user):
        labels = f'user="{user}",phase="running",accelerator_type="X"'
        return f"training_accelerator_seconds_total{{{labels}}}"

    series = {
        "traintrace_series_hidden{}": "0x240",
        seconds("regular"): "36000x99 43200x140",
        seconds("newcomer"): "_x100 3600x140",
        seconds("idle"): "36000x240",
        seconds("reset"): "36000x99 0x49 10800x90",
    }
    hours = {"regular": 2, "newcomer": 1, "idle": 0, "reset": 3}

    query = expression("traintrace-usage", "Accelerator hours by user", "running")
    expected = {f'{{source="s",accelerator_type="X",user="{u}"}}': h for u, h in hours.items()}
    assert_at_four_hours(tmp_path, series, {f"round({query}, 0.125)": expected})


def condition(job_id, name):
    labels = f'job_id="{job_id}",condition="{name}"'
    return f"training_job_condition_since_timestamp_seconds{{{labels}}}"


def test_a_job_needs_attention_once_for_its_gravest_condition_and_only_while_it_holds(tmp_path):
    series = {
        condition("big", "stuck_pending"): "3600x240",
        condition("big", "unschedulable"): "14100x240",
        condition("dead", "failed"): "14000x240",
        condition("fine", "slowed"): "Inf " * 241,
        condition("hung", "no_progress"): "14340x240",
        'training_job_state{job_id="hung",state="running"}': "1x240",
        condition("started", "stuck_pending"): "3600x200 stale",
    }
    big, dead, hung = (f'source="s",job_id="{name}"' for name in ("big", "dead", "hung"))
    stalled = {f'{{{hung},condition="no_progress"}}': 14340}

    def column(ref_id):
        return expression("traintrace-overview", "Needs attention", ref_id)

    def status(job_id):
        return expression("traintrace-job", "Status", "A", source="s", job_id=job_id)

    expected = {
        column("labels_0"): {
            f'{{{big},condition="unschedulable"}}': 14100,
            f'{{{dead},condition="failed"}}': 14000,
            **stalled,
        },
        column("over_the_limit"): {f"{{{big}}}": 300, f"{{{hung}}}": 60},
        expression("traintrace-queue", "Running jobs", "labels_1"): stalled,
        expression("traintrace-overview", "Need attention", "A"): {"{}": 3},
        status("big"): {
            '{text="UNSCHEDULABLE, over the limit by"}': 300,
            '{text="STUCK PENDING, over the limit by"}': 10800,
        },
        status("fine"): {},
        status("started"): {},
    }
    assert_at_four_hours(tmp_path, series, expected)


@pytest.mark.parametrize(
    ("scraped", "polled", "down", "up"),
    [
        ("0x240", "0+60x240", None, 0),
        ("0x240", "0+60x99 6000x140", None, 8400),
        ("0x240", "_", None, -1),
        ("0x180 stale", "0+60x180 stale", 3600, None),
    ],
    ids=["fresh", "polls fail", "never read", "agent down"],
)
def test_data_age_tells_a_stopped_agent_from_a_failing_poll(tmp_path, scraped, polled, down, up):
    series = {
        "traintrace_series_hidden{}": scraped,
        'traintrace_collector_last_success_timestamp_seconds{collector="jobs"}': polled,
    }
    expected = {
        expression("traintrace-queue", "Data age", ref): {}
        if age is None
        else {'{source="s"}': age}
        for ref, age in (("A", down), ("B", up))
    }
    assert_at_four_hours(tmp_path, series, expected)


@pytest.mark.parametrize(
    ("state", "stalled", "loss", "rate"),
    [
        ("running", False, True, True),
        ("running", True, True, False),
        ("failed", False, False, False),
    ],
)
def test_graphs_stop_when_the_job_does(tmp_path, state, stalled, loss, rate):
    series = {
        f'training_job_state{{job_id="any",state="{state}"}}': "1x240",
        'training_job_loss{job_id="any"}': "2x240",
        'training_job_samples_per_second{job_id="any"}': "50x240",
        condition("any", "no_progress"): "9000x240" if stalled else "_",
    }

    def graph(title):
        return expression("traintrace-job", title, "A", source="s")

    expected = {
        graph("Loss"): {'{part="training"}': 2} if loss else {},
        graph("Samples per second"): {"{}": 50} if rate else {},
    }
    assert_at_four_hours(tmp_path, series, expected)


def test_a_job_that_is_no_longer_reported_or_has_no_times_is_not_taken_for_a_wrong_id(tmp_path):
    series = {
        'training_job_info{job_id="dark"}': "1x180 stale",
        'training_job_info{job_id="bare"}': "1x240",
        'training_job_state{job_id="bare",state="unknown"}': "1x240",
    }

    def status(job_id):
        refs = (
            expression("traintrace-job", "Status", r, source="s", job_id=job_id) for r in "ABCDE"
        )
        return " or ".join(f"({query})" for query in refs)

    expected = {
        status("dark"): {"{}": 3600},
        status("bare"): {'{state="unknown"}': 1},
        status("mistyped"): {},
    }
    assert_at_four_hours(tmp_path, series, expected)


def test_a_run_that_has_left_keeps_its_last_budget_and_no_category_that_it_had_lost(tmp_path):
    series = {
        'training_job_run_info{job_id="any",run_id="r"}': "1x180 stale",
        'training_run_time_seconds{run_id="r",category="queue"}': "60x180 stale",
        'training_run_time_seconds{run_id="r",category="training"}': "0+60x119 stale",
        'training_run_time_seconds{run_id="r",category="lost"}': "_x120 7140x60 stale",
        'training_run_time_seconds{run_id="other",category="queue"}': "999x240",
    }

    query = expression("traintrace-job", "The run's time budget", "A", source="s")
    budget = {'{category="queue"}': 60, '{category="lost"}': 7140}
    assert_at_four_hours(tmp_path, series, {query: budget})


def test_queue_and_job_show_the_range_of_the_forecast(tmp_path):
    metric = "training_job_estimated_start_timestamp_seconds"
    series = {
        f'{metric}{{job_id="any",bound="{bound}"}}': f"{at}x240"
        for bound, at in (("lower", 15000), ("median", 16000), ("upper", 19000))
    }
    series['training_job_state{job_id="any",state="pending"}'] = "1x240"

    expected = {}
    for column, figure, at in (("not_before", "B", 15000), ("starts_within", "C", 19000)):
        in_table = expression("traintrace-queue", "Pending jobs", column)
        expected[in_table] = {'{source="s",job_id="any"}': at - 4 * 3600}
        on_job = expression("traintrace-job", "Latest figures", figure, source="s")
        expected[on_job] = {"{}": at * 1000}
    assert_at_four_hours(tmp_path, series, expected)


def test_no_query_of_the_jobs_table_comes_back_without_the_labels_to_merge_on(tmp_path):
    (table,) = (p for p in panels(DASHBOARDS["traintrace-overview"]) if p["title"] == "Jobs")
    queries = (expression("traintrace-overview", "Jobs", t["refId"]) for t in table["targets"])

    expected = {f"group by (job_id) ({query})": {'{job_id="bare"}': 1} for query in queries}
    assert_at_four_hours(tmp_path, {'training_job_info{job_id="bare"}': "1x240"}, expected)


def test_who_waits_for_whom_names_both_owners_and_keeps_a_blocker_that_it_cannot_name(tmp_path):
    series = {
        'training_job_info{job_id="w",user="ada"}': "1x240",
        'training_job_info{job_id="h",user="bob"}': "1x240",
        'training_job_blocked_by_info{job_id="w",blocking_job_id="h"}': "1x240",
        'training_job_blocked_by_info{job_id="w",blocking_job_id="x"}': "1x240",
    }
    held, unnamed = (f'source="s",job_id="w",blocking_job_id="{other}"' for other in "hx")

    expected = {
        expression("traintrace-queue", "Who waits for whom", "labels_0"): {
            f'{{{held},user="ada"}}': 1,
            f'{{{unnamed},user="ada"}}': 1,
        },
        expression("traintrace-queue", "Who waits for whom", "labels_1"): {
            f'{{{held},blocking_user="bob"}}': 1,
            f"{{{unnamed}}}": 1,
        },
    }
    assert_at_four_hours(tmp_path, series, expected)


def test_a_failure_goes_by_its_root_cause_where_that_is_known(tmp_path):
    seen = "training_job_failure_seen_timestamp_seconds"
    series = {
        f'{seen}{{job_id="read",reason="error_exit",root_cause="missing_file"}}': "7200x240",
        f'{seen}{{job_id="unread",reason="stalled",root_cause="unknown"}}': "7200x240",
    }
    in_table = expression("traintrace-overview", "Jobs", "labels_2")
    expected = {
        f"group by (job_id, reason) ({in_table})": {
            '{job_id="read",reason="missing_file"}': 1,
            '{job_id="unread",reason="stalled"}': 1,
        },
        expression("traintrace-usage", "Failures by reason", "A"): {
            '{reason="missing_file"}': 1,
            '{reason="stalled"}': 1,
        },
    }
    assert_at_four_hours(tmp_path, series, expected)

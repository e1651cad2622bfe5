"""What the demo is too short to show: the committed queries over hours, run by promtool."""

import subprocess

import yaml

from tests.support import processes
from tests.support.dashboards import DASHBOARDS, interpolate, panels

HOUR_MS = 3_600_000
MARGIN_MS = 300_000


def expression(uid, title, ref_id):
    (panel,) = (panel for panel in panels(DASHBOARDS[uid]) if panel["title"] == title)
    (target,) = (target for target in panel["targets"] if target["refId"] == ref_id)
    return interpolate(target["expr"], __range="3h", __from=str(HOUR_MS))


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
    }
    gone, back = '{source="s",job_id="gone"}', '{source="s",job_id="back"}'

    def column(ref_id):
        return expression("traintrace-overview", "Jobs", ref_id)

    expected = {
        f"group by (job_id, state) ({column('labels_1')})": {
            '{job_id="gone",state="failed"}': 1,
            '{job_id="back",state="running"}': 1,
        },
        column("job_id_from"): {gone: 4_200_000 - MARGIN_MS, back: HOUR_MS},
        column("job_id_to"): {gone: 6_600_000 + MARGIN_MS, back: 0},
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

"""The lower half of the Job dashboard: the work that a running job does."""

from dashboards.generator.frame import Line
from dashboards.generator.panels import figure, graph, shares
from dashboards.generator.promql import (
    by_part,
    last,
    milliseconds,
    of_this_job,
    once,
    per_second,
    tagged,
)
from dashboards.generator.tables import Column, table


def work_sections() -> dict[str, list[Line]]:
    return {
        "Progress": [_progress_figures(), _progress()],
        "Operations": [_operation_totals(), _operations()],
        "Accelerator use": [_accelerator_use()],
    }


def _progress_figures() -> Line:
    def when(metric: str) -> str:
        return milliseconds(f"max({last(of_this_job(metric))})")

    estimate = of_this_job("training_job_estimated_end_timestamp_seconds")
    return [
        figure(
            "Step",
            "The latest training step.",
            "locale",
            f"max({last(of_this_job('training_job_step'))})",
        ),
        figure(
            "Last progress",
            "When the job last showed progress.",
            "dateTimeFromNow",
            when("training_job_last_progress_timestamp_seconds"),
        ),
        figure(
            "Last checkpoint",
            "When the job's newest checkpoint was saved.",
            "dateTimeFromNow",
            when("training_job_last_checkpoint_timestamp_seconds"),
        ),
        figure(
            "Expected end",
            "The job's own estimate. Some jobs can give only the earliest possible time.",
            "dateTimeFromNow",
            milliseconds(f"max({estimate})"),
        ),
    ]


def _progress() -> Line:
    def line(metric: str) -> str:
        return f"max({of_this_job(metric)})"

    training = tagged(line("training_job_loss"), "part", "training")
    evaluation = tagged(line("training_job_eval_loss"), "part", "evaluation")
    losses = f"{training} or {evaluation}"
    return [
        graph("Loss", "The latest loss at each scrape.", "none", {"{{part}}": losses}),
        graph(
            "Steps",
            "The latest step at each scrape. A flat line is a job that is not advancing.",
            "locale",
            {"step": line("training_job_step")},
        ),
        graph(
            "Samples per second",
            "The training rate, as the job reports it.",
            "short",
            {"samples": line("training_job_samples_per_second")},
        ),
    ]


def _per_operation(series: str) -> str:
    return f"sum by (operation) ({once(series, 'sub_job_id, operation')})"


def _operation_totals() -> Line:
    def so_far(name: str) -> str:
        return _per_operation(last(of_this_job(f"training_job_operation_{name}")))

    count, seconds = so_far("duration_seconds_count"), so_far("duration_seconds_sum")
    return [
        table(
            "Operation totals",
            "Over the job's whole life, up to the end of the time range.",
            [],
            [
                Column("Operation", "operation"),
                Column("Completed", expression=count, unit="locale"),
                Column("Failed", expression=so_far("errors_total"), unit="locale"),
                Column("Total time", expression=seconds, unit="s"),
                Column("Mean time", expression=f"{seconds} / {count}", unit="s"),
                Column("Sent", expression=so_far("request_bytes_total"), unit="bytes"),
                Column("Received", expression=so_far("response_bytes_total"), unit="bytes"),
            ],
            descending="Total time",
        ).height(6)
    ]


def _operations() -> Line:
    def rate(name: str) -> str:
        return _per_operation(per_second(of_this_job(f"training_job_operation_{name}")))

    completed = rate("duration_seconds_count")
    return [
        graph(
            "Operation rate",
            "Operations completed, failed ones included, as the agent read them.",
            "ops",
            {"{{operation}}": completed},
        ),
        graph(
            "Mean operation time",
            "The mean length of the operations that completed.",
            "s",
            {"{{operation}}": f"{rate('duration_seconds_sum')} / ({completed} > 0)"},
        ),
        graph(
            "Operation errors",
            "Operations that failed.",
            "ops",
            {"{{operation}}": rate("errors_total")},
        ),
    ]


def _accelerator_use() -> Line:
    def per_sub_job(metric: str) -> str:
        return by_part(of_this_job(metric))

    return [
        shares(
            "Accelerators",
            "Mean use of each sub-job's accelerators, and the share of their memory in use.",
            {
                "{{part}} compute": per_sub_job("training_job_accelerator_usage_ratio"),
                "{{part}} memory": per_sub_job("training_job_accelerator_memory_usage_ratio"),
            },
        ),
        graph(
            "Power",
            "Power drawn by all of a sub-job's accelerators.",
            "watt",
            {"{{part}}": per_sub_job("training_job_accelerator_power_watts")},
        ),
        shares(
            "Hosts",
            "Use of the CPUs and memory of each sub-job's hosts.",
            {
                "{{part}} CPU": per_sub_job("training_job_cpu_usage_ratio"),
                "{{part}} memory": per_sub_job("training_job_memory_usage_ratio"),
            },
        ),
    ]

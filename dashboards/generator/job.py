"""Job: one job's life, from the queue to its trace."""

import json
from urllib.parse import quote

from grafana_foundation_sdk.builders import tempo
from grafana_foundation_sdk.builders.dashboard import Dashboard, DatasourceVariable, Panel, Row
from grafana_foundation_sdk.builders.table import Panel as TablePanel
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import GridPos, VariableHide

from dashboards.generator import job_columns as jobs
from dashboards.generator.frame import GRID_WIDTH, Line, frame, link, variable
from dashboards.generator.job_work import work_sections
from dashboards.generator.panels import bars, timeline
from dashboards.generator.promql import (
    JOB_KEY,
    age,
    by_part,
    last,
    latest,
    milliseconds,
    numbered,
    of_this_job,
    of_this_source,
    once,
    relabel,
    tagged,
)
from dashboards.generator.style import REASON_COLORS, STATE_COLORS, by_position
from dashboards.generator.tables import HIDDEN, SOURCE, Column, table
from dashboards.site import JOB_UID

TRACES = DataSourceRef(type_val="tempo", uid="${trace_datasource}")
TRACE_ROW_ID = 100
# Links read the source from their row.
HIDDEN_SOURCE = Column("Source", "source", settings=HIDDEN)
SUB_JOB = Column("Sub-job", "sub_job_id", settings={"custom.width": 400})


def dashboard() -> Dashboard:
    job_ids = f"label_values({of_this_source('training_job_info')}, job_id)"
    run = f"query_result({latest(of_this_job('training_job_run_info'))})"
    trace_id = variable("trace_id", "Trace ID", run).regex('/trace_id="([0-9a-f]+)"/')
    sections = {
        "": [_summary(), _run()],
        "Lifecycle": [_lifecycle(), _related_jobs(), _sub_jobs()],
        **work_sections(),
    }
    return (
        frame(JOB_UID, "One job. What its platform does not report stays empty.", "6h", sections)
        .with_variable(variable("job_id", "Job ID", job_ids))
        .with_variable(DatasourceVariable("trace_datasource").label("Traces").type("tempo"))
        .with_variable(trace_id.hide(VariableHide.HIDE_VARIABLE))
        .link(link("Trace", _trace_url()).icon("bolt").tooltip("Needs a trace data source"))
        .with_row(_trace_row())
    )


def _trace_url() -> str:
    pane = {
        "datasource": "${trace_datasource}",
        "queries": [{"refId": "A", "query": "${trace_id}"}],
        "range": {"from": "${__from}", "to": "${__to}"},
    }
    panes = quote(json.dumps({"trace": pane}, separators=(",", ":")), safe="")
    for name in ("trace_datasource", "trace_id", "__from", "__to"):
        panes = panes.replace(quote(f"${{{name}}}"), f"${{{name}}}")
    return f"/explore?schemaVersion=1&panes={panes}"


def _trace_row() -> Row:
    """Collapsed, so that nothing asks for a trace backend until somebody opens it."""
    panel = (
        Panel()
        .type("traces")
        .id(TRACE_ROW_ID + 1)
        .title("Trace of the run")
        .description("The spans of this job's run, fetched by trace ID.")
        .unit("none")
        .datasource(TRACES)
        # With no query type, both Tempo and Jaeger take the query for a trace ID.
        .with_target(tempo.Dataquery().ref_id("A").datasource(TRACES).query("${trace_id}"))
        .grid_pos(GridPos(h=18, w=GRID_WIDTH))
    )
    return Row("Trace (needs a trace data source)").id(TRACE_ROW_ID).with_panel(panel)


def _summary() -> Line:
    return [
        table(
            "Job",
            "The job in its latest state. Reason says why it is pending or why it failed. Click "
            "the id to fit the time range to the job.",
            [
                jobs.job_labels(
                    of_this_job, "training_job_info", "job_name, user, kind, pool, model"
                ),
                jobs.job_labels(of_this_job, "training_job_state", "state"),
                jobs.job_reason(of_this_job),
            ],
            [
                *jobs.linked_job(of_this_job, last(of_this_job("training_job_info"))),
                jobs.NAME,
                jobs.USER,
                jobs.STATE,
                Column("Reason", "reason"),
                jobs.KIND,
                SOURCE,
                Column("Pool", "pool"),
                Column("Model", "model"),
                Column(
                    "Accelerators",
                    expression=jobs.job_value(of_this_job, "training_job_accelerators"),
                ),
            ],
        )
        .filterable(False)
        .height(4)
    ]


def _run() -> Line:
    run = once(latest(of_this_job("training_job_run_info")), "run_id, trace_id")
    trace_link = {"links": [{"title": "Open the trace", "url": _trace_url()}]}
    times = [
        Column(
            event.capitalize(),
            expression=milliseconds(
                f"max({last(of_this_job(f'training_job_{event}_timestamp_seconds'))})"
            ),
            unit="dateTimeAsIso",
        )
        for event in ("submitted", "started", "ended")
    ]
    return [
        table(
            "Run and trace",
            "When the job was submitted, started and ended, its run, and that run's trace.",
            [run],
            [*times, Column("Run", "run_id"), Column("Trace", "trace_id", settings=trace_link)],
        )
        .filterable(False)
        .height(4)
    ]


def _lifecycle() -> Line:
    states, reasons = list(STATE_COLORS), list(REASON_COLORS)
    state = numbered(of_this_job, "training_job_state", "state", states)
    sub_job_state = numbered(of_this_job, "training_sub_job_state", "state", states)
    reason = numbered(of_this_job, "training_job_pending_reason", "reason", reasons)
    closed = once(last(of_this_job("training_job_phase_elapsed_seconds")), "phase")
    current = once(age(of_this_job("training_job_phase_start_timestamp_seconds")), "phase")
    return [
        timeline(
            "State",
            "The job's state at each scrape, and that of each of its sub-jobs.",
            by_position(STATE_COLORS),
            {"job": f"max({state})", "{{part}}": by_part(sub_job_state)},
        ),
        timeline(
            "Why it waited",
            "The diagnosis, for as long as the job was pending.",
            by_position(REASON_COLORS),
            {"reason": f"max({reason})"},
        ),
        bars(
            "Time in each phase",
            "Over all attempts, the current phase included. Phases too short for a scrape count.",
            "s",
            "{{phase}}",
            f"sum by (phase) ({tagged(closed, 'part', 'closed')} or {current})",
        ),
    ]


def _related_jobs() -> Line:
    fed_by = relabel(latest(of_this_job("training_job_compile_info")), "compile_job_id", "job_id")
    feeds = last(of_this_source("training_job_compile_info", 'compile_job_id="$job_id"'))
    blockers = last(of_this_job("training_job_blocked_by_info"))
    return [
        _other_jobs(
            "Compile and execute partners",
            "The compile job that fed this job, or the execute jobs that this one fed.",
            once(f"{fed_by} or {feeds}", JOB_KEY),
        ),
        _other_jobs(
            "Waited for",
            "Jobs that held what this one needed, or were ahead of it, within the time range.",
            once(relabel(blockers, "blocking_job_id", "job_id"), JOB_KEY),
        ),
    ]


def _other_jobs(title: str, about: str, rows: str) -> TablePanel:
    return table(
        title,
        about,
        [
            rows,
            jobs.job_labels(of_this_source, "training_job_info", "user, kind", rows),
            jobs.job_labels(of_this_source, "training_job_state", "state", rows),
        ],
        [*jobs.linked_job(of_this_source, rows), jobs.KIND, jobs.USER, jobs.STATE, HIDDEN_SOURCE],
    ).height(5)


def _sub_jobs() -> Line:
    info = latest(of_this_job("training_sub_job_info"), "sub_job_id")
    state = latest(of_this_job("training_sub_job_state"), "sub_job_id")
    accelerators = once(last(of_this_job("training_sub_job_accelerators")), "sub_job_id")
    return [
        table(
            "Sub-jobs",
            "The parts of the job, each in its latest state, with the platform's reason for it.",
            [once(info, "sub_job_id, type, model, reason"), once(state, "sub_job_id, state")],
            [
                SUB_JOB,
                Column("Type", "type"),
                jobs.STATE,
                Column("Reason", "reason"),
                Column("Model", "model"),
                Column("Accelerators", expression=accelerators),
            ],
        ).height(5)
    ]

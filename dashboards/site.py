"""The committed dashboards with one site's defaults filled in. This needs no Grafana SDK."""

import json
from importlib.resources import files
from typing import Any

JOB_UID = "traintrace-job"


def site_dashboards(
    *, datasource: str | None, trace_datasource: str | None, external_url: str | None
) -> dict[str, str]:
    """Give each file's name and JSON text. A data source is named by its UID in Grafana."""
    defaults = {"datasource": datasource, "trace_datasource": trace_datasource}
    texts = {}
    for file in sorted((files("dashboards") / "grafana").iterdir(), key=lambda file: file.name):
        if not file.name.endswith(".json"):
            continue
        dashboard = json.loads(file.read_text(encoding="utf-8"))
        for variable in dashboard["templating"]["list"]:
            if default := defaults.get(variable["name"]):
                variable["current"] = {"text": default, "value": default}
                if variable["name"] == "trace_datasource":
                    # A picker lists one type of data source, and the site's need not be Tempo.
                    variable.update(type="constant", query=default, hide=2)
        if external_url and dashboard["uid"] == JOB_UID:
            dashboard["links"].append(_job_page_link(external_url))
        texts[file.name] = json_text(dashboard)
    return texts


def json_text(dashboard: dict[str, Any]) -> str:
    return json.dumps(dashboard, indent=2, sort_keys=True) + "\n"


def _job_page_link(external_url: str) -> dict[str, object]:
    return {
        "type": "link",
        "title": "Job page",
        "tooltip": "The agent's own page for this job",
        "icon": "external link",
        "url": external_url.rstrip("/") + "/jobs/${source:percentencode}/${job_id:percentencode}",
        "targetBlank": True,
    }

"""A site's defaults, filled into the committed dashboards."""

import json
import subprocess
import sys

from dashboards.site import site_dashboards
from tests.support import REPOSITORY
from tests.support.dashboards import FOLDER, variables


def test_without_defaults_the_dashboards_are_the_committed_files():
    texts = site_dashboards(datasource=None, trace_datasource=None, external_url=None)

    assert texts == {path.name: path.read_text() for path in FOLDER.glob("*.json")}


def test_the_sites_data_sources_and_job_page_are_filled_in():
    texts = site_dashboards(
        datasource='prom "1"', trace_datasource="jaeger", external_url="https://example.org/tt/"
    )

    for text in texts.values():
        assert variables(json.loads(text))["datasource"]["current"]["value"] == 'prom "1"'
    assert [name for name in texts if "example.org" in texts[name]] == ["traintrace-job.json"]
    job = json.loads(texts["traintrace-job.json"])
    traces = variables(job)["trace_datasource"]
    assert (traces["type"], traces["query"]) == ("constant", "jaeger")
    assert job["links"][-1]["url"] == (
        "https://example.org/tt/jobs/${source:percentencode}/${job_id:percentencode}"
    )


def test_a_site_needs_no_grafana_sdk():
    program = "import sys, dashboards.site; sys.exit('grafana_foundation_sdk' in sys.modules)"

    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)

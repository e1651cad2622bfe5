"""One alert all the way: simulator, daemon, Prometheus, Alertmanager, webhook."""

import re
from urllib.parse import parse_qs, urlsplit

from dashboards.rules.render import render_rules
from dashboards.rules.settings import AlertSettings
from tests.support.alertmanager import running_alertmanager
from tests.support.daemon import cerebras_source
from tests.support.prometheus import running_prometheus
from tests.support.stories import running_job
from tests.support.waiting import minutes_ago, wait_for


def test_a_team_hears_of_its_stuck_job_and_of_its_start(daemon, cluster, tmp_path):
    running_job(cluster)  # with nothing at work, the stopped queue would page as well
    run = cluster.new_run("waiting", user="carol", labels={"team": "vision"})
    submitted = minutes_ago(45)
    stuck = cluster.submit(run, "execute", at=submitted)
    daemon.start(cerebras_source(cluster, labels=["team"]))
    scrape = daemon.wait_for_state(stuck.id, "pending")
    assert scrape.select("training_job_pending_reason", job_id=stuck.id)
    rules = tmp_path / "rules.yml"
    rules.write_text(
        render_rules(AlertSettings(), grafana_url="https://g.example", external_url=daemon.url)
    )

    with (
        running_alertmanager(tmp_path / "alertmanager") as alertmanager,
        running_prometheus(
            tmp_path / "prometheus", daemon.url, rules=rules, alertmanager_url=alertmanager.url
        ) as prometheus,
    ):

        def heard(status):
            return wait_for(
                lambda: alertmanager.delivered("team-vision", status),
                f"a {status} notice",
                explain=lambda: (alertmanager.notices, prometheus.query("ALERTS")),
            )[0]

        alert = heard("firing")
        assert alert["labels"] == {
            "alertname": "TrainingJobStuckPending",
            "severity": "warning",
            "source": "cerebras",
            "job_id": stuck.id,
            "user": "carol",
            "team": "vision",
        }
        text = alert["annotations"]
        summary = re.fullmatch(
            rf"Job {stuck.id} \(waiting\) of carol on cerebras"
            r" has been pending for 4\dm \d+s\. Cause: (\w+)",
            text["summary"],
        )
        assert summary, text
        cause = f'training_job_pending_reason{{job_id="{stuck.id}", reason="{summary[1]}"}}'
        assert prometheus.query(f"last_over_time({cause}[1h])")
        link = urlsplit(text["dashboard_url"])
        assert (link.netloc, link.path) == ("g.example", "/d/traintrace-job")
        assert parse_qs(link.query) == {
            "var-source": ["cerebras"],
            "var-job_id": [stuck.id],
            "from": [str((submitted - 300) * 1000)],
            "to": ["now"],
        }
        assert text["job_url"] == f"{daemon.url}/jobs/cerebras/{stuck.id}"
        assert b"Stuck pending" in daemon.get(text["job_url"].removeprefix(daemon.url)).body

        cluster.start(stuck)

        assert heard("resolved")["fingerprint"] == alert["fingerprint"]
        assert {notice["receiver"] for notice in alertmanager.notices} == {"team-vision"}

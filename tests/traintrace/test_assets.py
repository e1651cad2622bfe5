"""`traintrace assets`, checked by the programs that read its output."""

import json
import shlex
import socket

import pytest
import yaml

from exporters.web.settings import WebSettings
from tests.support.processes import require_program, run_to_success
from tests.support.samples import traintrace
from traintrace.assets import render_assets
from traintrace.config import Settings, load_settings

SITE = """
listen = ":9999"
external_url = "http://login1.example.test:9999"
grafana = { url = "https://g.example.test", datasource = "prom-uid", trace_datasource = "tr-uid" }
otlp = { endpoint = "http://127.0.0.1:1", headers_file = "${CREDENTIALS_DIRECTORY}/otlp-headers" }

[alerts]
selector = 'job="agents", site="lab"'
labels = { service = "training" }
worker_cache_ratio = 0.77

[[sources]]
type = "cortex"
config_file = "$CREDENTIALS_DIRECTORY/cortex.json"

[[sources]]
type = "cortex"
name = "other"
config_file = "missing.json"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    (folder / "config.toml").write_text(SITE)
    result = traintrace("assets", folder / "site", "--config", folder / "config.toml")
    assert (result.returncode, result.stderr) == (0, "")
    written = {str(path) for path in (folder / "site").rglob("*") if path.is_file()}
    assert set(result.stdout.splitlines()) == written
    return folder / "site"


def scrape_job(text):
    (job,) = yaml.safe_load(text)["scrape_configs"]
    return job


def test_promtool_accepts_the_rules_and_the_scrape_job(site):
    promtool = require_program("promtool", package="prometheus")

    run_to_success(promtool, "check", "rules", site / "prometheus/traintrace.rules.yml")
    run_to_success(promtool, "check", "config", site / "prometheus/traintrace.scrape.yml")


def test_the_rules_carry_the_sites_settings(site):
    text = (site / "prometheus/traintrace.rules.yml").read_text()
    rules = [rule for group in yaml.safe_load(text)["groups"] for rule in group["rules"]]
    expressions = " ".join(rule["expr"] for rule in rules)

    assert {rule["labels"]["service"] for rule in rules if "alert" in rule} == {"training"}
    assert 'site="lab"' in expressions
    assert "0.77" in expressions
    assert "https://g.example.test/d/traintrace-job" in text


def test_the_scrape_job_meets_the_selector(site):
    job = scrape_job((site / "prometheus/traintrace.scrape.yml").read_text())

    assert job["job_name"] == "agents"
    assert job["static_configs"] == [
        {"targets": ["login1.example.test:9999"], "labels": {"site": "lab"}}
    ]


@pytest.mark.parametrize(
    ("listen", "target"), [("[::1]:1", "[::1]:1"), (":1", f"{socket.gethostname()}:1")]
)
def test_the_target_is_where_the_daemon_listens(listen, target):
    job = scrape_job(render_assets(Settings(listen=listen))["prometheus/traintrace.scrape.yml"])

    assert (job["job_name"], job["static_configs"]) == ("traintrace", [{"targets": [target]}])


@pytest.mark.parametrize(
    ("setting", "access"),
    [
        ("bearer_token_file", {"authorization": {"credentials_file": "traintrace.token"}}),
        (
            "basic_auth_file",
            {"basic_auth": {"username": "prometheus", "password_file": "traintrace.password"}},
        ),
    ],
)
def test_the_scrape_job_follows_the_web_settings(tmp_path, setting, access):
    secret = tmp_path / "secret"
    secret.write_text("ada:hunter2")
    web = WebSettings(
        metrics_listen="127.0.0.1:9464", tls_cert_file="cert.pem", **{setting: str(secret)}
    )

    assets = render_assets(Settings(listen="unix", web=web))

    assert scrape_job(assets["prometheus/traintrace.scrape.yml"]) == {
        "job_name": "traintrace",
        "scrape_interval": "30s",
        "static_configs": [{"targets": ["127.0.0.1:9464"]}],
        "scheme": "https",
        **access,
    }
    assert not any("hunter2" in text for text in assets.values())


def test_a_matcher_that_gives_no_label_is_pointed_out(tmp_path, caplog):
    (tmp_path / "config.toml").write_text("""alerts.selector = 'site=~"a|b"'""")

    render_assets(load_settings(tmp_path / "config.toml", locate_credentials=False))

    assert 'check that the scrape job meets site=~"a|b"' in caplog.text


def test_the_provider_names_the_folder_of_the_sites_dashboards(site):
    provisioning = site / "grafana/provisioning/dashboards/traintrace.yml"
    (provider,) = yaml.safe_load(provisioning.read_text())["providers"]
    folder = site / provider["options"]["path"].removeprefix("/var/lib/")
    texts = {json.loads(text := path.read_text())["uid"]: text for path in folder.iterdir()}

    assert all("prom-uid" in text for text in texts.values())
    assert "tr-uid" in texts["traintrace-job"]


@pytest.mark.parametrize(
    ("name", "folder"), [("traintrace.service", "/etc"), ("user/traintrace.service", "%E")]
)
def test_a_unit_starts_this_installation_with_the_configs_credentials(site, name, folder):
    lines = (site / "systemd" / name).read_text().splitlines()

    assert [line for line in lines if line.startswith("LoadCredential=")] == [
        f"LoadCredential={credential}:{folder}/traintrace/credentials/{credential}"
        for credential in ("cortex.json", "otlp-headers")
    ]
    (start,) = (line for line in lines if line.startswith("ExecStart="))
    argv = shlex.split(start.removeprefix("ExecStart="))
    assert "Run the daemon" in run_to_success(*argv, "--help", cwd=site)


def test_failures_get_one_line(tmp_path):
    (tmp_path / "file").write_text("[alerts]\nselecter = 1")

    unwritable = traintrace("assets", "file", cwd=tmp_path)
    misspelt = traintrace("assets", "site", "--config", "file", cwd=tmp_path)

    assert (unwritable.returncode, misspelt.returncode) == (1, 2)
    (line,) = unwritable.stderr.splitlines()
    assert "cannot write file/" in line
    assert "did you mean 'selector'?" in misspelt.stderr
    assert not (tmp_path / "site").exists()

"""What FlexAI's CLI prints about credentials goes no further than the parser."""

from tests.support.daemon import INTERVAL
from tests.support.samples import SAMPLES
from tests.support.waiting import wait_for
from traintrace.demo.flexai import FlexaiAccount


def test_no_secret_leaves_or_is_stored(daemon, receiver, tmp_path):
    account = FlexaiAccount(tmp_path / "flexai")
    account.submit(
        "demo-a",
        "in progress",
        with_id=False,
        repositoryURL="https://git.example.invalid/demo?access_token=CANARY-query",
        dashboardURL="https://demo:CANARY-link@dashboard.example.invalid/d?token=CANARY-token",
    )
    source = {"type": "flexai", "command": account.argv, "interval": INTERVAL}
    source["collectors"] = {"checkpoints": {"interval": INTERVAL}}
    daemon.start(source, otlp={"endpoint": receiver.url})
    running = daemon.wait_for_state("demo-a", "running")

    full = (SAMPLES / "flexai" / "unconfirmed_inspect_full.json").read_text()
    account.script("training inspect demo-a", full)
    daemon.wait_for_state("demo-a", "failed")
    receiver.wait_for_span("job", "demo-a")
    account.script("training list", "Authorization: Bearer CANARY-stderr", exit_code=1)
    wait_for(lambda: "exited with 1" in daemon.log(), "the fault", explain=daemon.log)

    seen = {"running": running.text, "spans": repr(receiver.spans)}
    page, document = "/jobs/flexai/demo-a", "/api/v1/jobs/flexai/demo-a"
    for path in ("/metrics", "/", page, "/api/v1/jobs", document):
        response = daemon.get(path)
        assert response.status == 200
        seen[path] = response.body.decode()
    stored = [path for path in (tmp_path / "daemon" / "state").rglob("*") if path.is_file()]
    seen["state"] = "".join(path.read_bytes().decode("latin-1") for path in stored)
    daemon.stop()
    seen["log"] = daemon.log()

    for place in (page, document, "state"):
        assert "https://git.example.invalid/demo" in seen[place]
        assert "https://dashboard.example.invalid/d" in seen[place]
    assert [place for place, text in seen.items() if "CANARY" in text] == []

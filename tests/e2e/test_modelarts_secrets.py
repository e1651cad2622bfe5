"""A real daemon reads replies that are full of secrets, and lets none of them out."""

import json
import time

from tests.support.modelarts import sample
from traintrace.demo.modelarts_service import ModelArtsService


def test_no_secret_leaves_the_daemon(daemon, receiver, tmp_path):
    text, shift = json.dumps(sample("job_recovered")), int(time.time()) // 10**4 - 177242
    job = json.loads(text.replace("177241", str(177241 + shift)))  # moved to the last hours
    job_id = job["metadata"]["id"]
    replies = {"searches": {"count": 1, "items": [job]}, job_id: job, "stages": {}, "events": {}}
    replies["tasks"] = sample("tasks")
    with ModelArtsService("CANARY-AK", "CANARY-SK") as service:
        service.intercept = lambda request: next(
            ((200, reply) for end, reply in replies.items() if request.path.endswith(end)), None
        )
        config = tmp_path / "config.toml"
        config.write_text(
            f'otlp.endpoint = "{receiver.url}"\n[[sources]]\ntype = "modelarts"\n'
            f'endpoint = "{service.endpoint}"\nproject_id = "demo"\n'
            'interval = "200ms"\nrequests_per_second = 1000\n'
        )
        keys = {"AK": "CANARY-AK", "SK": "CANARY-SK", "SECURITY_TOKEN": "CANARY-token"}
        environment = {f"HUAWEICLOUD_SDK_{name}": value for name, value in keys.items()}
        daemon.start_with_flags("--config", config, environment=environment)
        receiver.wait_for_span("job", job_id)
        receiver.wait_for_span("restart", job_id)
        assert service.requests[0].headers["x-security-token"] == "CANARY-token"

        service.intercept = lambda _: (401, sample("error_auth"))
        daemon.wait_for(lambda _: "APIGW.0301" in daemon.log(), "the refusal")
        page = f"/jobs/modelarts/{job_id}"
        paths = ("/metrics", "/", page, f"/api/v1{page}", "/api/v1/jobs", "/api/v1/status")
        responses = {path: daemon.get(path) for path in paths}
        daemon.stop()

    assert {response.status for response in responses.values()} == {200}
    assert b"chip_fault" in responses[page].body
    state = [path.read_bytes() for path in (tmp_path / "daemon/state").iterdir() if path.is_file()]
    assert job_id.encode() in b"".join(state)
    outputs = [response.body for response in responses.values()]
    for output in (*outputs, *state, daemon.log().encode(), repr(receiver.spans).encode()):
        assert b"CANARY" not in output

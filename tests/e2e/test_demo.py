"""`traintrace demo`, from its first line to what it leaves behind."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support import http, processes
from tests.support.daemon import TRAINTRACE
from tests.support.scrape import Scrape
from tests.support.waiting import PATIENCE_SECONDS, wait_for


class Demo:
    def __init__(self, process, output, temporary):
        self.process = process
        self.output = output.read_text
        self.temporary = temporary

    def wait_for_line(self, pattern):
        return wait_for(
            lambda: re.search(pattern, self.output(), re.MULTILINE), pattern, explain=self.output
        )

    def url(self):
        return self.wait_for_line(r"(http://127\.0\.0\.1:\d+)/metrics")[1]

    def scrape(self):
        return Scrape(http.get(self.url(), "/metrics").body.decode())


@contextmanager
def running_demo(directory, *flags, listen="127.0.0.1:0"):
    output, temporary = directory / "output.txt", directory / "tmp"
    temporary.mkdir()
    with output.open("wb") as file:
        process = subprocess.Popen(
            [*TRAINTRACE, "demo", "--listen", listen, *flags],
            cwd=directory,
            env=processes.isolated_environment() | {"TMPDIR": str(temporary)},
            stdout=file,
            stderr=file,
            process_group=0,
        )
    try:
        yield Demo(process, output, temporary)
    finally:
        processes.stop(process)


def root_causes(demo, source):
    jobs = json.loads(http.get(demo.url(), f"/api/v1/jobs?source={source}").body)["jobs"]
    return {job["name"]: job["failure"]["root_cause"] for job in jobs if job["failure"]}


def test_the_demo_shows_a_healthy_a_failed_and_a_stuck_job(tmp_path, receiver):
    with running_demo(tmp_path, "--otlp-endpoint", receiver.url) as demo:
        healthy = demo.wait_for_line(r"^cerebras +execute +llama-pretrain .* (wsjob-\w+) +Running")[
            1
        ]
        failed = demo.wait_for_line(r"(wsjob-\w+) +Failed")[1]
        stuck = demo.wait_for_line(r"(wsjob-\w+) +Stuck pending for 4\dm")[1]

        assert "simulated" in demo.output().splitlines()[0]
        scrape = demo.scrape()
        assert list(map(scrape.state, [healthy, failed, stuck])) == ["running", "failed", "pending"]
        for patient in ("llama-7b", "bert-evaluate"):
            demo.wait_for_line(rf" execute +{patient} .* Running for")
        assert receiver.wait_for_span("execute", failed).failed
        finished = "training_jobs_finished_total"
        assert demo.scrape().total(finished, source="cerebras", state="failed") == 1
        receiver.wait_for_span("fwd-bwd")
        demo.wait_for_line(r"^cortex .* Pending for")
        demo.wait_for_line(r"^slurm .* gpt-pretrain .* Will not finish within")
        causes = {"t5-finetune": "gpu_memory", "moe-1b": "diverged"}.items()
        wait_for(lambda: causes <= root_causes(demo, "slurm").items(), "the causes in their output")
        demo.wait_for_line(r"^slurm .* moe-1b .* Failed .* though it exited with 0")
        wait_for(lambda: demo.scrape().total("training_node_suspect") == 1, "a suspect node")
        wait_for(
            lambda: b"6 of its last 6" in http.get(demo.url(), "/api/v1/status").body,
            "the nodes to be judged on the whole history",
        )
        status = json.loads(http.get(demo.url(), "/api/v1/status").body)
        (slurm,) = (source for source in status["sources"] if source["name"] == "slurm")
        (suspect,) = slurm["suspect_nodes"]
        assert suspect["evidence"].startswith("6 of its last 6 jobs failed, for 3 people")
        assert status["attention_counts"]["unused_accelerators"] == 1
        why = [*TRAINTRACE, "why", suspect["job_ids"][0], "--url", demo.url()]
        for text in (
            http.get(demo.url(), "/").body.decode(),
            http.get(demo.url(), f"/jobs/slurm/{suspect['job_ids'][0]}").body.decode(),
            processes.run_to_success(*why),
        ):
            assert "scontrol update NodeName=h1 State=DRAIN" in text
        wait_for(lambda: demo.scrape().select("training_job_accelerator_usage_ratio"), "GPU use")
        demo.wait_for_line(r"^slurm .* vit-large .* Stuck pending")
        why = processes.run_to_success(*TRAINTRACE, "why", "vit-large", "--url", demo.url())
        assert "9 in 10 like it that have to wait should start within" in why
        assert "left of its limit" in why


@pytest.mark.parametrize(
    ("send", "stop_signal"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["Ctrl-C", "SIGTERM"],
)
def test_the_demo_stops_cleanly_and_leaves_nothing(tmp_path, send, stop_signal):
    processes.require_procfs()
    with running_demo(tmp_path) as demo:
        demo.url()
        (daemon_pid,) = processes.children_of(demo.process.pid)
        assert list(demo.temporary.iterdir())

        send(demo.process.pid, stop_signal)

        assert demo.process.wait(PATIENCE_SECONDS) == 0
        assert processes.command_line(daemon_pid) == ""
        assert list(demo.temporary.iterdir()) == []
        assert "Traceback" not in demo.output()


def test_the_demo_moves_to_a_free_port_when_its_own_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        taken = f"127.0.0.1:{occupant.getsockname()[1]}"
        with running_demo(tmp_path, listen=taken) as demo:
            assert demo.url() != f"http://{taken}"
            assert demo.scrape().select("traintrace_build_info")

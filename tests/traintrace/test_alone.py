"""`why`, `jobs` and `wait` with no daemon, on simulated platforms."""

import json
import os
import re
import subprocess
import time
from datetime import UTC, datetime

import pytest

from agent.model.conditions import ATTENTIONS
from agent.model.users import own_account
from tests.support.daemon import TRAINTRACE
from tests.support.inboxes import http_inbox
from tests.support.job_output import loop, traceback, trainer
from tests.support.slurm import on_path
from tests.support.stories import running_job
from tests.support.waiting import PATIENCE_SECONDS, minutes_ago, wait_for
from traintrace.demo.slurm import SlurmCluster

DAY = 1440  # minutes
OUT_OF_MEMORY = traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")


class LoginNode(SlurmCluster):
    def __init__(self, folder):
        super().__init__(folder / ".hidden")
        self.environment = {"PATH": on_path(folder / "bin", self.settings), "HOME": str(self.home)}

    def job(self, name, began, ended=None, state="FAILED", output="", **fields):
        """The times are in minutes ago. The controller has forgotten a job that has ended."""
        job = self.submit(name, minutes_ago(began + 1), **{"user": own_account()} | fields)
        self.start(job, minutes_ago(began))
        self.write(job, output, began if ended is None else ended)
        if ended is not None:
            self.finish(job, state, minutes_ago(ended))
            self.unlist(job)
        return job

    def write(self, job, output, ago):
        self.output_of(job).write_text(output)
        os.utime(self.output_of(job), (minutes_ago(ago),) * 2)

    def ask(self, *arguments):
        command = [*TRAINTRACE, *map(str, arguments)]
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, check=False, timeout=60
        )

    def why(self, *name):
        answer = self.ask("why", *name, "--json")
        assert answer.returncode == 0, answer.stderr
        return json.loads(answer.stdout)


@pytest.fixture
def node(tmp_path):
    return LoginNode(tmp_path)


def test_an_old_failure_is_found_by_its_id_in_two_narrow_queries(node):
    job = node.job("llama3", 90 * DAY, 90 * DAY - 5, output=trainer(10, 20) + OUT_OF_MEMORY)
    node.job("llama3", 10, user="somebody-else")

    answer = node.why(job.id)

    assert (answer["state"], answer["step"]) == ("failed", 20)
    assert answer["failure"]["root_cause"] == "gpu_memory"
    calls = [" ".join(call) for call in node.calls() if "StdOut" not in call[-1]]
    assert [call.split()[0] for call in calls] == ["squeue", "sacct", "sacct"]
    assert f"--user={own_account()}" in calls[0]
    assert f"--jobs={job.id}" in calls[1]
    assert f"--user={own_account()} --name=llama3" in calls[2]
    assert node.ask("wait", job.id).returncode == 5


def test_a_chain_that_has_left_the_queue_is_found_by_the_id_of_its_first_job(node):
    first = node.job("llama3", 40 * DAY, 40 * DAY - 60, "TIMEOUT", trainer(10, 20, 30))
    last = node.job("llama3", 39 * DAY, 39 * DAY - 60, "COMPLETED", trainer(40, 50, 60))

    answer = node.ask("wait", first.id, "--json")

    assert (answer.returncode, json.loads(answer.stdout)["current_job"]["job_id"]) == (0, last.id)


def test_the_latest_job_is_the_last_submitted_although_ids_have_begun_again(node):
    node.job("earlier", 90, 80)
    node.next_number = 7
    node.job("later", 30, 20)

    assert node.why()["name"] == "later"


def test_a_name_a_file_and_no_name_lead_to_the_job(node, tmp_path):
    node.job("fit", 3 * DAY, 3 * DAY - 5, "COMPLETED")
    job = node.job("fit", DAY, DAY - 5, output=OUT_OF_MEMORY)
    copy = tmp_path / f"slurm-{job.id}.out"  # from another cluster
    copy.write_text(traceback("ModuleNotFoundError: No module named 'torch'"))

    for name in (["fit"], [node.output_of(job)], []):
        answer = node.why(*name)
        assert (answer["job_id"], answer["name"]) == (job.id, "fit")
        assert answer["failure"]["root_cause"] == "gpu_memory"
    answer = node.why(copy)
    assert (answer["name"], answer["failure"]["root_cause"]) == (None, "environment")
    told = node.ask("why", copy).stdout
    assert told.startswith(f"Job {job.id}, from its saved output.")
    assert f"File       {copy}" in told
    unknown = node.ask("why", "41")
    assert (unknown.returncode, "Slurm knows no job" in unknown.stderr) == (1, True)


def test_jobs_lists_mine_within_100_columns(node):
    hung, quiet = node.job("a-long-name-" * 12, 300), node.job("quiet", 300, output="hello\n")
    node.write(hung, trainer(10, 20, 30), 290)
    failed = node.job("fit", DAY, DAY - 5, output=trainer(10, 20, loss=1.5) + OUT_OF_MEMORY)
    node.job("theirs", 10, user="somebody-else")

    lines = node.ask("jobs").stdout.splitlines()

    header, *rows = (line.split() for line in lines)
    jobs = {(cells := dict(zip(header, row, strict=True)))["JOB"]: cells for row in rows}
    assert max(map(len, lines)) <= 100
    assert jobs.keys() == {hung.id, quiet.id, failed.id}
    assert [jobs[job.id]["ALERT"] for job in (hung, quiet)] == ["idle", "silent"]
    shown = [jobs[failed.id][name] for name in ("STEP", "LOSS", "CAUSE")]
    assert shown == ["20/200", "1.5", "gpu_memory"]
    assert node.ask("wait", hung.id).returncode == 4


def test_jobs_by_cause_node_and_team(node):
    failed = node.job("fit", DAY, DAY - 5, output=OUT_OF_MEMORY)
    node.job("other", DAY, DAY - 5, output=traceback("KeyError: 'a'"))

    def listed(*flags):
        return [
            job["job_id"] for job in json.loads(node.ask("jobs", "--json", *flags).stdout)["jobs"]
        ]

    assert listed("--cause", "gpu_memory", "--node", "h1", "--team", "research") == [failed.id]
    assert listed("--node", "h2") == listed("--team", "other") == []


def test_the_help_names_every_kind_of_attention(node):
    assert set(ATTENTIONS) <= set(re.findall(r"\w+", node.ask("jobs", "--help").stdout))


def test_every_task_of_a_large_sweep_is_read(node):
    with node.at_once():
        for task in range(250):
            node.job("sweep", 60, 50, output=OUT_OF_MEMORY, array=4101, tasks=str(task))

    tasks = node.why("sweep")["run"]["tasks"]

    assert [task["root_cause"] for task in tasks] == ["gpu_memory"] * 250


def test_the_middle_of_a_long_output_is_skipped_and_is_no_stall(node):
    began, filler = minutes_ago(600), "x" * 2000
    lines = (
        f"{datetime.fromtimestamp(began + 3 * n, UTC).astimezone():%F %T} {loop(n)}{filler}\n"
        for n in range(1, 11_000)
    )
    job = node.job("long", 600, 50, output="".join(lines) + OUT_OF_MEMORY)

    answer = node.why(job.id)

    assert (answer["step"], answer["failure"]["root_cause"]) == (10_999, "gpu_memory")
    assert answer["training"][0]["step"] == 1
    assert answer["run"]["time_budget"]["stalled"] == 0
    assert answer["run"]["time_budget"]["unaccounted"] > 3600
    assert "only its start and its end were read" in node.ask("why", job.id).stdout


def test_wait_polls_by_itself_and_sends_one_message(node):
    job = node.job("fit", 1, output=loop(1, 2, 3))
    assert ".config/traintrace/notify" in node.ask("wait", "fit", "--notify").stderr
    with http_inbox() as inbox:
        (urls := node.home / ".config/traintrace/notify").parent.mkdir(parents=True)
        urls.write_text(f"json://{inbox.address}/\n")
        command = [*TRAINTRACE, "wait", "fit", "--notify"]
        with subprocess.Popen(command, env=node.environment, stderr=subprocess.PIPE) as waiting:
            assert b"Running" in waiting.stderr.readline()
            node.write(job, loop(1, 2, 3) + OUT_OF_MEMORY, 0)
            node.finish(job, "FAILED", time.time())
            node.unlist(job)
            assert waiting.wait(PATIENCE_SECONDS) == 5

    (message,) = inbox.accepted
    assert message["title"].startswith("fit: Failed")
    assert "CUDA out of memory" in message["message"]


def test_mine_follows_my_output_anywhere_and_a_job_that_it_lacks_is_still_answered(node, daemon):
    job = node.job("fit", 1, output=loop(1, 2, 3))
    old = node.job("old", 90 * DAY, 90 * DAY - 5, output=OUT_OF_MEMORY)
    node.job("theirs", 10, user="somebody-else")
    flags = ("--slurm", "--mine", "--interval", "1s")
    daemon.start_with_flags(*flags, environment=node.environment)

    def steps():
        jobs = json.loads(daemon.get("/api/v1/jobs").body)["jobs"]
        return {each["job_id"]: each["step"] for each in jobs}

    wait_for(lambda: steps() == {job.id: 3}, "my job's step", explain=steps)
    assert node.ask("why", old.id, "--url", daemon.url).returncode == 1
    assert node.why(old.id)["failure"]["root_cause"] == "gpu_memory"


def test_a_model_folder_or_csctl_serves_on_cerebras(cluster, node, tmp_path):
    job = running_job(cluster, cluster.new_run("r", user=own_account()))
    running_job(cluster, cluster.new_run("theirs", user="somebody-else"))
    node.environment["PATH"] = str(tmp_path / "nothing")
    assert node.why(cluster.runs_directory / job.run.user / "r")["job_id"] == job.id
    assert "neither squeue nor csctl" in node.ask("jobs").stderr

    node.environment["PATH"] = on_path(tmp_path / "cerebras-bin", {"csctl": cluster.csctl_argv})
    assert node.why()["job_id"] == job.id
    assert node.why(cluster.runs_directory / job.run.user / "r")["state"] == "running"
    assert json.loads(node.ask("jobs", "--json").stdout)["total"] == 1


def test_it_loads_only_what_it_needs(node):
    job = node.job("fit", 10, 5, output=OUT_OF_MEMORY)
    node.environment["PYTHONVERBOSE"] = "1"

    def loaded(names, *arguments):
        log = node.ask(*arguments).stderr
        return [name for name in names if f"import '{name}'" in log]

    assert loaded(["typer", "asyncio", "msgspec", "rich"], "--help") == ["typer"]
    heavy = ["jinja2", "opentelemetry", "apprise", "prometheus_client", "agent.sources.cortex"]
    assert loaded(["agent.engine", *heavy], "why", job.id) == ["agent.engine"]

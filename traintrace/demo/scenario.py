"""The demo's story: what happens on the simulated platforms, and when."""

import asyncio
import itertools
import json
import random
import time
from collections import deque
from pathlib import Path

from traintrace.demo.cerebras import CerebrasCluster, Job, Kind, Outcome, Run
from traintrace.demo.cortex import ExecutionLog

MINUTE = 60
# Platform times are whole seconds, so this puts the failure clearly after the daemon's start.
SECONDS_BEFORE_FAILURE = 1.0
SECONDS_BETWEEN_RUNS = 30
JOBS_THE_CLUSTER_REMEMBERS = 100
STEPS_PER_CHECKPOINT = 30


class Scenario:
    """Creating it sets the scene: a healthy run, one about to fail, a stuck job, a Cortex job."""

    def __init__(self, directory: Path) -> None:
        self._state_directory = directory / "state"
        self._downloads = directory / "cortex"
        self._cluster = CerebrasCluster(directory / "cerebras")
        now = time.time()

        healthy = self._compiled_and_queued("llama-pretrain", "alice", now - 70 * MINUTE)
        self._cluster.schedule(healthy, at=now - 62 * MINUTE, system="cs-sim-01")
        self._cluster.start(healthy, at=now - 60 * MINUTE)

        self._doomed = self._compiled_and_queued("gpt-finetune", "bob", now - 20 * MINUTE)
        self._cluster.schedule(self._doomed, at=now - 13 * MINUTE, system="cs-sim-02")
        self._cluster.start(self._doomed, at=now - 12 * MINUTE)

        self._compiled_and_queued("vit-sweep", "carol", now - 50 * MINUTE)

        self._log = ExecutionLog(self._downloads)
        self._log.append("create-job", 95.0)

    def daemon_config(self, listen: str, otlp_endpoint: str | None = None) -> str:
        """The TOML configuration of a daemon that watches this scenario."""
        lines = [
            f"listen = {_toml(listen)}",
            f"state_dir = {_toml(str(self._state_directory))}",
            "",
            "[[sources]]",
            'type = "cerebras"',
            'name = "cerebras"',
            f"watch = {_toml([str(self._cluster.runs_directory)])}",
            f"csctl = {_toml(self._cluster.csctl_argv)}",
            'interval = "1s"',
            'stuck_after = { pending = "30m" }',
            "",
            "[[sources]]",
            'type = "cortex"',
            'name = "cortex"',
            f"watch = {_toml([str(self._downloads)])}",
            'interval = "1s"',
        ]
        if otlp_endpoint:
            lines += [
                "",
                "[otlp]",
                f"endpoint = {_toml(otlp_endpoint)}",
                'close_run_after = "20s"',
            ]
        return "\n".join(lines) + "\n"

    async def play(self) -> None:
        """Run until cancelled. Start the daemon first: what ends before that is only history."""
        async with asyncio.TaskGroup() as story:
            story.create_task(self._fail_the_doomed_run())
            story.create_task(self._keep_submitting_runs())
            story.create_task(self._keep_training_on_cortex())

    def _compiled_and_queued(self, name: str, user: str, submitted: float) -> Job:
        """Compile for five minutes from `submitted`, then queue the execute job and return it."""
        run = self._cluster.new_run(name, user=user)
        compile_job = self._cluster.submit(run, "compile", at=submitted)
        self._cluster.schedule(compile_job, at=submitted + 10)
        self._cluster.start(compile_job, at=submitted + 30)
        self._cluster.finish(compile_job, at=submitted + 5 * MINUTE)
        return self._cluster.submit(run, "execute", at=submitted + 5 * MINUTE)

    async def _fail_the_doomed_run(self) -> None:
        await asyncio.sleep(SECONDS_BEFORE_FAILURE)
        self._cluster.finish(self._doomed, "failed")

    async def _keep_submitting_runs(self) -> None:
        outcomes: list[Outcome] = ["succeeded", "succeeded", "cancelled", "succeeded", "failed"]
        finished: deque[Job] = deque()
        for number, outcome in enumerate(itertools.cycle(outcomes), start=1):
            await asyncio.sleep(SECONDS_BETWEEN_RUNS)
            run = self._cluster.new_run(f"ablation-{number}", user=random.choice(["bob", "dana"]))
            finished.append(await self._live_through(run, "compile", 10, "succeeded"))
            finished.append(await self._live_through(run, "execute", 40, outcome))
            while len(finished) > JOBS_THE_CLUSTER_REMEMBERS:
                self._cluster.forget(finished.popleft())

    async def _live_through(self, run: Run, kind: Kind, seconds: float, outcome: Outcome) -> Job:
        job = self._cluster.submit(run, kind)
        await asyncio.sleep(random.uniform(3, 10))
        self._cluster.schedule(job, system="cs-sim-02")
        await asyncio.sleep(random.uniform(2, 5))
        self._cluster.start(job)
        await asyncio.sleep(seconds)
        self._cluster.finish(job, outcome)
        return job

    async def _keep_training_on_cortex(self) -> None:
        for step in itertools.count(1):
            await self._operate("fwd-bwd", random.uniform(0.6, 1.2))
            await self._operate("step", random.uniform(0.1, 0.3))
            if step % STEPS_PER_CHECKPOINT == 0:
                await self._operate("save-checkpoint", random.uniform(3, 5))

    async def _operate(self, operation: str, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._log.append(operation, round(seconds, 6))


def _toml(value: str | list[str]) -> str:
    # JSON's strings and arrays are also TOML's, as long as no surrogate pair is escaped.
    return json.dumps(value, ensure_ascii=False)

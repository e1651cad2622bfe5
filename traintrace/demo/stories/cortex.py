"""A job that trains and samples, one whose sampler is slow to come up, and one over its quota."""

import asyncio
import itertools
import json
import math
import random
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from traintrace.demo.cortex_service import CortexService
from traintrace.demo.stories import MINUTE

STEPS_PER_CHECKPOINT = 30
GIB = 2**30


class CortexStory:
    def __init__(self, directory: Path, stack: ExitStack) -> None:
        downloads = directory / "downloads"
        downloads.mkdir(parents=True)
        self._service = service = stack.enter_context(CortexService())
        now = time.time()

        self._job = service.submit(sampling_gpus=2, run_name="qwen-rl", at=now - 12 * MINUTE)
        self._job.move("RUNNING", at=now - 10 * MINUTE)
        self._job.save_checkpoint(0, 2.9, at=now - 9 * MINUTE)
        self._log = self._job.sub_jobs["training"].execution_log(downloads)
        self._log.append("create-job", 95.0, at=now - 10 * MINUTE)
        self._log.append("fwd-bwd", 0.2, error="ValueError: simulated bad batch", at=now - MINUTE)

        slow = service.submit(
            sampling_gpus=4, user="GRACE", run_name="qwen-dpo", at=now - 6 * MINUTE
        )
        slow.move("INITIALIZING", at=now - 5 * MINUTE)
        slow.sub_jobs["training"].status = "RUNNING"

        large = service.submit(training_gpus=16, run_name="qwen-32b", at=now - 4 * MINUTE)
        large.move("PENDING", "quota_filled", at=now - 4 * MINUTE)

        often = {"interval": "5s"}
        self.source: dict[str, object] = {
            "type": "cortex",
            "config_file": str(service.write_config(directory / "config.json")),
            "watch": [str(downloads)],
            "interval": "1s",
            "collectors": {"capacity": often, "checkpoints": often},
        }

    async def play(self) -> None:
        for step in itertools.count(1):
            await self._operate("fwd-bwd", random.uniform(0.6, 1.2))
            await self._operate("step", random.uniform(0.1, 0.3))
            loss = 0.9 + 2 * math.exp(-step / 150) + random.gauss(0, 0.02)
            self._measure(step, loss)
            if step % STEPS_PER_CHECKPOINT == 0:
                await self._operate("save-checkpoint", random.uniform(3, 5))
                self._job.save_checkpoint(step, round(loss, 4))
                self._service.requests.clear()

    async def _operate(self, operation: str, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._log.append(operation, round(seconds, 6))

    def _measure(self, step: int, loss: float) -> None:
        self._add_rows(
            "training.jsonl",
            {"kind": "training", "op": "fwd_bwd", "step": step, "metrics": {"avg_loss": loss}},
            {"kind": "training", "op": "step", "step": step, "metrics": {"global_steps": step}},
        )
        gpus: list[dict[str, object]] = [
            {
                "global_gpu_index": index,
                "gpu_util_pct": round(random.uniform(80, 98)),
                "fb_used_bytes": 104 * GIB,
                "fb_free_bytes": 36 * GIB,
                "power_watts": round(random.uniform(560, 680)),
            }
            for index in range(8)
        ]
        host = {"cpu_util_pct": 12.5, "mem_used_bytes": 300 * GIB, "mem_total_bytes": 2048 * GIB}
        self._add_rows("gpu.jsonl", *gpus, {"kind": "system", "record_version": 3, **host})

    def _add_rows(self, file_name: str, *rows: dict[str, object]) -> None:
        common = {
            "record_version": 2,
            "sub_job_id": self._log.sub_job_id,
            "sample_ts": datetime.now(UTC).isoformat(),
            "worker_num": 0,
        }
        with self._log.path.with_name(file_name).open("a") as file:
            file.writelines(json.dumps(common | row) + "\n" for row in rows)

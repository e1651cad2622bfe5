"""A job that trains and saves checkpoints, and one that goes round building and queuing."""

import asyncio
import itertools
import math
import time
from contextlib import ExitStack
from pathlib import Path

from traintrace.demo.flexai import FlexaiAccount
from traintrace.demo.stories import MINUTE

TRAINING, WAITING = "mistral-sft", "whisper-tune"
STEPS_PER_CHECKPOINT = 500
# Each status, with its seconds.
ROUND = (("enqueued", 20), ("scheduling", 5), ("building", 10))


class FlexaiStory:
    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self._account = account = FlexaiAccount(directory)
        account.submit(
            TRAINING,
            "in progress",
            device="nvidia",
            nodes=1,
            accelerator=8,
            repositoryURL="https://git.example.invalid/ml/mistral-sft",
            repositoryRevision="main",
            repositoryRevisionSha="5d1c7be0a94f3e62c8b17d40f9a2e6c35b80d1f7",
            datasets=["support-chats", "support-chats-eval"],
            dashboardURL=f"https://dashboards.example.invalid/d/training?var-job={TRAINING}",
            tensorboardURL=f"https://tensorboard.example.invalid/{TRAINING}",
        )
        self._save(1, time.time() - 2 * MINUTE)
        self._save(2, time.time() - MINUTE)
        account.submit(WAITING, "enqueued", device="nvidia", nodes=1, accelerator=4)
        self.source: dict[str, object] = {
            "type": "flexai",
            "command": account.argv,
            "interval": "2s",
            "collectors": {"checkpoints": {"interval": "10s"}},
        }

    async def play(self) -> None:
        for count in itertools.count(3):
            for status, seconds in ROUND:
                self._account.move(WAITING, status)
                await asyncio.sleep(seconds)
            self._save(count, time.time())

    def _save(self, count: int, at: float) -> None:
        loss = round(0.8 + 1.7 * math.exp(-count / 8), 4)
        self._account.save_checkpoint(TRAINING, count * STEPS_PER_CHECKPOINT, loss, at=at)

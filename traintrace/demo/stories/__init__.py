"""What happens on each simulated platform in the demo, and when."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

MINUTE = 60


class Story(Protocol):
    source: dict[str, object]  # the daemon's `[[sources]]` table for it

    async def play(self) -> None:
        """Run until cancelled."""


# Making a story sets its scene, in a folder of its own. The stack closes what it starts.
MakeStory = Callable[[Path, ExitStack], Story]

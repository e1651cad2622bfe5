"""Calls `csctl`. Only the read commands listed here can be run."""

from collections.abc import Sequence

from agent.model.values import message
from agent.readers.command import run_command
from agent.seam.collectors import PollError

_READ_COMMANDS = {("get", "jobs"), ("get", "job")}


class Csctl:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._lacking: set[str] = set()

    async def read(self, *arguments: str, optional: Sequence[Sequence[str]] = ()) -> bytes:
        """Give the command's output. An `optional` flag that this release lacks is left out."""
        if arguments[:2] not in _READ_COMMANDS:
            raise ValueError(f"csctl {arguments[:2]} is not an allowed read command")
        while True:
            flags = [flag for flag in optional if flag[0] not in self._lacking]
            extra = [word for flag in flags for word in flag]
            output = await run_command([*self._command, *arguments, *extra])
            refused = {flag[0] for flag in flags if f"unknown flag: {flag[0]}" in output.stderr}
            if not refused:
                break
            self._lacking |= refused
        name = " ".join(["csctl", *arguments[:2]])
        cause = message(output.stderr.strip().partition("\n")[0]) or "it gave no reason"
        if output.exit_code != 0:
            raise PollError(f"`{name}` exited with {output.exit_code}: {cause}")
        # This is how csctl reports a reply that it could not decode.
        if not output.stdout.strip():
            raise PollError(f"`{name}` printed nothing: {cause}")
        return output.stdout

"""Runs a platform's command-line tool, and leaves nothing of it behind."""

import asyncio
import contextlib
import io
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agent.collect.plugin.collectors import INSTALL_PROGRAM, PollError

MAX_OUTPUT_BYTES = 256 * 2**20
_GRACE_SECONDS = 1.0
_STDERR_GRACE_SECONDS = 0.1
_PIPE_BYTES = 2**20  # the most that a pipe holds
_REAP_DELAY_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Output:
    exit_code: int
    stdout: bytes
    stderr: str


class _Capture(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.pid: int | None = None
        self.streams = {1: io.BytesIO(), 2: io.BytesIO()}  # which give their bytes uncopied
        self.closed = {1: asyncio.Event(), 2: asyncio.Event()}
        self.exited = asyncio.Event()
        self.finished = asyncio.Event()  # exited, or said too much
        self.overflowed = False

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if self.streams[fd].tell() + len(data) > MAX_OUTPUT_BYTES:
            self.overflowed = True
            self.finished.set()
        else:
            self.streams[fd].write(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.closed[fd].set()

    def process_exited(self) -> None:
        self.exited.set()
        self.finished.set()


_running: set[_Capture] = set()  # asyncio collects the exit codes of these


async def run_command(argv: Sequence[str], env: Mapping[str, str | None] | None = None) -> Output:
    """Run `argv` in its own process group. Cancelling the call ends the whole group.

    The runner cancels a poll at its deadline, so that is the child's deadline too. `env` is
    laid over our own environment, and None removes a variable.
    """
    capture = _Capture()
    _running.add(capture)
    try:
        exit_code = await _run(argv, env, capture)
    finally:
        _running.remove(capture)
    if capture.overflowed:
        raise PollError(f"{argv[0]} printed more than {MAX_OUTPUT_BYTES // 2**20} MiB")
    stdout, stderr = (stream.getvalue() for stream in capture.streams.values())
    return Output(exit_code, stdout, stderr.decode(errors="replace"))


async def _run(argv: Sequence[str], env: Mapping[str, str | None] | None, capture: _Capture) -> int:
    variables = {**os.environ, **(env or {})}
    try:
        transport, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: capture,
            *argv,
            stdin=asyncio.subprocess.DEVNULL,
            start_new_session=True,
            env={name: value for name, value in variables.items() if value is not None},
        )
    except OSError as error:
        raise PollError(f"cannot run {argv[0]}: {error.strerror}", fix=INSTALL_PROGRAM) from error
    capture.pid = transport.get_pid()
    try:
        await capture.finished.wait()
        if not capture.overflowed:
            # A wrapper's filter, such as tee, may still be passing the output on.
            await _briefly(capture.closed[1])
            await _briefly(capture.closed[2], _STDERR_GRACE_SECONDS)
            for fd in capture.streams:
                await _empty_pipe(transport, capture, fd)
    finally:
        try:
            if not capture.exited.is_set():
                _signal_group(capture.pid, signal.SIGTERM)
                await _briefly(capture.exited)
        finally:
            _signal_group(capture.pid, signal.SIGKILL)
            await _briefly(capture.exited)
            transport.close()
    return transport.get_returncode() or 0


async def _empty_pipe(transport: asyncio.SubprocessTransport, capture: _Capture, fd: int) -> None:
    """Take what is left in a pipe that a grandchild keeps open, as a shared ssh link does."""
    pipe = transport.get_pipe_transport(fd)
    if capture.closed[fd].is_set() or not isinstance(pipe, asyncio.ReadTransport):
        return
    pipe.pause_reading()
    await asyncio.sleep(0)  # what asyncio has already read comes first
    if not pipe.is_closing():
        with contextlib.suppress(BlockingIOError):
            rest = os.read(pipe.get_extra_info("pipe").fileno(), _PIPE_BYTES)
            capture.pipe_data_received(fd, rest)


async def keep_reaping() -> None:
    """Collect the orphans that we inherit as process 1, which would otherwise stay as zombies."""
    loop, child_ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGCHLD, child_ended.set)
    try:
        while True:
            await asyncio.sleep(_REAP_DELAY_SECONDS)
            child_ended.clear()
            if _reap_orphans():
                await child_ended.wait()
    finally:
        loop.remove_signal_handler(signal.SIGCHLD)


def _reap_orphans() -> bool:
    """Reap orphans, and say if all are done. Stop at a command of ours, which asyncio must reap."""
    if not hasattr(os, "waitid"):  # macOS, where we are never process 1
        return True
    ours = {capture.pid for capture in _running}
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in ours or None in ours:  # None is a command that is just starting
                return False
            with contextlib.suppress(ChildProcessError):
                os.waitpid(ended.si_pid, os.WNOHANG)
    return True


def _signal_group(leader: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


async def _briefly(event: asyncio.Event, seconds: float = _GRACE_SECONDS) -> None:
    with contextlib.suppress(TimeoutError):
        # Not `wait_for`, which in Python 3.11 can swallow the cancellation that stops the daemon.
        async with asyncio.timeout(seconds):
            await event.wait()

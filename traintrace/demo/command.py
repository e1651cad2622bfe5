"""`traintrace demo`: the real daemon, as a child process, watching the simulated platforms."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import sys
import tempfile
from asyncio.subprocess import DEVNULL, Process
from pathlib import Path

import aiohttp

from traintrace.demo.history import DAYS
from traintrace.demo.scenario import Scenario
from traintrace.demo.stories.troubled_run import TROUBLED_RUN

LISTENING = re.compile(r"listening on (http://\S+)\s")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SECONDS_TO_STOP = 10
SECONDS_BETWEEN_REPORTS = 1.0
SECONDS_BETWEEN_START_CHECKS = 0.05
ROW = "{:<9} {:<8} {:<15} {:<6} {:<36} {}"


def demo(listen: str, otlp_endpoint: str | None) -> int:
    """Run until interrupted, and return the exit status."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="traintrace-demo-"))
        return asyncio.run(_run(Path(directory), stack, listen, otlp_endpoint))


async def _run(
    directory: Path, stack: contextlib.ExitStack, listen: str, otlp_endpoint: str | None
) -> int:
    interrupted = asyncio.Event()
    for stop_signal in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(stop_signal, interrupted.set)

    _say("traintrace demo: the daemon is real; the clusters and their jobs are simulated.")
    scenario = Scenario(directory, stack)
    config, log = directory / "traintrace.toml", directory / "daemon.log"
    config.write_text(scenario.daemon_config(_free_address(listen), otlp_endpoint), "utf-8")
    daemon = await _start_daemon(config, log, exports_traces=otlp_endpoint is not None)

    show = asyncio.create_task(_show(scenario, log, otlp_endpoint))
    tasks = [show, asyncio.create_task(daemon.wait()), asyncio.create_task(interrupted.wait())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await _stop_daemon(daemon)

    if interrupted.is_set():
        return 0
    if show in done:
        show.result()  # The show is endless, so this raises whatever ended it.
    print(f"The daemon exited with status {daemon.returncode}:", file=sys.stderr)
    print(log.read_text("utf-8", "replace"), file=sys.stderr, end="")
    return daemon.returncode if daemon.returncode and daemon.returncode > 0 else 1


def _free_address(listen: str) -> str:
    """`listen`, or the same host with any free port when that one is taken."""
    host, _, port = listen.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except (ValueError, OverflowError):
        pass  # The daemon explains a malformed address.
    except OSError:
        _say(f"{listen} is not available, so the daemon takes a free port.")
        return f"{host}:0"
    return listen


async def _start_daemon(config: Path, log: Path, *, exports_traces: bool) -> Process:
    # Made-up jobs must not reach a real collector just because the shell names one.
    environment = {
        name: value
        for name, value in os.environ.items()
        if exports_traces or not name.startswith("OTEL_")
    }
    with log.open("wb") as output:
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "traintrace", "run", "--config", str(config)),
            stdin=DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
        )


async def _stop_daemon(daemon: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        daemon.terminate()
    try:
        await asyncio.wait_for(daemon.wait(), SECONDS_TO_STOP)
    except TimeoutError:
        daemon.kill()
        await daemon.wait()


async def _show(scenario: Scenario, log: Path, otlp_endpoint: str | None) -> None:
    async with aiohttp.ClientSession() as session:
        url = await _wait_until_ready(session, log)
        _say(
            f"\n  Pages    {url}/"
            f"\n  Usage    {url}/usage ({DAYS} days of made-up history, at made-up prices)"
            f"\n  Metrics  {url}/metrics"
            f"\n  Ask      {sys.executable} -m traintrace jobs --url {url}"
            f"\n  A run    {sys.executable} -m traintrace why {TROUBLED_RUN} --url {url}"
            f"\n  Traces   {otlp_endpoint or 'not sent; pass --otlp-endpoint URL to send them'}"
            f"\n  Folder   {log.parent} (job files, config and daemon log; removed on exit)"
            "\n\nWhat the daemon says, one line per change. Ctrl-C stops."
            f"\n\n{ROW.format('SOURCE', 'KIND', 'NAME', 'USER', 'JOB', 'STATUS')}"
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(scenario.play())
            tasks.create_task(_print_changes(session, url))


async def _wait_until_ready(session: aiohttp.ClientSession, log: Path) -> str:
    """Return the daemon's base URL once it serves."""
    while True:
        listening = LISTENING.search(await asyncio.to_thread(log.read_text, "utf-8", "replace"))
        if listening and await _get(session, f"{listening[1]}/-/ready") is not None:
            return listening[1]
        await asyncio.sleep(SECONDS_BETWEEN_START_CHECKS)


async def _print_changes(session: aiohttp.ClientSession, url: str) -> None:
    recent = f"{url}/api/v1/jobs?since=2h&limit=1000"  # the history would bury what is happening
    said: dict[str, object] = {}
    while True:
        await asyncio.sleep(SECONDS_BETWEEN_REPORTS)
        if (listing := await _get(session, recent)) is None:
            continue
        jobs = [job for job in json.loads(listing)["jobs"][::-1] if job["name"]]  # once polled
        standing = {job["page"]: (job["state"], job["active"] and job["attention"]) for job in jobs}
        for job in jobs:
            if said.get(job["page"]) != standing[job["page"]]:
                cells = (
                    job[key] for key in ("source", "kind", "name", "user", "job_id", "headline")
                )
                _say(ROW.format(*(cell or "-" for cell in cells)))
        said = dict(standing)


async def _get(session: aiohttp.ClientSession, url: str) -> str | None:
    try:
        async with session.get(url, raise_for_status=True) as response:
            return await response.text()
    except aiohttp.ClientError:
        return None


def _say(text: str) -> None:
    print(text, flush=True)

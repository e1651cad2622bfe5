"""A stand-in for Cerebras' csctl that answers from a simulated cluster's state file.

    python csctl.py CLUSTER_DIRECTORY get jobs --output json

It starts once per poll, so it runs as a script and imports only the standard library.
"""

import json
import os
import sys
import time
from typing import Any

STATE_FILE = "state.json"
CALLS_FILE = "calls.jsonl"
HUNG_PIDS_FILE = "hung-pids.txt"

FINAL_PHASES = ("SUCCEEDED", "FAILED", "CANCELLED")
DEFAULT_MAX_JOBS = 5000
# Longer than any test's patience, yet a hang that nobody kills still ends.
HANG_SECONDS = 600

SHORT_FLAGS = {"-a": "--all-states", "-n": "--namespace", "-o": "--output"}
SWITCHES = ("--all-states",)
FIRST_RELEASE_WITH_FLAG = {
    "--all-states": (2, 0),
    "--csconfig": (2, 0),
    "--output": (2, 0),
    "--namespace": (2, 1),
    "--max-jobs": (2, 5),
}
FIRST_RELEASE_WITH_NULL_ITEMS = (2, 7)

Document = dict[str, Any]


class CommandError(Exception):
    """Ends the program with `Error: ...` on stderr and exit status 1."""


def parse_arguments(
    arguments: list[str], release: tuple[int, ...]
) -> tuple[list[str], dict[str, str]]:
    """Split a command line into its words and its flags, keyed by their long names."""
    words: list[str] = []
    flags: dict[str, str] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-"):
            words.append(argument)
            continue
        if argument.startswith("--"):
            written, _, value = argument.partition("=")
        else:
            written, value = argument[:2], argument[2:].removeprefix("=")
        flag = SHORT_FLAGS.get(written, written)
        if flag not in FIRST_RELEASE_WITH_FLAG or release < FIRST_RELEASE_WITH_FLAG[flag]:
            raise CommandError(f"unknown flag: {written}")
        if flag not in SWITCHES:
            value = value or next(remaining, "")
            if not value:
                raise CommandError(f"flag needs an argument: {written}")
        flags[flag] = value
    return words, flags


def list_jobs(jobs: list[Document], flags: dict[str, str], release: tuple[int, ...]) -> Document:
    if "--all-states" not in flags:
        jobs = [job for job in jobs if job["status"]["phase"] not in FINAL_PHASES]
    if release >= FIRST_RELEASE_WITH_FLAG["--max-jobs"]:
        limit = flags.get("--max-jobs", str(DEFAULT_MAX_JOBS))
        if not limit.isdecimal():
            raise CommandError(f'invalid argument "{limit}" for "--max-jobs" flag')
        jobs = jobs[: int(limit) or None]
    if not jobs and release >= FIRST_RELEASE_WITH_NULL_ITEMS:
        return {"items": None}
    return {"items": jobs}


def find_job(jobs: list[Document], job_id: str) -> Document:
    for job in jobs:
        if job["meta"]["name"] == job_id:
            return job
    # No public capture shows this reply, so the wording is that of a generic gRPC status.
    raise CommandError(f'rpc error: code = NotFound desc = job "{job_id}" not found')


def hang(directory: str) -> None:
    """Block, along with a child that keeps stdout open and ignores SIGTERM."""
    import signal

    child = os.fork()
    if child == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    else:
        append_line(os.path.join(directory, HUNG_PIDS_FILE), f"{os.getpid()} {child}")
    time.sleep(HANG_SECONDS)


def append_line(path: str, line: str) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write(line + "\n")


def answer(directory: str, state: Document, arguments: list[str]) -> Document | None:
    """Return what to print, or None for a call that succeeds and prints nothing."""
    release = tuple(state["release"])
    words, flags = parse_arguments(arguments, release)
    match state["outage"]:
        case "error":
            raise CommandError("rpc error: code = Unavailable desc = simulated outage")
        case "empty_output":
            print("simulated outage: the reply could not be decoded", file=sys.stderr)
            return None
        case "hang":
            hang(directory)
            return None
    if flags.get("--output") != "json":
        raise CommandError("the simulated csctl prints only --output json")
    match words:
        case ["get", "job" | "jobs"]:
            return list_jobs(state["jobs"], flags, release)
        case ["get", "job" | "jobs", job_id]:
            return find_job(state["jobs"], job_id)
    raise CommandError(f'unknown command "{" ".join(words)}" for "csctl"')


def main(directory: str, arguments: list[str]) -> int:
    with open(os.path.join(directory, STATE_FILE), encoding="utf-8") as file:
        state = json.load(file)
    append_line(os.path.join(directory, CALLS_FILE), json.dumps(arguments))
    try:
        reply = answer(directory, state, arguments)
    except CommandError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    if reply is not None:
        print(json.dumps(reply, indent=2, sort_keys=True))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))

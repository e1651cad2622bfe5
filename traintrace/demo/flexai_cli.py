"""A stand-in for FlexAI's CLI that answers from a simulated account's state file.

    python flexai_cli.py ACCOUNT_DIRECTORY training inspect NAME --json

It starts once per call, so it runs as a script and imports only the standard library.
The list's columns, and every key of a job but `runtime.status`, are guesses.
"""

import fcntl
import json
import os
import sys
import time

STATE_FILE = "state.json"
CALLS_FILE = "calls.jsonl"
RECORD_CALLS_BYTES = 2**20  # the demo may run for days


def main(directory: str, arguments: list[str]) -> int:
    os.chdir(directory)
    with open(STATE_FILE, encoding="utf-8") as file:
        state = json.load(file)
    with open(CALLS_FILE, "a", encoding="utf-8") as calls:
        try:
            fcntl.flock(calls, fcntl.LOCK_EX | fcntl.LOCK_NB)
            overlapped = False
        except BlockingIOError:
            overlapped = True
        if calls.tell() < RECORD_CALLS_BYTES:
            print(json.dumps([arguments, overlapped]), file=calls, flush=True)
        words = [word for word in arguments if word != "--json"]
        scripted = state["scripted"].get(" ".join(words), {})
        time.sleep(scripted.get("delay", state["delay"]))
        exit_code, text = scripted.get("reply") or _answer(state["jobs"], words)
    (sys.stderr if exit_code else sys.stdout).buffer.write(text.encode())
    return int(exit_code)


def _answer(jobs: dict[str, dict[str, dict[str, object]]], words: list[str]) -> tuple[int, str]:
    match words:
        case ["training", "list"]:
            rows = [f" {name} │ {job['runtime']['status']}" for name, job in jobs.items()]
            return 0, "\n".join([" NAME │ STATUS", "──────┼───────", *rows, ""])
        case ["training", "inspect" | "checkpoints", name] if name not in jobs:
            code = ' {"code":"ET0002"}' if os.environ.get("DEBUG") == "1" else ""
            return 1, f"Error: no such training job{code}\n"
        case ["training", "inspect", name]:
            return 0, json.dumps({k: v for k, v in jobs[name].items() if k != "checkpoints"})
        case ["training", "checkpoints", name]:
            saved = jobs[name]["checkpoints"].values()
            return 0, json.dumps([pair[0] for pair in saved if isinstance(pair, list)])
        case ["checkpoint", "inspect", checkpoint_id]:
            for job in jobs.values():
                if isinstance(pair := job["checkpoints"].get(checkpoint_id), list):
                    return 0, json.dumps({"status": {"status": "available", "metadata": pair[1]}})
            return 1, "Error: Unknown Checkpoint\n"
    return 2, "Error: unknown command\n"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))

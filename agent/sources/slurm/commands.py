"""Runs Slurm's commands, and splits what they print into rows of named fields."""

import io
import os
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache

from agent.collect.plugin.collectors import MAX_LINE_BYTES, PollError, UnavailableError
from agent.collect.plugin.settings import Command, argv_of
from agent.model import values
from agent.readers.command import run_command
from agent.sources.slurm import accounting, capacity, listing
from agent.sources.slurm.settings import SlurmSettings

SEPARATOR = "\0"  # which no field can hold
_END_OF_ROW = SEPARATOR + "\n"
_BLOCK_BYTES = 2**16
_OTHER_FIELDS = "other fields than were asked for"

# These would change what is listed, or how, without a word.
_OPTION_VARIABLES = (
    *("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SLURM_JSON", "SLURM_YAML"),
    "SLURM_CLUSTERS",  # `sacct` ignores it, and would tell of another cluster's jobs
)
_ENVIRONMENT = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "TZ": "UTC"}
_NO_ACCOUNTING = "accounting storage is disabled"
# What a command may say, and what that means. Its own words could repeat its environment.
_FAULTS = {
    "Unable to contact slurm controller": "cannot contact the controller",
    "Socket timed out": "got no answer from the controller in time",
    "persistent connection": "cannot contact the accounting database",
    "Problem talking to the database": "cannot contact the accounting database",
    "configuration source": "cannot find slurm.conf",
    "slurm.conf": "cannot read slurm.conf",
    "unge": "cannot authenticate through munge",
    "Invalid user": "does not know one of `users`",
    "Too wide of a date range": "may not ask for so long a time",
    "Access/permission denied": "was denied access",
}


async def squeue(settings: SlurmSettings) -> list[str]:
    # A single user is the one filter that saves the controller any work.
    own = [f"--user={settings.users[0]}"] if len(settings.users) == 1 else []
    # The order gives each job's place. Its priority would too, but would change every row.
    options = ["--states=all", "--sort=-p,i", *own]
    return await _formatted(settings.squeue, options, listing.COLUMNS)


async def sinfo(settings: SlurmSettings) -> list[dict[str, str]]:
    rows = await _formatted(settings.sinfo, ["--Node"], capacity.COLUMNS)
    return [named(row, capacity.COLUMNS) for row in rows]


async def sacct_of_jobs(
    settings: SlurmSettings, slurm_ids: Sequence[str], columns: Sequence[str] = accounting.COLUMNS
) -> list[dict[str, str]]:
    rows = await sacct(settings, "--allusers", f"--jobs={','.join(slurm_ids)}", columns=columns)
    return [named(row, columns) for row in rows]


async def sacct_between(settings: SlurmSettings, start: float, end: float) -> list[str]:
    whose = f"--user={','.join(settings.users)}" if settings.users else "--allusers"
    return await sacct(settings, whose, *window(start, end))


def window(start: float, end: float) -> list[str]:
    first, last = (f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S}" for at in (start, end))
    return [f"--starttime={first}", f"--endtime={last}"]


async def configuration(settings: SlurmSettings) -> dict[str, str]:
    lines = (
        (await _run(settings.scontrol, ["show", "config"])).decode(errors="replace").splitlines()
    )
    pairs = (line.partition("=") for line in lines)
    return {key.strip(): value.strip() for key, _, value in pairs}


def named(row: str, columns: Sequence[str]) -> dict[str, str]:
    """Give the fields by their names in lower case."""
    return dict(zip(_lower(tuple(columns)), row.split(SEPARATOR), strict=True))


@cache
def _lower(columns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(str.lower, columns))


def split_rows(output: bytes, delimiter: str, width: int) -> list[str]:
    """Split output in which the delimiter follows every field. Raises `ValueError`."""
    rows, begun, lines = [], "", io.BytesIO(output)
    # A long queue's output is tens of megabytes, so no copy of the whole is made.
    while block := lines.read(_BLOCK_BYTES) + lines.readline():
        text = begun + block.decode(errors="replace").replace(delimiter, SEPARATOR)
        *ended, rest = text.split(_END_OF_ROW)
        begun = ""
        for piece in ended:
            row = begun + piece
            if (separators := row.count(SEPARATOR)) >= width:
                raise ValueError(_OTHER_FIELDS)
            # A name that begins with a line break looks like the end of a row.
            begun = row + _END_OF_ROW if separators < width - 1 else ""
            if not begun:
                rows.append(row)
        if len(begun := begun + rest) > MAX_LINE_BYTES:
            break
    if begun.strip():
        raise ValueError(_OTHER_FIELDS)
    return rows


def _new_delimiter() -> str:
    """Give a random delimiter. Slurm escapes nothing, so a job's name could hold a fixed one."""
    return f"@{secrets.token_hex(4)}@"


async def _formatted(command: Command, options: list[str], columns: Sequence[str]) -> list[str]:
    delimiter = _new_delimiter()
    format_ = "--Format=" + ",".join(f"{column}:{delimiter}" for column in columns)
    return await _rows(command, ["--noheader", "--all", *options, format_], delimiter, len(columns))


async def sacct(
    settings: SlurmSettings, *selection: str, columns: Sequence[str] = accounting.COLUMNS
) -> list[str]:
    delimiter = _new_delimiter()
    options = ["--allocations", "--duplicates", "--noheader", "--parsable", *selection]
    options += [f"--delimiter={delimiter}", f"--format={','.join(columns)}"]
    return await _rows(settings.sacct, options, delimiter, len(columns))


async def _rows(command: Command, options: list[str], delimiter: str, width: int) -> list[str]:
    output = await _run(command, options)
    try:
        return split_rows(output, delimiter, width)
    except ValueError as error:
        fix = "Use Slurm's own command, of release 21.08 or later, and no wrapper that reformats."
        raise PollError(f"{_name(command)} printed {error}", fix=fix) from error


async def _run(command: Command, options: list[str]) -> bytes:
    inherited = [name for name in os.environ if name.startswith(_OPTION_VARIABLES)]
    output = await run_command(
        [*argv_of(command), *options], dict.fromkeys(inherited) | _ENVIRONMENT
    )
    if _NO_ACCOUNTING in output.stderr:
        raise UnavailableError("the cluster keeps no accounting, which costs only history")
    fault = next((fault for words, fault in _FAULTS.items() if words in output.stderr), None)
    # An empty list is believed only if nothing went wrong on the way to it.
    if output.exit_code or (fault and "error" in output.stderr and not output.stdout):
        raise PollError(f"{_name(command)} {fault or f'exited with {output.exit_code}'}")
    return output.stdout


def _name(command: Command) -> str:
    return values.text(os.path.basename(argv_of(command)[-1])) or ""

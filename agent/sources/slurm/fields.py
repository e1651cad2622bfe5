"""Reads single values as Slurm's commands print them."""

import re
from collections.abc import Iterator
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

from agent.model import values

_NOT_SET = frozenset({"", "N/A", "n/a", "(null)", "Unknown", "None", "none", "None assigned"})
_DURATION = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,5}):)?(\d{1,5}):(\d\d)", re.ASCII)
_LOCAL_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*", re.ASCII)
_TRES_GPUS = re.compile(r"(?:^|,)gres/gpu(?::([^=,]+))?=(\d{1,9})(?=,|$)", re.ASCII)
_GRES_GPUS = re.compile(
    r"(?:gres[:/])?gpu(?::(?!\d+$)([^:=]*))?(?::no_consume)?(?:[:=](\d{1,9}))?", re.ASCII
)
_TASK_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", re.ASCII)
_DEPENDENCY = re.compile(r"after\w*((?::\d+(?:_(?:\d+|\*))?(?:\+\d+)?)+)", re.ASCII)
_MAX_NODE_NAMES = 100_000  # more than any cluster has, so it stops only a garbled list


class Gpus(NamedTuple):
    number: int = 0
    type: str | None = None


@lru_cache(maxsize=4096)  # users, partitions and reasons repeat, and so share one string
def word(value: str) -> str | None:
    return None if value in _NOT_SET else values.text(value)


@lru_cache(maxsize=1024)
def count(value: str) -> int | None:
    """Give a whole number, or the lower end of a range such as `2-4`."""
    first = value.partition("-")[0]
    return int(first) if first.isascii() and first.isdigit() and len(first) < 10 else None


def moment(value: str, zone: tzinfo | None = None, not_before: float | None = None) -> float | None:
    """Give epoch seconds for an epoch or a local time. Raises `ValueError` for anything else."""
    if value in _NOT_SET:
        return None
    if value.isdigit():
        return _epoch(value)
    if not _LOCAL_TIME.fullmatch(value):
        raise ValueError("not a time")
    written = datetime.fromisoformat(value)
    if not 1970 < written.year < 2200:
        return None
    if zone and not written.tzinfo:
        written = written.replace(tzinfo=zone)
    at = written.timestamp()
    # When the clocks go back, an hour's times occur twice.
    return written.replace(fold=1).timestamp() if not_before and at < not_before else at


@lru_cache(maxsize=1024)  # a row often has the same time twice, and its neighbours have it too
def _epoch(digits: str) -> float | None:
    return values.instant(int(digits[:20]))


@lru_cache(maxsize=1024)
def seconds(value: str) -> float | None:
    """Read `[days-][hours:]minutes:seconds`. `UNLIMITED` and `Partition_Limit` give None."""
    if not (parts := _DURATION.fullmatch(value)):
        return None
    days, hours, minutes, secs = (int(part or 0) for part in parts.groups())
    return float(((days * 24 + hours) * 60 + minutes) * 60 + secs)


@lru_cache(maxsize=4096)
def gpus_in_tres(tres: str) -> Gpus:
    """Give the GPUs in a TRES list. `gres/gpu=8,gres/gpu:a100=8` is eight, and not sixteen."""
    found = {type_: int(number) for type_, number in _TRES_GPUS.findall(tres)}
    total = found.pop("", None)
    return Gpus(total or sum(found.values()), one_type(found))


def cpus_in_tres(tres: str) -> int:
    cpus = re.search(r"(?:^|,)cpu=(\d{1,9})", tres, re.ASCII)
    return int(cpus[1]) if cpus else 0


def gpus_by_type(gres: str) -> dict[str, int]:
    """Read a list such as `gpu:a100:4(S:0-1),shard:8`. GPUs of no type are under ""."""
    found: dict[str, int] = {}
    for entry in re.sub(r"\([^()]*\)", "", gres).split(","):
        if gpu := _GRES_GPUS.fullmatch(entry):
            type_ = gpu[1] or ""
            found[type_] = found.get(type_, 0) + int(gpu[2] or 1)
    return found


def gpus_in_gres(gres: str, times: int = 1) -> Gpus:
    found = gpus_by_type(gres)
    return Gpus(sum(found.values()) * times, one_type(found))


def one_type(found: dict[str, int]) -> str | None:
    return values.text("+".join(sorted(filter(None, found))))


def exit_status(value: str) -> tuple[int | None, int | None]:
    """Give the exit code and the signal, from `3:0` or from a raw wait status."""
    code, colon, signal = value.partition(":")
    if colon:
        return count(code) or None, count(signal) or None
    status = count(value) or 0
    return status >> 8 & 0xFF or None, status & 0x7F or None


def task_ranges(expression: str) -> list[range]:
    """Read an array's waiting tasks, such as `0,2-9:2%4`. A list that was cut ends in dots."""
    if expression in _NOT_SET:
        return []
    listed = expression.strip("[]").partition("%")[0].split(",")
    parts = filter(None, map(_TASK_RANGE.fullmatch, listed))
    ranges = (range(int(p[1]), int(p[2] or p[1]) + 1, int(p[3] or 1)) for p in parts)
    return [tasks for tasks in ranges if tasks]


@lru_cache(maxsize=1024)
def dependencies(value: str) -> tuple[str, ...]:
    """Give the ids in `afterok:13(unfulfilled),afterany:15_*`. A `+10` there is a delay."""
    named = (id_ for ids in _DEPENDENCY.findall(value) for id_ in ids[1:].split(":"))
    return tuple(dict.fromkeys(id_.partition("+")[0].removesuffix("_*") for id_ in named))


@lru_cache(maxsize=1024)
def node_names(node_list: str, limit: int = _MAX_NODE_NAMES) -> tuple[str, ...]:
    """Give the first of the names in a list such as `a[01-04,7],b1`."""
    if node_list in _NOT_SET:
        return ()
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\[\]]*\])+", node_list[: 64 * limit]):
        for name in _expanded(entry):
            if len(names) == limit:
                return tuple(names)
            names.append(values.text(name) or "")
    return tuple(names)


def _expanded(entry: str) -> Iterator[str]:
    # Only the last brackets are expanded, which is all that Slurm itself ever prints.
    if not (parts := re.fullmatch(r"(.*)\[([\d,-]+)\]([^\[]*)", entry, re.ASCII)):
        yield entry
        return
    for span in parts[2].split(","):
        width = len(span.partition("-")[0])
        for numbers in task_ranges(span):
            yield from (f"{parts[1]}{number:0{width}}{parts[3]}" for number in numbers)

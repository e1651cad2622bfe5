"""Writes the names of many nodes as one short text, such as `gpu[001-128],spare7`, and back."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from urllib.parse import unquote

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})", re.DOTALL)
_RANGE = re.compile(r"(.*)\[([0-9]+)-([0-9]+)\]", re.DOTALL)
_ESCAPES = {ord(mark): f"%{ord(mark):X}" for mark in "%,[]"}


def folded(names: Iterable[str]) -> str:
    """Give the text, in which names that count upwards share an entry. Their order is kept."""
    return _folded(tuple(names))  # decoded JSON and msgpack give lists, which no cache takes


@lru_cache(maxsize=1024)
def _folded(names: tuple[str, ...]) -> str:
    def series(item: tuple[int, str]) -> object:
        index, name = item
        parts = _NUMBERED.fullmatch(name)
        return (parts[1], len(parts[2]), int(parts[2]) - index) if parts else index

    entries = []
    for _, items in groupby(enumerate(filter(None, names)), series):
        first, *others = (name for _, name in items)
        if others and (parts := _NUMBERED.fullmatch(first)):
            stem = parts[1]
            entries.append(f"{stem.translate(_ESCAPES)}[{parts[2]}-{others[-1][len(stem) :]}]")
        else:
            entries.append(first.translate(_ESCAPES))
    return ",".join(entries)


@lru_cache(maxsize=1024)
def unfolded(text: str | None) -> tuple[str, ...]:
    names: list[str] = []
    for entry in text.split(",") if text else ():
        if parts := _RANGE.fullmatch(entry):
            stem, width = unquote(parts[1]), len(parts[2])
            names += (f"{stem}{n:0{width}}" for n in range(int(parts[2]), int(parts[3]) + 1))
        else:
            names.append(unquote(entry))
    return tuple(names)

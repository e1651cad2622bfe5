"""Slices csctl's tables at their headers' offsets, because cells can be blank or hold spaces."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from agent.collect.plugin.collectors import FormatError, require_few_faults, require_short_lines
from agent.model.observations import Rejection
from agent.model.states import RejectReason
from agent.readers.jsontext import printed_text
from agent.sources.cerebras.mappings import Resource

Row = dict[str, str]

# As in `$ `, `(venv) alice@host:~$ `, `[alice@host ~]$ `, `host% ` and `PS C:\> `.
_PROMPT = re.compile(r"(?:\(\S+\) )?(?:PS |\S+@\S+ )?(?:\[[^\]]*\]|\S*) ?[$#%>\u276f](?: |$)")


class _Layout(NamedTuple):
    resource: Resource
    key: str  # the column that names a row
    filled: str  # a column that no real row leaves blank
    others: frozenset[str] = frozenset()


# The server chooses the columns, so a layout is known by those that it cannot do without.
_LAYOUTS = (
    _Layout(Resource.JOBS, "NAME", "PHASE", frozenset({"AGE"})),
    _Layout(Resource.CLUSTER, "NAME", "TYPE", frozenset({"STATE", "SYSTEM-IN-USE"})),
    _Layout(Resource.CLUSTER, "NAME", "TYPE", frozenset({"STATE", "CPU"})),
    _Layout(Resource.WORKER_CACHE, "NODE", "DISK USAGE"),
    _Layout(Resource.VOLUMES, "NAME", "TYPE", frozenset({"CONTAINERPATH"})),
    _Layout(Resource.SESSIONS, "NAME", "SYSTEMS", frozenset({"NODEGROUPS"})),
)
_COLUMNS = frozenset(
    {
        *("SESSION", "NAME", "TYPE", "PRIORITY", "AGE", "DURATION", "PHASE", "SYSTEMS", "USER"),
        *("LABELS", "WORKFLOW", "DASHBOARD", "CPU", "MEM", "SYSTEM-IN-USE", "JOBID", "JOBLABELS"),
        *("STATE", "NOTES", "NODE", "DISK USAGE", "CONTAINERPATH", "SERVER", "SERVERPATH"),
        *("READONLY", "NODEGROUPS", "CRD-NODES", "REDUNDANCY", "LAST-ACTIVE"),
    }
)
_HEADER = re.compile(r"[ \t]{0,1000}[A-Z][A-Z0-9 \t_%()/-]{0,100000}")
_HEADING = re.compile(r"DISK USAGE|\S+")
_NAME = re.compile(r"\w[\w./-]*")


@dataclass(slots=True)
class Table:
    rows: dict[str, Row] = field(default_factory=dict)  # by name; a later row replaces an earlier
    rejections: list[Rejection] = field(default_factory=list)


class _Header(NamedTuple):
    layout: _Layout
    starts: dict[str, int]


def has_table(lines: Sequence[str]) -> bool:
    return any(map(_header_of, lines))


def parse_tables(lines: Sequence[str]) -> dict[Resource, Table]:
    """Give the tables among the lines. Each runs from its header to the next header or prompt."""
    require_short_lines(lines)
    tables: dict[Resource, Table] = {}
    header = None
    for number, line in enumerate(lines, 1):
        if found := _header_of(line):
            header = found
            tables.setdefault(header.layout.resource, Table())
        elif _PROMPT.match(line):
            header = None
        elif header and line.strip(" \t-=`"):
            table = tables[header.layout.resource]
            if row := _row_of(line.expandtabs(), header):
                table.rows[row[header.layout.key]] = row
            else:
                detail = "the row does not line up with the table's header"
                table.rejections.append(Rejection(RejectReason.MALFORMED, detail, number))
                require_few_faults(len(table.rejections), detail)
    if not tables:
        raise FormatError("it has no table with a known header")
    for resource, table in tables.items():
        if table.rejections and not table.rows:
            raise FormatError(f"no row of the {resource} table lines up with its header")
    return tables


def _header_of(line: str) -> _Header | None:
    if not _HEADER.fullmatch(line):
        return None
    starts = {match[0]: match.start() for match in _HEADING.finditer(line.expandtabs())}
    for layout in _LAYOUTS:
        if {layout.key, layout.filled, *layout.others} <= starts.keys():
            return _Header(layout, _without_later_words(starts))
    return None


def _without_later_words(starts: dict[str, int]) -> dict[str, int]:
    """Give the real columns. An unknown word one space after another is part of that heading."""
    ends = {start + len(name) for name, start in starts.items()}
    joined = {name: start for name, start in starts.items() if start - 1 not in ends}
    return joined | {name: start for name, start in starts.items() if name in _COLUMNS}


def _row_of(line: str, header: _Header) -> Row | None:
    names = sorted(header.starts, key=header.starts.__getitem__)
    cuts = [header.starts[name] for name in names[1:]]
    if any(cut < len(line) and line[cut - 1] != " " for cut in cuts):
        return None
    spans = zip(names, [0, *cuts], [*cuts, len(line)], strict=True)
    row = {name: line[start:end].strip() for name, start, end in spans}
    return row if _NAME.fullmatch(row[header.layout.key]) and row[header.layout.filled] else None


def lines_of(data: bytes) -> list[str]:
    # Chat tools and wikis keep columns aligned with no-break spaces.
    content = printed_text(data).replace("\xa0", " ")
    if "\r" in content:
        content = re.sub(r"(?<!\r)\r++\n", "\n", content).replace("\r", "\n")
    return content.split("\n")

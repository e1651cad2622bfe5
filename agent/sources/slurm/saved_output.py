"""`sacct` output that someone saved, with its header."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, combinations_with_replacement, islice

from msgspec.structs import replace

from agent.collect.plugin.collectors import (
    DocumentFormat,
    FileContext,
    FormatError,
    require_few_faults,
    require_short_lines,
)
from agent.model.observations import Batch, JobFacts, Observation, Rejection, Transition
from agent.model.states import FINAL, RejectReason, State
from agent.sources.slurm import fields
from agent.sources.slurm.accounting import (
    COLUMNS,
    JOB_ID,
    Row,
    attempts_by_job,
    observe,
    read_row,
    with_zero_gpus,
)
from agent.sources.slurm.identity import Identities
from agent.sources.slurm.mappings import INTERRUPTIONS
from agent.sources.slurm.records import Record, is_wanted, state_of

_COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 --starttime=now-30days "
    f"--format={','.join(COLUMNS)}"
)
# A header has one name that only `sacct` prints, and one more of either kind.
_OWN_NAMES = frozenset({"jobid", "jobidraw", "alloctres", "reqtres", "allocgres", "alloccpus"})
_NAMES = _OWN_NAMES | {"elapsed", "elapsedraw", *map(str.lower, COLUMNS)}
_ROW_WITHOUT_HEADER = re.compile(
    rf"\s*(?:{JOB_ID.pattern})(?:\||  ).*\b(?:COMPLETED|FAILED|CANCELLED|TIMEOUT|RUNNING|PENDING)\b"
)
_HEADER_WITHIN = 4096
_NO_GPUS = (
    "no job in it shows GPUs, so their hours are not known: "
    "Slurm keeps them only if AccountingStorageTRES lists gres/gpu"
)
_NO_START = (
    "it lacks Start and End, so waits are not known, and hours are dated from each job's Submit"
)

# A job's owner writes these, so they may hold the delimiter, or a line break.
_FREE_TEXT = frozenset(
    {"jobname", "comment", "admincomment", "systemcomment", "submitline", "workdir", "constraints"}
    | {"stdout", "stderr", "stdin", "extra", "container", "wckey", "licenses"}
)
_TIME = re.compile(r"\d{9,}|\d{4}-.*|Unknown|None|N/A|")
_SHAPES = {
    **dict.fromkeys(("jobid", "jobidraw"), JOB_ID),
    **dict.fromkeys(("submit", "eligible", "start", "end"), _TIME),
    "state": re.compile(r"[A-Z_]+\+?(?: by \S+)?"),
}
_FENCE = "```"  # around output that was pasted
_MAX_LINES_OF_A_ROW = 200
_MAX_READINGS = 500
_ROWS_OF_A_PART = 500


class Table:
    def __init__(self, header: str) -> None:
        delimiter = re.search(r'[^\w "]+|$', header)
        self._header = header
        self._delimiter = (delimiter and delimiter[0]) or "|"
        self.columns = [
            re.sub(r'[ _"]', "", name).lower() for name in header.split(self._delimiter)
        ]
        self._free = [index for index, name in enumerate(self.columns) if name in _FREE_TEXT]

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, Row | None]]:
        """Give each row with the index of its line. None stands for one that cannot be split."""
        # Slurm never quotes, but a spreadsheet that has saved the file again may.
        if self._header.startswith('"') or self._delimiter in (",", ";", "\t"):
            return self._quoted_rows(lines)
        return self._plain_rows(lines)

    def _quoted_rows(self, lines: Iterable[str]) -> Iterator[tuple[int, Row | None]]:
        last = ""
        ended = (f"{(last := line)}\n" for line in lines)
        reader = csv.reader(ended, delimiter=self._delimiter[0])
        try:
            for cells in reader:
                if any(cells) and last != self._header:
                    yield reader.line_num - 1, self._row(cells)
        except csv.Error as error:
            raise FormatError(f"a quotation mark is not closed: {error}") from error

    def _row(self, cells: list[str]) -> Row | None:
        if len(cells) == len(self.columns):
            return dict(zip(self.columns, map(str.strip, cells), strict=True))
        return self._with_stray_delimiters(cells)

    def _plain_rows(self, lines: Iterable[str]) -> Iterator[tuple[int, Row | None]]:
        first, cells = 0, list[str]()  # the row that the next line may yet add to
        for index, line in enumerate(lines):
            may_go_on = cells and self._free and index < first + _MAX_LINES_OF_A_ROW
            if may_go_on and self._goes_on(cells, line):
                cells = self._with_line(cells, line)
                continue
            if cells:
                yield first, self._row(cells)
            is_row = line.strip() and line not in (self._header, _FENCE)
            first, cells = index, line.split(self._delimiter) if is_row else []
        if cells:
            yield first, self._row(cells)

    def _goes_on(self, cells: list[str], line: str) -> bool:
        """Say whether a line is the rest of a row in whose text there was a line break."""
        width = len(self.columns)
        if line.count(self._delimiter) >= width - 1:
            return self._free[0] == 0 and len(cells) < width
        if len(cells) < width or (cells[-1] and not self.columns[-1]):  # `--parsable` ends in one
            return len(cells) > self._free[0]
        first, *others = line.split(self._delimiter)
        if self._free[-1] == width - 1:
            return line not in ("", _FENCE) and not (others and JOB_ID.fullmatch(first))
        # With a delimiter in it too, the text's first line can look like a whole row.
        is_rest = len(others) == width - 1 - self._free[-1] < self._free[0]
        longer = self._with_line(cells, line)
        return is_rest and not JOB_ID.fullmatch(first) and bool(self._with_stray_delimiters(longer))

    def _with_line(self, cells: list[str], line: str) -> list[str]:
        first, *others = line.split(self._delimiter)
        return [*cells[:-1], f"{cells[-1]} {first}", *others]

    def _with_stray_delimiters(self, cells: list[str]) -> Row | None:
        """Try each way of sharing them among the columns of free text. Keep what all agree on."""
        surplus = len(cells) - len(self.columns)
        if not 0 <= surplus < _MAX_READINGS:
            return None
        ways = list(islice(combinations_with_replacement(self._free, surplus), _MAX_READINGS))
        if len(ways) == _MAX_READINGS:
            return None
        readings = [row for way in ways if _is_plausible(row := self._joined(cells, way))]
        if not readings:
            return None
        return {
            name: cell if all(row[name] == cell for row in readings) else ""
            for name, cell in readings[0].items()
        }

    def _joined(self, cells: list[str], owners: tuple[int, ...]) -> Row:
        rest = iter(cells)
        return {
            name: self._delimiter.join(islice(rest, 1 + owners.count(index)))
            for index, name in enumerate(self.columns)
        }


def _is_plausible(row: Row) -> bool:
    return all(shape.fullmatch(row[name]) for name, shape in _SHAPES.items() if name in row)


def _lines(blocks: Iterable[bytes]) -> Iterator[str]:
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder, begun = io.IncrementalNewlineDecoder(utf8, translate=True), ""
    for block in chain(blocks, [b""]):
        lines = (begun + decoder.decode(block, final=not block)).split("\n")
        require_short_lines(lines)
        begun = lines.pop()
        yield from lines
    yield begun


def _is_header(line: str) -> bool:
    names = {*re.findall(r"\w+", line.lower()), *Table(line).columns} - {""}
    delimiters = {between.strip(' "') for between in re.findall(r"\b\W+\b", line)}
    return (
        len(names & _NAMES) > 1
        and not names.isdisjoint(_OWN_NAMES)
        and len(delimiters - {""}) <= 1
        and not any(name[0].isdigit() for name in names)
    )


def _recognises(head: bytes) -> bool:
    lines = list(_lines([head[:_HEADER_WITHIN]]))
    return any(map(_is_header, lines)) or bool(_ROW_WITHOUT_HEADER.match(lines[0]))


def _with_command(fault: str) -> str:
    return f"{fault}; save the output of: {_COMMAND}"


def _parse(data: bytes, file: FileContext) -> Batch:
    whole = Batch()
    for part, _ in _parse_in_parts([data], file):
        whole.extend(part)
    return whole


def _parse_in_parts(blocks: Iterable[bytes], file: FileContext) -> Iterator[tuple[Batch, float]]:
    lines = _lines(blocks)
    skipped, header = next((each for each in enumerate(lines, 1) if _is_header(each[1])), (0, ""))
    if not header:
        raise FormatError(_with_command("it has no header"))
    table = Table(header)
    faults = [Rejection(RejectReason.INVALID, _with_command(each)) for each in _check(table)]
    rows = ((skipped + index + 1, row) for index, row in table.rows(lines))
    records = _records(rows, file, faults)
    if any(each.lists_resources for each in records) and not any(each.gpus for each in records):
        faults.append(Rejection(RejectReason.INVALID, _NO_GPUS))
    yield Batch(rejections=faults), 0.0
    undated = bool(_lacking(table, "Start End"))
    for batch, share in _observe(records, file):
        if undated or _lacking(table, "Submit"):
            batch.observations = [_with_no_wait(s, undated=undated) for s in batch.observations]
        yield batch, share


def _check(table: Table) -> Iterator[str]:
    """Say which figures the columns cannot give. Raises `FormatError` if they give no job."""
    if len(table.columns) == 1:
        raise FormatError(_with_command("its columns are padded and cut"))
    has_elapsed = not _lacking(table, "Elapsed ElapsedRaw")
    times = ("Start End Submit",) if has_elapsed else ("Start", "End")
    if lacking := _lacking(table, "JobID JobIDRaw", "State", *times):
        raise FormatError(_with_command(f"it lacks {lacking}"))
    if _lacking(table, "Start End"):
        yield _NO_START
    elif _lacking(table, "Submit"):
        yield "it lacks Submit, so waits are not known"
    if _lacking(table, "AllocTRES ReqTRES"):
        yield "it lacks AllocTRES, so GPUs are not counted"


def _with_times(row: Row, file: FileContext) -> Row:
    """Fill in the times that the row has no column for, from the others and from Elapsed."""
    if "submit" in row and "start" in row and "end" in row:
        return row
    submit, start, end = (
        fields.moment(row.get(name, ""), file.settings.zone) for name in ("submit", "start", "end")
    )
    elapsed = fields.count(row.get("elapsedraw", "")) or fields.seconds(row.get("elapsed", "0:00"))
    if elapsed is None:
        raise ValueError("its Elapsed is not like 1-02:30:00")
    word = row["state"].partition(" ")[0].rstrip("+")
    is_over = state_of(word) in FINAL or word in INTERRUPTIONS
    if "start" not in row and elapsed:
        until = end if is_over else file.modified_at
        start = until - elapsed if until else submit
    if "end" not in row and is_over and (began := start or submit):
        end = began + elapsed
    times = {"submit": submit or start or end, "start": start, "end": end}
    return {name: str(int(at)) if at else "" for name, at in times.items()} | dict(row)


def _with_no_wait(seen: Observation, *, undated: bool) -> Observation:
    """Mark the times that were filled in, so that no wait and no coverage rests on them."""
    if isinstance(seen, Transition) and (undated or seen.state is State.PENDING):
        return replace(seen, observed=True)
    if isinstance(seen, JobFacts):
        return replace(seen, submitted_at=None, ended_at=None if undated else seen.ended_at)
    return seen


def _records(
    rows: Iterable[tuple[int, Row | None]], file: FileContext, faults: list[Rejection]
) -> list[Record]:
    records: list[Record] = []
    zone, line = file.settings.zone, None
    for line, row in rows:
        if faults:
            require_few_faults(len(faults), faults[-1].detail)
        if row is None:
            detail = f"line {line} does not have the header's columns"
            faults.append(Rejection(RejectReason.MALFORMED, detail, line))
            continue
        try:
            if record := read_row(_with_times(row, file), zone):
                records.append(record)
        except ValueError as error:
            faults.append(Rejection(RejectReason.INVALID, f"line {line}: {error}", line))
    if line and not records:
        causes = (fault.detail for fault in faults if fault.line)
        cause = next(causes, "every JobID has a dot, as a job's steps do")
        raise FormatError(_with_command(cause))
    return records


def _observe(records: list[Record], file: FileContext) -> Iterator[tuple[Batch, float]]:
    """Give the jobs in parts. This empties `records`, so that their memory is freed as it goes."""
    # A file's own time changes when it is copied. It was saved no earlier than all that it tells.
    times = (record.ended_at or record.started_at or record.submitted_at for record in records)
    saved_at = max((at for at in times if at <= file.read_at), default=file.modified_at) + 1
    records[:] = with_zero_gpus([each for each in records if is_wanted(each, file.settings)])
    records.sort(key=_number)
    records.reverse()
    total = len(records)
    while records:
        part, batch = [records.pop()], Batch()
        while records and (
            len(part) < _ROWS_OF_A_PART or _number(records[-1]) == _number(part[-1])
        ):
            part.append(records.pop())
        for job_id, attempts in attempts_by_job(part, Identities(file.jobs)).items():
            for record in attempts:
                at = saved_at if record is attempts[-1] else record.submitted_at
                batch.extend(observe(record, job_id, None, at, file.settings))
        yield batch, 1 - len(records) / total


def _number(record: Record) -> str:
    """Give the number of a row's job or array. Rows that share it are told apart together."""
    return record.group or record.slurm_id


def _lacking(table: Table, *needed: str) -> str:
    """Name the missing columns. Each of `needed` lists alternatives, of which one will do."""
    absent = (names for names in needed if set(names.lower().split()).isdisjoint(table.columns))
    return ", ".join(names.split()[0] for names in absent)


SAVED_OUTPUT = DocumentFormat(
    name="sacct output",
    file_names=(),
    recognises=_recognises,
    parse=_parse,
    commit_each=True,
    parse_in_parts=_parse_in_parts,
)

"""Picks the operations and the errors out of a JSON log.

`read_carefully` defines what a line means. `read_records` gives the same result several times
quicker, by decoding whole runs of ordinary lines at once.
"""

import io
import re
from collections.abc import Iterable
from itertools import compress
from operator import not_
from typing import Annotated, Final, Literal, NamedTuple

from msgspec import Meta, Struct, json

from agent.collect.plugin.collectors import FormatError
from agent.joblog.tracebacks import exception_in
from agent.model import values
from agent.model.observations import Rejection
from agent.model.states import RejectReason
from agent.model.totals import OTHER_OPERATION
from agent.readers.jsontext import (
    PLAIN_TEXT,
    decode_lines,
    is_plain_text,
    object_lines,
    parse_json,
    parse_json_line,
)

OPERATION_EVENT: Final = "job_metrics"
_MARK = OPERATION_EVENT.encode()
_ESCAPED_LETTER = re.compile(rb"\\u00[4-7]")
_BRACE = ord("{")
_FEWEST_AT_ONCE = 16
_MAX_DURATION_SECONDS = 366 * 86400
_MAX_BYTES = 2**53
_TIME_KEYS = ("ts", "time", "timestamp", "asctime")
_FAILURE_KEYS = (
    "err",
    "error_message",
    "exception",
    "exc_info",
    "traceback",
    "stack_trace",
    "stack",
)

_Size = Annotated[int, Meta(ge=0, le=_MAX_BYTES)]
_Seconds = Annotated[float, Meta(ge=0, le=_MAX_DURATION_SECONDS)]

MAX_NOTICES = 20

_LEVELS = ("ERROR", "CRITICAL")
_PLAIN_ERROR = re.compile(r"[\d\s:,.TZ+/\[\]-]{0,40}(?:ERROR|CRITICAL)\b")


class Record(Struct, gc=False, kw_only=True):
    """An operation. Names and times stay as they were written until something needs them.

    The types describe the usual form, so a line that decodes needs no other check.
    """

    # In the service's own order, which the decoder tries first.
    ts: str
    msg: Literal["job_metrics"]
    job_id: str | None = None  # the sub-job's id, despite the name
    op: Annotated[str, Meta(min_length=1)]
    op_start: str | None = None
    duration_s: _Seconds
    request_bytes: _Size | None = None
    response_bytes: _Size | None = None
    error: str | None


class _AnyObject(Struct, gc=False):
    """Decoding this checks a line, and builds nothing from it."""


class ErrorLine(NamedTuple):
    at: float
    text: str
    sub_job_id: str  # empty where the line names none


_records, _objects = json.Decoder(Record), json.Decoder(_AnyObject)


def operation_name(written: str) -> str:
    return (values.text(written, 64) or OTHER_OPERATION).lower()


def start_of(record: Record) -> float | None:
    if start := values.instant(record.op_start):
        return start
    logged_at = values.instant(record.ts)
    return logged_at and logged_at - record.duration_s


def read_records(lines: bytes) -> tuple[list[Record], list[Rejection], list[ErrorLine]]:
    """Give the operations in some whole lines, the unusable lines, and the newest errors."""
    rows = io.BytesIO(lines).readlines()
    records, rejections = _read(rows, 0)
    return records, rejections, _newest_errors(lines) if len(records) < len(rows) else []


def _read(rows: list[bytes], first: int) -> tuple[list[Record], list[Rejection]]:
    """Read rows at once, or else halve them, until an unusual one stands alone."""
    objects = object_lines(rows)
    if (records := _operations_among(objects)) is not None:
        if len(objects) == len(rows):
            return records, []
        printed, rejections = _read_each(
            [(index, row) for index, row in enumerate(rows, first) if row[0] != _BRACE]
        )
        if not printed:
            return records, rejections
    if len(rows) <= _FEWEST_AT_ONCE:
        return _read_each(enumerate(rows, first))
    half = len(rows) // 2
    early, late = _read(rows[:half], first), _read(rows[half:], first + half)
    return early[0] + late[0], early[1] + late[1]


def _operations_among(objects: list[bytes]) -> list[Record] | None:
    """Give None unless each line is an operation in the usual form, or surely no operation."""
    likely = all(row.find(_MARK) > 0 for row in objects[:4])
    if likely and (records := decode_lines(_records, objects)):
        return records
    marks = [row.find(_MARK) + 1 for row in objects]
    others = list(compress(objects, map(not_, marks)))
    text = b"".join(others).lower()
    if _MARK in text or (b"\\" in text and _ESCAPED_LETTER.search(text)):
        return None  # the mark may be there in another spelling
    if decode_lines(_objects, others) is None:
        return None
    return decode_lines(_records, list(compress(objects, marks)))


def _read_each(rows: Iterable[tuple[int, bytes]]) -> tuple[list[Record], list[Rejection]]:
    records, rejections, malformed = [], [], RejectReason.MALFORMED
    for index, row in rows:
        if is_plain_text(row):
            rejections.append(Rejection(malformed, PLAIN_TEXT, index))
            continue
        match read_carefully(row.removesuffix(b"\n")):
            case Record() as record:
                records.append(record)
            case (reason, detail):
                rejections.append(Rejection(reason, detail, index))
    return records, rejections


def read_carefully(line: bytes) -> Record | tuple[RejectReason, str] | None:
    """Give a line's operation, or why the line is unusable, or None if it is something else."""
    try:
        fields = parse_json_line(line)
    except FormatError as error:
        return RejectReason.MALFORMED, str(error)
    if fields is None:
        return None
    marks = (fields.get(key) for key in ("event", "msg", "message"))
    if not any(isinstance(mark, str) and mark.strip().lower() == OPERATION_EVENT for mark in marks):
        return None
    name, duration = fields.get("op"), values.number(fields.get("duration_s"))
    if not isinstance(name, str) or not name:
        return RejectReason.INVALID, "the operation has no `op`"
    if duration is None or not 0 <= duration <= _MAX_DURATION_SECONDS:
        return RejectReason.INVALID, "`duration_s` is missing, or is not a number of seconds"
    logged_at = next((fields[key] for key in _TIME_KEYS if fields.get(key) is not None), None)
    return Record(
        msg=OPERATION_EVENT,
        job_id=_as_text(fields.get("job_id")),
        op=name,
        duration_s=duration,
        error=_failure(fields),
        request_bytes=_size(fields.get("request_bytes")),
        response_bytes=_size(fields.get("response_bytes")),
        op_start=_as_text(fields.get("op_start")),
        ts=_as_text(logged_at) or "",
    )


def _as_text(value: object) -> str | None:
    return value if isinstance(value, str) else values.text(value)


def _size(value: object) -> int | None:
    size = values.integer(value)
    return size if size is not None and size >= 0 else None


def _failure(fields: dict[str, object]) -> str | None:
    """Give a record's error message. Other keys are tried only if it has no `error` key."""
    keys = ("error",) if "error" in fields else _FAILURE_KEYS
    failure = next(filter(None, map(fields.get, keys)), None)
    if failure is None or isinstance(failure, str):
        return failure
    return values.message(values.mapping(failure).get("message")) or "error"


def _newest_errors(lines: bytes) -> list[ErrorLine]:
    """Give a JSON log's newest errors. Only lines that hold an error level are parsed."""
    found: list[ErrorLine] = []
    for level in _LEVELS:
        if ord(level[-1]) not in lines:  # one byte is far quicker to find than a word
            continue
        mark, end, enough = f'"{level}"'.encode(), len(lines), len(found) + MAX_NOTICES
        while len(found) < enough and (hit := lines.rfind(mark, 0, end)) >= 0:
            end = lines.rfind(b"\n", 0, hit) + 1
            stop = lines.find(b"\n", hit)
            if error := _from_json(lines[end : stop if stop >= 0 else None], None):
                found.append(error)
    return found


def console_error(line: str, at: float | None) -> ErrorLine | None:
    """Read a console line, which is JSON or plain text, and was printed at `at`."""
    if not any(level in line for level in _LEVELS):
        return None
    if line.startswith("{"):
        return _from_json(line.encode(errors="replace"), at)
    text = values.message(line)
    return ErrorLine(at, text, "") if at and text and _PLAIN_ERROR.match(line) else None


def _from_json(line: bytes, printed_at: float | None) -> ErrorLine | None:
    try:
        fields = values.mapping(parse_json(line))
    except FormatError:
        return None

    def first(*keys: str) -> object:
        return next(filter(None, map(fields.get, keys)), None)

    words = values.message(first("msg", "message"))
    is_operation = OPERATION_EVENT in (words, fields.get("event"))
    if first("level", "levelname", "severity") not in _LEVELS or is_operation:
        return None
    trace = first("exc", "exc_info", "exception", "traceback")
    cause = exception_in(trace) if isinstance(trace, str) else None
    at = values.instant(first(*_TIME_KEYS)) or printed_at
    text = ": ".join(filter(None, (words, values.message(cause))))
    if at is None or not text:
        return None
    return ErrorLine(at, text, values.text(fields.get("job_id")) or "")

"""Recognises the lines of the Cerebras client's log, over every release's wording.

Patterns are searched for and not anchored: a record can follow a progress bar on its line, and SDK
users choose their own prefix.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from enum import Enum, auto
from itertools import repeat
from operator import sub

from msgspec import Struct

from agent.joblog import tracebacks
from agent.model import values
from agent.model.observations import Progress
from agent.readers.jsontext import printed_text

_FIGURE = re.compile(r"[ ,](Step|GlobalStep|Loss|Rate|TimeRemaining)[=>]((?:\d+ days?, )?[^\s,]+)")
_TIMEDELTA = re.compile(r"(?:(\d{1,6}) days?, )?(\d{1,6}):(\d\d):(\d\d)(?:\.\d+)?")


class LineKind(Enum):
    NEXT_KIND = auto()
    JOB_ID = auto()
    JOB_HANDLE = auto()  # release 1.x names a job only once it is reachable
    QUEUED = auto()
    STARTING = auto()
    READY = auto()
    CACHE_HIT = auto()
    COMPILE_STAGE = auto()
    COMPILED = auto()
    SETTING_UP = auto()  # only a running execute job causes these lines
    BETWEEN_LOOPS = auto()  # these also come before there is an execute job
    STEP = auto()
    SAVING = auto()
    SAVED = auto()
    LOOP_DONE = auto()
    RUN_OVER = auto()
    REPLACED = auto()
    RELEASED = auto()
    IMAGE_BUILT = auto()
    SDK_COMPILED = auto()
    SDK_SUCCESS = auto()
    SHUTTING_DOWN = auto()
    FAILED = auto()
    CANCELLED = auto()
    CLUSTER_EVENT = auto()
    CRASHED = auto()
    TRACEBACK = auto()
    FRAME = auto()
    EXCEPTION = auto()
    HANDLED = auto()  # Python's heading for a traceback that does not end the program
    COMPLAINT = auto()
    OTHER = auto()  # any other record with a time


_ID = r"(?P<id>[\w./-]+)"
_WORKFLOW = r"(?:, workflow id: (?P<workflow>[\w.-]*))?(?:, namespace: (?P<namespace>[\w.-]*))?"
_EVENT = r"Event (?P<time>.{1,40}?) reason=(?P<reason>\w*) (?:object=(?P<object>\S+)|wsjob=\S+)"
_WORDS = r"(?P<words>.*)"
# Each has words that the line must hold, which are far quicker to look for than the pattern.
# With no pattern, the words are enough. The first to match wins.
_TEMPLATES = (
    (LineKind.STEP, " Device=", r"\| (?:\w+ ){0,4}?(?P<mode>Train|Eval) Device=(?P<figures>.*)"),
    (LineKind.STEP, "global step", r"global step (?P<step>\d+): loss = (?P<loss>\S+)"),
    (LineKind.NEXT_KIND, "Initiating a new", r"Initiating a new (?P<kind>[\w ]{1,30}?) (?:ws)?job"),
    (LineKind.JOB_HANDLE, "job handle", rf"job handle: \{{'job_id': '{_ID}'"),
    (
        LineKind.JOB_ID,
        "ob id: ",
        rf"(?:\b(?P<kind>\w{{1,20}}) job|Job) id: {_ID}{_WORKFLOW}, (?:remote )?log path",
    ),
    # These quote other programs, whose words must not be taken for the client's.
    (LineKind.FAILED, " failed d", rf"Job {_ID} failed (?P<how>due to|during init\w+):{_WORDS}"),
    (LineKind.FAILED, "Poll ingress for", rf"Poll (?P<how>ingress) for {_ID} failed:{_WORDS}"),
    (LineKind.CANCELLED, "was cancelled", rf"Job {_ID} was cancelled(?: due to{_WORDS})?"),
    (LineKind.SHUTTING_DOWN, "shutdown seq", rf"Initiating shutdown sequence due to {_WORDS}"),
    (LineKind.CLUSTER_EVENT, " reason=", rf"(?P<words>{_EVENT} message='(?P<message>.*))"),
    (LineKind.CRASHED, "Uncaught exception:", None),
    (LineKind.CRASHED, "Run failed due to", None),
    (LineKind.CRASHED, "Child process failed", r"(?P<words>Child process failed .*)"),
    (LineKind.TRACEBACK, tracebacks.HEADING, None),
    (LineKind.FRAME, 'File "', r'^\s*File "(?P<path>.*)", line \d+, in (?P<function>\S+)'),
    *((LineKind.HANDLED, words, None) for words in (*tracebacks.HARMLESS, "Exception in thread")),
    (LineKind.QUEUED, "job status: Queue", rf"job status: Queue\w*(?:, msg: {_WORDS})?"),
    (LineKind.STARTING, "job status: ", r"job status: (?:Scheduled|Initializing)"),
    (
        LineKind.STARTING,
        "Waiting for ",
        r"for (?:all \w+ pods to be running|job \w+ readiness|[cC]oordinator to be ready)",
    ),
    (LineKind.STARTING, "is scheduled", r"Recording the timestamp when jobs? is scheduled"),
    (LineKind.STARTING, "Infrastructure setup", None),
    (LineKind.READY, "ngress", rf"(?:Ingress is ready|Poll ingress success){_WORDS}"),
    (LineKind.CACHE_HIT, "existing cached compile with hash", None),
    (LineKind.COMPILED, "cs_", r"(?P<how>Compile hash is|to cache directory): (?P<hash>cs_\d+)"),
    (LineKind.COMPILED, "Compile was successful!", None),
    (LineKind.COMPILE_STAGE, "ptimiz", r"(?:Pre-|Post-layout )optimization|Optimizing (?:lay|mem)"),
    (LineKind.COMPILE_STAGE, "Exploring ", r"Exploring (?:floorplans|data layouts)"),
    (LineKind.COMPILE_STAGE, "Compiling ", r"Compiling (?:image|kernels|final image)"),
    (LineKind.COMPILE_STAGE, "Allocating buffers", None),
    (LineKind.COMPILE_STAGE, "Code generation", None),
    (LineKind.SETTING_UP, " CSX", r"Preparing to execute using (?P<count>\d+) CSX"),
    (LineKind.SETTING_UP, " weights", r"(?:About to send|Finished sending) [\w ]{0,30}weights"),
    (LineKind.SETTING_UP, "ppliance staging", None),
    (LineKind.SETTING_UP, "evice programming", None),
    (LineKind.SETTING_UP, "nput workers", r"for input workers to prime|Input workers have begun"),
    (LineKind.SETTING_UP, "Beginning appliance run", r"(?P<begins>Beginning) appliance run"),
    (LineKind.BETWEEN_LOOPS, "Starting train", r"Starting (?P<training>train)(?:ing)? loop"),
    (LineKind.BETWEEN_LOOPS, "Compiling the model", None),
    (LineKind.BETWEEN_LOOPS, "Programming Cerebras", None),
    (LineKind.BETWEEN_LOOPS, "Found existing cached compile", None),
    (LineKind.BETWEEN_LOOPS, "Loading weights from checkpoint", None),
    (LineKind.BETWEEN_LOOPS, "arness", r"Running \w+ Eval Harness|Starting \w+ evaluation harness"),
    (LineKind.SAVING, "Saving", r"Saving checkpoint at (?:global )?step (?P<step>\d+)"),
    (LineKind.SAVED, "Saved", r"Saved checkpoint (?:at global step: (?P<step>\d+)|(?P<path>\S+))"),
    (LineKind.LOOP_DONE, "completed succ", r"(?P<loop>Training|Evaluation) completed successfully"),
    (LineKind.RUN_OVER, "sample(s)", r"(?P<how>Processed|Complete\. Completed) \d+ \w* ?sample"),
    (LineKind.REPLACED, "Restarting the appliance", None),
    (LineKind.RELEASED, "eartbeat thread", rf"thread (?:stopped|to stop) for {_ID}(?<!\.)"),
    (
        LineKind.IMAGE_BUILT,
        "Image build job",
        rf"(?P<words>Image build job {_ID} (?P<how>succeeded|failed|timeout).*)",
    ),
    (LineKind.SDK_COMPILED, "found in the compile cache", r"(?P<how>found) in the compile cache"),
    (LineKind.SDK_COMPILED, "CSL compiler output:", r"CSL compiler (?P<how>output):"),
    (LineKind.SDK_COMPILED, "Compilation successful", r"Compilation (?P<how>successful)"),
    (LineKind.SDK_SUCCESS, "SUCCESS", r"^\s*SUCCESS!?\s*$"),
    (LineKind.COMPLAINT, "ERROR", r"\bERROR[: ]\s*(?P<words>\S.*)"),
    (LineKind.COMPLAINT, "CRITICAL", r"\bCRITICAL[: ]\s*(?P<words>\S.*)"),
    (LineKind.COMPLAINT, "WARNING", r"\bWARNING[: ]\s*(?P<words>\S.*)"),
)
_PATTERNS = [(kind, words, re.compile(pattern or "")) for kind, words, pattern in _TEMPLATES]
_EXCEPTION = re.compile(r"\s*(?P<words>(?:\w+\.)*_?[A-Z]+[a-z]\w*(?::(?: .*)?)?)$")
_LOWER_CASE_EXCEPTION = re.compile(r"(?P<words>(?:[a-z_]\w*\.)+[a-z_]\w*: .*)")  # socket.gaierror
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[,.]\d{1,6})?)\]?[ -]+[A-Z]{4,8}\b")
_ATTEMPT = re.compile(r"\[(run|restart)_(-?\d{1,6})\] ")
_LONGEST_PREFIX = 24
_LONGEST_RECORD = 4096
_EPOCH = datetime.fromisoformat("1970-01-01")


class Line(Struct, frozen=True, gc=False):
    kind: LineKind
    fields: dict[str, str | None]
    local: float | None  # its wall-clock time, read as if that were UTC
    attempt: int | None = None  # from 0, on a line that names a new job


def read_lines(data: bytes) -> Iterator[Line]:
    return lines_in(text_of(data))


def text_of(data: bytes) -> str:
    # A log that was copied from a web page can have no-break spaces.
    return printed_text(data).replace("\xa0", " ")


def lines_in(text: str) -> Iterator[Line]:
    other = None  # the last unknown record so far; of several in a row, only its time matters
    for whole in filter(None, text.splitlines()):
        # A progress bar can put any amount before a record, and a traceback any amount after.
        stamp = _STAMP.search(whole)
        start = stamp.start() if stamp else 0
        record = whole[start : start + _LONGEST_RECORD]
        kind, match = _classify(record, stamped=stamp is not None)
        if match is None:
            other = stamp or other
            continue
        if other:
            yield Line(LineKind.OTHER, {}, _wall_clock(other[1]))
            other = None
        attempt = _attempt(whole, start) if kind is LineKind.JOB_ID else None
        fields = match.groupdict()
        if len(record) == _LONGEST_RECORD and kind is not LineKind.QUEUED:
            # The exception is at the far end of a traceback that was logged as one line.
            for name in fields.keys() & {"words", "message"}:
                if match.end(name) == len(record):
                    fields[name] = whole[start + match.start(name) :]
        yield Line(kind, fields, _wall_clock(stamp[1]) if stamp else None, attempt)
    if other:
        yield Line(LineKind.OTHER, {}, _wall_clock(other[1]))


def _classify(record: str, *, stamped: bool) -> tuple[LineKind, re.Match[str] | None]:
    if not stamped and (match := _EXCEPTION.match(record)):
        return LineKind.EXCEPTION, match
    for kind, words, pattern in _PATTERNS:
        if words in record and (match := pattern.search(record)):
            return kind, match
    if not stamped and (match := _LOWER_CASE_EXCEPTION.match(record)):
        return LineKind.EXCEPTION, match
    return LineKind.OTHER, None


def _attempt(line: str, record_start: int) -> int | None:
    """Give the line's attempt, from 0. That is `[restart_-1]` up to 2.7, and then `[run_1]`."""
    prefix = _ATTEMPT.search(line, max(0, record_start - _LONGEST_PREFIX))
    if prefix is None:
        return None
    return max(0, int(prefix[2]) + (1 if prefix[1] == "restart" else -1))


def _wall_clock(stamp: str) -> float | None:
    times = wall_clocks([stamp])
    return times[0] if times else None


def wall_clocks(stamps: Sequence[str]) -> list[float] | None:
    """Read times as if they were UTC. Give None unless every one is a real time."""
    if min(stamps) < "1971" or max(stamps) >= "2200":
        return None
    try:
        since_epoch = map(sub, map(datetime.fromisoformat, stamps), repeat(_EPOCH))
        return list(map(timedelta.total_seconds, since_epoch))
    except ValueError:
        return None


def progress_of(line: Line, job_id: str, at: float) -> Progress:
    """Read a `STEP` line, on which every figure is optional."""
    fields = line.fields
    if "figures" not in fields:  # TensorFlow, whose rate is in steps and not samples
        return Progress(job_id, at, values.integer(fields["step"]), values.loss(fields["loss"]))
    text = fields["figures"] or ""
    figures = dict(_FIGURE.findall(text))
    evaluation = fields["mode"] == "Eval"
    return Progress(
        job_id,
        at,
        # Up to 2.2, an eval line's `Step` counts its batches.
        step=values.integer(figures.get("GlobalStep" if evaluation else "Step")),
        loss=values.loss(figures.get("Loss")),
        samples_per_second=values.number(figures.get("Rate")),
        remaining=_seconds(figures.get("TimeRemaining", "")),
        remaining_is_lower_bound=" TimeRemaining>" in text,
        evaluation=evaluation,
    )


def _seconds(timedelta: str) -> float | None:
    match = _TIMEDELTA.fullmatch(timedelta)
    if not match:
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)


def jobs_ahead(words: str) -> int | None:
    """Read the queue position out of the server's message."""
    if match := re.search(r"(\d{1,9}) \w+ job\(s\) queued before current job", words):
        return int(match[1])
    return 0 if "top of queue" in words else None

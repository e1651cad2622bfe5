"""Recognises the lines of the Cerebras client's log, over every release's wording.

Patterns are searched for and not anchored: a record can follow a progress bar on its line, and SDK
users choose their own prefix.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto

from agent.model import values
from agent.model.observations import Progress
from agent.readers.jsontext import without_colour


class Says(Enum):
    NEXT_KIND = auto()
    JOB_ID = auto()
    JOB_HANDLE = auto()  # release 1.x names a job only once it is reachable
    QUEUED = auto()
    STARTING = auto()
    READY = auto()
    CACHE_HIT = auto()
    COMPILED = auto()
    SYSTEM_COUNT = auto()
    RUN_BEGINS = auto()
    STEP = auto()
    SAVING = auto()
    SAVED = auto()
    LOOP_DONE = auto()
    RUN_OVER = auto()
    FAILED = auto()
    COMPLAINT = auto()


_ID = r"(?P<id>[\w./-]+)"
_WORKFLOW = r"(?:, workflow id: (?P<workflow>[\w.-]*))?(?:, namespace: (?P<namespace>[\w.-]*))?"
# Each has words that the line must hold, which are far quicker to look for than the pattern.
_PATTERNS = [
    (says, words, re.compile(pattern))
    for says, words, pattern in (
        (Says.STEP, " Device=", r"\| (?P<mode>Train|Eval) Device=(?P<figures>.*)"),
        (Says.STEP, "global step", r"global step (?P<step>\d+): loss = (?P<loss>\S+)"),
        (Says.NEXT_KIND, "Initiating a new", r"Initiating a new (?P<kind>[\w ]{1,30}?) (?:ws)?job"),
        (Says.JOB_HANDLE, "job handle", rf"job handle: \{{'job_id': '{_ID}'"),
        (
            Says.JOB_ID,
            "ob id: ",
            rf"(?:\b(?P<kind>\w{{1,20}}) job|Job) id: {_ID}{_WORKFLOW}, (?:remote )?log path",
        ),
        (Says.QUEUED, "job status: Queue", r"job status: Queue\w*(?:, msg: (?P<words>.*))?"),
        (Says.STARTING, "job status: ", r"job status: (?:Scheduled|Initializing)"),
        (Says.STARTING, "pods to be running", r"Waiting for all \w+ pods to be running"),
        (Says.STARTING, "is scheduled", r"Recording the timestamp when jobs? is scheduled"),
        (Says.READY, "ngress", r"(?:Ingress is ready|Poll ingress success)(?P<words>.*)"),
        (Says.CACHE_HIT, "cached compile", r'existing cached compile with hash: "(?P<hash>cs_\d+)'),
        (Says.COMPILED, "cs_", r"(?P<how>Compile hash is|to cache directory): (?P<hash>cs_\d+)"),
        (Says.SYSTEM_COUNT, " CSX", r"Preparing to execute using (?P<count>\d+) CSX"),
        (Says.RUN_BEGINS, "Beginning", r"Beginning appliance run"),
        (Says.SAVING, "Saving", r"Saving checkpoint at (?:global )?step (?P<step>\d+)"),
        (Says.SAVED, "Saved", r"Saved checkpoint (?:at global step: (?P<step>\d+)|(?P<path>\S+))"),
        (Says.LOOP_DONE, "completed succ", r"(?:Training|Evaluation) completed successfully"),
        (Says.RUN_OVER, "sample(s)", r"(?P<how>Processed|Complete\. Completed) \d+ \w* ?sample"),
        (
            Says.FAILED,
            " failed d",
            rf"Job {_ID} failed (?P<how>due to|during initialization): (?P<words>.*)",
        ),
        (Says.FAILED, "shutdown seq", r"Initiating shutdown sequence due to (?P<words>.*)"),
        (Says.COMPLAINT, "ERROR", r"\bERROR[: ]\s*(?P<words>\S.*)"),
        (Says.COMPLAINT, "CRITICAL", r"\bCRITICAL[: ]\s*(?P<words>\S.*)"),
        (Says.COMPLAINT, "WARNING", r"\bWARNING[: ]\s*(?P<words>\S.*)"),
    )
]
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[,.]\d{1,6})?)\]?[ -]+[A-Z]{4,8}\b")
_ATTEMPT = re.compile(r"\[(?:run|restart)_(\d{1,6})\] ")
_FIGURE = re.compile(r"\b(\w+)([=>])((?:\d+ days?, )?[^\s,]+)")
_TIMEDELTA = re.compile(r"(?:(\d{1,6}) days?, )?(\d{1,6}):(\d\d):(\d\d)(?:\.\d+)?")
_LONGEST_RECORD = 4096


@dataclass(frozen=True, slots=True)
class Line:
    says: Says
    fields: dict[str, str | None]
    local: float | None  # its wall-clock time, read as if that were UTC
    attempt: int | None


def read_lines(data: bytes) -> Iterator[Line]:
    for whole in without_colour(data).decode(errors="replace").splitlines():
        # A progress bar can put any amount before a record, and a traceback any amount after.
        stamp = _STAMP.search(whole)
        record = whole[stamp.start() if stamp else 0 :][:_LONGEST_RECORD]
        for says, words, pattern in _PATTERNS:
            if words in record and (match := pattern.search(record)):
                attempt = _ATTEMPT.match(whole.lstrip())
                local = _wall_clock(stamp[1]) if stamp else None
                yield Line(says, match.groupdict(), local, int(attempt[1]) if attempt else None)
                break


def last_wall_clock(data: bytes) -> float | None:
    """Give the time on the very last line, if it has one."""
    last = data.rstrip().rpartition(b"\n")[2]
    stamp = _STAMP.search(without_colour(last).decode(errors="replace"))
    return _wall_clock(stamp[1]) if stamp else None


def _wall_clock(stamp: str) -> float | None:
    try:
        return values.instant(datetime.fromisoformat(stamp).replace(tzinfo=UTC).timestamp())
    except ValueError:
        return None


def progress_of(line: Line, job_id: str, at: float) -> Progress:
    """Read a `STEP` line, on which every figure is optional."""
    fields = line.fields
    if "figures" not in fields:  # TensorFlow, whose rate is in steps and not samples
        return Progress(job_id, at, values.integer(fields["step"]), values.loss(fields["loss"]))
    found = _FIGURE.findall(fields["figures"] or "")
    figures = {name: value for name, _, value in found}
    evaluation = fields["mode"] == "Eval"
    return Progress(
        job_id,
        at,
        # Up to 2.2, an eval line's `Step` counts its batches.
        step=values.integer(figures.get("GlobalStep" if evaluation else "Step")),
        loss=values.loss(figures.get("Loss")),
        samples_per_second=values.number(figures.get("Rate")),
        remaining=_seconds(figures.get("TimeRemaining", "")),
        remaining_is_lower_bound=any(figure[:2] == ("TimeRemaining", ">") for figure in found),
        evaluation=evaluation,
    )


def _seconds(timedelta: str) -> float | None:
    match = _TIMEDELTA.fullmatch(timedelta)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)


def jobs_ahead(words: str) -> int | None:
    """Read the queue position out of the server's message."""
    if match := re.search(r"(\d{1,9}) \w+ job\(s\) queued before current job", words):
        return int(match[1])
    return 0 if "top of queue" in words else None

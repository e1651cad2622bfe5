"""Finds the first fatal error of a program's last start, among its symptoms and what it caught."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from agent.joblog import tracebacks
from agent.joblog.lines import MAX_LINE_LENGTH
from agent.model import values
from agent.model.causes import RootCause, cause_in
from agent.model.observations import Failure

# A shape that has none of these tells of no failure, unless it is part of a traceback.
MARKS = (
    b"error", b"exception", b"traceback", b"killed", b"terminat", b"abort", b"signal", b"illegal",
    b"tion fault", b"exitcode", b"return code", b"what()", b"timeout", b"xid", b"not found",
    b"no such", b"denied", b"quota", b"no space", b"of memory", b"the bus", b"interrupt",
    b"root cause", b"  host ", b"  rank ", b"access fault", b"failure", b"no module",
    b"oom when", b"stopping", b"exiting",
)  # fmt: skip

_NEAR_BYTES = 2048  # of other output between two errors. More shows that the program went on
_BUFFERED_BYTES = 8192  # of older output, which Python may flush after a traceback
_LONGEST_TRACEBACK_BYTES = 2**16


class Weight(IntEnum):
    """Of the errors of one incident, the first of the greatest weight is its cause."""

    LAUNCHER = 0  # it says only that a process failed
    TERMINATED = 1
    ABORTED = 2  # as a rank does after it has lost its peers
    LOST_PEER = 3
    KILLED = 4
    HINT = 5  # a program's complaint, which counts only if nothing follows it
    ERROR = 6
    SCHEDULER = 7  # it ended the job. Only an error before this outweighs it


class Ending(NamedTuple):
    """A line by which a launcher, a shell or a scheduler tells how a process ended.

    The pattern may name the groups `node`, `rank` and `code`.
    """

    pattern: re.Pattern[str]
    cause: RootCause | None = None  # None leaves it to the line's words
    weight: Weight | None = None  # None leaves it to the cause


class Finding(Struct, omit_defaults=True):
    cause: RootCause
    weight: Weight
    line: str | None
    position: float
    is_fatal: bool = True  # a process surely died
    exception: str | None = None
    rank: int | None = None
    node: str | None = None
    buffered_until: float = 0.0  # steps before this position may be older than the error

    def is_crash(self, *, after_training: bool) -> bool:
        """Say whether this fails a job whatever its script returns.

        Scripts stop their own processes: a monitor at the end, or the training under `timeout`.
        """
        was_stopped = after_training or self.weight in (Weight.TERMINATED, Weight.SCHEDULER)
        return self.is_fatal and not (self.cause is RootCause.KILLED and was_stopped)

    def failure(self) -> Failure:
        # Below 0, the platform's own account of the end is preferred.
        sure = self.is_fatal and self.weight is Weight.ERROR
        return Failure(
            self.cause.about.reason,
            self.line,
            node=self.node,
            specificity=1 if sure else -1,
            root_cause=self.cause,
            exception=self.exception,
            rank=self.rank,
        )


class Errors(Struct, omit_defaults=True):
    """What is remembered of a stream's errors from one reading to the next."""

    found: Finding | None = None
    heard_at: float = 0.0  # the position of the last line that belonged to the same incident
    tracebacks: int = 0  # that have begun and not ended. Ranks print theirs into each other
    traceback_at: float = 0.0
    uncaught: bool = False  # the traceback leads up from a program's top level
    buffered: bool = False  # and that program does not flush its output first
    ignored: bool = False
    after_frame: bool = False
    is_latest: bool = False  # `found` is the exception that was printed last
    steps_since: int = 0
    in_summary: bool = False  # torchrun is naming the first process that failed
    host: str | None = None


_PREFIX = re.compile(
    r"(?:\s*(?P<task>\d{1,6}): |\[(?:rank ?\d{1,6}|[a-z]*\d+)\]: ?|[a-z][a-z\d.-]*\d: )+"
)
_RANK = re.compile(r"\[rank ?(\d{1,6})\]", re.IGNORECASE)
_EXCEPTION = re.compile(r"(?P<path>(?:\w++\.)*+(?P<name>_?[A-Za-z]\w{2,60}))(?::|$)")
_EXCEPTION_NAME = re.compile(r"(?:Error|Exception|Interrupt|Exit)$")
_CHAINED = re.compile(r"During handling of the above|was the direct cause of|Original Traceback")
_GOES_ON = re.compile(
    r"warn|\[W\d* |retry|skip|ignor|falling back|continu|\binfo\b|call to cuinit"
    r"|^(?:rm|rmdir|ls|du|find|chmod|chown): ",
    re.IGNORECASE,
)
_COMPLAINT = re.compile(
    r"error|fatal|failure|\boom\b|^\S+: .*: \w[\w ]++$|can't open file|no module", re.IGNORECASE
)
_FIGURE = re.compile(r":\s*+\d++\.\d")  # as in "ValError: 0.3"
# These come of a mistake in the code, whatever names they quote.
_MISTAKES = ("TypeError", "AttributeError", "NameError", "KeyError", "IndexError", "SyntaxError")
_LOST_PEERS = ("EOFError", "BrokenPipeError", "ConnectionResetError")
# The later lines of a vague error's message may name one of the plain causes.
_VAGUE = (RootCause.EXCEPTION, RootCause.COMMUNICATION)
_PLAIN = (RootCause.GPU_MEMORY, RootCause.GPU_FAULT, RootCause.DISK_FULL)
_SUMMARY = re.compile(r"\s+(host|rank)\s+: (\S+)")
_LAUNCHERS = ("ChildFailedError", "ProcessRaisedException", "CalledProcessError", "SystemExit")
_SIGNALS = {
    **dict.fromkeys((4, 7, 8, 11), (RootCause.CRASH, Weight.KILLED)),
    6: (RootCause.CRASH, Weight.ABORTED),
    9: (RootCause.KILLED, Weight.KILLED),
    **dict.fromkeys((1, 2, 15), (RootCause.KILLED, Weight.TERMINATED)),
}
_ENDINGS = [
    Ending(re.compile(pattern))
    for pattern in (
        r"failed \(exitcode: (?P<code>-?\d{1,3})\)|^\s+exitcode\s+: -?\d",
        r"exits with return code = (?P<code>-?\d{1,3})",
        r"(?:^|\d |\] ?)(?:Killed|Terminated|Aborted|Segmentation fault)(?:$|\s\s| \(core)",
        r"(?:^|\d )(?:Illegal instruction|Bus error|Floating point exception)",
        r"(?:\] Signal|EXIT STRING): [A-Z][a-z ]+",  # of Open MPI and MPICH
        r"(?i)(?:loss is (?:nan|inf)|nan loss)\b.{0,40}(?:stopping|exiting|aborting|terminating)",
        r"Fatal Python error: |Caught signal \d+|exited on signal \d+|^\s*what\(\): ",
        r"caught collective operation timeout|watchdog thread terminated with exception",
        r"Memory access fault by GPU|\bNVRM: Xid|has fallen off the bus",
    )
]
_USAGE = re.compile(r"^[\w .-]+: error: (?:unrecognized arg|the following arg|argument )")
_SECRET = re.compile(
    r"(?:(?:token|passw(?:or)?d|secret|api.?key|access.?key|credential|signature|authorization)"
    r"(?:_?(?:id|key))?['\"]?\s*[:=]\s*(?:bearer |basic )?"
    r"|--[\w-]{0,40}(?:token|password|key|secret)['\"]?,? "
    r"|bearer )['\"]?(?P<named>[^\s'\"&,;]+)|://[^\s/:@]*+:(?P<in_url>[^\s/]+)@"
    r"|(?P<known>\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|eyJ)[\w.-]{12,}"
    r"|\b[0-9a-f]{40}\b)",
    re.IGNORECASE,
)


def quoted(line: str) -> str | None:
    """Make a line fit to show: bounded, and with its tokens and passwords masked."""

    def masked(secret: re.Match[str]) -> str:
        start, end = secret.span(secret.lastgroup or 0)
        return f"{secret.string[secret.start() : start]}***{secret.string[end : secret.end()]}"

    return values.message(_SECRET.sub(masked, values.without_colour(line)))


class FailureReader:
    def __init__(self, state: Errors, endings: Sequence[Ending] = ()) -> None:
        """`endings` are the lines of the platform that runs the job."""
        self.state = state
        self._endings = [*endings, *_ENDINGS]

    def found(self, position: float) -> Finding | None:
        """Give the cause, if the stream has come to this position."""
        found = self.state.found
        is_near = position - self.state.heard_at <= _NEAR_BYTES
        return found if found and (found.is_fatal or is_near) else None

    def note_progress(self, position: float, *, is_bar: bool, is_dated: bool) -> None:
        """An error after which the program goes on, or starts again, was not its end."""
        state = self.state
        if state.found and (is_bar or is_dated or position > state.found.buffered_until):
            state.steps_since += 1
            # Another rank can finish the step in which this one failed, and a bar is drawn once
            # more as its program exits.
            if state.steps_since > 1 or (state.found.rank is None and not is_bar):
                state.found, state.tracebacks = None, 0

    def take(self, raw: bytes, position: float) -> bool:
        """Take a line that ends at `position`. Say whether a process has just died."""
        state, before = self.state, self.state.found
        whole = values.without_colour(raw[:MAX_LINE_LENGTH].decode(errors="replace")).rstrip()
        prefix = _PREFIX.match(whole)
        line = whole[prefix.end() :] if prefix else whole
        if not line:
            return False
        if position - state.traceback_at > _LONGEST_TRACEBACK_BYTES:
            state.tracebacks = 0
        is_near = position - len(raw) - state.heard_at <= _NEAR_BYTES
        if before and not (before.is_fatal or is_near):
            state.found = None
        finding = self._read(line, position)
        if finding:
            said = _RANK.search(whole)
            rank = said[1] if said else prefix["task"] if prefix else None
            finding.rank = int(rank) if rank and finding.rank is None else finding.rank
            self._weigh(finding, is_near=is_near)
        if state.found is not before and state.found:
            state.heard_at, state.steps_since = position, 0
        elif is_near and (finding or state.tracebacks):
            state.heard_at = position
        return bool(finding and finding.is_fatal)

    def _read(self, line: str, position: float) -> Finding | None:
        state = self.state
        after_frame, state.after_frame = state.after_frame, line[0] in " │╰"
        if any(words in line for words in tracebacks.HARMLESS):
            state.ignored = True
        elif line.startswith("Error executing job with overrides"):
            state.uncaught = True  # Hydra cuts the top level off the traceback, and then exits
        elif _CHAINED.search(line) and state.found and state.is_latest:
            state.found.is_fatal = False
        if begun := line.count(tracebacks.HEADING):
            state.tracebacks, state.traceback_at = state.tracebacks + begun, position
            return None
        if state.tracebacks and state.after_frame:
            state.buffered |= "_run_module_as_main" in line
            state.uncaught |= state.buffered or "in <module>" in line
            state.ignored |= line.endswith("in _run_finalizers")  # multiprocessing tidies up
        for ending in self._endings:
            if said := ending.pattern.search(line):
                return _ended(ending, said, position)
        if self._read_summary(line) or (state.after_frame and "Error" not in line[:60]):
            return None
        raised = _EXCEPTION.match(line.lstrip() if not state.tracebacks else line)
        if raised and (
            _EXCEPTION_NAME.search(raised["name"])
            or (state.tracebacks and after_frame and _is_class_name(raised))
        ):
            return self._raised(raised, position)
        return None if state.after_frame else self._complaint(line, position)

    def _raised(self, raised: re.Match[str], position: float) -> Finding | None:
        state, name, line = self.state, raised["name"], raised.string
        # A syntax error in the main script comes with no traceback.
        is_fatal = state.uncaught or name in ("SyntaxError", "IndentationError")
        is_traced, ignored = bool(state.tracebacks), state.ignored
        buffered_until = position + _BUFFERED_BYTES * state.buffered
        state.tracebacks, state.ignored = max(0, state.tracebacks - 1), False
        if not state.tracebacks:
            state.uncaught = state.buffered = False
        if ignored or (not is_traced and _FIGURE.match(line, raised.end("name"))):
            return None
        if raised["path"] == "Error":
            return self._complaint(line, position)
        cause = cause_in(line)
        if cause is RootCause.UNKNOWN or (name in _MISTAKES and cause is not RootCause.ENVIRONMENT):
            cause = RootCause.EXCEPTION
        weight = Weight.LOST_PEER if name in _LOST_PEERS else _weight_of(cause, line)
        weight = weight if is_traced or is_fatal else Weight.HINT
        if name in _LAUNCHERS and cause not in (RootCause.KILLED, RootCause.CRASH):
            cause, weight = RootCause.UNKNOWN, Weight.LAUNCHER
        return Finding(
            cause, weight, quoted(line), position, is_fatal, name, buffered_until=buffered_until
        )

    def _complaint(self, line: str, position: float) -> Finding | None:
        if _GOES_ON.search(line) or not _COMPLAINT.search(line):
            return None
        cause = RootCause.EXCEPTION if _USAGE.match(line) else cause_in(line)
        if cause in (RootCause.UNKNOWN, RootCause.KILLED):
            return None
        return Finding(cause, Weight.HINT, quoted(line), position, is_fatal=False)

    def _read_summary(self, line: str) -> bool:
        """Take the rank and the node from torchrun's account of the first failure."""
        state, found = self.state, self.state.found
        state.in_summary |= line.startswith("Root Cause (first")
        if not (state.in_summary and (said := _SUMMARY.match(line))):
            return False
        if said[1] == "host":
            state.host = values.text(said[2])
        elif found and found.rank in (None, rank := values.integer(said[2])):
            found.rank, found.node = rank, found.node or state.host
        state.in_summary = said[1] == "host"
        return True

    def _weigh(self, new: Finding, *, is_near: bool) -> None:
        state, old = self.state, self.state.found
        state.is_latest = old is None or _outweighs(new, old, is_near=is_near)
        if state.is_latest:
            state.found = new
        elif old and is_near and _explains(new, old):
            old.cause, old.weight, old.line = new.cause, Weight.ERROR, new.line
        elif old and new.is_fatal:
            old.is_fatal = True
            if old.node is None and old.rank in (None, new.rank):
                old.node, old.rank = new.node, new.rank if new.node else old.rank


def _explains(new: Finding, old: Finding) -> bool:
    return new.weight is Weight.HINT and new.cause in _PLAIN and old.cause in _VAGUE


def _outweighs(new: Finding, old: Finding, *, is_near: bool) -> bool:
    if new.weight is Weight.SCHEDULER:
        return not old.is_fatal or old.weight <= Weight.TERMINATED
    if old.weight is Weight.HINT:
        return new.weight > Weight.LAUNCHER and (new.is_fatal or new.weight >= Weight.LOST_PEER)
    if new.weight is Weight.HINT:
        return False
    if new.weight is old.weight is Weight.ERROR and not old.is_fatal:
        # The error that an exception was raised from says more, if the last is of no known kind.
        return new.cause is not RootCause.EXCEPTION or old.cause is RootCause.EXCEPTION
    started_again = not is_near and new.weight is Weight.ERROR and new.is_fatal
    return started_again or new.weight > old.weight


def _ended(ending: Ending, said: re.Match[str], position: float) -> Finding:
    groups, line = said.groupdict(), said.string[max(0, said.start() - 200) :].strip()
    cause = ending.cause or cause_in(said[0].strip())
    if cause is RootCause.UNKNOWN and "exitcode" not in line and "return code" not in line:
        cause = ending.cause or cause_in(line)
    weight = _weight_of(cause, line) if ending.weight is None else ending.weight
    if code := values.integer(groups.get("code")):
        signal = -code if code < 0 else code - 128
        cause, weight = _SIGNALS.get(signal, (RootCause.UNKNOWN, Weight.LAUNCHER))
    elif cause is RootCause.UNKNOWN and said[0].strip().startswith(("what", "Fatal")):
        cause, weight = RootCause.CRASH, Weight.KILLED
    elif said[0].strip().endswith("Terminated"):
        cause, weight = RootCause.KILLED, Weight.TERMINATED
    rank, node = values.integer(groups.get("rank")), values.text(groups.get("node"))
    return Finding(cause, weight, quoted(line), position, rank=rank, node=node)


def _weight_of(cause: RootCause, line: str) -> Weight:
    if cause is RootCause.CRASH:
        return Weight.ABORTED if re.search(r"Abort|ABRT|signal:? 6", line) else Weight.KILLED
    if cause is RootCause.KILLED:
        gently = re.search(r"Terminated|SIG(?:TERM|HUP|INT)|signal:? (?:1|2|15)\b|Interrupt", line)
        return Weight.TERMINATED if gently else Weight.KILLED
    weights = {RootCause.COMMUNICATION: Weight.LOST_PEER, RootCause.UNKNOWN: Weight.LAUNCHER}
    return weights.get(cause, Weight.ERROR)


def _is_class_name(raised: re.Match[str]) -> bool:
    name = raised["name"]
    is_compound = "." in raised["path"] or re.fullmatch(r"(?:[A-Z]++[a-z\d]++){2,}", name)
    return bool(is_compound) and not name.endswith("Warning") and name != "py"


def clearest_of(findings: Sequence[Finding]) -> Finding | None:
    """Choose among the findings of a job's streams, whose order is not known."""

    def merit(each: Finding) -> tuple[bool, bool, int]:
        return each.is_fatal, each.weight is Weight.ERROR, each.weight

    best = max(findings, key=merit, default=None)
    if best and best.weight is Weight.LAUNCHER:  # which shows that a complaint was fatal
        return replace(max(findings, key=lambda each: each.weight), is_fatal=True)
    return best

"""Reads `run.log`, the Cerebras client's console output."""

import re
from collections.abc import Iterable, Sequence
from operator import sub

from ahocorasick_rs import BytesAhoCorasick
from msgspec import Struct, field, msgpack, structs

from agent.collect.plugin.collectors import FileContext, LineFormat
from agent.collect.plugin.cursors import encoded, restore
from agent.model import values
from agent.model.job import Job
from agent.model.observations import Observation, Rejection
from agent.model.states import RejectReason
from agent.sources.cerebras import mappings
from agent.sources.cerebras.log.clock import LogClock, offset_between
from agent.sources.cerebras.log.events import interpret
from agent.sources.cerebras.log.lines import Line, LineKind
from agent.sources.cerebras.log.state import LogState, Reporter
from agent.sources.cerebras.log.steps import StepReporter, Steps, read_blocks

_FIRST_SIGNS = (b"Initiating a new", b"ob id: ", b"job handle", b"Starting train")
_CLIENT_WORDS = re.compile(
    rb"Initiating a new .{1,30}(?:wsjob|job against the cluster)"
    rb"|ob id: (?:[\w.-]+/)?wsjob|job handle: \{|\| Train Device="
)
# Other programs' logs are searched too, and plain words are far quicker to look for.
_MARKS = BytesAhoCorasick([b"Initiating a new ", b"ob id: ", b"job handle: {", b"| Train Device="])
# Keeps memory flat however much is read in one go.
_MAX_WAITING_LINES = 100_000
_SUBMISSION_SLACK = 180.0  # between the log's line and the job's own record of its submission
_WRITE_SLACK = 10.0  # between the log's last line and its file's time


class _Saved(Struct, omit_defaults=True):
    state: LogState = field(default_factory=LogState)
    clock: LogClock = field(default_factory=LogClock)


class _Unversioned(Struct):
    story: LogState = field(default_factory=LogState)
    clock: LogClock = field(default_factory=LogClock)


def _upgrade(unversioned: bytes) -> _Saved:
    """An offset that was saved without its line's time cannot be carried on, so it is a guess."""
    old = msgpack.decode(unversioned, type=_Unversioned)
    return _Saved(old.story, old.clock if old.clock.last else LogClock(guess=old.clock.offset))


class _RunLog:
    def __init__(self, saved: bytes | None, context: FileContext) -> None:
        self._saved = restore(saved, _Saved, _upgrade) if saved else _Saved()
        self._context = context
        self._reporter = Reporter(self._saved.state, context)
        # Lines wait here, since the one that reveals the zone may come later.
        self._lines: list[Line | Steps] = []
        self._line_count = 0

    def feed(self, lines: bytes) -> list[Rejection]:
        # Many programs write a run.log, and theirs should cost next to nothing.
        state = self._saved.state
        begun = self._lines or state.current or state.next_kind or state.image_build
        if not (begun or any(sign in lines for sign in _FIRST_SIGNS)):
            return []
        rejections = self._keep(read_blocks(lines, self._reporter.latest), lines)
        if self._line_count > _MAX_WAITING_LINES:
            self._interpret(caught_up=False)
        return rejections

    def _keep(self, lines: Iterable[Line | Steps], data: bytes) -> list[Rejection]:
        """Queue lines, and reject future times: drop such a step, and back-date any other line."""
        rejections, found_at, number = [], 0, 0
        for line in lines:
            if isinstance(line, Steps) or (line.local or 0.0) <= self._reporter.latest:
                self._lines.append(line)
                self._line_count += len(line.times) if isinstance(line, Steps) else 1
                continue
            date = values.iso(line.local or 0.0)[:10]
            at = max(found_at, data.find(date.encode(), found_at))
            number, found_at = number + data.count(b"\n", found_at, at), at + 1
            rejections.append(
                Rejection(RejectReason.FUTURE_TIME, f"{date} is in the future", number)
            )
            if line.kind is not LineKind.STEP:
                before = (earlier.local for earlier in reversed(self._lines) if earlier.local)
                self._lines.append(
                    structs.replace(line, local=next(before, self._saved.clock.last))
                )
                self._line_count += 1
        return rejections

    def drain(self, *, caught_up: bool) -> list[Observation]:
        self._interpret(caught_up=caught_up)
        return self._reporter.take()

    def _interpret(self, *, caught_up: bool) -> None:
        lines, self._lines = self._lines, []
        modified_at = self._context.modified_at
        left, self._line_count = self._line_count, 0
        times: list[float] = []
        others: list[tuple[int, Line]] = []  # than steps, by their index in `times`
        for line in lines:
            if isinstance(line, Steps):
                times += line.times
            elif line.local is not None:
                if line.kind is not LineKind.STEP:
                    others.append((len(times), line))
                times.append(line.local)
        written = (
            offset_between(times[-1], modified_at, _WRITE_SLACK) if times and caught_up else None
        )
        evidence = self._clock_evidence(others, times)
        zone = self._context.settings.timezone
        instants = list(map(sub, times, self._saved.clock.offsets(times, evidence, written, zone)))
        steps, index = StepReporter(self._reporter), 0
        for line in lines:
            if isinstance(line, Steps):
                count = len(line.times)
                steps.take(line, instants[index : index + count])
                index, left = index + count, left - count
                continue
            left -= 1
            if line.local is None:
                # A microsecond apart, to keep their order, and none after the file's time.
                at = modified_at - left * 1e-6
            else:
                at, index = instants[index], index + 1
            interpret(self._reporter, line, at)
        steps.flush()

    def _clock_evidence(
        self, lines: Iterable[tuple[int, Line]], times: Sequence[float]
    ) -> dict[int, float]:
        """Give UTC offsets by line index, from submissions whose true time is known elsewhere."""
        clock, evidence = self._saved.clock, {}
        submission = None
        for index, line in lines:
            true_time = None
            if line.kind in (LineKind.NEXT_KIND, LineKind.JOB_ID):
                submission = index
            if line.kind in (LineKind.JOB_ID, LineKind.JOB_HANDLE):
                job = self._context.jobs.get(mappings.job_id_of(line.fields["id"]) or "")
                true_time = job and _recorded_submission(job)
                if job and clock.offset is None and clock.guess is None:
                    # Another copy of this log has been read, so agree with it.
                    clock.guess = values.number(job.facts.hints.get(mappings.LOG_OFFSET))
            elif line.fields.get("reason") == "InconsistentVersion":
                true_time = values.instant(line.fields["time"])  # raised as the job is created
            if true_time and submission is not None and submission not in evidence:
                local = times[submission]
                if (offset := offset_between(local, true_time, _SUBMISSION_SLACK)) is not None:
                    evidence[submission] = offset
        return evidence

    def save(self) -> bytes:
        return encoded(self._saved)


def _recorded_submission(job: Job) -> float | None:
    recorded = job.confirmed or mappings.RUN_META_FILE in job.facts.hints
    return job.submitted_at if recorded else None


def _recognises(data: bytes) -> bool:
    return bool(_MARKS.find_matches_as_indexes(data) and _CLIENT_WORDS.search(data))


RUN_LOG = LineFormat(
    name="run.log",
    file_names=("run.log",),
    recognises=_recognises,
    resume=_RunLog,
    is_complete=lambda _: False,
    free_text=True,
    suffixes=(".log", ".out", ".err"),
)

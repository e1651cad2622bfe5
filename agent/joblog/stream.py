"""Feeds one stream of a job's output to the readers of its progress and its errors."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import accumulate, count, groupby
from operator import add

from ahocorasick_rs import BytesAhoCorasick, Implementation
from msgspec import Struct, field

from agent.collect.plugin.collectors import FileContext, LineFormat
from agent.collect.plugin.cursors import encoded, restore
from agent.joblog import failure, lines
from agent.joblog.failure import Ending, Errors, FailureReader, Finding
from agent.joblog.lines import MAX_LINE_LENGTH, SHAPE, Layout, layout_of
from agent.joblog.patterns import Patterns
from agent.joblog.progress import Figures, ProgressReader
from agent.model.observations import Observation, Rejection

_MARKS = BytesAhoCorasick([*lines.MARKS, *failure.MARKS], implementation=Implementation.DFA)
_MOST_SHAPES = 20_000
_FEWEST_AT_ONCE = 8


class StreamState(Struct, omit_defaults=True):
    position: int = 0  # the bytes that have been read
    figures: Figures = field(default_factory=Figures)
    errors: Errors = field(default_factory=Errors)


class _Kind(Enum):
    NOTHING = auto()
    OTHER = auto()


class _Shape(Struct, frozen=True, gc=False):
    group: _Kind | bytes  # lines of one group can be taken together
    layout: Layout | None = None
    may_be_error: bool = False


_NOTHING = _Shape(_Kind.NOTHING)


class _Shapes(dict[bytes, _Shape]):
    def __missing__(self, shape: bytes) -> _Shape:
        if len(self) >= _MOST_SHAPES:
            self.clear()
        known = _NOTHING
        if marks := _MARKS.find_matches_as_indexes(shape[:MAX_LINE_LENGTH], overlapping=True):
            layout = layout_of(shape) if min(marks)[0] < len(lines.MARKS) else None
            may_be_error = max(marks)[0] >= len(lines.MARKS)
            if layout or may_be_error:
                family = layout.family if layout and not may_be_error else None
                known = _Shape(family or _Kind.OTHER, layout, may_be_error)
        if len(shape) <= MAX_LINE_LENGTH:
            self[shape] = known
        return known


_SHAPES = _Shapes()


class Stream:
    """A `LineParser` whose news is taken by `JobOutput`, once the job's other stream is read."""

    def __init__(
        self, state: StreamState, patterns: Patterns, endings: Sequence[Ending] = ()
    ) -> None:
        self.state = state
        self.began_at = state.position
        self.progress = ProgressReader(state.figures)
        self.errors = FailureReader(state.errors, endings)
        self.last_line = b""
        self._patterns = patterns

    def feed(self, data: bytes) -> list[Rejection]:
        start, shapes = self.state.position, data.translate(SHAPE)
        self.state.position += len(data)
        tail = data[-MAX_LINE_LENGTH:].rstrip().splitlines()
        # The start of a longer line is missing, and with it the name of any secret.
        self.last_line = tail[-1] if len(tail) > (len(data) > MAX_LINE_LENGTH) else self.last_line
        is_plain = not (self._patterns or self.state.errors.tracebacks)
        if is_plain and b"loss" not in shapes and not _MARKS.find_matches_as_indexes(shapes):
            return []
        texts = data.replace(b"\r", b"\n").split(b"\n")
        known = list(map(_SHAPES.__getitem__, shapes.split(b"\n")))
        # The end of each line's text, however the reading was cut.
        ends = list(map(add, accumulate(map(len, texts)), count(start)))
        first = 0
        for group, members in groupby([shape.group for shape in known]):
            last = first + len(list(members))
            if isinstance(group, bytes) and last - first >= _FEWEST_AT_ONCE and not self._patterns:
                first = self._take_steps(known, texts, ends, first, last)
            if group is not _Kind.NOTHING or self._patterns or self.state.errors.tracebacks:
                for index in range(first, last):
                    self._take(known[index], texts[index], ends[index])
            first = last
        return self._patterns.take_rejections()

    def _take_steps(
        self, known: list[_Shape], texts: list[bytes], ends: list[int], first: int, last: int
    ) -> int:
        """Take all but the last of some lines of steps, if that is simple. Give the next line."""
        for index in (first, first + 1):
            self._take(known[index], texts[index], ends[index])
        rest, errors = slice(first + 2, last - 1), self.state.errors
        layouts = [shape.layout for shape in known[rest]]
        if errors.found or errors.tracebacks:
            return rest.start
        taken = self.progress.take_steps(layouts, texts[rest], ends[rest])
        return int(rest.stop if taken else rest.start)

    def _take(self, shape: _Shape, line: bytes, end: int) -> None:
        layout, rest = shape.layout, b""
        if self._patterns and (own := self._patterns.layout_in(line)):
            layout, line = own
        if layout and layout.rest:
            line, rest = line[: layout.rest], line[layout.rest :]
        errors = self.state.errors
        is_source = errors.tracebacks and line.startswith(b"    ")
        if layout and not is_source and self.progress.take(layout, line, end - len(rest)):
            self.errors.note_progress(end, is_bar=layout.is_bar, is_dated=bool(layout.time))
        elif (
            (shape.may_be_error or errors.tracebacks)
            and not (layout and layout.is_bar)
            and self.errors.take(line, end)
        ):
            self.progress.note_death(line, end)
        if rest:
            self._take_rest(rest, end)

    def _take_rest(self, rest: bytes, end: int) -> None:
        shape = _SHAPES[rest.translate(SHAPE)]
        # Ranks that draw their bars with no line between them make a line of any length.
        while shape.layout and (cut := shape.layout.rest):
            self._take(shape, rest[:cut], end - len(rest) + cut)
            shape = _SHAPES[(rest := rest[cut:])[:MAX_LINE_LENGTH].translate(SHAPE)]
        self._take(shape, rest, end)

    def disown(self, count: int, *, whole: bool) -> None:
        """Forget the first events, and what they showed: an earlier job wrote them to the file."""
        events, state = self.progress.events, self.state
        position = state.position if whole else events[count - 1].position
        del events[:count]
        if all(each.sign for each in events):
            state.figures = Figures()
        if state.errors.found and state.errors.found.position <= position:
            state.errors.found = None
        if whole:
            self.last_line = b""

    def drain(self, *, caught_up: bool) -> list[Observation]:
        return []

    def save(self) -> bytes:
        return encoded(self.state)


def error_in(log: str) -> Finding | None:
    """Give the cause from the end of a failed job's log, where a platform hands that over whole."""
    stream = Stream(StreamState(), Patterns())
    stream.feed(log.encode(errors="replace"))
    return stream.errors.found(stream.state.position)


class Streams:
    """The format for one reading of a file, which keeps the `Stream` that did the reading."""

    def __init__(
        self, patterns: Patterns, endings: Sequence[Ending], is_trainer: bool, *, is_over: bool
    ) -> None:
        self.last: Stream | None = None

        def resume(saved: bytes | None, _: FileContext) -> Stream:
            state = restore(saved, StreamState) if saved else StreamState()
            state.figures.is_trainer |= is_trainer
            self.last = Stream(state, patterns, endings)
            return self.last

        def is_complete(rest: bytes) -> bool:
            """A bar is ended only by the next one, which a job that hangs never draws."""
            shape = rest[:MAX_LINE_LENGTH].translate(SHAPE)
            layout = _SHAPES[shape].layout if shape.rstrip().endswith((b"]", b"\x1b[a")) else None
            return is_over or bool(layout and layout.is_bar and not layout.rest)

        self.format = LineFormat(
            name="job output",
            file_names=(),
            recognises=bool,
            resume=resume,
            is_complete=is_complete,
            free_text=True,
        )

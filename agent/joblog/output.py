"""Puts the streams of one attempt's output together, as the observations that tracking takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import tzinfo
from itertools import groupby
from operator import attrgetter, le

from msgspec import Struct, field
from msgspec.structs import replace

from agent.collect.plugin.settings import StuckAfter
from agent.joblog.dating import Clock, Window, earlier_than, zone_error
from agent.joblog.failure import Finding, clearest_of, quoted
from agent.joblog.lines import Merit, Sign
from agent.joblog.progress import Event, Figures
from agent.joblog.stream import Stream
from agent.model.observations import (
    SAVING_CHECKPOINT,
    Checkpoint,
    Interval,
    Observation,
    Output,
    Progress,
)
from agent.model.states import OutputStatus
from agent.model.values import latest
from agent.tracking.budget.work_timer import WorkTimer
from agent.tracking.evidence.journal import indexes_worth_keeping, worth_keeping
from agent.tracking.jobs.pace import KEPT_GAPS, usual_gap

_TICK_SECONDS = 1e-6  # keeps the lines of one instant in their order
_OUTLIVED_SECONDS = 120.0  # steps in one stream so long after an error in the other overrule it
_SAVED_SPAN_SECONDS = 1.0  # a saved file's lines with no time are put in its last second
_OTHER_STREAMS_STEP = -1  # stands for the latest step of the stream that has the better counter
_SKIPPED = "only its start and its end were read, and not the {:,.0f} MB between them"


class StreamNews(Struct, omit_defaults=True):
    """What the job knows of one of its streams, which need not be read each time."""

    grew_at: float = 0.0
    dated_until: float = 0.0
    merit: Merit = Merit.NONE
    step: int | None = None
    total: int | None = None
    per_epoch: bool = False
    error: Finding | None = None


class OutputState(Struct, omit_defaults=True):
    """What is remembered of an attempt's output from one reading to the next."""

    attempt: int = 0
    streams: dict[int, StreamNews] = {}
    is_trainer: bool = False  # its plain bar counts steps, even if its losses are in another stream
    trains: bool = False
    step: int | None = None
    loss: float | None = None
    epoch: float | None = None
    at: float = 0.0  # of the last event
    zone_error: float = 0.0
    has_stepped: bool = False
    arrived_at: float | None = None
    gaps: list[float] = []
    last_line: str | None = None
    busy: bool = False
    finished: bool = False
    saving: tuple[float, int | None] | None = None  # the start and the step of a save
    saved: str | None = None  # the last checkpoint
    logs_end_of_save: bool = False
    doubtful_since: float | None = None
    diverged_at: float | None = None
    skipped_bytes: int = 0
    timer: WorkTimer = field(default_factory=lambda: WorkTimer(from_start=True))


@dataclass(frozen=True, slots=True)
class Look:
    """One look at a job's output."""

    job_id: str
    started_at: float | None  # None for a saved file, of whose job nothing else is known
    previous_at: float | None  # of the look before, if that was recent enough to time new lines
    limits: StuckAfter
    zone: tzinfo | None


@dataclass(slots=True)
class _Dated:
    index: int
    events: list[Event]
    is_measured: bool  # its steps have times of their own, and not just spread ones


class JobOutput:
    """Give it each stream that has been read, and then ask for its `news`."""

    def __init__(self, state: OutputState, look: Look) -> None:
        self.state, self._look = state, look
        self._clock = Clock(look.zone)
        self._dated: list[_Dated] = []
        self._news: list[Observation] = []
        self._points: list[Progress] = []

    def take(
        self, index: int, stream: Stream, modified_at: float, *, unread: int, may_quote: bool
    ) -> None:
        """Take what a stream has read. Its file has `unread` bytes more."""
        state, known = self.state, self.state.streams.setdefault(index, StreamNews())
        known.grew_at = modified_at
        self._note_arrival(stream, modified_at)
        self._dated.append(self._date(index, stream, modified_at, unread))
        figures, error = stream.state.figures, stream.errors.found(stream.state.position)
        if found := stream.state.errors.found:
            found.line = found.line if may_quote else None
        known.error = error
        known.merit, known.per_epoch = figures.merit or known.merit, figures.per_epoch
        known.step, known.total = figures.step, figures.total
        state.is_trainer |= figures.is_trainer
        state.epoch = state.epoch if figures.epoch is None else figures.epoch
        if stream.last_line and modified_at >= (self._grew_at or 0.0):
            line = stream.last_line.decode(errors="replace")
            state.last_line = quoted(line) if may_quote else None

    def pass_over(self, index: int, skipped: int, unread: int, modified_at: float) -> None:
        """Note that so many of a stream's `unread` bytes are not going to be read."""
        state, known = self.state, self.state.streams.setdefault(index, StreamNews())
        state.skipped_bytes += skipped
        state.timer, state.saving = WorkTimer(), None  # that time is unaccounted, and no stall
        since = known.dated_until or self._look.started_at or modified_at
        known.dated_until = since + (modified_at - since) * skipped / unread

    @property
    def _grew_at(self) -> float | None:
        return latest(*(each.grew_at or None for each in self.state.streams.values()))

    def _note_arrival(self, stream: Stream, modified_at: float) -> None:
        """Keep the gaps between arrivals of steps, or of any lines until there are steps."""
        state = self.state
        has_steps = any(each.sign is None for each in stream.progress.events)
        if has_steps and not state.has_stepped:
            state.has_stepped, state.gaps, state.arrived_at = True, [], None
        if has_steps or not state.has_stepped:
            if state.arrived_at and self._look.previous_at and not self._dated:
                state.gaps = [*state.gaps, max(0.0, modified_at - state.arrived_at)][-KEPT_GAPS:]
            state.arrived_at = modified_at

    def _date(self, index: int, stream: Stream, modified_at: float, unread: int) -> _Dated:
        look, known, events = self._look, self.state.streams[index], stream.progress.events
        times = self._own_times(stream, modified_at, at_end=not unread)
        if look.started_at and not (stream.began_at and look.previous_at):
            is_left_over = earlier_than(look.started_at, [modified_at])
            count = len(events) if is_left_over else earlier_than(look.started_at, times)
            if count or is_left_over:
                _disown(stream, count, whole=bool(is_left_over))
                del times[:count]
        window = self._window(stream, known, modified_at, unread, times)
        times = window.believed(times)
        steps = [at for at, event in zip(times, events, strict=True) if event.sign is None]
        is_measured = 2 * steps.count(None) < len(steps)
        if not (is_measured or look.previous_at) and (by_bars := window.by_bars(events)):
            times, is_measured = by_bars, True
            # The bars tell how long training took, but not what came before it.
            self.state.timer.from_start &= bool(self.state.timer.marks)
        elif look.previous_at and steps and not is_measured:
            last = max(index for index, each in enumerate(events) if each.sign is None)
            times[last] = window.last[1]
        window.fill(events, times)
        if is_measured and not all(times):
            for at, event in zip(times, events, strict=True):
                event.is_timed = at is not None
        known.dated_until = window.last[1]
        return _Dated(index, events, is_measured)

    def _own_times(self, stream: Stream, modified_at: float, *, at_end: bool) -> list[float | None]:
        state, events = self.state, stream.progress.events
        times = self._clock.times_of([event.written for event in events])
        ends_file = at_end and events and events[-1].position + 2 >= stream.state.position
        if ends_file and times[-1] and self._look.started_at:
            error = zone_error(times[-1], modified_at)
            # Times that fit into the job's life are believed, unless we saw their lines arrive.
            fits = min(filter(None, times)) >= self._look.started_at and times[-1] <= modified_at
            if error is not None and (self._look.previous_at or state.zone_error or not fits):
                state.zone_error = error
        return [at and at + state.zone_error for at in times] if state.zone_error else times

    def _window(
        self,
        stream: Stream,
        known: StreamNews,
        modified_at: float,
        unread: int,
        own_times: Sequence[float | None],
    ) -> Window:
        look, first, last = self._look, stream.began_at, stream.state.position
        until = modified_at
        if look.started_at is None:  # a file's own time changes when it is copied
            until = min(until, max(filter(None, own_times), default=until))
        since = known.dated_until or look.started_at or until - _SAVED_SPAN_SECONDS
        # Lines that come in bursts were written all through the pause before each.
        in_bursts = until - since <= look.limits.pace_factor * usual_gap(self.state.gaps[:-1])
        if look.previous_at and not in_bursts and known.dated_until >= (self.state.at or since):
            since = max(since, look.previous_at)
        if unread and not any(own_times):
            until -= (until - since) * unread / (last - first + unread)
        return Window((first, min(since, until)), (last, until), look.started_at or 0.0)

    def news(self) -> list[Observation]:
        """Give the progress, the saves and the budget that the streams have shown."""
        state, look = self.state, self._look
        events = self._merged()
        for sign, group in groupby(events, attrgetter("sign")):
            if sign is None:
                self._take_steps(list(group))
            else:
                for event in group:
                    self._take_sign(event, sign)
        for dated in self._dated:
            stepped_at = next((e.at for e in reversed(dated.events) if e.sign is None), 0.0)
            for index, other in state.streams.items():
                outlived = stepped_at > other.grew_at + _OUTLIVED_SECONDS
                if outlived and index != dated.index and look.started_at:
                    other.error = None
        news = [*worth_keeping(self._points), *self._news]
        self._dated, self._news, self._points = [], [], []
        if news:
            news += state.timer.report(look.job_id, look.limits, feed=f"attempt {state.attempt}")
        return news

    def _merged(self) -> list[Event]:
        """Give the streams' events in order, and mark those whose times the budget may use."""
        state = self.state
        read = [each for each in self._dated if each.events]
        counter = max(state.streams, key=lambda index: state.streams[index].merit, default=0)
        measured = next((each for each in read if each.is_measured), None)
        for dated in read:
            steps = [event for event in dated.events if event.sign is None]
            if dated.index != counter:
                for event in steps:
                    event.step = _OTHER_STREAMS_STEP
            if not dated.is_measured:
                self._leave_untimed(dated, steps, measured)
            at = state.at
            for event in dated.events:
                at = event.at = event.at if event.at > at else at + _TICK_SECONDS
        events = [event for dated in read for event in dated.events]
        if len(read) > 1:
            events.sort(key=attrgetter("at"))
        state.at = events[-1].at if events else state.at
        return events

    def _leave_untimed(self, dated: _Dated, steps: list[Event], measured: _Dated | None) -> None:
        """Only a recent look can time lines, and then only the last step that it found."""
        is_watched = self._look.previous_at is not None and measured is None
        for event in steps[:-1] if is_watched else dated.events:
            event.is_timed = False
        if steps and not (is_watched or measured):
            self.state.timer = WorkTimer()  # what it did while we did not look is unaccounted
        others = [each.at for each in measured.events if each.sign is None] if measured else ()
        if others and steps and not self._look.previous_at:
            shares = {id(each): (n + 1) / len(steps) for n, each in enumerate(steps)}
            at = others[0]
            for event in dated.events:  # they came in the course of the other stream's steps
                if share := shares.get(id(event)):
                    at = others[math.ceil(share * len(others)) - 1] + _TICK_SECONDS
                event.at = at

    def _take_steps(self, events: list[Event]) -> None:
        state, job_id = self.state, self._look.job_id
        state.trains, state.busy, state.finished = True, False, False
        losses, steps = [event.loss for event in events], [event.step for event in events]
        is_sound = (
            all(losses) and math.isfinite(sum(filter(None, losses))) and not events[-1].doubtful
        )
        if not is_sound or _OTHER_STREAMS_STEP in steps:
            losses, steps = self._carried(events)
        else:
            state.loss, state.diverged_at, state.doubtful_since = losses[-1], None, None
        if state.saving:
            began = state.saving[1]
            later = (e for e, n in zip(events, steps, strict=True) if n is None or n != began)
            if following := next(later, None):
                self._end_save(following, is_whole=not state.logs_end_of_save)
        state.step = steps[-1]
        self._time_steps([event for event in events if event.is_timed])
        times, rates = [event.at for event in events], [event.rate for event in events]
        self._points += (
            Progress(job_id, times[i], steps[i], losses[i], rates[i], events[i].seconds)
            for i in indexes_worth_keeping(times, losses, rates)
        )

    def _carried(self, events: Sequence[Event]) -> tuple[list[float | None], list[int | None]]:
        """Give each step the latest loss and number, and note where the loss diverged."""
        state, step = self.state, self.state.step
        losses, steps = [], []
        for event in events:
            step = event.step = step if event.step == _OTHER_STREAMS_STEP else event.step
            if event.loss is not None:
                state.loss, here = event.loss, state.doubtful_since or event.at
                state.diverged_at = None if math.isfinite(event.loss) else state.diverged_at or here
                state.doubtful_since = here if event.doubtful else None
            losses.append(state.loss)
            steps.append(step)
        return losses, steps

    def _time_steps(self, events: Sequence[Event]) -> None:
        timer, limits = self.state.timer, self._look.limits
        if events and not timer.marks and (first := events[0]).elapsed and (first.step or 0) > 1:
            # A bar may be believed only long after its first step, which ended the start-up.
            count = min(first.step or 0, KEPT_GAPS)
            began = max(first.at - first.elapsed, self._look.started_at or 0.0)
            timer.steps([began + (first.at - began) * n / count for n in range(1, count)], limits)
        steps = [event.step for event in events if event.step]
        if len(events) > 2 and all(map(le, steps, steps[1:])):
            timer.step(events[0].at, limits, number=events[0].step)
            timer.steps([event.at for event in events[1:-1]], limits)
            events = events[-1:]
        for event in events:
            timer.step(event.at, limits, number=event.step)

    def _take_sign(self, event: Event, sign: Sign) -> None:
        state, job_id, at = self.state, self._look.job_id, event.at
        state.trains |= sign is Sign.STARTING
        if not state.trains:
            return
        state.busy = sign is not Sign.DIED and (state.busy or sign is not Sign.SAVED)
        state.finished |= sign is Sign.FINISHED
        if sign is Sign.SAVED:
            state.logs_end_of_save = True
            if event.seconds and not state.saving:
                state.saving = at - event.seconds, None
            self._end_save(event, is_whole=True)
        elif sign is Sign.SAVING:
            if state.saving is None:
                state.saving = at, state.step if event.step is None else event.step
                self._add(Interval(job_id, SAVING_CHECKPOINT, at), event)
        elif state.saving and sign in (Sign.FINISHED, Sign.DIED):
            self._end_save(event, is_whole=sign is Sign.FINISHED)
        elif sign is Sign.STARTING:
            self._add(Progress(job_id, at, starting=True), event)
        elif sign is Sign.EVALUATING:
            step = None if event.loss is None else state.step
            self._add(Progress(job_id, at, step, event.loss, evaluation=True), event)

    def _end_save(self, event: Event, *, is_whole: bool) -> None:
        """A save of which only the start is logged is whole once the program goes on."""
        state, job_id = self.state, self._look.job_id
        began, step = state.saving or (None, None)
        state.saving = None
        step = next((n for n in (event.sign and event.step, step) if n is not None), state.step)
        if began and began > 0:
            self._add(Interval(job_id, SAVING_CHECKPOINT, began, event.at), event)
        # Never the line's own words, which could be anyone's.
        name = f"epoch-{state.epoch:g}" if step is None and state.epoch is not None else None
        name = name or ("checkpoint" if step is None else f"step-{step}")
        if is_whole and (name != state.saved or step is None):
            state.saved = name
            self._add(Checkpoint(job_id, name, event.at, step), event)

    def _add(self, seen: Progress | Interval | Checkpoint, event: Event) -> None:
        if isinstance(seen, Progress):
            self._points.append(seen)
        else:
            self._news.append(seen)
        if event.is_timed:
            self.state.timer.take(seen, self._look.limits)

    def report(self, at: float) -> Output:
        """Say how the output stands, supposing that all of it could be read."""
        state, look = self.state, self._look
        counter = max(state.streams.values(), key=attrgetter("merit"), default=StreamNews())
        total = None if counter.per_epoch else counter.total
        finished = state.finished or bool(total and (counter.step or 0) >= total)
        grew_at = self._grew_at
        is_own = grew_at and not earlier_than(look.started_at or 0.0, [grew_at])
        status = OutputStatus.NO_PROGRESS_LINES if is_own else OutputStatus.EMPTY
        error = clearest_of([each.error for each in state.streams.values() if each.error])
        return Output(
            look.job_id,
            at,
            state.attempt,
            OutputStatus.READ if state.trains else status,
            problem=_SKIPPED.format(state.skipped_bytes / 1e6) if state.skipped_bytes else None,
            grew_at=grew_at if is_own else None,
            gaps=tuple(state.gaps),
            last_line=state.last_line,
            epoch=state.epoch if state.trains else None,
            step_in_epoch=counter.step if counter.per_epoch else None,
            total_steps=total,
            busy=state.busy or finished,
            finished=finished,
            diverged_at=state.diverged_at,
            failure=error.failure() if error else None,
            crashed=bool(error and error.is_crash(after_training=finished)),
        )


def _disown(stream: Stream, count: int, *, whole: bool) -> None:
    """Forget the first events, and what they showed: an earlier job wrote them to the same file."""
    events, state = stream.progress.events, stream.state
    position = state.position if whole else events[count - 1].position
    del events[:count]
    if all(each.sign for each in events):
        state.figures = Figures()
    if state.errors.found and state.errors.found.position <= position:
        state.errors = replace(state.errors, found=None)
        stream.errors.state = state.errors
    if whole:
        stream.last_line = b""

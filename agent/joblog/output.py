"""Puts the streams of one attempt's output together, as the observations that tracking takes."""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter, le

from agent.joblog.dating import Dater, earlier_than
from agent.joblog.failure import clearest_of, quoted
from agent.joblog.lines import Sign
from agent.joblog.progress import Event
from agent.joblog.state import Look, OutputState, StreamNews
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
from agent.tracking.budget.work_timer import WorkTimer
from agent.tracking.evidence.journal import indexes_worth_keeping, worth_keeping
from agent.tracking.jobs.pace import KEPT_GAPS

_OUTLIVED_SECONDS = 120.0  # steps in one stream so long after an error in the other overrule it
_OTHER_STREAMS_STEP = -1  # stands for the latest step of the stream that has the better counter
_SKIPPED = "only its start and its end were read, and not the {:,.0f} MB between them"


class JobOutput:
    """Give it each stream that has been read, and then ask for its `news`."""

    def __init__(self, state: OutputState, look: Look) -> None:
        self.state, self._look = state, look
        self._dater = Dater(state, look)
        self._news: list[Observation] = []
        self._points: list[Progress] = []

    def take(
        self, index: int, stream: Stream, modified_at: float, *, unread: int, may_quote: bool
    ) -> None:
        """Take what a stream has read. Its file has `unread` bytes more."""
        state, known = self.state, self.state.streams.setdefault(index, StreamNews())
        known.grew_at = modified_at
        self._dater.date(index, stream, modified_at, unread)
        figures, error = stream.state.figures, stream.errors.found(stream.state.position)
        if found := stream.state.errors.found:
            found.line = found.line if may_quote else None
        known.error = error
        known.merit, known.per_epoch = figures.merit or known.merit, figures.per_epoch
        known.step, known.total = figures.step, figures.total
        state.is_trainer |= figures.is_trainer
        state.epoch = state.epoch if figures.epoch is None else figures.epoch
        if stream.last_line and modified_at >= (state.grew_at or 0.0):
            line = stream.last_line.decode(errors="replace")
            state.last_line = quoted(line) if may_quote else None

    def pass_over(self, index: int, skipped: int, unread: int, modified_at: float) -> None:
        """Note that so many of a stream's `unread` bytes are not going to be read."""
        state, known = self.state, self.state.streams.setdefault(index, StreamNews())
        state.skipped_bytes += skipped
        state.timer = WorkTimer()  # that time is unaccounted, and no stall
        state.saving = state.first_burst_at = None
        since = known.dated_until or self._look.started_at or modified_at
        known.dated_until = since + (modified_at - since) * skipped / unread

    def news(self) -> list[Observation]:
        """Give the progress, the saves and the budget that the streams have shown."""
        state, look = self.state, self._look
        read = self._dater.read
        counter = max(state.streams, key=lambda index: state.streams[index].merit, default=0)
        for event in (each for dated in read if dated.index != counter for each in dated.events):
            event.step = event.step if event.sign else _OTHER_STREAMS_STEP
        for sign, group in groupby(self._dater.in_order(), attrgetter("sign")):
            if sign is None:
                self._take_steps(list(group))
            else:
                for event in group:
                    self._take_sign(event, sign)
        for dated in read:
            stepped_at = next((e.at for e in reversed(dated.events) if e.sign is None), 0.0)
            for index, other in state.streams.items():
                outlived = stepped_at > other.grew_at + _OUTLIVED_SECONDS
                if outlived and index != dated.index and look.started_at:
                    other.error = None
        news = [*worth_keeping(self._points), *self._news]
        self._news, self._points = [], []
        if news:
            news += state.timer.report(look.job_id, look.limits, feed=f"attempt {state.attempt}")
        return news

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
        first = events[0] if events and not timer.marks else None
        if first and first.elapsed and (done := first.step or 0) > 1:
            # A bar may be believed only long after its first step, which ended the start-up.
            began = max(first.at - first.elapsed, self._look.started_at or 0.0)
            rest, count = (first.at - began) * (1 - 1 / done), min(done, KEPT_GAPS) - 1
            timer.steps([first.at - rest * n / count for n in range(count, 0, -1)], limits)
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
        is_own = state.grew_at and not earlier_than(look.started_at or 0.0, [state.grew_at])
        status = OutputStatus.NO_PROGRESS_LINES if is_own else OutputStatus.EMPTY
        error = clearest_of([each.error for each in state.streams.values() if each.error])
        return Output(
            look.job_id,
            at,
            state.attempt,
            OutputStatus.READ if state.trains else status,
            problem=_SKIPPED.format(state.skipped_bytes / 1e6) if state.skipped_bytes else None,
            grew_at=state.grew_at if is_own else None,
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

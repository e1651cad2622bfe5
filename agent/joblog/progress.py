"""Follows the figures in one stream's lines, and decides which of them to believe."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from operator import lt
from typing import Any

from msgspec import DecodeError, Struct, json

from agent.joblog.lines import SHAPE, TIME, Layout, Merit, Sign
from agent.model import values

_NEARLY_ALL = 0.8  # of an epoch's steps. A count that falls after so many began the next epoch
_decode_floats = json.Decoder(float).decode_lines


class Event(Struct, gc=False):
    """What one line told. With no `sign`, that is a step of training."""

    position: float  # in the stream's bytes
    written: bytes | None = None  # its own time, as it was printed
    step: int | None = None  # never one that counts within an epoch
    loss: float | None = None
    rate: float | None = None
    sign: Sign | None = None
    elapsed: float | None = None  # by the training bars' own clocks, which are added up
    seconds: float | None = None  # that a bar has left, or that a save took
    doubtful: bool = False  # the gradient is not finite, so the weights may already be ruined
    at: float = 0.0
    is_timed: bool = True  # `at` is good enough for the time budget


class Bar(Struct, array_like=True):
    total: int | None
    position: int
    elapsed: float
    remaining: float | None

    @property
    def is_full(self) -> bool:
        return self.total is not None and self.position >= self.total


class Figures(Struct, omit_defaults=True):
    """What is remembered of a stream's progress from one reading to the next."""

    trains: bool = False
    step: int | None = None  # as it was printed
    total: int | None = None
    epoch: float | None = None
    loss: float | None = None
    per_epoch: bool = False  # `step` begins again in each epoch
    knows_per_epoch: bool = False  # that has been seen, and is not just presumed
    counts_epochs: bool = False  # in whole numbers
    epoch_of_step: float | None = None
    merit: Merit = Merit.NONE  # of the counter that is followed
    has_advanced: bool = False
    rank: bytes | None = None  # whose lines are followed
    doubted: int | None = None  # a count that is believed only if it goes on from there
    has_loss: bool = False  # the present step has one of its own
    doubtful: bool = False
    loss_rank: int = -1  # of the best loss that came with no counter, or more if one did
    lone_losses: dict[bytes, float] = {}  # the last of each name
    bar: Bar | None = None  # the plain bar that is the training's
    other_bar: Bar | None = None  # the last other one
    other_bar_at_loss: Bar | None = None
    is_trainer: bool = False  # its program is known to show its steps in a plain bar
    bar_clock: tuple[float, float] = (0.0, 0.0)  # the time of the earlier bars, and of this one


_LONE_LOSSES = 8
_WHOLE = 4  # the least `loss_rank` of a loss that is no part of another
_COUNTED = 100  # the `loss_rank` of a loss that came with a step or an epoch


class ProgressReader:
    def __init__(self, state: Figures) -> None:
        self.state = state
        self.events: list[Event] = []
        self._last_step: Event | None = None

    def note_death(self, line: bytes, position: float) -> None:
        time = TIME.search(line.translate(SHAPE))
        self._signal(Event(position, line[slice(*time.span())] if time else None), Sign.DIED)
        self._expect_restart()

    def _expect_restart(self) -> None:
        """The program has died or is starting, so its counters may begin again."""
        state = self.state
        state.merit, state.has_advanced, state.rank = Merit.NONE, False, None
        state.bar = None

    def take(self, layout: Layout, line: bytes, position: float) -> bool:
        """Take a line, and say whether it showed the program to be going on."""
        state = self.state
        event = Event(position, line[layout.time] if layout.time else None)
        step, total = _whole(line, layout.step), _whole(line, layout.total)
        advanced = False
        if layout.merit is Merit.PLAIN_BAR:
            elapsed = _clock(line, layout.elapsed) or 0.0
            bar = Bar(total, step or 0, elapsed, _clock(line, layout.remaining))
            if not self._is_training_bar(bar):
                moved = state.other_bar is not None and bar.position > state.other_bar.position
                state.other_bar = bar
                self._signal(event, Sign.BUSY)
                return moved
            state.bar = bar
        if layout.sign is None:
            advanced = self._take_figures(layout, line, event, step, total)
        elif layout.sign is Sign.STARTING:
            state.is_trainer = state.is_trainer or b"* Running training" in line
            self._expect_restart()
        if layout.eval_loss:
            loss = _number(line, layout.eval_loss)
            self.events.append(Event(position, event.written, None, loss, sign=Sign.EVALUATING))
        elif layout.sign:
            event.step, event.seconds = step, values.duration(_number(line, layout.save_seconds))
            self._signal(event, layout.sign)
        return advanced

    def _signal(self, event: Event, sign: Sign) -> None:
        event.sign, last = sign, self.events[-1] if self.events else None
        if last and last.sign is sign and sign is Sign.BUSY:
            self.events.pop()
        self.events.append(event)

    def _is_training_bar(self, bar: Bar) -> bool:
        """Any program may draw a plain bar. Of a trainer's, the longest counts its steps."""
        known = self.state.bar
        if known is None:
            return self.state.is_trainer
        return bar.total == known.total or (known.is_full and bar.elapsed > known.elapsed)

    def _adopt_bar(self, layout: Layout, event: Event) -> None:
        """A plain bar counts the steps if losses with no step of their own come as it fills."""
        state = self.state
        bar, before = state.other_bar, state.other_bar_at_loss
        state.other_bar, state.other_bar_at_loss = None, bar
        state.is_trainer = state.is_trainer or layout.is_trainers
        if bar is None or (bar.is_full and (state.bar or not layout.is_trainers)):
            return
        goes_on = before and before.total == bar.total and before.position < bar.position
        if goes_on or (layout.is_trainers and (state.bar is None or state.bar.is_full)):
            state.bar, state.merit = bar, min(state.merit, Merit.LONE)
            if self._count(Merit.PLAIN_BAR, bar.position, bar.total, None):
                elapsed = self._elapsed(bar.elapsed)
                self._add_step(Event(event.position, elapsed=elapsed, seconds=bar.remaining))

    def _take_figures(
        self, layout: Layout, line: bytes, event: Event, step: int | None, total: int | None
    ) -> bool:
        state, loss = self.state, _loss(layout, line)
        rank = line[layout.rank] if layout.rank else None
        epoch, epoch_before = _number(line, layout.epoch), state.epoch
        # Ranks repeat each other's lines, each in its own time.
        is_echo = rank != state.rank and None not in (rank, state.rank, step, state.step)
        if is_echo and (step or 0) + (not state.has_loss) <= (state.step or 0):
            return False
        is_first = layout.may_be_settings and not state.trains
        is_settings = is_first and not self._goes_on_from_doubt(step or 0)
        if is_settings or (loss is not None and not self._believes_loss(layout, loss)):
            return False
        if epoch is not None:
            state.epoch = epoch
            state.counts_epochs = not layout.is_trainers and epoch.is_integer()
        if loss is not None and step is None and (epoch is None or layout.is_trainers):
            self._adopt_bar(layout, event)
        if step is None:
            is_new = loss is not None and state.has_loss
            is_new |= (layout.is_bar or loss is not None) and epoch not in (None, epoch_before)
            is_new &= not (state.bar and layout.is_trainers)
        elif (counted := self._take_counter(layout, step, total, rank, loss)) is None:
            return False
        else:
            is_new = counted
        if is_new or (loss is not None and self._last_step is None):
            if layout.is_bar:
                event.elapsed = self._elapsed(_clock(line, layout.elapsed) or 0.0)
            self._add_step(event)
        elif loss is None and layout.about_training and not (state.trains or layout.merit):
            self._signal(event, Sign.STARTING)
        self._add_figures(layout, line, loss)
        return is_new

    def _take_counter(
        self, layout: Layout, step: int, total: int | None, rank: bytes | None, loss: float | None
    ) -> bool | None:
        """Say whether the line is of a new step, or give None if it is not to be believed."""
        state, merit = self.state, layout.merit
        if merit is Merit.LONE and loss is not None:
            merit = Merit.NAMED
        if layout.is_bar and not step and loss is None:
            return False  # a bar is drawn before its first step
        if merit is Merit.LONE and not (layout.about_training or state.trains):
            state.doubted = step
            return None
        if merit < state.merit and state.has_advanced:
            return merit > Merit.LONE and (layout.is_bar or state.has_loss)
        return self._count(merit, step, total, rank) or (False if step == state.step else None)

    def _believes_loss(self, layout: Layout, loss: float) -> bool:
        """A loss with no counter is believed once it changes, unless a better kind is printed."""
        state, name = self.state, layout.loss_name
        if layout.step or layout.epoch or layout.merit:
            state.loss_rank = _COUNTED
            return True
        before = state.lone_losses.pop(name, None)
        state.lone_losses = dict([*state.lone_losses.items(), (name, loss)][-_LONE_LOSSES:])
        is_known = before is not None and (before != loss or state.trains)
        is_expected = state.epoch is not None and layout.loss_rank >= _WHOLE
        if layout.loss_rank < state.loss_rank or not (is_known or is_expected):
            return False
        state.loss_rank = layout.loss_rank
        return True

    def _count(self, merit: Merit, step: int, total: int | None, rank: bytes | None) -> bool:
        """Follow a counter, and say whether it has taken a step."""
        state, before = self.state, self.state.step
        is_same = merit is state.merit and before is not None
        new_epoch = is_same and state.counts_epochs and state.epoch != state.epoch_of_step
        if is_same and before is not None and step <= before:
            ran_out = step < before and before >= _NEARLY_ALL * (state.total or math.inf)
            if new_epoch or (ran_out and merit is Merit.UNNAMED and total == state.total):
                state.per_epoch = state.knows_per_epoch = True
            elif step == before:
                state.doubted = None
                return False
            elif not self._goes_on_from_doubt(step):
                return False
        elif merit is Merit.LONE and not is_same and not self._goes_on_from_doubt(step):
            return False
        elif new_epoch and not state.knows_per_epoch:
            state.per_epoch, state.knows_per_epoch = False, True
        elif not is_same:
            may_be = merit not in (Merit.GLOBAL, Merit.PLAIN_BAR) and total is not None
            state.per_epoch, state.knows_per_epoch = may_be and state.counts_epochs, False
        state.has_advanced, state.merit, state.doubted = is_same, merit, None
        state.step, state.total, state.epoch_of_step, state.rank = step, total, state.epoch, rank
        return True

    def _goes_on_from_doubt(self, step: int) -> bool:
        doubted, self.state.doubted = self.state.doubted, step
        return doubted is not None and step > doubted

    def _elapsed(self, seconds: float) -> float:
        earlier, last = self.state.bar_clock
        self.state.bar_clock = earlier + last * (seconds < last), seconds
        return sum(self.state.bar_clock)

    def _add_step(self, event: Event) -> None:
        state = self.state
        event.step, event.doubtful = None if state.per_epoch else state.step, state.doubtful
        state.trains, state.has_loss = True, False
        self.events.append(event)
        self._last_step = event

    def _add_figures(self, layout: Layout, line: bytes, loss: float | None) -> None:
        """Give the line's figures to the present step, which may have come on an earlier line."""
        state, event = self.state, self._last_step
        if event is None:
            return
        if loss is not None:
            state.loss, state.has_loss = loss, True
            event.loss = loss
        if layout.norm_is_finite is not None:
            event.doubtful = state.doubtful = not layout.norm_is_finite
        if layout.rate:
            event.rate = _rate(layout, line) or event.rate
        if layout.remaining and not state.per_epoch:
            event.seconds = _clock(line, layout.remaining)

    def take_steps(
        self, layouts: Sequence[Any], lines: Sequence[bytes], positions: Iterable[float]
    ) -> bool:
        """Take many lines of one family at once, if each is simply the step after the last.

        The line before them must have been of that family too. Say whether they were taken.
        """
        state, first = self.state, layouts[0]

        if not (state.has_advanced and state.merit is first.merit and state.has_loss):
            return False
        rows = list(zip(layouts, lines, strict=True))
        steps = [int(line[at.step]) for at, line in rows]
        if (
            not all(map(lt, [state.step or 0, *steps], steps))
            or state.doubtful
            or state.epoch != state.epoch_of_step
            or (first.rank and {line[at.rank] for at, line in rows} != {state.rank})
            or (first.epoch and {*floats([line[at.epoch] for at, line in rows])} != {state.epoch})
        ):
            return False
        losses = floats([line[at.loss] for at, line in rows])
        rates: Iterable[float | None] = repeat(None)
        if first.milliseconds:
            rates = map(_rate, layouts, lines)
        elif first.rate:
            rates = [rate or None for rate in floats([line[at.rate] for at, line in rows])]
        written = [line[at.time] for at, line in rows] if first.time else repeat(None)
        numbers = repeat(None) if state.per_epoch else steps
        self.events += map(Event, positions, written, numbers, losses, rates)
        self._last_step = self.events[-1]
        state.step, state.loss, state.doubted = steps[-1], losses[-1], None
        return True


def floats(texts: Sequence[bytes]) -> list[float]:
    """As `float` for each. The JSON decoder is several times quicker, and knows most forms."""
    with suppress(DecodeError):
        if len(numbers := _decode_floats(b" ".join(texts))) == len(texts):
            return numbers
    return list(map(float, texts))


def _rate(layout: Layout, line: bytes) -> float | None:
    samples, milliseconds = _number(line, layout.rate), _number(line, layout.milliseconds)
    return values.number(1000 * samples / (milliseconds or 1000)) if samples else None


def _loss(layout: Layout, line: bytes) -> float | None:
    loss = _number(line, layout.loss)
    # Transformers prints 0 in place of NaN, and Megatron nothing. A norm that is not finite beside
    # a real loss is only an overflow, after which the step is skipped.
    hidden = not loss and layout.norm_is_finite is False and (layout.loss or layout.nan_count)
    if hidden or _whole(line, layout.nan_count):
        return math.nan
    # Ranks that hold no loss, as early stages of a pipeline do, print one such as -1.
    return None if loss and loss < 0 and loss.is_integer() else loss


def _number(line: bytes, place: slice | None) -> float | None:
    try:
        return float(line[place].replace(b",", b"")) if place else None
    except ValueError:  # a site's pattern can match anything
        return None


def _whole(line: bytes, place: slice | None) -> int | None:
    return values.integer(_number(line, place)) if place else None


def _clock(line: bytes, place: slice | None) -> float | None:
    parts = reversed(line[place].split(b":")) if place else ()
    return values.duration(sum(float(n) * 60**i for i, n in enumerate(parts))) if place else None

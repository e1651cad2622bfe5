"""Gives each event of a job's streams a time, whether or not its line has one."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import pairwise
from operator import attrgetter
from typing import Any

from agent.joblog.progress import Event, floats
from agent.joblog.state import Look, OutputState, StreamNews
from agent.joblog.stream import Stream
from agent.model import values
from agent.tracking.budget.work_timer import WorkTimer
from agent.tracking.jobs.pace import KEPT_GAPS, usual_gap

_TICK_SECONDS = 1e-6  # keeps the lines of one instant in their order
_SAVED_SPAN_SECONDS = 1.0  # a saved file's lines with no time are put in its last second
_EARLY_SECONDS, _LATE_SECONDS = 10.0, 120.0  # by which a node's clock may differ from ours
_ZONE_GRAIN_SECONDS, _WIDEST_ZONE_SECONDS, _DELAY_SECONDS = 1800, 26 * 3600, 60.0
_FLOWING_SECONDS = 60.0  # output that pauses for no longer is not being held back

Anchor = tuple[float, float]  # a position in the stream, and its time


@dataclass(slots=True)
class Dated:
    index: int  # of the stream
    events: list[Event]
    is_measured: bool  # its steps have times of their own, and not just spread ones


class Dater:
    """Dates each stream that has been read, and then gives all their events in order."""

    def __init__(self, state: OutputState, look: Look) -> None:
        self._state, self._look = state, look
        self._clock = _Clock(look.zone)
        self._awaits_steps = not state.has_stepped
        self.read: list[Dated] = []

    def date(self, index: int, stream: Stream, modified_at: float, unread: int) -> None:
        """Date what a stream has read. Its file has `unread` bytes more."""
        self._note_arrival(stream, modified_at)
        look, known, events = self._look, self._state.streams[index], stream.progress.events
        times = self._own_times(stream, modified_at, at_end=not unread)
        if look.started_at and not (stream.began_at and look.previous_at):
            is_left_over = earlier_than(look.started_at, [modified_at])
            count = len(events) if is_left_over else earlier_than(look.started_at, times)
            if count or is_left_over:
                stream.disown(count, whole=bool(is_left_over))
                del times[:count]
        window = self._window(stream, known, modified_at, unread, times)
        times = window.believed(times)
        steps = [at for at, event in zip(times, events, strict=True) if event.sign is None]
        is_measured = 2 * steps.count(None) < len(steps)
        if not (is_measured or look.previous_at) and (by_bars := window.by_bars(events)):
            times, is_measured = by_bars, True
            # The bars tell how long training took, but not what came before it.
            self._state.timer.from_start &= bool(self._state.timer.marks)
        elif look.previous_at and steps and not is_measured:
            last = max(index for index, each in enumerate(events) if each.sign is None)
            times[last] = window.last[1]
        window.fill(events, times)
        if is_measured and not all(times):
            for at, event in zip(times, events, strict=True):
                event.is_timed = at is not None
        known.dated_until = window.last[1]
        self.read.append(Dated(index, events, is_measured))

    def _note_arrival(self, stream: Stream, modified_at: float) -> None:
        """Keep the gaps between arrivals of steps, or of any lines until there are steps."""
        state = self._state
        has_steps = any(each.sign is None for each in stream.progress.events)
        if has_steps and not state.has_stepped:
            state.has_stepped, state.gaps, state.arrived_at = True, [], None
        if has_steps or not state.has_stepped:
            if state.arrived_at and self._look.previous_at and not self.read:
                state.gaps = [*state.gaps, max(0.0, modified_at - state.arrived_at)][-KEPT_GAPS:]
            state.arrived_at = modified_at

    def _own_times(self, stream: Stream, modified_at: float, *, at_end: bool) -> list[float | None]:
        state, events = self._state, stream.progress.events
        times = self._clock.times_of([event.written for event in events])
        ends_file = at_end and events and events[-1].position + 2 >= stream.state.position
        if ends_file and times[-1] and self._look.started_at:
            error = _zone_error(times[-1], modified_at)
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
    ) -> "_Window":
        look, first, last = self._look, stream.began_at, stream.state.position
        until = modified_at
        if look.started_at is None:  # a file's own time changes when it is copied
            until = min(until, max(filter(None, own_times), default=until))
        since = known.dated_until or look.started_at or until - _SAVED_SPAN_SECONDS
        # Lines that come in bursts were written all through the pause before each.
        in_bursts = until - since <= look.limits.pace_factor * usual_gap(self._state.gaps[:-1])
        if look.previous_at and not in_bursts and known.dated_until >= (self._state.at or since):
            since = max(since, look.previous_at)
        if unread and not any(own_times):
            until -= (until - since) * unread / (last - first + unread)
        return _Window((first, min(since, until)), (last, until), look.started_at or 0.0)

    def in_order(self) -> list[Event]:
        """Give up the events that were read. Those that the budget may not use are marked."""
        state, read, self.read = self._state, [each for each in self.read if each.events], []
        measured = next((each for each in read if each.is_measured), None)
        for dated in read:
            if not dated.is_measured:
                self._leave_untimed(dated, measured)
            at = state.at
            for event in dated.events:
                at = event.at = event.at if event.at > at else at + _TICK_SECONDS
        events = [event for dated in read for event in dated.events]
        if len(read) > 1:
            events.sort(key=attrgetter("at"))
        state.at = events[-1].at if events else state.at
        if not measured and (self._awaits_steps or state.first_burst_at):
            self._judge_start_up(events)
        self._awaits_steps = not state.has_stepped
        return events

    def _judge_start_up(self, events: Sequence[Event]) -> None:
        """Decide whether the time before the first steps, which have no times, was start-up.

        Steps that come together may have lain in a buffer for hours. Only a bar's own clock, or
        more steps soon after, show that they did not.
        """
        if not (steps := [each for each in events if each.sign is None]):
            return
        state, looked_at = self._state, self._look.previous_at
        burst_at, state.first_burst_at = state.first_burst_at, None
        if looked_at is None:
            return
        if burst_at:
            state.timer.from_start = looked_at - burst_at <= _FLOWING_SECONDS
        elif len({each.step or each.position for each in steps}) > 1:
            has_clock, seen_whole = any(each.elapsed for each in steps), state.timer.from_start
            state.timer = WorkTimer(from_start=seen_whole and has_clock)
            state.first_burst_at = steps[-1].at if seen_whole and not has_clock else None
            for event in events:
                event.is_timed &= event.at >= steps[-1].at

    def _leave_untimed(self, dated: Dated, measured: Dated | None) -> None:
        """Only a recent look can time lines, and then only the last step that it found."""
        steps = [event for event in dated.events if event.sign is None]
        is_watched = self._look.previous_at is not None and measured is None
        for event in steps[:-1] if is_watched else dated.events:
            event.is_timed = False
        if steps and not (is_watched or measured):
            self._state.timer = WorkTimer()  # what it did while we did not look is unaccounted
        others = [each.at for each in measured.events if each.sign is None] if measured else ()
        if others and steps and not self._look.previous_at:
            at, passed = others[0], 0
            for event in dated.events:  # they came in the course of the other stream's steps
                if event.sign is None:
                    passed += 1
                    at = others[math.ceil(passed / len(steps) * len(others)) - 1] + _TICK_SECONDS
                event.at = at


class _Clock(dict[bytes, float | None]):
    """Reads the times that lines have. It remembers each minute, since that is the slow part."""

    def __init__(self, zone: tzinfo | None) -> None:
        self._zone = zone

    def __missing__(self, minute: bytes) -> float | None:
        try:
            written = datetime.fromisoformat(minute.decode().replace("/", "-").upper())
            self[minute] = values.instant(written.replace(tzinfo=self._zone).timestamp())
        except (ValueError, OverflowError):
            self[minute] = None
        return self[minute]

    def times_of(self, written: list[Any]) -> list[float | None]:
        """As `time_of` for each, and quicker if all have the usual form."""
        with suppress(ValueError, TypeError):
            minutes: list[Any] = [self[at[:16]] for at in written]
            # JSON has no leading zeros.
            text = b" " + b" ".join([at[17:] for at in written])
            seconds = floats(text.replace(b",", b".").replace(b" 0", b" ").split())
            return [minute + second for minute, second in zip(minutes, seconds, strict=True)]
        return list(map(self.time_of, written))

    def time_of(self, written: bytes | None) -> float | None:
        if not written:
            return None
        try:
            minute = self[written[:16]]
            return minute + float(written[17:].replace(b",", b"."))  # type: ignore[operator]
        except (ValueError, TypeError):  # a site's pattern may find epoch seconds, or an offset
            return values.instant(written.decode(errors="replace").replace(",", "."))


def _zone_error(own_time: float, modified_at: float) -> float | None:
    """Give what must be added to the times in a file, from that of the line that ends it."""
    error = round((modified_at - own_time) / _ZONE_GRAIN_SECONDS) * _ZONE_GRAIN_SECONDS
    fits = abs(modified_at - own_time - error) <= _DELAY_SECONDS
    return error if fits and abs(error) <= _WIDEST_ZONE_SECONDS else None


def earlier_than(start: float, own_times: Sequence[float | None]) -> int:
    """Count the events up to the last that is dated before the job's start."""
    indexes = reversed(range(len(own_times)))
    early = start - _EARLY_SECONDS
    return next((i + 1 for i in indexes if (at := own_times[i]) and at < early), 0)


@dataclass(frozen=True, slots=True)
class _Window:
    """The part of a stream that was read, and the times between which it was written."""

    first: Anchor
    last: Anchor
    earliest: float  # of the times that a line may claim

    def believed(self, own_times: Sequence[float | None]) -> list[float | None]:
        """Leave out the times that cannot be right. No line is later than its file."""
        low, end = self.earliest - _EARLY_SECONDS, self.last[1]
        high = end + _LATE_SECONDS
        known = list(filter(None, own_times))
        if not known or (low <= min(known) and max(known) <= end):
            return list(own_times)
        return [
            at if at and low <= at <= end else end if at and end < at <= high else None
            for at in own_times
        ]

    def by_bars(self, events: Sequence[Event]) -> list[float | None] | None:
        """Date events by their bars' own clocks, counting back from the last, if they have any."""
        timed = [each.elapsed for each in events if each.elapsed is not None]
        if len(timed) < 2 or timed[-1] <= timed[0]:
            return None
        began = self.last[1] - timed[-1]
        return [
            None if each.elapsed is None else max(self.earliest, began + each.elapsed)
            for each in events
        ]

    def fill(self, events: Sequence[Event], times: Sequence[float | None]) -> None:
        """Set each event's `at`. Those with no time are spread between those that have one."""
        for event, at in zip(events, times, strict=True):
            event.at = at or 0.0
        if all(times):
            return
        known = [index for index, at in enumerate(times) if at is not None]
        for before, after in pairwise([-1, *known, len(events)]):
            if after - before > 1:
                start = _anchor(events[before]) if before >= 0 else self.first
                end = _anchor(events[after]) if after < len(events) else self.last
                _spread(events[before + 1 : after], start, end)


def _anchor(event: Event) -> Anchor:
    return event.position + 1, event.at


def _spread(events: Sequence[Event], start: Anchor, end: Anchor) -> None:
    (first, since), (last, until) = start, end
    pace = max(0.0, until - since) / max(1.0, last - first)
    for event in events:
        event.at = until - pace * max(0.0, last - event.position - 1)

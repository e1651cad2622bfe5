"""Which parts of a report's window have been read, and the sentences that say so."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial

from agent.collect.plugin.collectors import HISTORY_COLLECTOR, JOBS_COLLECTOR
from agent.model.dates import local_time
from agent.model.values import brief_duration, counted, earliest, iso, latest
from agent.snapshot import JobReader
from agent.store import usage
from agent.tracking.state import TimeRange
from exporters.views.usage import schema
from exporters.views.usage.request import Request

# A source is always a poll behind the clock, and that leaves no gap worth telling of.
_USUAL_LAG_SECONDS = 600.0
_OVERRUN_SECONDS = 600.0  # a job takes a while to die at its time limit
_NAMED_GAPS = 3


@dataclass(frozen=True, slots=True)
class SourceCoverage:
    name: str
    extent: usage.Extent
    configured: bool = False
    covered: Sequence[TimeRange] = ()  # in these, every job has been read
    polled_at: float = 0.0  # active attempts count up to this
    read_back: TimeRange | None = None
    has_history: bool = False
    faults: Sequence[str] = ()

    @classmethod
    def of(cls, name: str, reader: JobReader, saved_at: float) -> "SourceCoverage":
        extent, state = usage.extent(reader.db, name), reader.snapshot.sources.get(name)
        if state is None:
            return cls(name, extent)
        record = state.record
        if reader.snapshot.policy.is_scan:
            # A copy has a later time, which shows if the platform would have ended a job by then.
            limits = [job.times_out_at or math.inf for job in state.jobs.values() if job.active]
            polled_at = saved_at if limits and saved_at <= min(limits) + _OVERRUN_SECONDS else 0.0
            # Logs are no listing of a window, so they cover the time of which they tell.
            told = (extent.first_at or 0.0, latest(extent.known_until, polled_at) or 0.0)
            return cls(name, extent, True, record.covered or [told], polled_at)
        return cls(
            name,
            extent,
            True,
            _within(record.covered, (record.forgotten_through, math.inf)),
            record.last_success.get(JOBS_COLLECTOR, 0.0),
            record.read_back,
            HISTORY_COLLECTOR in state.source.collectors,
            [
                f"its {collector} cannot be read: {fault.rstrip('.')}"
                for collector in (JOBS_COLLECTOR, HISTORY_COLLECTOR)
                if (fault := reader.faults.get((name, collector)))
            ],
        )


@dataclass(frozen=True, slots=True)
class Coverage:
    sources: Sequence[SourceCoverage]
    start: float  # of the window that is summed; either end may be infinite
    end: float
    kept_for: float | None  # set if that is what moved `start`
    now: float
    of_files: bool

    @classmethod
    def of(
        cls, reader: JobReader, request: Request, saved_at: Mapping[str, float] | None = None
    ) -> "Coverage":
        """For files, `saved_at` takes the place of each source's last good poll."""
        policy, states = reader.snapshot.policy, reader.snapshot.sources
        sources = [
            SourceCoverage.of(name, reader, (saved_at or {}).get(name, 0.0))
            for name in sorted({*usage.sources(reader.db), *(() if policy.is_scan else states)})
        ]
        start = -math.inf if request.since is None else request.since
        end = math.inf if request.until is None else request.until
        # Rows expire by when they were written, so those beyond the limit are a chance selection.
        oldest = -math.inf if policy.is_scan else reader.now - policy.keep_ledger
        first_at = earliest(request.since, *(source.extent.first_at for source in sources))
        cut = start < oldest and first_at is not None and first_at < oldest
        kept_for = policy.keep_ledger if cut else None
        return cls(sources, oldest if cut else start, end, kept_for, reader.now, policy.is_scan)

    @property
    def data_bounds(self) -> TimeRange | None:
        """Give the part of the window in which there can be attempts."""
        first = earliest(*(source.extent.first_at for source in self.sources))
        last = latest(*(latest(s.extent.known_until, s.polled_at) for s in self.sources))
        if first is None or last is None:
            return None
        start, end = max(self.start, first), min(self.end, math.nextafter(last, math.inf))
        return (start, end) if start < end else None

    def covered(self, source: str | None = None) -> list[TimeRange]:
        """Give the parts of the window that one source, or else every one, has read."""
        chosen = [s for s in self.sources if s.name == source or (not source and s.configured)]
        parts = [(self.start, self.end)] if chosen else []
        for each in chosen:
            parts = [shared for part in parts for shared in _within(each.covered, part)]
        return parts

    def covers(self, period: TimeRange | None, source: str | None = None) -> bool:
        """Say whether all of a period, or with None all of the window, has been read."""
        if period is None and self.kept_for:
            return False
        start, end = period or self._expected(source)
        return any(since <= start and end <= until for since, until in self.covered(source))

    def _expected(self, source: str | None) -> TimeRange:
        """Give the window with its open ends closed: all that there was to read."""
        covered, start, end = self.covered(source), self.start, self.end
        first, last = self.data_bounds or (self.now, self.now)
        if start == -math.inf:
            start = min(first, covered[0][0]) if covered else first
        if end == math.inf and covered:
            end = max(covered[-1][1], last if self.of_files else self.now - _USUAL_LAG_SECONDS)
        elif end == math.inf:
            end = last if self.of_files else self.now
        return start, end

    def _unread(self, source: str | None = None) -> list[TimeRange]:
        start, end = self._expected(source)
        edges = [start, *(at for part in self.covered(source) for at in part), end]
        return _within(zip(edges[::2], edges[1::2], strict=True), (start, end))

    def document(self) -> schema.Coverage:
        return {
            **self._parts(None),
            "whole": self.covers(None),
            "sources": [
                {
                    "source": source.name,
                    "configured": source.configured,
                    "first_attempt_at": time_text(source.extent.first_at),
                    **self._parts(source.name),
                    "undated_jobs": source.extent.undated_jobs,
                }
                for source in self.sources
            ],
        }

    def _parts(self, source: str | None) -> schema.Parts:
        covered = self.covered(source)
        since, until = max(covered, key=lambda part: part[1] - part[0], default=(None, None))
        return {
            "since": time_text(since),
            "until": time_text(until),
            "read_seconds": round(_length(covered), 3),
            "unread": [{"since": iso(a), "until": iso(b)} for a, b in self._unread(source)],
        }

    def notes(self, zone: tzinfo) -> Iterator[str]:
        """The first sentence says what is covered, and the others why the rest is not."""
        covered = self.covered()
        if not covered:
            subject = "the files" if self.of_files else "the ledger"
            yield f"This window is partial: {subject} may be missing jobs in any part of it."
        elif self.covers(None):
            subject = "The files are complete" if self.of_files else "The ledger is complete"
            yield f"{subject} {_spelled(covered[0], zone)} ({zone})."
        else:
            subject = "the files are" if self.of_files else "the ledger is"
            share = math.floor(100 * _length(covered) / _length([*covered, *self._unread()]))
            since, until = (local_time(at, zone) for at in covered[0])
            part = f"at {since}" if since == until else _spelled(covered[0], zone)
            part = f"in {len(covered)} stretches" if covered[1:] else part
            yield (
                f"This window is partial: {subject} complete for {brief_duration(_length(covered))}"
                f" of it{f' ({share}%)' if share < 100 else ''}, {part} ({zone})."
            )
        if self.kept_for:
            yield (
                f"Nothing before {local_time(self.start, zone)} is counted, "
                f"because limits.ledger is {brief_duration(self.kept_for)}."
            )
        causes: dict[str, list[str]] = {}
        for source in self.sources:
            for cause in self._causes(source, zone):
                causes.setdefault(cause, []).append(source.name)
        yield from (f"{', '.join(names)}: {cause}." for cause, names in causes.items())
        if undated := sum(source.extent.undated_jobs for source in self.sources):
            yield f"The report leaves out {counted(undated, 'job')} with no known time."

    def _causes(self, source: SourceCoverage, zone: tzinfo) -> Iterator[str]:
        spell, known_until = partial(local_time, zone=zone), source.extent.known_until
        if not source.configured:
            if known_until and known_until > self.start:
                yield f"no longer configured, and counted up to {spell(known_until)}"
        elif self.of_files:
            if source.covered[0][0] > (source.extent.first_at or 0.0) and self._unread(source.name):
                yield "a saved listing is complete only from its first end to its last submission"
            if (known_until or 0.0) < source.polled_at:
                saved = spell(source.polled_at)
                yield f"active jobs count up to {saved}, when its files were last modified"
        elif gaps := _within(self._unread(source.name), (-math.inf, self.now)):
            yield _missing(gaps, zone) if source.polled_at else "not read yet"
            if 0 < source.polled_at < min(self.end, self.now - _USUAL_LAG_SECONDS):
                yield f"last read at {spell(source.polled_at)}, so active jobs count up to then"
            yield from source.faults
            yield from _progress_of_history(source, gaps, zone)


def _missing(gaps: Sequence[TimeRange], zone: tzinfo) -> str:
    named = [_spelled(gap, zone) for gap in gaps[-_NAMED_GAPS:]]
    if more := len(gaps) - len(named):
        named.append(f"in {counted(more, 'earlier gap')}")
    return f"jobs may be missing {', and '.join(named)}"


def _progress_of_history(
    source: SourceCoverage, gaps: Sequence[TimeRange], zone: tzinfo
) -> Iterator[str]:
    if source.read_back is None:
        if source.has_history and not source.faults:
            yield "its history is still being read"
    elif any(source.read_back[1] < end <= source.polled_at for _, end in gaps):
        going_on = "" if source.faults else ", and is still being read"
        yield f"its history has been read {_spelled(source.read_back, zone)}{going_on}"


def _within(stretches: Iterable[TimeRange], bounds: TimeRange) -> list[TimeRange]:
    cut = ((max(start, bounds[0]), min(end, bounds[1])) for start, end in stretches)
    return [(start, end) for start, end in cut if start < end]


def _length(stretches: Iterable[TimeRange]) -> float:
    return sum(end - start for start, end in stretches)


def _spelled(stretch: TimeRange, zone: tzinfo) -> str:
    since, until = (local_time(at, zone) for at in stretch)
    if since == until:
        return f"for {brief_duration(math.ceil(_length([stretch])))} at {since}"
    return f"from {since} to {until}"


def time_text(at: float | None) -> str | None:
    return iso(at) if at is not None and math.isfinite(at) else None

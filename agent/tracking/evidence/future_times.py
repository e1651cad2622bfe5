"""Keeps out times that lie well ahead of the moment at which they were read.

Much of tracking keeps a maximum, such as the latest progress, and one such time would stay in it.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from agent.model.observations import (
    Interval,
    JobFacts,
    Observation,
    OperationLog,
    OperationSamples,
    Restart,
    SubJobFacts,
)
from agent.model.states import Origin
from agent.model.values import latest_credible

_REPORTS = (JobFacts, SubJobFacts)
# These make sense without the time. Any other observation is left out whole.
_OPTIONAL_TIMES: dict[type, tuple[str, ...]] = {
    JobFacts: ("submitted_at", "ended_at", "provisional_until"),
    SubJobFacts: (),
    OperationLog: ("first_at", "last_at", "last_error_at"),
    Restart: ("at",),
}


def without_future_times(
    observations: Iterable[Observation], read_at: float
) -> tuple[list[Observation], set[float]]:
    """Give the observations that remain, and the times that were rejected."""
    limit = latest_credible(read_at)
    kept: list[Observation] = []
    rejected: set[float] = set()
    for seen in observations:
        if (names := _OPTIONAL_TIMES.get(type(seen))) is not None:
            mended: dict[str, float | None] = {}
            for name in names:
                if (at := getattr(seen, name)) and at > limit:
                    rejected.add(at)
                    mended[name] = None
            if isinstance(seen, _REPORTS) and seen.at > limit:
                # A log's report must not outrank the lines after it, whose times are earlier.
                rejected.add(seen.at)
                mended["at"] = read_at if seen.origin is Origin.API else 0.0
            kept.append(replace(seen, **mended) if mended else seen)
        elif isinstance(seen, OperationSamples):
            ahead_at = {op.start for op in seen.operations if op.start + op.duration > limit}
            timely = tuple(op for op in seen.operations if op.start not in ahead_at)
            rejected |= ahead_at
            kept.append(replace(seen, operations=timely))
        elif (at := _time_of(seen)) > limit:
            rejected.add(at)
        else:
            kept.append(seen)
    return kept, rejected


def _time_of(seen: Observation) -> float:
    if isinstance(seen, Interval):
        return max(seen.start, seen.end or 0.0)
    return getattr(seen, "at", 0.0)

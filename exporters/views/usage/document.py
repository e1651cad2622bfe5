"""A report as a document: the API's JSON, from which the table, the CSV and the page are made."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from agent.model.causes import RootCause
from agent.model.dates import PERIODS, Period
from agent.model.values import counted, iso
from agent.snapshot import JobReader
from exporters.views.usage.coverage import Coverage, time_text
from exporters.views.usage.request import ReportSettings, Request
from exporters.views.usage.schema import FIGURES, Report, Row
from exporters.views.usage.sums import Key, Sum, sums_by

TYPE = "accelerator_type"


class Summed(NamedTuple):
    report: Report
    extra_rows: list[Row]


def make_report(
    reader: JobReader,
    request: Request,
    coverage: Coverage,
    settings: ReportSettings,
    also_by: Sequence[str] = (),
) -> Summed:
    """With `also_by`, the same pass gives a second set of rows, as a chart needs."""
    # The hours of different accelerators do not add up, so no row mixes them.
    groupings = [(*request.by, TYPE), (TYPE,), *([(*also_by, TYPE)] if also_by else [])]
    tables = sums_by(reader.db, groupings, coverage, request, reader.snapshot.policy.users)
    rows, totals, *extra = (
        _rows(keys, table, coverage, settings)
        for keys, table in zip(groupings, tables, strict=True)
    )
    if request.sort:
        rows = _sorted(rows, request.sort, descending=request.descending)
    costs = [float(row["cost"]) for row in totals if row["cost"] is not None]
    causes = (RootCause(str(row["cause"])) for row in rows if row.get("cause"))
    states = reader.snapshot.sources
    hints = {
        states[each.name].source.platform.why_size_unknown
        for each in coverage.sources
        if each.configured
    }
    report: Report = {
        "now": iso(reader.now),
        "since": time_text(coverage.start),
        "until": time_text(coverage.end),
        "tz": str(request.zone),
        "by": list(request.by),
        "currency": settings.currency,
        "columns": [*request.by, TYPE, *FIGURES],
        "rows": rows,
        "totals": totals,
        "total_cost": round(sum(costs), 2) if costs else None,
        "advice": {cause.value: cause.about.advice for cause in causes},
        "coverage": coverage.document(),
        "notes": [
            *coverage.notes(request.zone),
            *_request_notes(request),
            *_notes(totals, settings, sorted(hints)),
        ],
    }
    return Summed(report, extra[0] if extra else [])


def _rows(
    keys: Sequence[str], table: Mapping[Key, Sum], coverage: Coverage, settings: ReportSettings
) -> list[Row]:
    rows: list[Row] = []
    covers: dict[object, bool] = {}
    for values, total in table.items():
        names = {
            key: value.label if isinstance(value, Period) else value
            for key, value in zip(keys, values, strict=True)
        }
        period, source = None, names.get("source")
        if periods := [value for value in values if isinstance(value, Period)]:
            period = max(each.start for each in periods), min(each.end for each in periods)
        if (period, source) not in covers:
            covers[period, source] = coverage.covers(period, source)
        figures = _figures(total, settings.price_of(names[TYPE]))
        rows.append({**names, **figures, "partial": not covers[period, source]})
    # Periods go in order of time. Without them, the largest use comes first.
    timed = any(key in PERIODS for key in keys)
    rows.sort(key=lambda row: [(row[key] is None, row[key] or "") for key in keys])
    if not timed:
        rows.sort(key=lambda row: -float(row["accelerator_hours"] or 0))
    return rows


def _sorted(rows: Sequence[Row], column: str, *, descending: bool) -> list[Row]:
    """Rank the rows. What is not known goes last either way, since it is not zero."""
    known = (row for row in rows if row[column] is not None)
    ranked = sorted(known, key=itemgetter(column), reverse=descending)
    return ranked + [row for row in rows if row[column] is None]


def _figures(total: Sum, price: float | None) -> Row:
    def hours(seconds: float | None) -> float | None:
        return None if seconds is None else round(seconds / 3600, 6)

    def seen(part: float | None) -> float | None:
        return round((part or 0.0) / seconds.held, 6) if seconds.held else None

    counts, seconds = total.counts, total.seconds
    if counts.without_size and not seconds.held:  # the zero is of jobs that held nothing
        seconds = seconds._replace(held=None, failed=None)
    median, p90 = _quantiles(total.waits, 0.5, 0.9)
    cost = None if price is None or seconds.held is None else round(price * seconds.held / 3600, 2)
    return {
        "jobs": total.jobs,
        "failed_jobs": total.failed_jobs,
        "accelerator_hours": hours(seconds.held),
        "failed_accelerator_hours": hours(seconds.failed if counts.failed_attempts else 0.0),
        "wait_median_seconds": median,
        "wait_p90_seconds": p90,
        "lost_accelerator_hours": hours(seconds.lost),
        "stalled_accelerator_hours": hours(seconds.stalled),
        "startup_accelerator_hours": hours(seconds.startup),
        "compile_hours": hours(seconds.compile),
        "cache_hit_rate": round(counts.cache_hits / counts.cache_lookups, 4)
        if counts.cache_lookups
        else None,
        "cost": cost,
        "attempts": counts.attempts,
        "attempts_without_size": counts.without_size,
        "attempts_without_times": counts.without_times,
        "expected_accelerator_hours": hours(
            None if seconds.held is None else seconds.expected or 0.0
        ),
        "unused_accelerator_hours": hours(seconds.unused),
        "lost_seen_rate": seen(seconds.lost_seen),
        "stalled_seen_rate": seen(seconds.stalled_seen),
        "unused_seen_rate": seen(seconds.unused_seen),
    }


def _quantiles(values: Sequence[int], *shares: float) -> list[float | None]:
    """Interpolate between the two nearest values, as a spreadsheet does."""
    if not values:
        return [None] * len(shares)
    # Waits repeat themselves, so counting them takes less time and memory than sorting them.
    counts = Counter(values)
    distinct = sorted(counts)
    ranks = list(accumulate(map(counts.__getitem__, distinct)))
    quantiles: list[float | None] = []
    for share in shares:
        rank = share * (len(values) - 1)
        low, high = (distinct[bisect(ranks, at)] for at in (math.floor(rank), math.ceil(rank)))
        quantiles.append(round(low + rank % 1 * (high - low), 3))
    return quantiles


def _request_notes(request: Request) -> Iterator[str]:
    if request.only:
        chosen = " and ".join(f"the {key} {name}" for key, name in request.only.items())
        yield f"Only the jobs of {chosen} are counted."
    if "node" in request.by:
        yield "An attempt is counted on each of its nodes, which share its hours equally."


def _notes(totals: Sequence[Row], settings: ReportSettings, hints: Sequence[str]) -> Iterator[str]:
    def attempts(column: str) -> int:
        return sum(int(row[column] or 0) for row in totals)

    if count := attempts("attempts_without_size"):
        yield (
            f"The hours and cost of {counted(count, 'attempt')} are not known, and are left out, "
            "because the platform gave no number of accelerators."
        )
        yield from filter(None, hints)
    if count := attempts("attempts_without_times"):
        yield (
            f"The hours of {counted(count, 'attempt')} are missing or too low, "
            "because a start or an end was not seen."
        )
    unpriced = [row[TYPE] for row in totals if row["accelerator_hours"] and row["cost"] is None]
    if settings.prices and unpriced:
        names = ", ".join(str(name or "accelerators of unknown type") for name in unpriced)
        yield f"There is no cost for {names}, because report.prices has no price."

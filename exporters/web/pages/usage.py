"""What the report's routes answer: its JSON, the Usage page, and the attempts behind a figure."""

import time
from collections.abc import Mapping
from datetime import datetime, timedelta, tzinfo
from urllib.parse import urlencode

from agent.model.causes import RootCause
from agent.model.dates import PERIODS, local_time, period_at, zone_named
from agent.model.values import earliest, iso, latest
from agent.snapshot import JobReader
from exporters.views.schema import Time
from exporters.views.usage import cells
from exporters.views.usage.attempts import FILTERS
from exporters.views.usage.coverage import Coverage
from exporters.views.usage.document import make_report
from exporters.views.usage.request import KEYS, ReportSettings, Request
from exporters.views.usage.schema import FIGURES, Attempts, Report, Row
from exporters.web.pages.render import render
from exporters.web.pages.usage_charts import charts_of, unit_for

_DEFAULT_DAYS = 30
_MAX_ROWS = 500
# The `figure` of the attempts that are behind each column. The first column gives it its heading.
_FIGURE_OF = {
    **dict.fromkeys(("accelerator_hours", "jobs", "cost"), "hours"),
    **dict.fromkeys(("failed_accelerator_hours", "failed_jobs"), "failed"),
    **{f"{f}_accelerator_hours": f for f in ("expected", "lost", "stalled", "unused", "startup")},
    **dict.fromkeys(("wait_median_seconds", "wait_p90_seconds"), "wait"),
    "compile_hours": "compile",
}


def report(reader: JobReader, parameters: Mapping[str, str], settings: ReportSettings) -> Report:
    request = Request.parse(parameters, reader.now)
    return make_report(reader, request, Coverage.of(reader, request), settings).report


def csv_name(document: Report) -> str:
    zone, since, until = zone_named(document["tz"]), document["since"], document["until"]
    window = f"{_local(since, zone)}-" if since else ""
    window += f"until-{_local(until or document['now'], zone)}"
    return f"usage-{window}.csv".replace(" ", "T").replace(":", "")


def usage_page(reader: JobReader, parameters: Mapping[str, str], settings: ReportSettings) -> str:
    # The form keeps the ranking, but it may have been by a key that is no longer chosen.
    sort = parameters.get("sort", "")
    if sort in KEYS and sort not in parameters.get("by", "user").split(","):
        parameters = {**parameters, "sort": "", "order": ""}
    zone = Request.parse(parameters, reader.now).zone
    today = datetime.fromtimestamp(reader.now, zone).date()
    recent = str(today - timedelta(days=_DEFAULT_DAYS - 1))
    if parameters.keys().isdisjoint({"since", "until"}):
        parameters = {**parameters, "since": recent}
    request = Request.parse(parameters, reader.now)
    coverage = Coverage.of(reader, request)
    unit = unit_for(request.by, coverage)
    series = next((key for key in request.by if key not in PERIODS), None)
    document, bars = make_report(
        reader, request, coverage, settings, (unit, series) if series else (unit,)
    )
    timed = next((key for key in request.by if key in PERIODS), None)
    sort = request.sort or ("" if timed else "accelerator_hours")
    descending = request.descending or not request.sort

    def query(**changes: str) -> str:
        return urlencode({**parameters, "tz": str(zone), **changes})

    def sort_query(column: str) -> str:
        largest_first = not descending if column == sort else column in FIGURES
        return query(sort=column, order="desc" if largest_first else "asc")

    month = period_at("month", reader.now, zone)
    windows = {
        f"Last {_DEFAULT_DAYS} days": query(since=recent, until=""),
        "This month": query(since=month.label, until=""),
        "Last month": query(
            since=period_at("month", month.start - 1, zone).label, until=month.label
        ),
        "Everything": query(since="", until=""),
    }
    has_all_hours = not any(map(cells.lacks_hours, document["totals"]))
    return render(
        "usage.html",
        now=Time(reader.now),
        report=document,
        complete=document["coverage"]["whole"] and has_all_hours,
        form=_form(parameters)
        | {
            "since": "" if request.since is None else local_time(request.since, zone),
            "until": "" if request.until is None else local_time(request.until, zone),
            "by": list(request.by),
            "tz": str(zone),
        },
        kept={name: parameters[name] for name in ("sort", "order") if parameters.get(name)},
        keys=KEYS,
        query=query(),
        windows=windows,
        charts=charts_of(bars, unit, series, coverage, zone),
        columns=cells.shown_columns(document),
        rows=document["rows"][:_MAX_ROWS],
        cells=cells.shown_cells,
        seen_part=cells.seen_part,
        total_cost=cells.shown_total_cost(document),
        sort=sort,
        descending=descending,
        sort_query=sort_query,
        figures=_FIGURE_OF,
        attempts_query=lambda row: _attempts_query(row, request),
    )


def refused_page(parameters: Mapping[str, str], problem: str) -> str:
    """Give the form as it was filled in, so that the reader can mend the one field."""
    return render(
        "usage.html",
        now=Time(time.time()),
        report=None,
        problem=problem,
        form=_form(parameters),
        kept={},
        keys=KEYS,
        windows={},
    )


def attempts_page(listing: Attempts, parameters: Mapping[str, str]) -> str:
    zone, is_wait = zone_named(listing["tz"]), listing["figure"] == "wait"
    column = next(name for name, figure in _FIGURE_OF.items() if figure == listing["figure"])
    return render(
        "attempts.html",
        now=Time(_moment(listing["now"])),
        listing=listing,
        heading="Wait" if is_wait else cells.HEADINGS[column],
        amount=lambda hours: cells.shown(column, hours and hours * (3600 if is_wait else 1)),
        about=lambda cause: RootCause(cause).about,
        local=lambda text: _local(text, zone),
        query=lambda **changes: urlencode({**parameters, **changes}),
    )


def _form(parameters: Mapping[str, str]) -> dict[str, object]:
    typed = {name: parameters.get(name, "") for name in ("since", "until", "user", "team", "tz")}
    return {**typed, "by": list(filter(None, parameters.get("by", "").split(","))) or ["user"]}


def _attempts_query(row: Row, request: Request) -> str:
    """Ask for the attempts of one row: those with its keys, in its part of the window."""
    starts, ends = [request.since], [request.until]
    for unit in row.keys() & PERIODS:
        first_day = datetime.fromisoformat(f"{row[unit]}-01"[:10]).replace(tzinfo=request.zone)
        period = period_at(unit, first_day.timestamp(), request.zone)
        starts.append(period.start)
        ends.append(period.end)
    since, until = latest(*starts), earliest(*ends)
    keys = {**request.only, **{key: row[key] for key in FILTERS if key in row}}
    asked = {
        **keys,
        "without": ",".join(key for key, value in keys.items() if not value),
        "since": since and iso(since),
        "until": until and iso(until),
        "tz": str(request.zone),
    }
    return urlencode({name: value for name, value in asked.items() if value})


def _moment(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def _local(text: str, zone: tzinfo) -> str:
    return local_time(_moment(text), zone)

"""`traintrace report`: the ledger's sums, from a daemon or from files."""

import asyncio
import logging
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from zoneinfo import ZoneInfo

import tzlocal

from agent.collect.plugin.settings import SettingsError
from exporters.report.csv import to_csv
from exporters.views.query import QueryError
from exporters.views.usage.cells import seen_part, shown_cells, shown_columns, shown_total_cost
from exporters.views.usage.coverage import Coverage
from exporters.views.usage.document import make_report
from exporters.views.usage.request import Request
from exporters.views.usage.schema import Report, Row
from traintrace.ask.client import connect
from traintrace.scan import ReportFormat
from traintrace.tables import print_json, print_table

log = logging.getLogger(__name__)


def run_report(
    paths: Sequence[str],
    parameters: Mapping[str, str],
    format_: ReportFormat,
    url: str | None,
    config: Path | None,
) -> int:
    parameters = {**parameters, "tz": parameters["tz"] or _local_zone()}
    try:
        request = Request.parse(parameters, time.time())
    except QueryError as error:
        raise SettingsError(f"--{error}") from error
    if paths and url:
        raise SettingsError("give paths to read or --url to ask, not both")
    if not paths:
        if config:
            raise SettingsError("--config goes with paths; a daemon uses its own config")
        _print(asyncio.run(_ask(url, parameters)), format_)
        return 0
    return _report_files(paths, request, format_, config)


async def _ask(url: str | None, parameters: Mapping[str, str]) -> Report:
    async with connect(url) as daemon:
        return await daemon.get(Report, "report", **parameters)


def _report_files(
    paths: Sequence[str], request: Request, format_: ReportFormat, config_file: Path | None
) -> int:
    from agent.store import usage
    from traintrace.config import Flags, load_config
    from traintrace.scan.command import read_paths

    config = load_config(config_file, Flags(watch=paths), locate_credentials=False)
    scan = read_paths(paths, config, ledger_only=True)
    with scan.engine.reading(time.time()) as reader:
        if not scan.failed or any(usage.sources(reader.db)):
            coverage = Coverage.of(reader, request, scan.saved_at)
            _print(make_report(reader, request, coverage, config.settings.report).report, format_)
    return int(scan.failed)


def _local_zone() -> str:
    """Name this process's zone, so that a daemon elsewhere puts midnight where the asker does."""
    try:
        zone = ZoneInfo(tzlocal.get_localzone_name() or "UTC")
        tzlocal.assert_tz_offset(zone)
    except (LookupError, ValueError) as error:
        raise SettingsError(
            "your time zone has no name; give one, as in --tz Europe/Paris"
        ) from error
    return zone.key


def _print(report: Report, format_: ReportFormat) -> None:
    if format_ is ReportFormat.JSON:
        print_json(report)
    elif format_ is ReportFormat.CSV:
        sys.stdout.buffer.write(to_csv(report).encode())
        for note in report["notes"]:
            log.info("%s", note)
    else:
        _print_table(report)
        if cost := shown_total_cost(report):
            print(f"\nTotal cost: {cost}")
        if advice := report["advice"]:
            print("", *(f"{cause}: {words}" for cause, words in advice.items()), sep="\n")
        print("", *report["notes"], sep="\n")


def _cells(row: Row, names: Sequence[str]) -> list[str | None]:
    return [
        f"{cell} ({seen})" if (seen := seen_part(row, name)) else cell
        for name, cell in zip(names, shown_cells(row, names), strict=True)
    ]


def _print_table(report: Report) -> None:
    if not report["rows"]:
        whole = report["coverage"]["whole"]
        print("No jobs in this window." if whole else "Whether this window had jobs is not known.")
        return
    columns = shown_columns(report)
    names, headings = list(columns), [h.upper().replace(" ", "-") for h in columns.values()]
    has_totals = len(report["rows"]) > len(report["totals"])
    totals = [{**row, names[0]: "(all)"} for row in report["totals"] if has_totals]
    print_table(
        [
            {
                **dict(zip(headings, _cells(row, names), strict=True)),
                "COVERAGE": "partial" if row["partial"] else None,
            }
            for row in (*report["rows"], *totals)
        ]
    )

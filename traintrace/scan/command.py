"""Runs a scan: its input, its progress bar, its output and its exit code."""

import asyncio
import contextlib
import logging
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import orjson
from msgspec.structs import replace

from agent.collect.runner.health import Health, describe
from agent.model.job import Job
from agent.model.spans import Span
from agent.model.values import text
from agent.readers.files.recognition import Formats
from agent.tracking.runs.run import last_heard_at, runs_of
from exporters.otlp.environment import Variables
from exporters.otlp.settings import Receiver, find_receiver
from exporters.views.jobs import inventory_document, job_document
from exporters.views.runs import run_document
from exporters.views.schema import InventoryItem, RunDocument
from traintrace.config import Config, Flags, load_config
from traintrace.scan import Format
from traintrace.scan.reading import Scan, scan_paths
from traintrace.scan.sources import sources_for
from traintrace.tables import print_json, print_scan_tables

if TYPE_CHECKING:
    from exporters.otlp.replies import Outcome

log = logging.getLogger(__name__)

_LOGGED_REJECTIONS = 20
_LONG_INPUT_BYTES = 16 * 2**20
_LONG_LISTING_BYTES = 2**20  # a job takes far longer than a line of a log
_SEND_ATTEMPTS = 4


def run_scan(
    paths: Sequence[str], format_: Format, otlp_endpoint: str | None, config_file: Path | None
) -> int:
    flags = Flags(watch=paths, otlp_endpoint=otlp_endpoint)
    config = load_config(config_file, flags, locate_credentials=otlp_endpoint is not None)
    # An endpoint in the environment is not enough: looking at files should send nothing.
    receiver = find_receiver(config.settings.otlp, os.environ) if otlp_endpoint else None
    scan = read_paths(
        paths,
        config,
        tracing=receiver is not None or format_ is Format.OTLP_JSON,
        # A span that is sent may not be sent again with other content.
        close_open_jobs=receiver is None,
    )
    spans = list(scan.engine.peek_spans(-1).values())
    if not scan.failed or _jobs(scan):
        _print(scan, spans, format_)
    delivered = asyncio.run(_deliver(receiver, spans)) if receiver else True
    states = scan.engine.snapshot.sources.values()
    if receiver and not all(
        record.tracing.run_idle for s in states for record in s.records.values()
    ):
        log.info("held back the spans that may still change; scan again once those runs are idle")
    return int(scan.failed or not delivered)


def read_paths(
    paths: Sequence[str],
    config: Config,
    *,
    tracing: bool = False,
    close_open_jobs: bool = False,
    ledger_only: bool = False,
) -> Scan:
    """Scan with a progress bar, and warn of what could not be read."""
    long = _LONG_LISTING_BYTES if ledger_only else _LONG_INPUT_BYTES
    with tempfile.TemporaryDirectory() as spool, _progress_bar(long) as on_progress:
        scan = scan_paths(
            [_as_file(path, spool) for path in paths],
            sources_for(paths, config),
            users=config.policy(tracing=tracing).users,
            tracing=tracing,
            close_open_jobs=close_open_jobs,
            ledger_only=ledger_only,
            on_progress=on_progress,
        )
        _warn(scan, spool)
    return scan


def _as_file(path: str, spool: str) -> str:
    """Save standard input or a pipe, because the readers go back and forth in a file."""
    with contextlib.suppress(OSError):
        if path == "-" or stat.S_ISFIFO(os.stat(path).st_mode):
            copy = os.path.join(tempfile.mkdtemp(dir=spool), "stdin", "-")
            os.mkdir(os.path.dirname(copy))
            with open(0 if path == "-" else path, "rb") as pipe, open(copy, "wb") as file:
                shutil.copyfileobj(pipe, file)
            return copy
    return path


@contextlib.contextmanager
def _progress_bar(long_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """Show a bar on a terminal, if the input is long enough to wait for."""
    if not sys.stderr.isatty():
        yield lambda _done, _total: None
        return
    from rich.console import Console  # slow to load
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("")

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if total >= long_bytes:
            bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def _warn(scan: Scan, spool: str) -> None:
    def shown(path: str) -> str:
        return "standard input" if path.startswith(os.path.realpath(spool)) else path

    scan.rejections = [replace(fault, where=shown(fault.where)) for fault in scan.rejections]
    for rejection in scan.rejections[:_LOGGED_REJECTIONS]:
        log.warning("%s", describe(rejection))
    if scan.rejected > _LOGGED_REJECTIONS:
        log.warning("%d more records were skipped", scan.rejected - _LOGGED_REJECTIONS)
    for path, problem in sorted(scan.problems.items()):
        log.warning("%s: %s", shown(path), problem)
    for path, reading in sorted(scan.held_back.items()):
        place = f"{shown(path)}:{reading.cursor.line + 1}"
        log.warning("%s: %d bytes left unread: not one whole record", place, reading.held_back)
    if not scan.files:
        formats = Formats([state.source for state in scan.engine.snapshot.sources.values()])
        log.warning(
            "found none of %s; name a file to have it read by its content", formats.describe()
        )


def _jobs(scan: Scan) -> list[Job]:
    """Give the jobs run by run, oldest first."""
    jobs = [job for state in scan.engine.snapshot.sources.values() for job in state.jobs.values()]
    jobs.sort(key=lambda job: (job.submitted_at or job.last_activity_at or 0.0, job.job_id))
    runs = {run: index for index, run in enumerate(dict.fromkeys(job.run_id for job in jobs))}
    return sorted(jobs, key=lambda job: runs[job.run_id])


def _runs(scan: Scan) -> list[RunDocument]:
    return [run_document(run, last_heard_at(run.jobs)) for run in runs_of(_jobs(scan))]


def _inventory(scan: Scan) -> dict[str, list[InventoryItem]]:
    parts: dict[str, list[InventoryItem]] = {}
    for name, state in scan.engine.snapshot.sources.items():
        for part, items in inventory_document(state.inventory.fresh).items():
            parts.setdefault(part, []).extend({"source": name, **item} for item in items)
    return parts


def _print(scan: Scan, spans: Sequence[Span], format_: Format) -> None:
    snapshot = scan.engine.snapshot
    match format_:
        case Format.TABLE:
            print_scan_tables(
                [job_document(job) for job in _jobs(scan)], _runs(scan), _inventory(scan)
            )
        case Format.JSON:
            print_json(_document(scan))
        case Format.OTLP_JSON:
            from exporters.otlp.encoding import to_json  # protobuf and the SDK are slow to load

            document = to_json(spans, Variables(os.environ, log.warning).resource())
            sys.stdout.buffer.write(orjson.dumps(document, option=orjson.OPT_APPEND_NEWLINE))
        case Format.PROMETHEUS:
            from exporters.prometheus.scrape import Scraper

            health = Health()
            for name, state in snapshot.sources.items():
                health.report(name, state.source.file_collector, None)
            scraper = Scraper(max_series=sys.maxsize, expire=False)
            sys.stdout.buffer.writelines(scraper.scrape(snapshot, health, time.time()))


def _document(scan: Scan) -> dict[str, object]:
    return {
        "jobs": [job_document(job) for job in _jobs(scan)],
        "runs": _runs(scan),
        **_inventory(scan),
        "rejected_records": scan.rejected,
        "rejections": [
            {"file": text(r.where, 4096), "line": r.line, "reason": r.reason, "detail": r.detail}
            for r in scan.rejections
        ],
        "unread": [
            {"file": text(path, 4096), "detail": problem} for path, problem in scan.problems.items()
        ],
    }


@dataclass
class _Backlog:
    spans: Sequence[Span]
    sent: int = 0
    _peeked: int = 0

    @property
    def pending(self) -> int:
        return len(self.spans) - self.sent

    async def peek(self, limit: int) -> Sequence[Span]:
        self._peeked = min(limit, self.pending)
        return self.spans[self.sent : self.sent + limit]

    async def settle(self, outcome: "Outcome") -> None:
        self.sent += 0 if outcome.retry else self._peeked - outcome.refused


async def _deliver(receiver: Receiver, spans: Sequence[Span]) -> bool:
    from exporters.otlp.sender import deliver

    backlog, attempts = _Backlog(spans), 0
    async with contextlib.aclosing(deliver(receiver, backlog, longest_pause=30.0)) as outcomes:
        async for outcome in outcomes:
            attempts = attempts + 1 if outcome.retry else 0
            hopeless = not outcome.retry or outcome.shut_out or attempts == _SEND_ATTEMPTS
            if outcome.fault and hopeless:
                log.warning("sent %d of %d spans: %s", backlog.sent, len(spans), outcome.fault)
                return False
    log.info("sent %d spans", backlog.sent)
    return True

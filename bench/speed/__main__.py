"""`python -m bench.speed [NAME...]` runs the named benchmarks, or all, and prints one table."""

import argparse
import compileall
import os
import platform
import shutil
import sys
import tempfile
import traceback
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from bench.speed import (
    accounting,
    archive,
    asking,
    client_log,
    forecasts,
    gpu_log,
    idle,
    ingest,
    job_output,
    polling,
    report,
    scraping,
    slurm,
)
from bench.speed.measuring import TURN, Figure
from tests.support import REPOSITORY
from traintrace.tables import print_table

BENCHMARKS = {
    "ingest": ingest.run,
    "scraped": ingest.run_scraped,
    "mixed": ingest.run_mixed,
    "run-log": client_log.run,
    "gpu-log": gpu_log.run,
    "job-output": job_output.run,
    "scrape": scraping.run,
    "polling": polling.run,
    "slurm": slurm.run,
    "history": accounting.run_history,
    "year": accounting.run_year,
    "asking": asking.run,
    "idle": idle.run,
    "archive": archive.run,
    "report": report.run,
    "forecasts": forecasts.run,
}
# What writes a part's input into its folder.
INPUTS = {"archive": archive.prepare, "idle": idle.prepare, "report": report.prepare}
# These measure only CPU time, memory and counts, so they can run beside others. The longest first.
SIDE_BY_SIDE = ("slurm", "year", "forecasts", "mixed", "asking", "job-output", "history")
# The rest take turns on a quiet machine. These start first, so that others run while they wait.
WAITING = ("idle", "archive", "run-log")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.speed")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    # An installed copy has its bytecode. A checkout may not, and would compile it at each start.
    for package in ("agent", "dashboards", "exporters", "traintrace"):
        compileall.compile_dir(REPOSITORY / package, quiet=1)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory(prefix="traintrace-bench-") as temporary:
        folders = {name: Path(temporary, name) for name in names}
        for folder in folders.values():
            folder.mkdir()
        parts = _side_by_side(folders)
        parts |= _in_turn({name: folders[name] for name in folders if name not in parts})
    figures = [figure for name in folders for figure in parts[name].result()]
    print_table([_row(figure) for figure in figures])
    return int(any(figure.failed for figure in figures))


def _side_by_side(folders: dict[str, Path]) -> dict[str, Future[list[Figure]]]:
    """Also write the other parts' inputs. Of the three processes, that of `slurm` mostly waits."""
    with ProcessPoolExecutor(3) as pool:
        names = [name for name in SIDE_BY_SIDE if name in folders]
        parts = {name: pool.submit(_measure, name, folders[name]) for name in names[:2]}
        writing = [pool.submit(INPUTS[name], folders[name]) for name in INPUTS if name in folders]
        parts |= {name: pool.submit(_measure, name, folders[name]) for name in names[2:]}
    for written in writing:
        written.result()
    return parts


def _in_turn(folders: dict[str, Path]) -> dict[str, Future[list[Figure]]]:
    with ThreadPoolExecutor(len(BENCHMARKS)) as pool:
        names = sorted(folders, key=lambda name: name not in WAITING)
        return {name: pool.submit(_measure, name, folders[name]) for name in names}


def _measure(name: str, folder: Path) -> list[Figure]:
    figures = []
    with TURN:
        try:
            for figure in BENCHMARKS[name](folder):
                print(f"  {figure.work}: {figure.measured}", file=sys.stderr, flush=True)
                figures.append(figure)
            shutil.rmtree(folder)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the other parts still count)
            traceback.print_exc()
            figures.append(Figure(name, f"stopped: {error!r}", "runs to its end", met=False))
    return figures


def _row(figure: Figure) -> dict[str, str | None]:
    verdict = "FAILED" if figure.failed else {True: "met", False: "short", None: None}[figure.met]
    row = {"WORK": figure.work, "MEASURED": figure.measured, "GOAL": figure.goal}
    return {**row, "FLOOR": figure.floor or figure.goal, "": verdict}


if __name__ == "__main__":
    sys.exit(main())

"""Jobs and runs as aligned text. Columns that are empty in every row are left out."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import json
from rich.cells import cell_len
from rich.text import Text

from agent.model.conditions import ATTENTIONS
from agent.model.values import brief_duration, text
from exporters.views.schema import Figure, JobDocument, RunDocument, encode
from exporters.views.words.jobs import failure_advice
from exporters.views.words.record import (
    cause_of,
    cause_word,
    outcome_word,
    output_words,
    progress_words,
    state_word,
)
from exporters.views.words.runs import checkpoint_sentence, share

_MOST_SENTENCES = 12
_STYLES = {
    **dict.fromkeys(ATTENTIONS, "bold red"),
    "succeeded": "green",
    "running": "cyan",
    "pending": "yellow",
    "preparing": "yellow",
}


def print_json(document: object) -> None:
    sys.stdout.buffer.write(json.format(encode(document)) + b"\n")


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    from rich.console import Console  # slow to load, and `why` prints no such table

    console = Console(soft_wrap=True)
    for line in table_lines(rows):
        if console.is_terminal:
            console.print(line)
        else:
            print(line.plain)


def table_lines(rows: Sequence[Mapping[str, object]]) -> Iterator[Text]:
    """Align rows that share their keys. Nothing is cut or wrapped, so ids can be copied."""
    cells = [
        {name: "" if cell is None else text(str(cell), 2000) or "" for name, cell in row.items()}
        for row in rows
    ]
    names = [name for name in cells[0] if any(row[name] for row in cells)]
    header = dict(zip(names, names, strict=True))
    widths = {name: max(cell_len(row[name]) for row in (header, *cells)) for name in names}
    for row in (header, *cells):
        line = Text(style="bold" if row is header else "")
        for name in names:
            cell = row[name] or "-"
            line.append(cell, _STYLES.get(cell, "") if name in ("STATE", "ALERT") else "")
            line.append(" " * (widths[name] - cell_len(cell) + 2))
        line.rstrip()
        yield line


def print_scan_tables(
    jobs: Sequence[JobDocument],
    runs: Sequence[RunDocument],
    inventory: Mapping[str, Sequence[Mapping[str, object]]],
) -> None:
    experiments = _experiments(runs)
    timed = [run for run in runs if run.wall_seconds]
    operations = [
        {
            "SUB-JOB": sub_job.sub_job_id,
            "OPERATION": name,
            "COUNT": totals.count,
            "ERRORS": totals.errors,
            "TOTAL": f"{totals.seconds:.3f}s",
            "MEAN": f"{totals.seconds / totals.count:.3f}s",
        }
        for job in jobs
        for sub_job in job.sub_jobs
        for name, totals in sub_job.operations.items()
    ]
    tables = [
        [_job_row(job) | {"EXPERIMENT": experiments[job.source, job.run_id]} for job in jobs],
        operations,
        *([_inventory_row(part, item) for item in items] for part, items in inventory.items()),
        [_run_row(run, experiments[run.source, run.run_id]) for run in timed],
    ]
    for index, rows in enumerate(filter(None, tables)):
        if index:
            print()
        print_table(rows)
    if not any(tables):
        print(f"No {', '.join(inventory).replace('_', ' ') or 'jobs'}.")
    outputs = [job for job in jobs if job.output]
    for job in outputs if len(outputs) <= _MOST_SENTENCES else ():
        print(f"\n{job.job_id}:", *_output_story(job), sep="\n  ")
    if 0 < len(timed) <= _MOST_SENTENCES:
        print()
        names = [experiments[run.source, run.run_id] or run.run_id for run in timed]
        for name, run in zip(names, timed, strict=True):
            rerun = f" ({run.run_id})" if names.count(name) > 1 else ""
            print(f"{name}{rerun}: {run.summary}")


def _output_story(job: JobDocument) -> Iterator[str]:
    if progress := progress_words(job):
        yield progress
    if job.failure:
        yield cause_of(job)
    elif unread := output_words(job):
        yield unread
    if progress and (job.failure or job.last_checkpoint):
        yield checkpoint_sentence(job, job.last_checkpoint)
    if job.failure:
        yield f"What to do: {failure_advice(job.failure)}"


def _experiments(runs: Sequence[RunDocument]) -> dict[tuple[str, str], str | None]:
    """Call each run by its name, unless runs in other folders have that too, or by its folder."""
    folders = _shortest_names({run.folder for run in runs if run.folder})
    places = Counter(name for name, _ in {(run.name, run.folder) for run in runs})
    return {
        (run.source, run.run_id): folders[run.folder]
        if run.folder and (run.name is None or places[run.name] > 1)
        else run.name
        for run in runs
    }


def _shortest_names(paths: Iterable[str]) -> dict[str, str]:
    """Give as much of the end of each path as tells it from the others."""
    endings = {
        path: ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
        for path in paths
        for parts in [path.split("/")]
    }
    uses = Counter(ending for own in endings.values() for ending in own)
    return {path: next((e for e in own if uses[e] == 1), path) for path, own in endings.items()}


def _run_row(run: RunDocument, experiment: str | None) -> dict[str, object]:
    budget, attempts = run.time_budget, run.attempts[-1].attempt + 1
    return {
        "EXPERIMENT": experiment,
        "RUN": run.run_id,
        "STATE": outcome_word(run.state, run.attempts[-1].failure),
        "ATTEMPTS": attempts,
        "STEP": run.step,
        "LOSS": _short(run.loss),
        "EVAL-LOSS": _short(run.evaluation_loss),
        "SAMPLES/S": _short(run.samples_per_second),
        "WALL": brief_duration(run.wall_seconds),
        "TRAINED": share(budget["training"], run.wall_seconds) if budget["training"] else None,
        **{
            name.upper().replace("_", "-"): brief_duration(seconds) if seconds >= 0.5 else None
            for name, seconds in budget.items()
        },
    }


def _short(figure: Figure | None) -> Figure | None:
    """Some logs print all 17 digits of a float."""
    return float(f"{figure:.7g}") if isinstance(figure, float) else figure


def _inventory_row(part: str, item: Mapping[str, object]) -> dict[str, object]:
    row: dict[str, object] = {}
    for key, value in item.items():
        if key == "shared":
            continue
        name = part.removesuffix("s") if key == "name" else key.removesuffix("_ratio")
        row[name.upper().replace("_", "-")] = _cell(value, is_ratio=key.endswith("_ratio"))
    return row


def _cell(value: object, *, is_ratio: bool) -> object:
    match value:
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.2%}" if is_ratio else f"{value:g}"
        case tuple():
            return ",".join(value)
    return value


def _job_row(job: JobDocument) -> dict[str, object]:
    def spent(name: str) -> str | None:
        closed = [p.seconds or 0.0 for p in job.phases if p.phase == name and p.end]
        return brief_duration(sum(closed)) if closed else None

    compile_job = job.compile_job_id
    return {
        "SOURCE": job.source,
        "JOB": job.job_id,
        "KIND": job.kind,
        "STATE": state_word(job),
        "CAUSE": cause_word(job),
        "USER": job.user,
        "SUBMITTED": job.submitted_at,
        "PENDING": spent("pending"),
        "PREPARING": spent("preparing"),
        "RUNNING": spent("running"),
        "STEP": job.step,
        "LOSS": _short(job.loss),
        "RUN": job.run_id if job.run_id != job.job_id else None,
        "COMPILE": compile_job and f"{compile_job} ({job.correlation_method})",
    }

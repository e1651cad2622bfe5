"""`traintrace why`: where a job and its run stand, and where the time went, in plain words."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import asdict

from agent.collect.plugin.source import Question
from agent.model.users import own_account
from agent.model.values import brief_duration
from exporters.views.links import page_path, run_path
from exporters.views.schema import JobView, RunAttemptEntry, RunView
from exporters.views.words.formats import clock, figure, reason_words, words
from exporters.views.words.record import (
    blocker_words,
    cause_of,
    events_of,
    last_line_of,
    outcome_word,
    output_words,
    progress_words,
)
from exporters.views.words.runs import (
    attempts_sentence,
    budget_rows,
    checkpoint_sentence,
    ending_of,
    finish_sentence,
    side_by_side_sentence,
    steps_of,
    sweep_sentences,
    to_follow_sentence,
)
from traintrace.ask.answering import answering
from traintrace.ask.following import EXIT_CODES, follow
from traintrace.ask.lookup import Api, find_run
from traintrace.tables import print_json, table_lines

_LISTED = 20  # attempts


async def explain(
    url: str | None, wanted: str, source: str | None, *, follows: bool, as_json: bool
) -> int:
    async with answering(url, Question(own_account(), wanted), source) as (daemon, name):
        match = await find_run(daemon, name, source)
        job_id = match.job_id or (await daemon.get(RunView, match.page)).current_job_id
        ask = partial(daemon.get, JobView, page_path(match.source, job_id))
        job, code = await follow(ask, _exit_code) if follows else (await ask(), 0)
        run = await daemon.get(RunView, run_path(job.source, job.run_id))
        current = job
        if run.current_job_id != job_id and not run.side_by_side:
            current = await daemon.get(JobView, run.current_job.page)
    if as_json:
        print_json({**asdict(job), "run": run})
    else:
        print(*story(job, current, run, daemon), sep="\n")
    return code


def _exit_code(job: JobView) -> int | None:
    """Give one if the job is over, stuck, idle or lost."""
    if job.missing:
        return EXIT_CODES["missing"]
    if job.final:
        return EXIT_CODES.get("failed" if job.failure else job.state, 0)
    return EXIT_CODES.get(job.attention or "")


def story(job: JobView, current: JobView, run: RunView, daemon: Api) -> Iterator[str]:
    named = f" {job.name}" if job.name not in (None, job.job_id) else ""
    owned = f" of {job.user}" if job.user else ""
    is_file = bool(run.folder and os.path.isfile(run.folder))
    if named or owned or job.kind != "job":
        yield f"{job.job_id} is the {_noun(job)}{named}{owned}, on {job.source}."
    else:
        yield f"Job {job.job_id}, {'from its saved output' if is_file else f'on {job.source}'}."
    if job.stale:
        yield "Its source is not being read at the moment, so it may have moved on."
    yield ""
    attempts = run.attempts
    if counts := run.side_by_side:
        yield f"It is one of {side_by_side_sentence(counts)}\n"
        yield from _standing(job)
        saved = job.last_checkpoint
        yield from filter(None, [finish_sentence(job, job.now), checkpoint_sentence(job, saved)])
        yield from _tasks(run)
    else:
        yield from _run_standing(job, current, run)

    for node in job.suspect_nodes:
        yield f"It has run on the suspect node {node.name}. {node.evidence}"
        if node.drain_command:
            yield f"  An operator can drain it with: {node.drain_command}"

    yield f"\n{'All of them together: ' * bool(counts)}{run.summary}"
    for name, time_spent, share in budget_rows(run.time_budget):
        yield f"  {words(name):<13}{time_spent:>7}{share:>6}"
    if len(attempts) > 1:
        yield from _attempts(attempts)
    yield from _timeline(job, with_restarts=len(job.attempts) >= len(attempts))
    links = {
        "Run": run.run_id if run.run_id != job.job_id else None,
        "File" if is_file else "Folder": run.folder,
        "Compile": job.compile_job_id,
        "Page": daemon.page_url(job.page),
        "Run's page": daemon.page_url(run.page),
        "Dashboard": job.dashboard_url,
        "Trace": job.trace_url or (job.trace_id if job.traced else None),
    }
    yield ""
    yield from (f"{name:<10} {value}" for name, value in links.items() if value)


def _run_standing(job: JobView, current: JobView, run: RunView) -> Iterator[str]:
    attempts = run.attempts
    if current is job:
        yield from _standing(job)
    else:
        of = f", in attempt {attempts[-1].attempt + 1}" if attempts[-1].attempt else ""
        yield f"Its run now stands with the {_noun(current)} {current.job_id}{of}:"
        yield from _standing(current)
    if current.step is None and run.step is not None:
        yield f"The run's last step was {run.step}, in an earlier job."
    saved = run.last_checkpoint
    outlook = (
        finish_sentence(run, run.now),
        to_follow_sentence(run),
        checkpoint_sentence(run, saved),
    )
    yield from filter(None, outlook)
    if current is not job:
        yield f"\nThis {_noun(job)} itself: {job.headline}. {cause_of(job)}".rstrip()


def _noun(job: JobView) -> str:
    return "job" if job.kind == "job" else f"{words(job.kind)} job"


def _standing(job: JobView) -> Iterator[str]:
    reason = job.diagnosis.reason if job.diagnosis else None
    yield job.headline + (
        f". Reason: {reason_words(reason).removeprefix('reason ')}." if reason else "."
    )
    if cause := cause_of(job):
        yield cause
    for other in job.blocking_jobs:
        yield f"  {other.job_id} ({', '.join(blocker_words(other, job.now))})"
    yield from (f"  {job_id} (not in the listing)" for job_id in job.unlisted_blockers)
    if (waits := job.diagnosis) and (more := waits.blocked_by_total - len(waits.blocked_by)):
        yield f"  and {more} more, among `traintrace jobs --state active`"
    yield from filter(None, [job.deadline_note, job.start_outlook])
    if job.active and (job.tasks or 1) > 1:
        yield f"It stands for {job.tasks:,} waiting tasks of its array."
    if progress := progress_words(job):
        yield progress
    if unread := output_words(job):
        yield unread
    if line := last_line_of(job):
        yield f"Its last line: {line}"
    if job.next_step:
        yield f"What to do: {job.next_step}"


def _attempts(attempts: Sequence[RunAttemptEntry]) -> Iterator[str]:
    yield f"\n{attempts_sentence(attempts)}"
    rows = [
        {
            "ATTEMPT": attempt.attempt + 1,
            "BEGAN (UTC)": attempt.began_at and clock(attempt.began_at),
            "LASTED": attempt.began_at and brief_duration(attempt.wall_seconds),
            "STEPS": steps_of(attempt),
            "LOST": brief_duration(lost) if (lost := attempt.time_budget["lost"]) else None,
            "JOB": attempt.job_id,
            "STATE": ending_of(attempt),
        }
        for attempt in attempts[-_LISTED:]
    ]
    yield from (f"  {line.plain}" for line in table_lines(rows))
    if len(attempts) > _LISTED:
        yield f"  The run's page and --json have the {len(attempts) - _LISTED} before these."


def _tasks(run: RunView) -> Iterator[str]:
    yield ""
    yield from sweep_sentences(run.sweep) if run.sweep else ()
    best = run.sweep.best if run.sweep else None
    telling = sorted(
        run.tasks, key=lambda each: (each != best, not (each.attention or each.root_cause))
    )
    shown = {each.job_id for each in telling[:_LISTED]}
    rows = [
        {
            "TASK": task.job_id + f" ({task.tasks:,} tasks)" * (task.tasks > 1),
            "STATE": outcome_word(task.state, task.root_cause),
            "LASTED": None if task.seconds is None else brief_duration(task.seconds),
            "STEP": task.step,
            "LOSS": None if task.loss is None else figure(task.loss),
            "CAUSE": task.root_cause or task.attention,
        }
        for task in run.tasks
        if task.job_id in shown
    ]
    yield from (f"  {line.plain}" for line in table_lines(rows))
    if len(run.tasks) > _LISTED:
        yield f"  The run's page and --json have the other {len(run.tasks) - _LISTED:,}."


def _timeline(job: JobView, *, with_restarts: bool) -> Iterator[str]:
    events = [event for event in events_of(job) if with_restarts or event.tone != "restart"]
    shown = events[-2 * _LISTED :]
    if events:
        cut = (
            f", the last {len(shown)} of {len(events)} events. Its page has all"
            if shown != events
            else ""
        )
        yield f"\nTimeline (UTC){cut}"
    for event in shown:
        at = clock(event.at) if event.at else "time not known"
        yield f"  {at:<19}  {event.line}{' (when seen)' * event.observed}"

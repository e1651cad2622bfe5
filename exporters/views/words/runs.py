"""Puts a run's document into words, for its page, `traintrace why` and `traintrace scan`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from agent.model.budget import Category
from agent.model.values import brief_duration, counted, first_few
from exporters.views.schema import (
    Budget,
    CheckpointEntry,
    JobDocument,
    RunAttemptEntry,
    RunDocument,
    SweepEntry,
)
from exporters.views.words.formats import clock, figure, name_of, words
from exporters.views.words.record import failure_words, outcome_word

_CLAUSES: dict[str, str] = {
    Category.QUEUE: "queued",
    Category.COMPILE: "went to compiling",
    Category.STARTUP: "went to start-up",
    Category.EVALUATION: "went to evaluation",
    Category.CHECKPOINT: "went to checkpoints",
    Category.STALLED: "stalled",
    Category.BETWEEN_JOBS: "passed between jobs",
    Category.UNACCOUNTED: "is unaccounted for",
    Category.LOST: "was lost to",
}
LOSS_UNKNOWN = "Its output tells of no saves, so how much training was lost is not known."
_LINKS = {
    "dependency": "each depends on the one before",
    "singleton": "each waits for the one before as a singleton",
    "resumed": "each resumed where the one before stopped",
    "released": "each was held until the one before ended",
}
_WASTE = (Category.STALLED, Category.LOST)
_MOST_CLAUSES = 3
_WORTH_A_CLAUSE = 0.05
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_CAUSES = {
    "out_of_memory": "out-of-memory failure",
    "hardware": "hardware failure",
    "stalled": "hang",
    "time_limit": "time-out",
    "preempted": "preemption",
    "rescheduled": "restart",
}


def share(seconds: float, whole: float) -> str:
    """Only nothing is 0%, and only everything is 100%."""
    percent = round(100 * seconds / whole) if whole else 0
    if 0 < seconds < whole and percent in (0, 100):
        return ">99%" if percent else "<1%"
    return f"{percent}%"


def budget_sentence(budget: Budget, attempts: Sequence[RunAttemptEntry]) -> str:
    whole, trained = sum(budget.values()), budget[Category.TRAINING]
    if not whole:
        return "There are no times from which to make a budget."
    has_steps = any(each.last_step for each in attempts)  # even if none of them could be timed
    if trained:
        lead = f"{share(trained, whole)} trained"
    elif budget[Category.LOST]:
        lead = "no training was kept"
    elif has_steps or budget[Category.UNACCOUNTED] >= _WORTH_A_CLAUSE * whole:
        lead = "the share that trained is not known"
    else:
        lead = "none was seen to train"
    # Waste is told however small it is.
    notable = [
        name
        for name in _CLAUSES
        if budget[name] >= (1.0 if name in _WASTE else _WORTH_A_CLAUSE * whole)
    ]
    told = sorted(notable, key=lambda name: (name not in _WASTE, -budget[name]))[:_MOST_CLAUSES]
    clauses = [
        f"{brief_duration(budget[name])} {_CLAUSES[name]}" for name in notable if name in told
    ]
    if Category.LOST in told:
        clauses[-1] += f" {_losses(attempts)}"
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    rest = f" {', '.join(clauses)}." if clauses else ""
    return f"Of {brief_duration(whole)}, {lead}.{rest}"


def _losses(attempts: Sequence[RunAttemptEntry]) -> str:
    causes = Counter(
        _CAUSES.get(each.cause or "", "failure" if each.failure else "restart")
        for each in attempts
        if each.time_budget[Category.LOST]
    )
    if not causes:
        return "failures or preemptions"
    if len(causes) > 2 or (len(causes) == 2 and "failure" in causes):
        failed = causes.keys().isdisjoint({"preemption", "restart"})
        causes = Counter({"failure" if failed else "interruption": causes.total()})
    return " and ".join(
        f"{_NUMBERS[count - 1] if count <= len(_NUMBERS) else count} {noun}{'s' * (count > 1)}"
        for noun, count in causes.most_common()
    )


def budget_rows(budget: Budget) -> list[tuple[str, str, str]]:
    """Give the name, the time and the share of each category that has any."""
    whole = sum(budget.values())
    return [
        (name, brief_duration(seconds) if seconds >= 1 else "<1s", share(seconds, whole))
        for name, seconds in budget.items()
        if seconds
    ]


def title_of(run: RunDocument) -> str:
    return name_of(run) or run.run_id


def ending_of(attempt: RunAttemptEntry) -> str:
    """Say how an attempt stands or ended, such as "failed: out of memory"."""
    state, cause = outcome_word(attempt.state, attempt.failure), _notable_cause(attempt)
    return f"{state}: {cause}" if cause else state


def _notable_cause(attempt: RunAttemptEntry) -> str | None:
    if attempt.failure and attempt.cause == "error_exit":
        return words(attempt.failure.root_cause.replace("unknown", attempt.cause))
    plain = attempt.cause in (None, "unknown", "failure", attempt.state)
    return None if plain else words(attempt.cause)


def attempts_sentence(attempts: Sequence[RunAttemptEntry]) -> str:
    endings = Counter(
        (outcome_word(attempt.state, attempt.failure), _notable_cause(attempt))
        for attempt in attempts
    )
    told = (
        f"{count} {state}" + (f" ({cause})" if cause else "")
        for (state, cause), count in endings.items()
    )
    links = dict.fromkeys(_LINKS[each.linked_by] for each in attempts if each.linked_by)
    linked = f" Its jobs are one run because {', or '.join(links)}." if links else ""
    return f"{counted(len(attempts), 'attempt')}: {', '.join(told)}.{linked}"


def to_follow_sentence(run: RunDocument) -> str | None:
    waiting = run.jobs_to_follow
    return f"Chained after it: {first_few(waiting)}." if waiting else None


def sweep_sentences(sweep: SweepEntry) -> Iterator[str]:
    """Give one for each cause, in their order, and then one for the best task."""
    for cause in sweep.causes:
        why = failure_words(cause.first) if cause.first else "The cause is not known"
        yield f"{len(cause.job_ids):,} failed ({first_few(cause.job_ids)}). {why}"
    if best := sweep.best:
        yield f"The best final loss is {figure(best.loss)}, of {best.job_id}."


def side_by_side_sentence(counts: Mapping[str, int]) -> str:
    told = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    return f"{sum(counts.values()):,} jobs side by side: {told}."


def steps_of(attempt: RunAttemptEntry) -> str | None:
    first, last = attempt.first_step, attempt.last_step
    return None if last is None else str(last) if first == last else f"{first} to {last}"


def finish_sentence(run: RunDocument | JobDocument, now: float) -> str | None:
    if not run.active:
        return None
    if (at := run.estimated_end_at) is None:
        return "There is no estimate of its finish." if run.state == "running" else None
    if (left := at - now) < 0:
        return (
            f"At its pace it would have finished by {clock(at)} UTC, {brief_duration(-left)} ago."
        )
    bound = " at the earliest" if run.estimated_end_is_lower_bound else ""
    if run.more_jobs_needed and run.times_out_at:
        return (
            f"At its pace it needs {brief_duration(left)} more{bound}, but its time limit "
            f"ends it in {brief_duration(run.times_out_at - now)}, at {clock(run.times_out_at)} "
            f"UTC. It will take {counted(run.more_jobs_needed, 'more job')} of this length."
        )
    return f"It expects to finish in {brief_duration(left)}{bound}, at {clock(at)} UTC."


def checkpoint_sentence(run: RunDocument | JobDocument, saved: CheckpointEntry | None) -> str:
    if saved is None:
        diverged = isinstance(run.loss, str)
        return f"No checkpoint {'from before its loss diverged ' * diverged}has been seen."
    step = None if saved.step is None else f"step {saved.step}"
    name = saved.checkpoint_id if saved.checkpoint_id != step else None
    about = ", ".join(filter(None, [step, f"saved {clock(saved.at)} UTC"]))
    failure = run.failure if isinstance(run, JobDocument) else run.attempts[-1].failure
    lead = (
        "Its last checkpoint"
        if outcome_word(run.state, failure) == "succeeded"
        else "The checkpoint to resume from"
    )
    behind = (run.step or 0) - saved.step if saved.step is not None else 0
    work = (run.last_progress_at or 0.0) - saved.at
    unsaved = f", and {brief_duration(work)} of work" if run.more_jobs_needed and work > 0 else ""
    since = f" That is {counted(behind, 'step')} before its latest{unsaved}." if behind > 0 else ""
    return f"{lead}: {name} ({about}).{since}" if name else f"{lead}: {about}.{since}"

"""The commands that ask about jobs, with or without a daemon."""

from typing import Annotated

import typer

from traintrace.ask import AskError, Goal
from traintrace.cli.options import (
    Json,
    Notify,
    RunName,
    SourceName,
    Url,
    one_line_errors,
    run_async,
)


def _duration(value: str) -> float:
    from agent.collect.plugin.settings import Duration

    return Duration.parse(value)


def jobs(
    search: Annotated[
        str, typer.Argument(metavar="[WORDS]", help="Only jobs with these in a name, id or model.")
    ] = "",
    source: SourceName = None,
    state: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="STATE", help="A state, or `active`. Repeatable."),
    ] = None,
    attention: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND",
            help="any, failed, stuck, idle, loss_not_finite, unused_accelerators, slowed, "
            "will_time_out or silent. Repeatable.",
        ),
    ] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's jobs.")] = None,
    team: Annotated[str | None, typer.Option(metavar="NAME", help="Only this team's jobs.")] = None,
    cause: Annotated[
        str | None,
        typer.Option("--cause", metavar="CAUSE", help="Only this root cause, such as gpu_memory."),
    ] = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only jobs that have run on this node.")
    ] = None,
    limit: Annotated[
        int, typer.Option(min=0, metavar="N", help="At most N jobs; 0 for all.")
    ] = 100,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """List jobs, active ones first. With no daemon, your own of the last week.

    \b
    Examples:
      traintrace jobs --user "$USER" --state active
      traintrace jobs --attention any
      traintrace jobs llama --state failed --json
    """
    from traintrace.ask.jobs import show_jobs

    filters = {
        "q": search,
        "source": source or "",
        "state": ",".join(state or ()),
        "attention": ",".join(attention or ()),
        "user": user or "",
        "team": team or "",
        "cause": cause or "",
        "node": node or "",
    }
    with one_line_errors(AskError):
        run_async(show_jobs(url, filters, limit, as_json))


def why(
    name: Annotated[
        str,
        typer.Argument(
            metavar="[NAME]",
            help="An id, a name, an output file or a model folder. [default: your latest job]",
            show_default=False,
        ),
    ] = "",
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Wait until it is over, stuck or idle.")
    ] = False,
    source: SourceName = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Explain where a job and its run stand, why, and where the time went.

    With --follow, the exit code is 3 if the job is stuck, 4 if idle, 5 if failed, 6 if gone, and 7
    if it was cancelled.

    \b
    Examples:
      traintrace why 12345
      traintrace why slurm-12345.out
      traintrace why ~/runs/llama-7b
      traintrace why wsjob-4kpz --follow > report || mail -s "My job needs me" "$USER" < report
    """
    from traintrace.ask.why import explain

    with one_line_errors(AskError):
        raise typer.Exit(run_async(explain(url, name, source, follows=follow, as_json=as_json)))


def wait(
    name: RunName,
    until: Annotated[Goal, typer.Option(help="What to wait for.")] = Goal.DONE,
    restart_within: Annotated[
        float | None,
        typer.Option(
            parser=_duration,
            metavar="DURATION",
            help="How long after a failure a restart may come. [default: by what its log shows]",
        ),
    ] = None,
    notify: Notify = False,
    source: SourceName = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Follow a run through its compile, its queue and its restarts.

    The exit code is 3 if it is stuck in start-up, 4 if idle, 5 if failed, 6 if gone, and 7 if it
    was cancelled or ended before the point that --until names. No wait in a queue
    ends the command, however long it is.

    \b
    Examples:
      traintrace wait llama-7b --until running
      traintrace wait 12345 --notify
      traintrace wait ~/runs/dry-run --until compiled
      traintrace wait ~/runs/llama-7b && ./evaluate.sh
    """
    from traintrace.ask import wait as waiting

    if not name:  # as from a variable that was never set
        raise typer.BadParameter("the name is empty")

    with one_line_errors(AskError):
        followed = waiting.wait(
            url, name, source, until, restart_within=restart_within, as_json=as_json, notify=notify
        )
        raise typer.Exit(run_async(followed))

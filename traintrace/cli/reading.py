"""The commands that can read files, with no daemon."""

from typing import Annotated

import typer

from traintrace.ask import AskError
from traintrace.cli.options import ConfigFile, OtlpEndpoint, Url, one_line_errors
from traintrace.scan import BacktestFormat, Format, ReportFormat


def scan(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Files, folders or globs; - is standard input."),
    ],
    format_: Annotated[Format, typer.Option("--format", help="What to print.")] = Format.TABLE,
    otlp_endpoint: OtlpEndpoint = None,
    config: ConfigFile = None,
) -> None:
    """Read job files once and print what they show. No daemon, no state.

    \b
    Examples:
      traintrace scan ~/runs
      traintrace scan lr-3e-4/ lr-1e-3/ --config /etc/traintrace/config.toml
      csctl get jobs -a -o json | traintrace scan - ~/runs --format json
    """
    from traintrace.scan.command import run_scan

    with one_line_errors():
        raise typer.Exit(run_scan(paths, format_, otlp_endpoint, config))


def report(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Read these files, and ask no daemon."),
    ] = None,
    since: Annotated[
        str,
        typer.Option(
            metavar="DATE",
            help="A date, a month, a time, last-month, this-month, or 30d for 30 days ago.",
        ),
    ] = "",
    until: Annotated[str, typer.Option(metavar="DATE", help="The same, and exclusive.")] = "",
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY,...",
            help="user, team, pool, namespace, model, kind, outcome, cause, node, failed_node, "
            "source, day, week or month. [default: user]",
        ),
    ] = None,
    user: Annotated[str, typer.Option(metavar="NAME", help="Count only this user's jobs.")] = "",
    team: Annotated[str, typer.Option(metavar="NAME", help="Count only this team's jobs.")] = "",
    sort: Annotated[
        str, typer.Option(metavar="COLUMN", help="Rank the rows by this column of the CSV.")
    ] = "",
    format_: Annotated[
        ReportFormat, typer.Option("--format", help="What to print.")
    ] = ReportFormat.TABLE,
    tz: Annotated[
        str, typer.Option(metavar="ZONE", help="The zone of the dates. [default: your own]")
    ] = "",
    url: Url = None,
    config: ConfigFile = None,
) -> None:
    """Add up jobs, accelerator-hours, waits and cost over a window of time.

    \b
    Examples:
      traintrace report --since 2026-03 --until 2026-04 --by team,user
      traintrace report --since last-month --until this-month --by cause --team vision
      traintrace report ~/runs --by week --format csv
    """
    from traintrace.report import run_report

    parameters = {"since": since, "until": until, "by": ",".join(by or ()), "tz": tz}
    parameters |= {"user": user, "team": team, "sort": sort}
    with one_line_errors(AskError):
        raise typer.Exit(run_report(paths or (), parameters, format_, url, config))


def backtest(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Read these files, and ask no daemon."),
    ] = None,
    format_: Annotated[
        BacktestFormat, typer.Option("--format", help="The scores, or each job's forecast.")
    ] = BacktestFormat.TABLE,
    url: Url = None,
    config: ConfigFile = None,
) -> None:
    """Replay past waits, and say how far to trust the forecasts of when jobs start.

    \b
    Examples:
      traintrace backtest
      traintrace backtest sacct.txt --format csv
    """
    from traintrace.backtest import run_backtest

    with one_line_errors(AskError):
        raise typer.Exit(run_backtest(paths or (), format_, url, config))

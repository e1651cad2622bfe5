"""The command line. Commands import their own code, so that `--help` stays quick."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from agent import VERSION
from agent.seam.settings import SettingsError
from traintrace.logs import start_logging
from traintrace.scan import Format

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Follows ML training jobs, and exports their metrics and traces. It only ever reads.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML file.")]
Listen = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Where to serve. [default: 127.0.0.1:10464]"),
]
OtlpEndpoint = Annotated[
    str | None,
    typer.Option(metavar="BASE_URL", help="Send traces to this OTLP/HTTP receiver."),
]


@contextmanager
def _one_line_errors(error_type: type[Exception] = SettingsError, code: int = 2) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        start_logging(daemon=False)
        log.error("%s", error)
        raise typer.Exit(code) from error


def _show_version(asked: bool) -> None:
    if asked:
        print(f"traintrace {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    start_logging(daemon=False)


@app.command()
def run(
    config: ConfigFile = None,
    watch: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A file, folder or glob to follow. Repeatable."),
    ] = None,
    csctl: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Poll a Cerebras cluster with this command."),
    ] = None,
    cortex_config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Poll Cortex Training, with the vendor's config file."),
    ] = None,
    listen: Listen = None,
    state_dir: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="Where to keep state. [default: ~/.local/state/traintrace]"
        ),
    ] = None,
    otlp_endpoint: OtlpEndpoint = None,
    interval: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How often to poll. [default: 30s]")
    ] = None,
) -> None:
    """Run the daemon.

    \b
    Examples:
      traintrace run --watch ~/runs --csctl csctl
      traintrace run --config /etc/traintrace/config.toml
    """
    from traintrace.config import Flags, load_config
    from traintrace.daemon import StartError, run_daemon

    flags = Flags(
        watch=watch or (),
        csctl=csctl,
        cortex_config=cortex_config,
        listen=listen,
        state_dir=state_dir,
        otlp_endpoint=otlp_endpoint,
        interval=interval,
    )
    with _one_line_errors(), _one_line_errors(StartError, code=1):
        loaded = load_config(config, flags)
        if not loaded.sources:
            raise SettingsError(
                "nothing to follow: give --watch, --csctl, --cortex-config or --config"
            )
        start_logging(daemon=True)
        run_daemon(loaded)


@app.command()
def scan(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Files, folders or globs; - is standard input."),
    ],
    format_: Annotated[Format, typer.Option("--format", help="What to print.")] = Format.TABLE,
    otlp_endpoint: OtlpEndpoint = None,
) -> None:
    """Read job files once and print what they show. No daemon, no state.

    \b
    Examples:
      traintrace scan ~/runs
      csctl get jobs -a -o json | traintrace scan - ~/runs --format json
    """
    from traintrace.scan.command import run_scan

    with _one_line_errors():
        raise typer.Exit(run_scan(paths, format_, otlp_endpoint))


@app.command()
def assets(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write.")],
    config: ConfigFile = None,
) -> None:
    """Write dashboards, alert rules and systemd units for your site.

    \b
    Example:
      traintrace assets ./deploy --config /etc/traintrace/config.toml
    """
    from traintrace.assets import WriteError, render_assets, write_assets
    from traintrace.config import load_settings

    with _one_line_errors(), _one_line_errors(WriteError, code=1):
        rendered = render_assets(load_settings(config, locate_credentials=False))
        print(*write_assets(directory, rendered), sep="\n")


@app.command()
def demo(listen: Listen = None, otlp_endpoint: OtlpEndpoint = None) -> None:
    """Run the real daemon on a simulated cluster."""
    from traintrace.config import DEFAULT_LISTEN
    from traintrace.demo import command

    raise typer.Exit(command.demo(listen or DEFAULT_LISTEN, otlp_endpoint))


def main() -> None:
    try:
        app(prog_name="traintrace")
    except BrokenPipeError:  # as in `traintrace scan . | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

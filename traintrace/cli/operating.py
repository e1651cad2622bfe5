"""The commands that set a daemon up and run it."""

import os
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from traintrace.cli.options import (
    ConfigFile,
    CortexConfig,
    CortexConnection,
    Csctl,
    Listen,
    Mine,
    Notify,
    OtlpEndpoint,
    Slurm,
    StateDir,
    Watch,
    one_line_errors,
    run_async,
)
from traintrace.logs import start_logging

if TYPE_CHECKING:
    from traintrace.config import Config


def _load(path: Path | None, context: typer.Context) -> "Config":
    """Each of the command's options that `Flags` has a field for is one of the flags."""
    from agent.collect.plugin.settings import SettingsError
    from traintrace.config import Flags, load_config

    given = {field.name: context.params.get(field.name) for field in fields(Flags)}
    config = load_config(
        path, Flags(**{name: each for name, each in given.items() if each is not None})
    )
    if not config.source_settings:
        raise SettingsError(
            "nothing to follow: give --watch, --slurm, --csctl, --cortex-config or --config"
        )
    return config


def run(
    context: typer.Context,
    config: ConfigFile = None,
    watch: Watch = None,
    slurm: Slurm = False,
    mine: Mine = False,
    notify: Notify = False,
    csctl: Csctl = None,
    cortex_config: CortexConfig = None,
    cortex_connection: CortexConnection = None,
    listen: Listen = None,
    state_dir: StateDir = None,
    otlp_endpoint: OtlpEndpoint = None,
    interval: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How often to poll. [default: 30s, or 1m on Slurm]"),
    ] = None,
) -> None:
    """Run the daemon. SIGHUP reloads its config and credentials.

    \b
    Examples:
      traintrace run --watch ~/runs --csctl csctl
      traintrace run --slurm --mine --notify
      traintrace run --config /etc/traintrace/config.toml
    """
    from traintrace.daemon.listening import StartError
    from traintrace.daemon.main import run_daemon

    with one_line_errors(StartError):
        loaded = _load(config, context)
        start_logging(daemon=True)
        run_daemon(loaded, lambda: _load(config, context))


def check(
    context: typer.Context,
    config: ConfigFile = None,
    watch: Watch = None,
    slurm: Slurm = False,
    mine: Mine = False,
    notify: Notify = False,
    csctl: Csctl = None,
    cortex_config: CortexConfig = None,
    cortex_connection: CortexConnection = None,
    listen: Listen = None,
    state_dir: StateDir = None,
    otlp_endpoint: OtlpEndpoint = None,
    send_test: Annotated[
        bool, typer.Option("--send-test", help="Send a message to each [[notify]] receiver.")
    ] = False,
) -> None:
    """Try the config, paths, credentials, CLIs and receiver. Exits 1 on a fault.

    \b
    Examples:
      traintrace check --config /etc/traintrace/config.toml
      traintrace check --watch ~/runs --csctl csctl
    """
    from traintrace.check import run_check
    from traintrace.config import credentials_beside

    if config and not os.environ.get("CREDENTIALS_DIRECTORY"):  # only systemd sets it
        os.environ["CREDENTIALS_DIRECTORY"] = str(credentials_beside(config))
    with one_line_errors():
        raise typer.Exit(run_async(run_check(_load(config, context), send_test=send_test)))


def assets(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write.")],
    config: ConfigFile = None,
    setuid: Annotated[
        bool | None,
        typer.Option(
            "--setuid/--no-setuid",
            help="Write units under which setuid programs work. [default: if a source has one]",
        ),
    ] = None,
) -> None:
    """Write dashboards, alert rules and systemd units for your site.

    \b
    Example:
      traintrace assets ./deploy --config /etc/traintrace/config.toml
    """
    from traintrace.assets import WriteError, render_assets, write_assets
    from traintrace.config import load_settings

    with one_line_errors(WriteError):
        rendered = render_assets(load_settings(config, locate_credentials=False), setuid=setuid)
        print(*write_assets(directory, rendered), sep="\n")


def demo(listen: Listen = None, otlp_endpoint: OtlpEndpoint = None) -> None:
    """Run the real daemon on a simulated cluster."""
    from traintrace.addresses import DEFAULT_LISTEN
    from traintrace.demo import command

    raise typer.Exit(command.demo(listen or DEFAULT_LISTEN, otlp_endpoint))

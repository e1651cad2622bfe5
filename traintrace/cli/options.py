"""The options that several commands take, and the way in which they all report an error."""

import logging
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from traintrace.logs import start_logging

log = logging.getLogger(__name__)

T = TypeVar("T")

ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML file.")]
Listen = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Where to serve; also unix:PATH. [default: 127.0.0.1:10464, or a spare port]",
    ),
]
Watch = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="A file, folder or glob to follow. Repeatable."),
]
Slurm = Annotated[
    bool, typer.Option("--slurm", help="Poll Slurm with the squeue, sinfo and sacct on the PATH.")
]
Mine = Annotated[
    bool, typer.Option("--mine", help="Only your own Slurm jobs, with their output wherever it is.")
]
Notify = Annotated[
    bool, typer.Option("--notify", help="Tell the Apprise URLs in ~/.config/traintrace/notify.")
]
Csctl = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Poll a Cerebras cluster with this command.")
]
CortexConfig = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Poll Cortex Training, with the vendor's config file."),
]
CortexConnection = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Poll Cortex Training, with this Snowflake connection."),
]
StateDir = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="Where to keep state. [default: ~/.local/state/traintrace]"),
]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The daemon: a URL or unix:PATH. "
        "[default: $TRAINTRACE_URL, else your own daemon, else the site's, else none]",
    ),
]
RunName = Annotated[
    str, typer.Argument(metavar="NAME", help="An id or its start, a name, or a model folder.")
]
SourceName = Annotated[str | None, typer.Option(metavar="NAME", help="Only this source's jobs.")]
Json = Annotated[bool, typer.Option("--json", help="Print the API's JSON.")]
OtlpEndpoint = Annotated[
    str | None,
    typer.Option(metavar="BASE_URL", help="Send traces to this OTLP/HTTP receiver."),
]


def run_async(work: Coroutine[Any, Any, T]) -> T:
    import asyncio  # as slow to load as all that `--help` needs

    return asyncio.run(work)


@contextmanager
def one_line_errors(*failures: type[Exception]) -> Iterator[None]:
    """Exit with 2 for a fault in the settings, and with 1 for any of `failures`."""
    from agent.collect.plugin.settings import SettingsError

    caught: tuple[type[Exception], ...] = (SettingsError, *failures)
    try:
        yield
    except caught as error:
        start_logging(daemon=False)
        log.error("%s", error)
        raise typer.Exit(1 if isinstance(error, failures) else 2) from error

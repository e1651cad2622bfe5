"""Where spans go: the `[otlp]` table, over the standard `OTEL_EXPORTER_OTLP_*` variables."""

import logging
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta
from yarl import URL

from agent.collect.plugin.settings import Duration, Section, SettingsError, Text
from agent.readers.http import parse_url, tls_context
from agent.readers.secret_files import secret_lines
from exporters.otlp.environment import PREFIX, ResourceAttributes, Variables

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10.0
_TLS_VARIABLES = {
    "ca_file": "CERTIFICATE",
    "cert_file": "CLIENT_CERTIFICATE",
    "key_file": "CLIENT_KEY",
}


class OtlpSettings(Section, frozen=True, kw_only=True):
    endpoint: Text | None = None
    headers: dict[str, str] = {}
    headers_file: Text | None = None  # a `Name: value` on each line
    ca_file: Text | None = None
    cert_file: Text | None = None
    key_file: Text | None = None
    compression: Literal["gzip", "none"] | None = None
    timeout: Duration | None = None
    backfill: Duration = Duration.parse("24h")
    close_run_after: Duration = Duration.parse("15m")
    max_pending_spans: Annotated[int, Meta(gt=0)] = 200_000

    def __post_init__(self) -> None:
        self.require_positive("timeout")


@dataclass(frozen=True, slots=True)
class Receiver:
    url: URL
    headers: dict[str, str] = field(repr=False)
    read_headers: Callable[[], dict[str, str]] = field(repr=False, compare=False)  # afresh
    tls: ssl.SSLContext | Literal[True]  # True for the default
    gzip: bool
    timeout: float
    resource: ResourceAttributes = ()


def find_receiver(
    settings: OtlpSettings,
    environment: Mapping[str, str],
    warn: Callable[[str], object] = log.warning,
) -> Receiver | None:
    """Give the receiver, if there is one. A fault in `settings` raises `SettingsError`."""
    variables = Variables(environment, warn)
    url = _find_url(settings, variables)
    if url is None:
        return None
    if switch := variables.switched_off_by():
        warn(f"no traces are sent, because {switch} turns them off")
        return None
    if not settings.endpoint:
        variables.choice(variables.exporter_name("PROTOCOL"), "http/protobuf")
    headers = _inherited_headers(variables) | _checked(settings.headers, "otlp.headers")

    def read_headers() -> dict[str, str]:
        file = settings.headers_file
        return headers | _checked(_read_headers(file), "otlp.headers_file") if file else headers

    if (tls := _find_tls(url, settings, variables)) is None:
        return None
    compression = settings.compression or variables.choice(
        variables.exporter_name("COMPRESSION"), "gzip", "none"
    )
    return Receiver(
        url=url,
        headers=read_headers(),
        read_headers=read_headers,
        tls=tls,
        gzip=compression == "gzip",
        timeout=settings.timeout or variables.timeout() or _TIMEOUT_SECONDS,
        resource=variables.resource(),
    )


def _find_url(settings: OtlpSettings, variables: Variables) -> URL | None:
    if settings.endpoint:
        return _traces_url(parse_url(settings.endpoint, "otlp.endpoint"))
    name = variables.exporter_name("ENDPOINT")
    if not variables.get(name):
        return None
    try:
        url = parse_url(variables.get(name), name)
    except SettingsError as error:
        variables.warn(f"no traces are sent: {error}")
        return None
    return _traces_url(url) if name == f"{PREFIX}ENDPOINT" else url


def _find_tls(
    url: URL, settings: OtlpSettings, variables: Variables
) -> ssl.SSLContext | Literal[True] | None:
    """Rather send nothing than go without a certificate that a variable asks for."""
    files = {key: path for key in _TLS_VARIABLES if (path := getattr(settings, key))}
    names = [(key, variables.exporter_name(suffix)) for key, suffix in _TLS_VARIABLES.items()]
    inherited = {key: name for key, name in names if key not in files and variables.get(name)}
    files |= {key: variables.get(name) for key, name in inherited.items()}
    if url.scheme == "http" and not files:
        return True  # this spares reading the system's certificates
    try:
        return tls_context(", ".join(["otlp", *inherited.values()]), **files)
    except SettingsError as error:
        if not inherited:
            raise
        variables.warn(f"no traces are sent: {error}")
        return None


def _inherited_headers(variables: Variables) -> dict[str, str]:
    name = variables.exporter_name("HEADERS")
    try:
        return _checked(variables.pairs(name), f"{name} is ignored")
    except SettingsError as error:
        variables.warn(str(error))
        return {}


def _traces_url(base: URL) -> URL:
    path = base.path.rstrip("/").removesuffix("/v1/traces")
    return base.with_path(f"{path}/v1/traces", keep_query=True)


def _read_headers(path: str) -> dict[str, str]:
    headers = {}
    for number, line in secret_lines(path, "otlp.headers_file"):
        name, colon, value = line.partition(":")
        if not colon:
            raise SettingsError(f"otlp.headers_file: line {number} is not `Name: value`")
        headers[name.strip()] = value.strip()
    return headers


def _checked(headers: dict[str, str], setting: str) -> dict[str, str]:
    for name, value in headers.items():
        # Neither is quoted: a mistyped header is likely to be the credential itself.
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not value.isprintable():
            raise SettingsError(f"{setting}: a name or value has a character that HTTP forbids")
    return headers

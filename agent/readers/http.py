"""HTTP with a deadline and a size limit. No redirect is followed, since requests carry tokens."""

from __future__ import annotations

import ipaddress
import os
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from yarl import URL

from agent import VERSION
from agent.collect.plugin.collectors import RAISE_TIMEOUT, PollError
from agent.collect.plugin.settings import SettingsError
from agent.model.values import brief_duration, number

if TYPE_CHECKING:  # slow to load, and most who import this module only check a URL
    import aiohttp

MAX_REPLY_BYTES = 128 * 2**20
_MAX_RETRY_AFTER_SECONDS = 3600.0


class TransportError(PollError):
    """No whole reply arrived."""


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def retry_after(self) -> float | None:
        from email.utils import parsedate_to_datetime

        value = self.headers.get("Retry-After", "")
        seconds = number(value)
        if seconds is None:
            try:
                seconds = parsedate_to_datetime(value).timestamp() - time.time()
            except ValueError:
                return None
        return min(max(seconds, 0.0), _MAX_RETRY_AFTER_SECONDS)


def parse_url(value: str, setting: str) -> URL:
    try:
        url = URL(value)
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    except ValueError:
        pass
    raise SettingsError(f"{setting}: expected a URL such as http://HOST:PORT or https://HOST")


def tls_context(
    setting: str,
    *,
    ca_file: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
) -> ssl.SSLContext:
    if key_file and not cert_file:
        raise SettingsError(f"{setting}: a key file needs its certificate file too")
    try:
        context = ssl.create_default_context(cafile=ca_file and os.path.expanduser(ca_file))
    except OSError as error:
        raise SettingsError(f"{setting}: cannot load {ca_file}: {error.strerror}") from error
    try:
        if cert_file:
            context.load_cert_chain(cert_file, key_file)
    except OSError as error:
        raise SettingsError(f"{setting}: cannot load {cert_file}: {error.strerror}") from error
    return context


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def new_session(connector: aiohttp.BaseConnector | None = None) -> aiohttp.ClientSession:
    import aiohttp

    return aiohttp.ClientSession(
        connector=connector,
        headers={"User-Agent": f"traintrace/{VERSION}"},
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _is_in_range(host: str, entry: str) -> bool:
    """Say whether an IP address is in a NO_PROXY range. As in curl, names are not resolved."""
    network = entry.strip().replace("[", "").replace("]", "")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


def _proxy_for(url: URL) -> str | None:
    import urllib.request

    # aiohttp's `trust_env` would also send credentials from ~/.netrc.
    host = url.host or ""
    if is_loopback(host) or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    proxies = urllib.request.getproxies()
    if any(_is_in_range(host, entry) for entry in proxies.get("no", "").split(",")):
        return None
    proxy = proxies.get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


async def fetch(
    session: aiohttp.ClientSession,
    method: str,
    url: URL,
    *,
    headers: Mapping[str, str],
    body: bytes | None = None,
    tls: ssl.SSLContext | bool = True,
    seconds: float,
) -> Reply:
    """Give the reply, whatever its status, or raise `TransportError`."""
    import aiohttp

    peer = f"{url.host}:{url.port}"
    try:
        async with session.request(
            method,
            url,
            headers=headers,
            data=body,
            ssl=tls,
            proxy=_proxy_for(url),
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds),
        ) as response:
            content = bytearray()
            async for block in response.content.iter_any():
                content += block
                if len(content) > MAX_REPLY_BYTES:
                    raise TransportError(f"{peer} sent more than {MAX_REPLY_BYTES // 2**20} MiB")
            return Reply(response.status, response.headers, bytes(content))
    except TimeoutError as error:
        fault = f"{peer} did not answer within {brief_duration(seconds)}"
        raise TransportError(fault, fix=RAISE_TIMEOUT) from error
    except aiohttp.ClientConnectorCertificateError as error:
        cause = getattr(error.certificate_error, "verify_message", "it is not trusted")
        fix = "Name the issuer's certificate in `ca_file`."
        raise TransportError(f"the certificate of {peer} was refused: {cause}", fix=fix) from error
    except aiohttp.ClientConnectorError as error:
        cause = error.os_error.strerror or type(error.os_error).__name__
        fix = "Check the address, and HTTPS_PROXY if this machine needs a proxy."
        raise TransportError(f"cannot connect to {peer}: {cause}", fix=fix) from error
    except (aiohttp.ClientError, ValueError) as error:
        # The error's own text can quote the URL or the headers.
        raise TransportError(f"the request to {peer} failed: {type(error).__name__}") from error

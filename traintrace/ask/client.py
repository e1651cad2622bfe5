"""Finds a running daemon, and reads its API."""

import base64
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
from aiohttp.connector import Connection
from yarl import URL

from agent.collect.plugin.settings import SettingsError
from agent.model.values import message
from agent.readers.http import TransportError, fetch, new_session, parse_url, tls_context
from exporters.views import schema
from exporters.web import accounts
from traintrace.addresses import (
    DEFAULT_LISTEN,
    UnixAddress,
    own_daemon,
    parse_address,
)
from traintrace.ask import AskError, NoDaemonError

_TIMEOUT_SECONDS = 30.0


class _TrustingConnector(aiohttp.TCPConnector):
    """Sends nothing to a person other than this one. A port may change hands at any time."""

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        connection = await super().connect(*arguments, **options)
        uid = None
        if transport := connection.transport:
            uid = accounts.peer_uid(transport.get_extra_info("socket"))
            if uid is None and (peer := transport.get_extra_info("peername")):
                uid = accounts.listener_uid(*peer[:2])  # it has not accepted the connection yet
        if uid is not None and (uid == os.geteuid() or accounts.is_system(uid)):
            return connection
        connection.close()
        whose = "an unknown account" if uid is None else f"the account {accounts.account_name(uid)}"
        raise TransportError(f"the port belongs to {whose}, and not to you or the site")


class Daemon:
    """The daemon at `url`. With none, it is this account's own daemon, or else the site's."""

    def __init__(self, url: str | None) -> None:
        self._chosen = bool(url)
        own = None if url else own_daemon()
        self._is_own = own is not None
        self._open(url or own or DEFAULT_LISTEN)

    def _open(self, where: str) -> None:
        token = os.environ.get("TRAINTRACE_TOKEN", "").strip()
        if not token.isprintable():
            raise SettingsError("TRAINTRACE_TOKEN holds a line break or another control character")
        self._where = where
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        address = parse_address(where, "--url") if where.partition(":")[0] == "unix" else None
        self._reachable_by_browser = address is None
        connector: aiohttp.BaseConnector
        if isinstance(address, UnixAddress):
            self._base, self.name = URL("http://localhost/"), str(address)
            connector = aiohttp.UnixConnector(address.path)
        else:
            given = parse_url(where if "://" in where else f"http://{where}", "--url")
            if given.user:
                login = f"{given.user}:{given.password or ''}".encode()
                self._headers = {"Authorization": f"Basic {base64.b64encode(login).decode()}"}
            self._base = given.with_user(None).with_path(given.path.rstrip("/") + "/")
            self.name = str(self._base).rstrip("/")
            tls = tls_context("TRAINTRACE_CA_FILE", ca_file=os.environ.get("TRAINTRACE_CA_FILE"))
            connector = (aiohttp.TCPConnector if self._chosen else _TrustingConnector)(ssl=tls)
        self._session = new_session(connector)

    async def close(self) -> None:
        await self._session.close()

    def page_url(self, page: str) -> str | None:
        return f"{self._base}{page}" if self._reachable_by_browser else None

    async def get(
        self, shape: type[schema.Document], path: str, /, **query: str | int
    ) -> schema.Document:
        """`path` is below /api/v1/, and already escaped."""
        url = URL(f"{self._base}api/v1/{path}", encoded=True).with_query(query)
        try:
            reply = await fetch(
                self._session, "GET", url, headers=self._headers, seconds=_TIMEOUT_SECONDS
            )
        except TransportError as error:
            # After a restart, it may be on another of its ports.
            if self._is_own and (moved := own_daemon()) and moved != self._where:
                await self.close()
                self._open(moved)
                return await self.get(shape, path, **query)
            cause = str(error).removeprefix(f"cannot connect to {url.host}:{url.port}: ")
            raise NoDaemonError(
                f"no daemon answers at {self.name} ({cause}). Start one with `traintrace run`, "
                "name one with --url, or give files to `traintrace scan`, `report` or `backtest`"
            ) from error
        if reply.status == 503:
            raise NoDaemonError(f"the daemon at {self.name} is still starting")
        if reply.status == 401:
            raise AskError(
                f"{self.name} wants credentials: set TRAINTRACE_TOKEN, "
                "or put USER:PASSWORD@ in TRAINTRACE_URL"
            )
        try:
            if reply.status == 200:
                return schema.decode(reply.body, shape)
            refusal = schema.decode(reply.body, schema.Refusal)
        except msgspec.DecodeError as error:
            raise AskError(
                f"{self.name} answered {reply.status}, and not as traintrace's API does "
                f"in this release ({message(str(error))})"
            ) from error
        raise (SettingsError if reply.status == 400 else AskError)(message(refusal.error))


@contextlib.asynccontextmanager
async def connect(url: str | None) -> AsyncIterator[Daemon]:
    daemon = Daemon(url or os.environ.get("TRAINTRACE_URL"))
    try:
        yield daemon
    finally:
        await daemon.close()

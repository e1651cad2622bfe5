"""ModelArts's read routes, behind one gate that all of a source's collectors share."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING
from urllib.parse import quote

from yarl import URL

from agent.collect.plugin.collectors import MEND_SETTING, FormatError, UnexpectedReplyError
from agent.collect.plugin.polls import PollClock
from agent.collect.plugin.settings import SettingsError
from agent.model import values
from agent.readers.http import fetch, is_loopback, new_session, parse_url, tls_context
from agent.readers.jsontext import parse_json
from agent.sources.modelarts.credentials import Key, Token, find_credential, query_string
from agent.sources.modelarts.refusals import ApiError, HoldError, Refusals
from agent.sources.modelarts.settings import ModelArtsSettings

if TYPE_CHECKING:  # slow to load
    from aiohttp import ClientSession

JOBS_PER_PAGE = 50
EVENTS_PER_PAGE = 100
DEFAULT_WORKSPACE = "0"

_THROTTLED_PAUSE = 10.0
_WORKSPACES_KEEP_SECONDS = 600.0


class Service:
    """Sends a source's requests one at a time, so that a 401 is seen before the next is signed."""

    def __init__(self, settings: ModelArtsSettings) -> None:
        self.settings = settings
        self._endpoint = parse_url(settings.endpoint, "endpoint")
        if self._endpoint.scheme != "https" and not is_loopback(self._endpoint.host or ""):
            raise SettingsError("endpoint: it must be https, since requests carry a credential")
        self._tls = tls_context("ca_file", ca_file=settings.ca_file)
        find_credential(settings, os.environ)
        self._turn = asyncio.Lock()
        self._next_turn_at = 0.0
        self._hold = (0.0, "")  # until when, and why
        self.refusals = Refusals(settings.retry_key)
        self._workspaces: tuple[str, ...] = ()
        self._workspaces_at = 0.0

    @asynccontextmanager
    async def open(self, collector: str, now: float) -> AsyncIterator["Api"]:
        try:
            async with new_session() as session:
                yield Api(self, session, now, self.settings.timeout_of(collector))
        except FormatError as error:
            raise UnexpectedReplyError(error) from error

    async def workspaces(self, api: "Api") -> tuple[str, ...]:
        if self.settings.workspaces:
            return self.settings.workspaces
        if abs(api.clock.now - self._workspaces_at) > _WORKSPACES_KEEP_SECONDS:
            rows = values.sequence(
                values.mapping(await offered(api.workspaces())).get("workspaces")
            )
            ids = values.texts([values.mapping(row).get("id") for row in rows])
            self._workspaces, self._workspaces_at = ids or (DEFAULT_WORKSPACE,), api.clock.now
        return self._workspaces

    async def send(self, api: "Api", target: str, body: bytes, extra: Mapping[str, str]) -> bytes:
        method = "POST" if body else "GET"
        url = URL(f"{self._endpoint.origin()}{target}", encoded=True)
        headers = {"Content-Type": "application/json", "X-Project-Id": self.settings.project_id}
        async with self._turn:
            credential = await self._admit(api.clock.now)
            await asyncio.sleep(self._next_turn_at - time.monotonic())
            self._next_turn_at = time.monotonic() + 1 / self.settings.requests_per_second
            reply = await fetch(
                api.session,
                method,
                url,
                headers=credential.authorize(method, url, {**headers, **extra}, body, time.time()),
                body=body or None,
                tls=self._tls,
                seconds=api.timeout / 4,
            )
            if reply.status == 200:
                self.refusals.clear()
                return reply.body
            error = ApiError(reply.status, reply.body)
            if error.unauthenticated:
                self.refusals.add(credential, str(error), api.clock.now)
                raise self.refusals.hold(credential, api.clock.now) or error
            if not error.throttled:
                raise error
            pause = reply.retry_after or _THROTTLED_PAUSE
            why = f"{error}; all requests pause for {values.brief_duration(pause)}"
            self._hold = (api.clock.now + pause, why)
            raise HoldError(why, retry_after=pause)

    async def _admit(self, now: float) -> Key | Token:
        until, why = self._hold
        if now < until:
            raise HoldError(why, retry_after=until - now)
        try:
            credential = await asyncio.to_thread(find_credential, self.settings, os.environ)
        except SettingsError as error:
            raise HoldError(str(error), fix=MEND_SETTING) from error
        if hold := self.refusals.hold(credential, now):
            raise hold
        return credential


class Api:
    """The requests of one poll."""

    def __init__(
        self, service: Service, session: "ClientSession", now: float, timeout: float
    ) -> None:
        self.session = session
        self.timeout = timeout
        self._service = service
        self._project = service.settings.project_id
        self.clock = PollClock(now, timeout)
        self._budget = service.settings.request_budget

    def affords(self, requests: int) -> bool:
        """Whether there is budget, and time, for so many more requests about single jobs."""
        return requests <= self._budget and not self.clock.spent

    async def search(self, workspace: str, page: int, phases: tuple[str, ...] = ()) -> object:
        body: dict[str, object] = {
            "offset": page,
            "limit": JOBS_PER_PAGE,
            "sort_by": "create_time",
            "order": "desc",
            "workspace_id": workspace,
        }
        if phases:
            body["filters"] = [{"key": "phase", "operator": "in", "value": phases}]
        return await self._call("v2", "training-job-searches", body=json.dumps(body).encode())

    async def job(self, job_id: str) -> object:
        return await self._about(job_id)

    async def stages(self, job_id: str) -> object:
        return await self._about(job_id, "stages")

    async def tasks(self, job_id: str) -> object:
        return await self._about(job_id, "tasks")

    async def metrics(self, job_id: str, task: str) -> object:
        return await self._about(job_id, "metrics", task)

    async def end_of_log(self, job_id: str, task: str) -> object:
        return await self._about(job_id, "tasks", task, "logs", "preview")

    async def events(self, job_id: str, window: tuple[float, float] | None = None) -> object:
        query: dict[str, object] = {"offset": 0, "limit": EVENTS_PER_PAGE, "order": "desc"}
        if window:
            query |= {"start_time": int(window[0] * 1000), "end_time": int(window[1] * 1000)}
        return await self._about(job_id, "events", query=query, headers={"X-Language": "en-us"})

    async def workspaces(self) -> object:
        return await self._call("v1", "workspaces", query={"filter_accessible": "true"})

    async def pools(self, workspace: str) -> object:
        return await self._call("v2", "pools", query={"workspaceId": workspace})

    async def pool_metrics(self) -> object:
        return await self._call("v2", "metrics", "runtime", "pools")

    async def queue(self, pool: str) -> object:
        return await self._call("v2", "pools", pool, "workloads", query={"status": "Queue"})

    async def training_quotas(self) -> object:
        return await self._call("v2", "training-quotas")

    async def project_quotas(self) -> object:
        return await self._call("v1", "quotas")

    async def workspace_quotas(self, workspace: str) -> object:
        return await self._call("v1", "workspaces", workspace, "quotas")

    async def _about(
        self,
        *path: str,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> object:
        self._budget -= 1
        return await self._call("v2", "training-jobs", *path, query=query, headers=headers)

    async def _call(
        self,
        version: str,
        *path: str,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
    ) -> object:
        target = "".join(f"/{quote(part, safe='')}" for part in (version, self._project, *path))
        target += f"?{query_string(query)}" if query else ""
        reply = await self._service.send(self, target, body, headers or {})
        return await asyncio.to_thread(parse_json, reply)


async def offered(request: Awaitable[object]) -> object:
    """Give the reply, or None where this region or this user lacks the route."""
    try:
        return await request
    except ApiError as error:
        if error.not_offered:
            return None
        raise

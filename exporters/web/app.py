"""The routes. A handler raises where it cannot answer, and `navigation` explains why."""

import asyncio
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from agent.collect.runner.health import Health
from agent.collect.runner.polling import look_closer
from agent.collect.runner.writer import Writer
from agent.snapshot import JobReader
from exporters.views import schema
from exporters.views.api import Views
from exporters.views.links import GrafanaSettings
from exporters.views.query import Query, QueryError
from exporters.views.redaction import redacting
from exporters.views.search import find_runs
from exporters.views.usage.attempts import list_attempts
from exporters.views.usage.request import ReportSettings
from exporters.views.usage.schema import Attempts, Report
from exporters.views.waits import waits_document
from exporters.web import access, navigation
from exporters.web.navigation import html_response
from exporters.web.pages import render, usage
from exporters.web.pages.run import run_page
from exporters.web.settings import WebSettings

T = TypeVar("T")

_STATIC_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_JOB = "jobs/{source}/{job_id:.+}"
_RUN = "runs/{source}/{run_id:.+}"


class Site:
    def __init__(
        self,
        writer: Writer,
        health: Health,
        scrape: Handler,
        to_csv: Callable[[Report], str],
        settings: WebSettings,
        grafana: GrafanaSettings,
        authorizations: Sequence[str],
        report: ReportSettings,
        check_command: str | None = None,
    ) -> None:
        self._writer = writer
        self._health = health
        self._scrape = scrape
        self._to_csv = to_csv
        self._settings = settings
        self._grafana = grafana
        self._report = report
        self._check_command = check_command
        self._reporting = asyncio.Lock()  # reports are slow, and must leave threads for scrapes
        folder = files("exporters.web") / "static"
        self._static = {
            file.name: (file.read_bytes(), kind)
            for file in folder.iterdir()
            if (kind := _STATIC_TYPES.get(file.name.rpartition(".")[2]))
        }
        self._authorizations = authorizations

    def app(
        self,
        *,
        prefix: str = "",
        metrics_only: bool = False,
        local_names: Sequence[str] | None = (),
    ) -> web.Application:
        """Serve at the root, and also under `prefix` for a proxy that does not strip it.

        `local_names` are the daemon's host names, or None if other machines can reach the listener.
        """
        routes = {"/metrics": self._metrics, "/-/healthy": self._healthy, "/-/ready": self._ready}
        if not metrics_only:
            routes |= {
                "/": self._overview,
                f"/{_JOB}": self._job_page,
                "/api/v1/jobs": self._api_jobs,
                f"/api/v1/{_JOB}": self._api_job,
                f"/{_RUN}": self._run_page,
                "/api/v1/runs": self._api_runs,
                f"/api/v1/{_RUN}": self._api_run,
                "/api/v1/run-status": self._api_run_status,
                "/api/v1/status": self._api_status,
                "/usage": self._usage_page,
                "/api/v1/report": self._api_report,
                "/api/v1/report.csv": self._api_report,
                "/attempts": self._attempts_page,
                "/api/v1/attempts": self._api_attempts,
                "/api/v1/waits": self._api_waits,
                "/api/v1/schema": _api_schema,
                "/runbook": _runbook,
                "/static/{name}": self._static_file,
            }
        app = web.Application()
        if self._authorizations:
            app.middlewares.append(access.require_authorization(self._authorizations, prefix))
        elif local_names is not None:
            app.middlewares.append(access.require_local_user(self._settings, local_names, prefix))
        if not metrics_only:
            app.middlewares.append(navigation.guide(prefix, self._health.agent_faults))
        app.on_response_prepare.append(access.add_security_headers)
        for base in {"", prefix}:
            app.add_routes(web.get(base + path, handler) for path, handler in routes.items())
        return app

    def _require_state(self) -> None:
        # An empty scrape would look like every counter resetting.
        if not self._writer.ready:
            raise web.HTTPServiceUnavailable(text="loading the state\n")

    async def _view(self, make: Callable[[Views], T]) -> T:
        self._require_state()

        def read() -> T:
            with self._writer.reading() as reader:
                visible = redacting(reader) if self._settings.hide_log_text else reader
                return make(Views(visible, self._health, self._grafana))

        return await asyncio.to_thread(read)

    async def _about(
        self, request: web.Request, noun: str, make: Callable[[Views, str, str], T | None]
    ) -> T:
        """Give the job or run that the address names, with any output that is read on request."""
        self._require_state()
        source, id_ = request.match_info.values()
        await look_closer(self._writer, source, id_)
        return _found(await self._view(lambda views: make(views, source, id_)), noun)

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        self._require_state()
        return await self._scrape(request)

    async def _healthy(self, request: web.Request) -> web.Response:
        # A failing source is no reason to restart the agent, so the status stays 200.
        lines = [f"{name} is failing\n" for name in self._health.faults()]
        return web.Response(text="".join(["healthy\n", *lines]))

    async def _ready(self, request: web.Request) -> web.Response:
        self._require_state()
        return web.Response(text="ready\n")

    async def _overview(self, request: web.Request) -> web.Response:
        def page(views: Views) -> str:
            query = Query.parse(_parameters(request))
            return render.overview_page(
                views.status(), views.jobs(query), query, self._check_command
            )

        return html_response(await self._view(page))

    async def _job_page(self, request: web.Request) -> web.Response:
        job = await self._about(request, "job", Views.job)
        return html_response(await asyncio.to_thread(render.job_page, job))

    async def _api_jobs(self, request: web.Request) -> web.Response:
        query = Query.parse(_parameters(request))
        return _json(await self._view(lambda views: views.jobs(query)))

    async def _api_job(self, request: web.Request) -> web.Response:
        return _json(await self._about(request, "job", Views.job))

    async def _run_page(self, request: web.Request) -> web.Response:
        run = await self._about(request, "run", Views.run)
        job = await self._view(lambda views: views.job(run.source, run.current_job_id))
        return html_response(await asyncio.to_thread(run_page, run, _found(job, "run")))

    async def _api_runs(self, request: web.Request) -> web.Response:
        return _json(await self._view(lambda views: find_runs(views.reader, request.query)))

    async def _api_run(self, request: web.Request) -> web.Response:
        return _json(await self._about(request, "run", Views.run))

    async def _api_run_status(self, request: web.Request) -> web.Response:
        return _json(_found(await self._view(lambda views: views.run_status(request.query)), "job"))

    async def _api_status(self, request: web.Request) -> web.Response:
        return _json(await self._view(Views.status))

    async def _api_waits(self, request: web.Request) -> web.Response:
        async with self._reporting:
            return await self._view(lambda views: _json(waits_document(views.reader)))

    async def _summed(
        self, request: web.Request, make: Callable[[JobReader, dict[str, str], ReportSettings], T]
    ) -> T:
        parameters = _parameters(request)
        async with self._reporting:
            return await self._view(lambda views: make(views.reader, parameters, self._report))

    async def _usage_page(self, request: web.Request) -> web.Response:
        try:
            return html_response(await self._summed(request, usage.usage_page))
        except QueryError as error:
            return html_response(usage.refused_page(_parameters(request), str(error)), 400)

    async def _attempts(self, request: web.Request) -> Attempts:
        return await self._summed(request, lambda reader, asked, _: list_attempts(reader, asked))

    async def _attempts_page(self, request: web.Request) -> web.Response:
        return html_response(
            usage.attempts_page(await self._attempts(request), _parameters(request))
        )

    async def _api_attempts(self, request: web.Request) -> web.Response:
        return _json(await self._attempts(request))

    async def _api_report(self, request: web.Request) -> web.Response:
        report = await self._summed(request, usage.report)
        if not request.path.endswith(".csv"):
            return _json(report)
        headers = {"Content-Disposition": f'attachment; filename="{usage.csv_name(report)}"'}
        text = await asyncio.to_thread(self._to_csv, report)
        return web.Response(text=text, content_type="text/csv", headers=headers)

    async def _static_file(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in self._static:
            raise web.HTTPNotFound
        body, kind = self._static[name]
        return web.Response(body=body, content_type=kind)


async def _api_schema(request: web.Request) -> web.Response:
    return _json(schema.json_schema())


async def _runbook(request: web.Request) -> web.Response:
    from exporters.web.pages.runbook import runbook_page

    return html_response(await asyncio.to_thread(runbook_page, standalone=False))


def _parameters(request: web.Request) -> dict[str, str]:
    """Join the values of a parameter that is given twice, so that neither is ignored."""
    return {name: ",".join(request.query.getall(name)) for name in request.query}


def _found(document: T | None, noun: str) -> T:
    if document is None:
        raise web.HTTPNotFound(
            text=f"No such {noun}. It may have been pruned, or not have been seen yet."
        )
    return document


def _json(document: object) -> web.Response:
    return web.Response(body=schema.encode(document), content_type="application/json")

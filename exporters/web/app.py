"""The routes."""

import asyncio
import time
import zlib
from collections.abc import Iterable

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder, gzip_accepted

from agent.runner.health import Health
from agent.runner.writer import Writer
from exporters.prometheus.scrape import Scraper


def make_app(writer: Writer, health: Health, scraper: Scraper) -> web.Application:
    process_metrics = CollectorRegistry()
    ProcessCollector(registry=process_metrics)

    def require_state() -> None:
        # An empty scrape would look like every counter resetting.
        if not writer.ready:
            raise web.HTTPServiceUnavailable(text="loading the state\n")

    async def metrics(request: web.Request) -> web.Response:
        require_state()
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        compress = gzip_accepted(request.headers.get("Accept-Encoding", ""))

        def body() -> bytes:
            openmetrics = "openmetrics" in content_type
            parts = scraper.scrape(writer.snapshot, health, time.time(), openmetrics=openmetrics)
            parts.append(encode(process_metrics))  # this ends with OpenMetrics' closing line
            return _gzip(parts) if compress else b"".join(parts)

        headers = {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}
        if compress:
            headers["Content-Encoding"] = "gzip"
        return web.Response(body=await asyncio.to_thread(body), headers=headers)

    async def healthy(request: web.Request) -> web.Response:
        # A failing source is no reason to restart the agent, so the status stays 200.
        lines = [f"{name} is failing\n" for name in health.faults()]
        return web.Response(text="".join(["healthy\n", *lines]))

    async def ready(request: web.Request) -> web.Response:
        require_state()
        return web.Response(text="ready\n")

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/-/healthy", healthy), web.get("/-/ready", ready)]
    )
    return app


def _gzip(parts: Iterable[bytes]) -> bytes:
    compressor = zlib.compressobj(level=1, wbits=31)
    return b"".join([*map(compressor.compress, parts), compressor.flush()])

"""Answers for requests that are wrong or lead nowhere, so that a reader always has a way home."""

from collections.abc import Callable, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from exporters.views.query import QueryError
from exporters.web.pages.render import problem_page

_NOT_PAGES = ("/metrics", "/-/", "/static/")
_NOTHING = "There is nothing at this address."
_CANNOT_START = "traintrace cannot start, and keeps trying: "
_STARTING = "traintrace is loading its state. This page will open when it is ready."


def guide(prefix: str, faults: Callable[[], Mapping[str, str]]) -> Middleware:
    """`faults` gives the daemon's own, which may be what keeps it from starting."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        path = request.rel_url.raw_path
        if prefix and request.path == prefix:
            return _redirect(request, f"./{path.rpartition('/')[2]}/")
        if prefix and request.path.startswith(f"{prefix}/"):
            path = "/" + path.split("/", prefix.count("/") + 1)[-1]
        if path.endswith("/") and (name := path[:-1].rpartition("/")[2]):
            return _redirect(request, f"../{name}")
        try:
            return await handler(request)
        except QueryError as error:
            return _explained(path, 400, "Bad filter", str(error))
        except (web.HTTPNotFound, web.HTTPServiceUnavailable) as refusal:
            if path.startswith(_NOT_PAGES):
                raise
            said = (refusal.text or "").strip()
            if refusal.status == 404:
                is_route = request.match_info.http_exception is None
                return _explained(path, 404, "Not found", said if is_route else _NOTHING)
            if fault := faults().get("state"):
                return _explained(path, 503, "Cannot start", _CANNOT_START + fault)
            return _explained(
                path, 503, "Starting", said if path.startswith("/api/") else _STARTING
            )

    return middleware


def _redirect(request: web.Request, relative_path: str) -> web.Response:
    """The address is relative, because a proxy may have stripped a prefix."""
    query = request.rel_url.raw_query_string
    return web.Response(status=308, headers={"Location": relative_path + f"?{query}" * bool(query)})


def _explained(path: str, status: int, title: str, explanation: str) -> web.Response:
    if path.startswith("/api/"):
        return web.json_response({"error": explanation}, status=status)
    page = problem_page("../" * (path.count("/") - 1) or "./", title, explanation)
    return html_response(page, status)


def html_response(page: str, status: int = 200) -> web.Response:
    body = page.encode(errors="replace")
    return web.Response(body=body, status=status, content_type="text/html", charset="utf-8")

import pytest
from aiohttp import web
from yarl import URL

from agent.readers.http import TransportError, fetch, new_session


@pytest.fixture
async def proxy(aiohttp_raw_server, monkeypatch):
    """A proxy on loopback that answers by itself, so the name in a request is never looked up."""

    async def answer(request):
        return web.Response(status=502 if request.method == "CONNECT" else 200, text=request.host)

    server = await aiohttp_raw_server(answer)
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", f"http://127.0.0.1:{server.port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return server


async def get(url):
    async with new_session() as session:
        return await fetch(session, "GET", URL(url), headers={}, seconds=30)


async def test_requests_go_through_the_environments_proxy(proxy):
    assert (await get("http://account.invalid/jobs")).body == b"account.invalid"
    with pytest.raises(TransportError, match="ClientHttpProxyError"):
        await get("https://account.invalid/jobs")


async def test_loopback_is_never_proxied(proxy, aiohttp_raw_server):
    async def answer(request):
        return web.Response(text="direct")

    server = await aiohttp_raw_server(answer)

    assert (await get(server.make_url("/"))).body == b"direct"

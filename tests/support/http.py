"""A blocking GET that uses no proxy and leaves the body as it was sent."""

import http.client
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.support.waiting import PATIENCE_SECONDS


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def get(base_url: str, path: str, headers: Mapping[str, str] | None = None) -> Response:
    address = urlsplit(base_url).netloc
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("GET", path, headers=dict(headers or {}))
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())


def is_ready(base_url: str) -> bool:
    try:
        return get(base_url, "/-/ready").status == 200
    except ConnectionError:
        return False

"""A real Alertmanager on loopback with the example configuration, and a webhook behind it."""

import json
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from tests.support import REPOSITORY, http, processes
from tests.support.prometheus import free_address
from tests.support.waiting import wait_for

EXAMPLE = REPOSITORY / "dashboards" / "alertmanager.example.yml"


class Alertmanager:
    def __init__(self, url: str, notices: list[dict[str, Any]]) -> None:
        self.url = url
        self.notices = notices

    def delivered(self, receiver: str, status: str) -> list[dict[str, Any]]:
        """The alerts that have reached that receiver's webhook."""
        notices = [notice for notice in self.notices if notice["receiver"] == receiver]
        return [a for notice in notices for a in notice["alerts"] if a["status"] == status]

    def post(self, *alerts: dict[str, str]) -> None:
        amtool = processes.require_program("amtool", package="prometheus-alertmanager")
        for labels in alerts:
            pairs = [f"{name}={value}" for name, value in labels.items()]
            processes.run_to_success(
                amtool, "alert", "add", f"--alertmanager.url={self.url}", *pairs
            )

    def inhibited(self) -> list[dict[str, str]]:
        alerts = json.loads(http.get(self.url, "/api/v2/alerts").body)
        return [alert["labels"] for alert in alerts if alert["status"]["inhibitedBy"]]


@contextmanager
def running_alertmanager(directory: Path) -> Iterator[Alertmanager]:
    name = "prometheus-alertmanager"
    program = processes.require_program(name, package=name)
    directory.mkdir()
    config, log = directory / "alertmanager.yml", directory / "alertmanager.log"
    notices: list[dict[str, Any]] = []
    with _webhook(notices) as webhook_url:
        settings = yaml.safe_load(EXAMPLE.read_text())
        settings["route"] |= {"group_wait": "0s", "group_interval": "1s"}
        for receiver in settings["receivers"]:
            for hook in receiver["webhook_configs"]:
                hook["url"] = webhook_url + urlsplit(hook["url"]).path
        config.write_text(yaml.safe_dump(settings))
        address = free_address()
        argv = [
            program,
            f"--config.file={config}",
            f"--storage.path={directory / 'data'}",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
        ]
        with log.open("wb") as output:
            process = subprocess.Popen(
                argv, stdout=output, stderr=output, env=processes.isolated_environment()
            )
        try:
            url = f"http://{address}"
            wait_for(lambda: http.is_ready(url), "Alertmanager to be ready", explain=log.read_text)
            yield Alertmanager(url, notices)
        finally:
            processes.stop(process)


@contextmanager
def _webhook(notices: list[dict[str, Any]]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            notices.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()

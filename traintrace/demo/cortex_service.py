"""A simulated Cortex Training service on loopback, with the REST API's read routes."""

import asyncio
import json
import ssl
import threading
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from aiohttp import web

from traintrace.demo.cortex import ExecutionLog

DATABASE = "TRAIN_DB"
PREFIX = f"/api/v2/databases/{DATABASE}/schemas/PUBLIC/cortex-training"
PAGE_ENTRIES = 2000
PAGE_BYTES = 256 * 1024

_HOLDING = ("PLACING", "INITIALIZING", "RUNNING")
_ENDED = ("FAILED", "CANCELLED", "TERMINATED")

Json = dict[str, Any]


class Request(NamedTuple):
    method: str
    target: str  # the path and query, as they were sent
    authorization: str | None
    token_type: str | None
    body: Any


class Answer(NamedTuple):
    status: int
    body: Json | bytes
    headers: dict[str, str] = {}


@dataclass
class SimulatedSubJob:
    job_id: str
    type: str
    gpus: int
    model: str
    status: str = "PENDING"
    reason: str | None = None
    console: list[str] = field(default_factory=list)

    @property
    def sub_job_id(self) -> str:
        return f"{self.job_id}:{self.type}:0"

    def print(self, line: str) -> None:
        self.console.append(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}000Z {line}")

    def execution_log(self, downloads: Path) -> ExecutionLog:
        """Give a log whose operations show on the console at once, even if only staged."""
        return ExecutionLog(downloads, job_id=self.job_id, job_type=self.type, console=self.print)

    def row(self) -> Json:
        config = "training_config" if self.type == "training" else "inference_config"
        return _without_empty(
            sub_job_id=self.sub_job_id,
            status=self.status,
            reason=self.reason,
            job_type=self.type.upper(),
            model_name=self.model,
        ) | {config: {"n_gpus": float(self.gpus)}}


@dataclass
class SimulatedJob:
    job_id: str
    sub_jobs: dict[str, SimulatedSubJob]  # by type
    hardware: str
    user: str
    run_name: str
    created_at: float
    changed_at: float
    status: str = "PENDING"
    reason: str | None = None
    checkpoints: list[Json] = field(default_factory=list)

    @property
    def gpus(self) -> int:
        return sum(sub_job.gpus for sub_job in self.sub_jobs.values())

    def move(self, status: str, reason: str | None = None, *, at: float | None = None) -> None:
        """Put the job and all of its sub-jobs in a status, such as RUNNING."""
        self.changed_at = time.time() if at is None else at
        self.status, self.reason = status, reason
        for sub_job in self.sub_jobs.values():
            sub_job.status, sub_job.reason = status, reason

    def save_checkpoint(self, step: int, loss: float, *, at: float | None = None) -> None:
        self.checkpoints.append(
            {
                "checkpoint_id": f"cp_{uuid.uuid4()}",
                "created_at": _timestamp(time.time() if at is None else at),
                "checkpoint_type": "resumable",
                "global_steps": step,
                "avg_loss": loss,
            }
        )

    def row(self) -> Json:
        return _without_empty(
            job_id=self.job_id,
            status=self.status,
            reason=self.reason,
            created_at=_timestamp(self.created_at),
            updated_at=_timestamp(self.changed_at),
            state_changed_at=_timestamp(self.changed_at),
            hardware=self.hardware,
            submitted_by=self.user,
            sub_jobs=[sub_job.row() for sub_job in self.sub_jobs.values()],
        )


class CortexService:
    """Serves from a thread of its own while entered. With `tls` it demands `token`."""

    def __init__(self, *, tls: ssl.SSLContext | None = None, token: str = "simulated") -> None:
        self.token = token
        self.jobs: dict[str, SimulatedJob] = {}
        self.reservations: dict[str, int | None] = {"H200": 32, "B200": None}  # None: on demand
        self.requests: list[Request] = []
        # Given a request, may answer in the service's place.
        self.intercept: Callable[[Request], Answer | None] = lambda _: None
        self.port = 0
        self._tls = tls

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def write_config(self, path: Path) -> Path:
        """Write the vendor's config file for this service."""
        address = f"127.0.0.1:{self.port}"
        config = {"host": address, "pat": self.token} if self._tls else {"url": f"http://{address}"}
        path.write_text(json.dumps(config | {"database": DATABASE}))
        return path

    def submit(
        self,
        *,
        training_gpus: int = 8,
        sampling_gpus: int = 0,
        hardware: str = "H200",
        model: str = "Qwen/Qwen3-8B",
        user: str = "ADA",
        run_name: str | None = None,
        at: float | None = None,
    ) -> SimulatedJob:
        job_id, at = str(uuid.uuid4()), time.time() if at is None else at
        sub_jobs = {
            type_: SimulatedSubJob(job_id, type_, gpus, model)
            for type_, gpus in (("training", training_gpus), ("sampling", sampling_gpus))
            if gpus
        }
        name = run_name or f"RUN_{len(self.jobs) + 1}"
        self.jobs[job_id] = SimulatedJob(job_id, sub_jobs, hardware, user, name, at, at)
        return self.jobs[job_id]

    async def _start(self) -> None:
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]] = self._handle
        self._runner = web.ServerRunner(web.Server(handler, access_log=None), shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        self.port = self._runner.addresses[0][1]

    async def _handle(self, incoming: web.BaseRequest) -> web.Response:
        request = Request(
            incoming.method,
            incoming.raw_path,
            incoming.headers.get("Authorization"),
            incoming.headers.get("X-Snowflake-Authorization-Token-Type"),
            json.loads(await incoming.read() or b"null"),
        )
        self.requests.append(request)
        status, body, headers = self.intercept(request) or self._answer(incoming, request)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return web.Response(
            status=status, body=content, headers=headers, content_type="application/json"
        )

    def _answer(self, incoming: web.BaseRequest, request: Request) -> Answer:
        if self._tls and request.authorization != f"Bearer {self.token}":
            return Answer(401, {"message": "The token is not valid"})
        if not incoming.path.startswith(PREFIX):
            return _error(400, "517602", "The schema is not found or not authorized")
        match request.method, incoming.path.removeprefix(PREFIX).split("/")[1:]:
            case "GET", []:
                return self._list(incoming.query.get("status", "").upper())
            case "GET", ["capacity"]:
                return self._capacity(incoming.query.get("hardware", "H200"))
            case _, [job_id, *rest] if job_id in self.jobs:
                return _about(self.jobs[job_id], request, rest)
        return _error(404, "517601", "The training job is not found")

    def _list(self, status: str) -> Answer:
        wanted = (status, "PLACING") if status == "PENDING" else (status,)
        jobs = [job for job in list(self.jobs.values()) if not status or job.status in wanted]
        return Answer(200, _without_empty(jobs=[job.row() for job in jobs]))

    def _capacity(self, hardware: str) -> Answer:
        if hardware not in self.reservations:
            return _error(409, "517604", f'unsupported hardware "{hardware}"')
        jobs = [job for job in list(self.jobs.values()) if job.hardware == hardware]
        in_use = sum(job.gpus for job in jobs if job.status in _HOLDING)
        reserved = self.reservations[hardware]
        body = _without_empty(
            has_reservation=reserved is not None,
            max_total_gpus=-1 if reserved is None else reserved,
            in_use_gpus=in_use,
            pending_gpus=sum(job.gpus for job in jobs if job.status == "PENDING"),
            available_gpus=max((reserved or 0) - in_use, 0),
        )
        return Answer(200, body)


def _about(job: SimulatedJob, request: Request, route: list[str]) -> Answer:
    match request.method, route:
        case "GET", []:
            return Answer(200, job.row())
        case "GET", ["checkpoints"]:
            return Answer(200, {"checkpoints": list(job.checkpoints)})
        case "GET", ["experiment-run"]:
            experiment = f"{DATABASE}.PUBLIC.EXPERIMENTS"
            return Answer(200, {"experiment_name": experiment, "experiment_run_name": job.run_name})
        case "POST", ["operation"] if request.body["operation_type"] == "tail-logs":
            return _tail(job, request.body["sub_job_id"], request.body.get("payload", {}))
    return _error(400, "517602", "The simulator serves only reads")


def _tail(job: SimulatedJob, sub_job_id: str, payload: Json) -> Answer:
    if job.status in _ENDED:
        return _error(409, 409, f"session {job.job_id} has ended")
    sub_job = next((sub for sub in job.sub_jobs.values() if sub.sub_job_id == sub_job_id), None)
    if sub_job is None:
        return _error(400, "517602", "There is no such sub-job")
    limit = min(payload.get("max_lines", PAGE_ENTRIES), PAGE_ENTRIES)
    if "cursor" in payload:
        start = int(payload["cursor"].removeprefix("c-"))
    else:
        start = max(len(sub_job.console) - limit, 0) if "max_lines" in payload else 0
    entries, size = [], 0
    for line in sub_job.console[start : start + limit]:
        if (size := size + len(line)) > PAGE_BYTES:
            break  # so a line longer than a page holds the cursor
        entries.append({"_raw": line})
    cursor = f"c-{start + len(entries)}"
    return Answer(200, {"entries": entries, "next_cursor": cursor, "eof": False})


def _error(status: int, code: str | int, message: str) -> Answer:
    return Answer(status, {"code": code, "message": message})


def _without_empty(**fields: object) -> Json:
    """The service leaves out zero, false and empty values."""
    return {key: value for key, value in fields.items() if value}


def _timestamp(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"

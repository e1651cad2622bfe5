"""A simulated Cerebras cluster: what csctl says about its jobs, and the files its clients write.

Nothing happens by itself. Each call takes an optional `at`, in epoch seconds, that defaults to
now. Like the real platform, the cluster reports times in whole seconds.
"""

import json
import random
import string
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from traintrace.demo import csctl
from traintrace.demo.cerebras_hardware import NAMESPACE, Hardware

Kind = Literal["compile", "execute"]
Outcome = Literal["succeeded", "failed", "cancelled"]
Outage = Literal["error", "empty_output", "hang", "no_json"]


@dataclass(frozen=True, eq=False)
class Run:
    """One user's training: a workflow on the cluster and, optionally, a model directory."""

    name: str
    user: str
    workflow_id: str
    labels: Mapping[str, str]
    run_meta: Path | None


@dataclass(eq=False)
class Job:
    id: str
    kind: Kind
    run: Run
    phase: str = "QUEUED"
    systems: list[str] = field(default_factory=list)
    # When each condition (Created, Scheduled, Running, ...) was reached, in order.
    conditions: dict[str, int] = field(default_factory=dict)
    pending_reason: str = ""
    blocked_by: tuple[str, ...] = ()


class CerebrasCluster:
    """`release` decides which flags csctl has; documents always have the newest layout."""

    def __init__(
        self, directory: Path, *, release: tuple[int, int] = (2, 9), admin: bool = False
    ) -> None:
        """Only an `admin` may list sessions."""
        self.runs_directory = directory / "runs"
        self._cluster_directory = directory / "cluster"
        self._release = release
        self._admin = admin
        self._hardware = Hardware()
        self._outage: Outage | None = None
        self._jobs: dict[str, Job] = {}
        self._run_meta: dict[Path, dict[str, list[dict[str, Any]]]] = {}
        self._publishing = True
        self.runs_directory.mkdir(parents=True, exist_ok=True)
        self._cluster_directory.mkdir(exist_ok=True)
        self._publish()

    @property
    def csctl_argv(self) -> list[str]:
        # -I and -S skip site-packages, which is most of the interpreter's start-up time.
        return [sys.executable, "-I", "-S", csctl.__file__, str(self._cluster_directory)]

    def csctl_calls(self) -> list[list[str]]:
        """The arguments of every csctl call so far, oldest first."""
        return [json.loads(line) for line in self._lines_of(csctl.CALLS_FILE)]

    def hung_pids(self) -> list[int]:
        """The process ids of every csctl that hung, each followed by its child's."""
        return [int(pid) for line in self._lines_of(csctl.HUNG_PIDS_FILE) for pid in line.split()]

    def new_run(
        self,
        name: str,
        *,
        user: str = "alice",
        labels: Mapping[str, str] | None = None,
        writes_files: bool = True,
    ) -> Run:
        """Runs with one user and name share a model directory, as reruns do."""
        run_meta = self.runs_directory / user / name / "cerebras_logs" / "run_meta.json"
        return Run(
            name=name,
            user=user,
            workflow_id=_random_id("wflow"),
            labels={"name": name, **(labels or {})},
            run_meta=run_meta if writes_files else None,
        )

    def submit(self, run: Run, kind: Kind, *, at: float | None = None) -> Job:
        now = _whole_seconds(at)
        job = Job(_random_id("wsjob"), kind, run, conditions={"Created": now, "Queueing": now})
        self._jobs[job.id] = job
        self._publish()
        self._write_run_meta(
            job,
            namespace=NAMESPACE,
            id=job.id,
            workflow_id=run.workflow_id,
            log_path=f"/n1/wsjob/workdir/{NAMESPACE}/{job.id}",
            start_time=_timestamp(now),
        )
        return job

    def schedule(self, job: Job, *, at: float | None = None, system: str = "cs-sim-01") -> None:
        now = _whole_seconds(at)
        job.phase = "INITIALIZING"
        job.conditions |= {"Scheduled": now, "Initializing": now}
        job.systems = [system] if job.kind == "execute" else []
        self._publish()
        self._write_run_meta(job, scheduled_time=_timestamp(now))

    def start(self, job: Job, *, at: float | None = None) -> None:
        """Make the job run, scheduling it at the same moment if it is still queued."""
        now = _whole_seconds(at)
        if "Scheduled" not in job.conditions:
            self.schedule(job, at=now)
        job.phase = "RUNNING"
        job.conditions["Running"] = now
        self._publish()
        self._write_run_meta(
            job,
            software_versions={"appliance-client": "2.10.0"},
            systems=job.systems,
            system_versions={system: {} for system in job.systems},
            coordinator_ip_port="192.0.2.10:9000",
        )

    def finish(self, job: Job, outcome: Outcome = "succeeded", *, at: float | None = None) -> None:
        now = _whole_seconds(at)
        job.phase = outcome.upper()
        job.conditions[outcome.capitalize()] = now
        self._publish()
        if job.kind == "compile" and outcome == "succeeded":
            location = f"/n1/wsjob/compile_dir/{job.run.user}/cs_{random.getrandbits(63)}"
            self._write_run_meta(
                job, cache_compile={"location": location, "available_time": _timestamp(now)}
            )
        # The client never closes the record of a job that did not get as far as running.
        if "Running" in job.conditions:
            self._write_run_meta(
                job,
                end_time=_timestamp(now),
                execution_time_s=float(now - job.conditions["Scheduled"]),
            )

    def forget(self, job: Job) -> None:
        """Drop the job from the cluster's memory. Its run_meta.json record stays as it is."""
        del self._jobs[job.id]
        self._publish()

    def set_pending_reason(self, job: Job, reason: str, *, blocked_by: Sequence[Job] = ()) -> None:
        """csctl gives this for as long as the job is queued."""
        job.pending_reason, job.blocked_by = reason, tuple(other.id for other in blocked_by)
        self._publish()

    def set_node_health(self, name: str, state: str, note: str = "") -> None:
        """`name` is a system or a node, and the `state` of a healthy one is "ok"."""
        self._hardware.health[name] = (state, note)
        self._publish()

    def set_cache_usage(self, worker: str, percent: float) -> None:
        self._hardware.cache_percent[worker] = percent
        self._publish()

    def begin_outage(self, outage: Outage) -> None:
        self._outage = outage
        self._publish()

    def end_outage(self) -> None:
        self._outage = None
        self._publish()

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Show csctl many changes as one, which also keeps building a large cluster linear."""
        was_publishing, self._publishing = self._publishing, False
        try:
            yield
        finally:
            self._publishing = was_publishing
            self._publish()

    def _publish(self) -> None:
        if not self._publishing:
            return
        holders: dict[str, list[str]] = {}
        for job in self._jobs.values():
            for system in () if job.phase in csctl.FINAL_PHASES else job.systems:
                holders.setdefault(system, []).append(job.id)
        state = {
            **self._hardware.documents(holders),
            "admin": self._admin,
            "release": self._release,
            "outage": self._outage,
            "jobs": [_job_document(job) for job in self._jobs.values()],
        }
        # A server never gives half an answer, so this file, unlike run_meta.json, is swapped in.
        draft = self._cluster_directory / "state.draft"
        draft.write_text(json.dumps(state), encoding="utf-8")
        draft.replace(self._cluster_directory / csctl.STATE_FILE)

    def _write_run_meta(self, job: Job, **fields: Any) -> None:
        path = job.run.run_meta
        if path is None:
            return
        sections = self._run_meta.setdefault(path, {})
        records = sections.setdefault(f"{job.kind}_jobs", [])
        record = next((record for record in records if record["id"] == job.id), None)
        if record is None:
            records.append(fields)
        else:
            record.update(fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Truncated and rewritten in place, so a reader can catch it empty or cut off.
        path.write_text(json.dumps(sections, indent=4), encoding="utf-8")

    def _lines_of(self, name: str) -> list[str]:
        try:
            text = (self._cluster_directory / name).read_text(encoding="utf-8")
        except FileNotFoundError:
            return []
        return text.split("\n")[:-1]


def _job_document(job: Job) -> dict[str, Any]:
    times = {condition: _timestamp(at) for condition, at in job.conditions.items()}
    completion_time = times[job.phase.capitalize()] if job.phase in csctl.FINAL_PHASES else None
    error_replica = {
        "container": "ws",
        "exitCode": 137,
        "exitTime": completion_time,
        "log": "",
        "message": "simulated failure",
        "name": f"{job.id}-worker-0",
        "node": "sim-worker-01",
    }
    queued = job.phase == "QUEUED"
    blockers = job.blocked_by if queued else ()
    pending_status = {
        "allPendingDetails": [],
        "blockingJobs": {
            f"{NAMESPACE}/{job_id}": {"allocatedResources": [], "granted": True}
            for job_id in blockers
        },
        "pendingDetails": "",
        "pendingReason": job.pending_reason if queued else "",
    }
    return {
        "meta": {
            "createTime": times["Created"],
            "labels": dict(job.run.labels),
            "name": job.id,
            "namespace": NAMESPACE,
            "properties": {},
            "type": "job",
            "workflow": job.run.workflow_id,
        },
        "spec": {
            "clientWorkdir": "",
            "priority": "P2 (299)",
            "type": job.kind,
            "user": {"gid": "2000", "groups": [], "uid": "2000", "username": job.run.user},
            "volumeMounts": [],
        },
        "status": {
            "completionTime": completion_time,
            "conditions": [
                {"lastTransitionTime": at, "message": "", "type": condition}
                for condition, at in times.items()
            ],
            "errorReplicas": [error_replica] if job.phase == "FAILED" else [],
            "executionTime": times.get("Running"),
            "lock": {"jobPendingStatus": pending_status},
            "phase": job.phase,
            "systems": job.systems,
        },
    }


def _random_id(prefix: str) -> str:
    return f"{prefix}-{''.join(random.choices(string.ascii_lowercase + string.digits, k=22))}"


def _whole_seconds(at: float | None) -> int:
    return int(time.time() if at is None else at)


def _timestamp(at: int) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

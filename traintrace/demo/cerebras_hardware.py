"""The systems, nodes, caches, volumes and sessions of the simulated Cerebras cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

NAMESPACE = "job-operator"

_SYSTEMS = ("cs-sim-01", "cs-sim-02", "cs-sim-03")
# Each node's role, and its CPU and memory use in percent.
_NODES = {
    "sim-mgmt-01": ("management", 4.5, 11.0),
    "sim-memory-01": ("memory", 22.0, 61.5),
    "sim-worker-01": ("worker", 48.25, 30.0),
    "sim-worker-02": ("worker", 3.0, 8.5),
}
_DATA_VOLUME = {
    "meta": {"name": "training-data"},
    "nfs": {
        "containerPath": "/data",
        "readonly": True,
        "server": "192.0.2.20",
        "serverPath": "/export/data",
    },
}


@dataclass
class Hardware:
    health: dict[str, tuple[str, str]] = field(default_factory=dict)  # state and note, by name
    cache_percent: dict[str, float] = field(
        default_factory=lambda: {"sim-worker-01": 41.25, "sim-worker-02": 7.5}
    )

    def documents(self, holders: Mapping[str, Sequence[str]]) -> dict[str, list[dict[str, Any]]]:
        """Give csctl's objects by resource. `holders` has the active jobs of each system."""
        systems = sorted({*_SYSTEMS, *holders})
        return {
            "cluster": [
                *(self._node(name, "system", 0, 0, holders.get(name, ())) for name in systems),
                *(self._node(name, *figures, ()) for name, figures in _NODES.items()),
            ],
            "worker-cache": [
                {"meta": {"name": name}, "status": {"diskUsagePercent": f"{percent:.2f}%"}}
                for name, percent in self.cache_percent.items()
            ],
            "volume": [_DATA_VOLUME],
            "session": [
                _session(NAMESPACE, systems, ["sim-group-01"], redundant=False),
                _session("spares", [], [], redundant=True),
            ],
        }

    def _node(
        self, name: str, role: str, cpu: float, memory: float, job_ids: Sequence[str]
    ) -> dict[str, Any]:
        state, note = self.health.get(name, ("ok", ""))
        return {
            "cpuLoadPercentage": cpu,
            "jobIds": [f"{NAMESPACE}/{job_id}" for job_id in job_ids],
            "memoryUsePercentage": memory,
            "meta": {"name": name},
            "notes": note,
            "role": role,
            "session": NAMESPACE if role == "system" else "",
            "state": state,
            "wseInUse": bool(job_ids),
        }


def _session(name: str, systems: list[str], groups: list[str], redundant: bool) -> dict[str, Any]:
    return {
        "name": name,
        "properties": {"redundant": "true"} if redundant else {},
        "state": {"resources": {"nodegroups": groups, "systems": systems}},
    }

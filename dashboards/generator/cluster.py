"""Cluster: the hardware, on platforms that show it."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.generator import job_columns as jobs
from dashboards.generator.frame import Line, frame
from dashboards.generator.panels import figure, shares, timeline
from dashboards.generator.promql import of_sources, once, relabel, total
from dashboards.generator.style import YES_OR_NO, words
from dashboards.generator.tables import SOURCE, Column, share, table

NODE = "source, node_name, role"
SYSTEM = "source, system"
NODE_LEGEND = "{{source}} / {{node_name}}"
HEALTH = words({"0": ("unhealthy", "red"), "1": ("healthy", "green")})
SYSTEMS, OTHER_NODES = 'role="system"', 'role!="system"'
IN_USE = of_sources("training_system_in_use")
CACHE = once(of_sources("training_worker_cache_usage_ratio"), "source, node_name")


def dashboard() -> Dashboard:
    return frame(
        "traintrace-cluster",
        "Systems, nodes, worker caches and volumes, for the sources that report them.",
        "6h",
        {
            "": [_headlines()],
            "Systems": [_systems(), _system_history()],
            "Nodes": [_nodes(), _node_trends()],
            "Volumes and sessions": [_volumes(), _sessions()],
        },
    )


def _healthy(role: str) -> str:
    # Of two agents, believe the one that sees a fault.
    return f"min by ({NODE}) ({of_sources('training_node_healthy', role)})"


def _headlines() -> Line:
    return [
        figure("Systems in use", "Systems that a job holds.", "short", total(IN_USE, "system")),
        figure(
            "Unhealthy systems",
            "Systems that the cluster does not report as healthy.",
            "short",
            f"sum(1 - {_healthy(SYSTEMS)})",
            red=1,
        ),
        figure(
            "Unhealthy nodes",
            "Other nodes that the cluster does not report as healthy.",
            "short",
            f"sum(1 - {_healthy(OTHER_NODES)})",
            red=1,
        ),
        figure(
            "Fullest worker cache",
            "The share in use of the fullest cache disk.",
            "percentunit",
            f"max({CACHE})",
            orange=0.8,
            red=0.9,
        ),
    ]


def _systems() -> Line:
    holders = of_sources("training_system_job_info")
    health = once(relabel(_healthy(SYSTEMS), "node_name", "system"), SYSTEM)
    return [
        table(
            "Systems",
            "The health of each system, and whether a job holds it.",
            [],
            [
                SOURCE,
                Column("System", "system"),
                Column("Health", expression=health, meanings=HEALTH),
                Column("In use", expression=once(IN_USE, SYSTEM), meanings=YES_OR_NO),
            ],
        ),
        table(
            "Jobs on systems",
            "The job that holds each busy system. Click an id to open that job.",
            [once(holders, f"{SYSTEM}, job_id")],
            [SOURCE, Column("System", "system"), *jobs.linked_job(of_sources, holders)],
        ),
    ]


def _system_history() -> Line:
    return [
        timeline(
            "System health",
            "When each system was healthy.",
            HEALTH,
            {NODE_LEGEND: _healthy(SYSTEMS)},
        ),
        timeline(
            "System use",
            "When a job held each system.",
            words({"0": ("idle", "#8e8e8e"), "1": ("in use", "blue")}),
            {"{{source}} / {{system}}": once(IN_USE, SYSTEM)},
        ),
    ]


def _node_use(resource: str) -> str:
    return once(of_sources(f"training_node_{resource}_usage_ratio", OTHER_NODES), NODE)


def _nodes() -> Line:
    return [
        table(
            "Nodes",
            "Every node but the systems. Only workers have a cache.",
            [],
            [
                SOURCE,
                Column("Node", "node_name"),
                Column("Role", "role"),
                Column("Health", expression=_healthy(OTHER_NODES), meanings=HEALTH),
                share("CPU", _node_use("cpu")),
                share("Memory", _node_use("memory")),
                share("Cache", CACHE),
            ],
        )
    ]


def _node_trends() -> Line:
    return [
        shares(
            "Busiest CPU by role",
            "The highest CPU use among the nodes of each role.",
            {"{{source}} / {{role}}": once(_node_use("cpu"), "source, role")},
        ),
        shares(
            "Fullest memory by role",
            "The highest memory use among the nodes of each role.",
            {"{{source}} / {{role}}": once(_node_use("memory"), "source, role")},
        ),
        shares("Worker cache", "The share in use of each cache disk.", {NODE_LEGEND: CACHE}),
    ]


def _volumes() -> Line:
    titles = {
        "source": "Source",
        "volume": "Volume",
        "type": "Type",
        "container_path": "Mounted at",
        "server": "Server",
        "server_path": "Path on server",
        "read_only": "Read-only",
    }
    return [
        table(
            "Volumes",
            "The volumes that jobs can mount.",
            [once(of_sources("training_volume_info"), ", ".join(titles))],
            [Column(title, label) for label, title in titles.items()],
        ).height(6)
    ]


def _sessions() -> Line:
    def size(name: str) -> str:
        return once(of_sources(f"training_session_{name}"), "source, session")

    return [
        table(
            "Sessions",
            "How the cluster is divided. Only an administrator's csctl may list sessions.",
            [],
            [
                SOURCE,
                Column("Session", "session"),
                Column("Systems", expression=size("systems")),
                Column("Node groups", expression=size("node_groups")),
                Column("Coordinators", expression=size("coordinator_nodes")),
                Column("Redundancy pool", expression=size("redundant"), meanings=YES_OR_NO),
            ],
        ).height(6)
    ]

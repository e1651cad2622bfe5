"""Counts a job's GPUs.

By default Slurm's accounting leaves GPUs out, so a list of resources that shows none means "none"
only on a site that is known to track them. Anywhere else the count is None: not known.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from agent.sources.slurm import fields
from agent.sources.slurm.fields import Gpus

Row = Mapping[str, str]
_REQUEST = itemgetter("tres-per-job", "tres-per-node", "numnodes", "tres-per-task", "numtasks")


class NodeSize(NamedTuple):
    cpus: int
    gpus: dict[str, int]  # by type


class Site(NamedTuple):
    tracks_gpus: bool = False
    nodes: Mapping[str, NodeSize] = {}


UNKNOWN_SITE = Site()


def are_tracked(configuration: Mapping[str, str]) -> bool:
    return "gres/gpu" in configuration.get("AccountingStorageTRES", "").split(",")


def node_sizes(rows: Iterable[Row]) -> dict[str, NodeSize]:
    """Give each node's CPUs and GPUs, from the rows of `sinfo`."""
    return {
        row["nodelist"]: NodeSize(
            fields.count(row["cpusstate"].rpartition("/")[2]) or 0, fields.gpus_by_type(row["gres"])
        )
        for row in rows
    }


def of_listed_job(row: Row, site: Site) -> Gpus | None:
    """Give the GPUs of a row of `squeue`, from its accounting, its whole nodes, or its request."""
    counted, asked = fields.gpus_in_tres(row["tres-alloc"]), requested(row)
    if counted.number:
        return counted if counted.type else Gpus(counted.number, asked.type)
    may_hold_whole_nodes = not site.tracks_gpus and row["oversubscribe"] == "NO"
    is_placed = fields.word(row["nodelist"])
    # These rows would lower a known count. A job that is completing lists ever fewer nodes, and a
    # requeued one shows only its request again.
    is_requeued = not is_placed and fields.count(row["restartcnt"])
    if (row["state"] == "COMPLETING" and not site.tracks_gpus) or (
        may_hold_whole_nodes and is_requeued
    ):
        return None
    if may_hold_whole_nodes and is_placed:
        names = fields.node_names(row["nodelist"], limit=len(site.nodes) + 1)
        if not site.nodes.keys() >= set(names):
            return None
        nodes = [site.nodes[name] for name in names]
        # `--exclusive` takes every GPU of its nodes, whatever was asked for, and every CPU too.
        if fields.cpus_in_tres(row["tres-alloc"]) >= sum(node.cpus for node in nodes):
            types = {type_: n for node in nodes for type_, n in node.gpus.items()}
            return Gpus(sum(sum(node.gpus.values()) for node in nodes), fields.one_type(types))
    # Some requests, such as `--ntasks-per-gpu` alone, show in no field.
    return asked if asked.number or site.tracks_gpus else None


def requested(row: Row) -> Gpus:
    return _largest_request(*_REQUEST(row))


@lru_cache(maxsize=1024)
def _largest_request(per_job: str, per_node: str, nodes: str, per_task: str, tasks: str) -> Gpus:
    requests = (
        fields.gpus_in_gres(per_job),
        fields.gpus_in_gres(per_node, fields.count(nodes) or 1),
        fields.gpus_in_gres(per_task, fields.count(tasks) or 1),
    )
    return max(requests, key=lambda gpus: gpus.number)

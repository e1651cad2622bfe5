"""Reads dedicated pools, their queues, and quotas."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agent.model import values
from agent.model.inventory import Pool
from agent.model.observations import Rejection
from agent.model.states import RejectReason
from agent.sources.modelarts.mappings import accelerator_family, dig, public_pool, rows_of

_NOT_A_COUNT = re.compile(r"second|minute|hour|day|duration|time|mem|core|[gm]i?b\b", re.IGNORECASE)
_NOT_A_DEVICE = re.compile(r"^(?:cpu|pods)$|storage|hugepages|volume|rdma", re.IGNORECASE)
_TABLE_PARTS = ("capacity", "allocated", "available")


@dataclass(frozen=True, slots=True)
class Quota:
    resource: str
    limit: float  # infinite for no limit
    used: float | None
    unit: str


def read_quotas(reply: object) -> list[Quota]:
    """Read a workspace's quotas, the project's, or those of training jobs."""
    listed = dig(reply, "quotas")
    quotas = []
    for row in values.sequence(dig(listed, "resources") or listed):
        resource = values.text(dig(row, "resource") or dig(row, "type"))
        limit = values.number(dig(row, "quota"))
        used = values.number(values.mapping(row).get("used", dig(row, "used_quota")))
        if resource and limit is not None:
            unit = values.text(dig(row, "unit_en")) or ""
            quotas.append(Quota(resource, math.inf if limit < 0 else limit, used, unit))
    return quotas


def quota_pools(workspace: str, quotas: Sequence[Quota]) -> list[Pool]:
    """Give a pool for the tightest quota on each accelerator family. A quota is not a supply."""
    pools = {}
    for quota in sorted(quotas, key=lambda quota: (quota.used or 0.0) - quota.limit):
        family = accelerator_family(quota.resource)
        counts = not _NOT_A_COUNT.search(f"{quota.resource} {quota.unit}")
        if family and counts and "train" in quota.resource.lower():
            pools[family] = Pool(public_pool(workspace), family, quota.limit, quota.used)
    return list(pools.values())


def read_broken_shares(reply: object) -> dict[str, float]:
    """Give each pool's share of nodes that are out of order."""
    shares = {}
    for row in rows_of(reply, "items"):
        wanted = _count_nodes(dig(row, "spec", "resources"))
        broken = _count_nodes(dig(row, "status", "resources", "abnormal"))
        if name := values.text(dig(row, "metadata", "name")):
            shares[name] = min(broken / wanted, 1.0) if wanted else 0.0
    return shares


def _count_nodes(groups: object) -> int:
    # A list in the API reference, and one object in the SDK.
    rows = groups if isinstance(groups, list) else [groups]
    return sum(values.integer(dig(row, "count")) or 0 for row in rows)


def read_pools(
    reply: object, broken_shares: Mapping[str, float]
) -> tuple[list[Pool], list[Rejection]]:
    """Give the dedicated pools, and their faults. Unknown accelerators keep their own names."""
    pools, faults = [], []
    for row in rows_of(reply, "items"):
        name = values.text(dig(row, "metadata", "name"))
        if name is None:
            faults.append("a pool has no metadata.name")
            continue
        tables = [dig(row, "table", part, "value") for part in _TABLE_PARTS]
        capacity, allocated, available = map(_devices, tables)
        known = [kind for kind in capacity if accelerator_family(kind)]
        if not values.mapping(tables[0]):
            faults.append(f"pool {name} states no capacity")
        for kind in known or capacity:
            limit, in_use, free = capacity[kind], allocated.get(kind), available.get(kind)
            if not known:
                faults.append(f"pool {name} has {kind!r}, which is not a known GPU or NPU")
            if limit is None:
                faults.append(f"the capacity of pool {name} in {kind!r} is not a number")
            elif in_use is not None:
                # Capacity may include broken nodes. Err low: too many free would raise an alert.
                working = limit * (1 - broken_shares.get(name, 0.0))
                free = max(min(working - in_use, math.inf if free is None else free), 0.0)
            pools.append(Pool(name, kind, limit, in_use, available=free))
    return pools, [Rejection(RejectReason.INVALID, fault, where="the pools") for fault in faults]


def _devices(amounts: object) -> dict[str, float | None]:
    """Give the count of each family of accelerators, and of each device that has no family."""
    totals: dict[str, float | None] = {}
    for key, amount in values.mapping(amounts).items():
        kind = accelerator_family(key) or values.text(key, 64)
        if kind and not _NOT_A_COUNT.search(key) and not _NOT_A_DEVICE.search(key):
            spelt = values.text(amount) or ""
            count, before = values.number(spelt.removesuffix("m")), totals.get(kind, 0.0)
            if count is None or before is None:
                totals[kind] = None
            else:
                totals[kind] = before + count / (1000 if spelt.endswith("m") else 1)
    return totals


def read_queue(reply: object) -> dict[str, int]:
    """Give how many are ahead of each job. That holds whether positions begin at 0 or at 1."""
    positions = {}
    for row in rows_of(reply, "items"):
        job_id = values.text(dig(row, "jobUUID"))
        position = values.integer(dig(row, "pendingPosition"))
        if job_id and position is not None and position >= 0:
            positions[job_id] = position
    ordered = sorted(positions.values())
    return {job_id: bisect_left(ordered, position) for job_id, position in positions.items()}

"""Keeps the latest snapshot of each part of a platform's inventory, until it goes stale."""

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict

from agent.model.inventory import Inventory


class Stock(Struct, frozen=True):
    """Held in memory only: the first polls after a start bring it back."""

    inventory: Inventory = Inventory()
    stale_at: dict[str, float] = {}  # by part
    pools_seen_at: float | None = None

    @property
    def next_change_at(self) -> float:
        return min(self.stale_at.values(), default=math.inf)

    def updated(self, news: Iterable[Inventory], stale_at: float, now: float) -> "Stock":
        parts, deadlines = asdict(self.inventory), dict(self.stale_at)
        pools_seen_at = self.pools_seen_at
        for inventory in news:
            pools_seen_at = pools_seen_at if inventory.pools is None else now
            stated = {name: part for name, part in asdict(inventory).items() if part is not None}
            parts |= stated
            deadlines |= dict.fromkeys(stated, stale_at)
        fresh = {name: deadline for name, deadline in deadlines.items() if deadline > now}
        return Stock(Inventory(**{name: parts[name] for name in fresh}), fresh, pools_seen_at)

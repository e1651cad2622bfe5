"""What a report is asked for. The command, the API and the page all read it here."""

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import tzinfo

from agent.collect.plugin.settings import Section, Text
from agent.model.dates import PERIODS, DateError, parse_window, zone_named
from agent.store import usage
from exporters.views.query import QueryError
from exporters.views.usage.schema import FIGURES

KEYS = (*(key for key in usage.KEYS if key != "accelerator_type"), "source", *PERIODS)
PARAMETERS = ("since", "until", "by", "tz", "user", "team", "sort", "order")


@dataclass(frozen=True, slots=True)
class Request:
    by: tuple[str, ...]
    since: float | None
    until: float | None
    zone: tzinfo
    only: Mapping[str, str | None]  # the value that a key must have; None asks for no value
    sort: str = ""  # a column, or else the usual order
    descending: bool = True

    @classmethod
    def parse(cls, parameters: Mapping[str, str], now: float) -> "Request":
        for name in parameters:
            require_known("unknown parameter", name, PARAMETERS)
        named = [key.strip().lower() for key in parameters.get("by", "").split(",")]
        keys = list(filter(None, named)) or ["user"]
        by = tuple(key for key in dict.fromkeys(keys) if key != "accelerator_type")  # always there
        for key in by:
            require_known("by: unknown key", key, KEYS)
        only = {key: name for key in ("user", "team") if (name := parameters.get(key, "").strip())}
        sort, labels = parameters.get("sort", ""), (*by, "accelerator_type")
        if sort:
            require_known("sort: unknown column", sort, (*labels, *FIGURES))
        order = parameters.get("order") or ("asc" if sort in labels else "desc")
        require_known("order: unknown order", order, ("asc", "desc"))
        try:
            zone = zone_named(parameters.get("tz", "").strip() or "UTC")
            since, until = parameters.get("since", ""), parameters.get("until", "")
            return cls(
                by, *parse_window(since, until, zone, now), zone, only, sort, order == "desc"
            )
        except DateError as error:
            raise QueryError(str(error)) from error


def require_known(problem: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        raise QueryError(f"{problem} {name!r}; {hint}choose from {', '.join(known)}")


class ReportSettings(Section, frozen=True, kw_only=True):
    prices: dict[str, float] = {}  # of an accelerator-hour, by accelerator type
    currency: Text | None = None  # only a label

    def __post_init__(self) -> None:
        for name, price in self.prices.items():
            if not 0 <= price < math.inf:
                raise ValueError(f"the price of {name!r} must be a number, and not below zero")
        if len({name.casefold() for name in self.prices}) < len(self.prices):
            raise ValueError("`prices` names one type twice; case makes no difference")

    def price_of(self, accelerator_type: str | None) -> float | None:
        wanted = (accelerator_type or "").casefold()
        return next((p for name, p in self.prices.items() if name.casefold() == wanted), None)

"""One alert rule, before a site's labels and runbook address are added."""

from dataclasses import dataclass

PAGE = "critical"
TELL = "warning"


@dataclass(frozen=True, kw_only=True)
class Rule:
    name: str
    severity: str
    expression: str
    summary: str
    description: str
    links: dict[str, str]
    wait: float | None = None

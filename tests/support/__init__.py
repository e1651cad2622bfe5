"""Tools for testing traintrace from the outside, as its users meet it."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
RULES = REPOSITORY / "dashboards" / "rules" / "traintrace.rules.yml"

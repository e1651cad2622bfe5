"""Writes the rule file."""

from importlib.resources import files

from dashboards.rules.settings import AlertSettings


def render_rules(
    alerts: AlertSettings, *, grafana_url: str | None, external_url: str | None
) -> str:
    return files(__package__).joinpath("traintrace.rules.yml").read_text()

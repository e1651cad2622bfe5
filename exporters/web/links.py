"""Links from a job to Grafana."""

from agent.readers.http import parse_url
from agent.seam.settings import Section, SettingsError, Text


class GrafanaSettings(Section, frozen=True, kw_only=True):
    url: Text | None = None
    datasource: Text | None = None  # the UID of the Prometheus data source
    trace_datasource: Text | None = None  # the UID of the Tempo or Jaeger data source

    def __post_init__(self) -> None:
        try:
            if self.url:
                parse_url(self.url, "`url`")
        except SettingsError as error:
            raise ValueError(str(error)) from error

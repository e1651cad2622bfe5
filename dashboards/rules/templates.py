"""The Go templates of annotations. Whatever a user or a site wrote enters them as data."""

import json
import re

from dashboards.rules.promql import JOBS_COLLECTOR, LAST_SUCCESS, Series, duration

# In a lookup, these stand for the alert's own label, safely quoted.
THIS_SOURCE = "source=<source>"
THIS_JOB = f"{THIS_SOURCE}, job_id=<job_id>"

SOURCE = "{{ $labels.source }}"
OWNER = '{{ or $labels.user "an unknown user" }}'
_LINK_MARGIN_SECONDS = 300


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def literal(text: str) -> str:
    return f"{{{{ {quoted(text)} }}}}" if "{" in text else text


def lookup(query: str, each: str, otherwise: str = "", *, order: str = "") -> str:
    """Run a query as the alert is evaluated, and write `each` for every series that it finds."""
    own_label = r"(?<==)<(\w+)>"
    pattern = re.sub(own_label, "%q", " ".join(query.split("\n")).replace("%", "%%"))
    arguments = "".join(f" $labels.{name}" for name in re.findall(own_label, query))
    found = f'query | sortByLabel "{order}"' if order else "query"
    ending = f"{{{{ else }}}}{otherwise}" if otherwise else ""
    return (
        f"{{{{ range printf {quoted(pattern)}{arguments} | {found} }}}}{each}{ending}{{{{ end }}}}"
    )


def listing(query: str, label: str, before: str) -> str:
    """A sentence that lists a label's values, or nothing if there are none."""
    names = lookup(f"group by ({label}) ({query})", f" {{{{ .Labels.{label} }}}}", order=label)
    return lookup(f"group({query})", f" {before}:") + names + lookup(f"group({query})", ".")


class Phrases:
    def __init__(self, series: Series, grafana_url: str | None, external_url: str | None) -> None:
        self._series = series
        self._grafana = literal((grafana_url or "").rstrip("/"))
        self._agent = literal((external_url or "").rstrip("/"))

    @property
    def job(self) -> str:
        named = self._series.last("training_job_info", THIS_JOB, 'job_name!=""')
        name = lookup(f"topk(1, {named})", " ({{ .Labels.job_name }})")
        return f"Job {{{{ $labels.job_id }}}}{name} of {OWNER} on {SOURCE}"

    def time_since(self, metric: str, *matchers: str) -> str:
        """Up to the last poll, since nothing is known of the time after it."""
        polled = self._series.last(LAST_SUCCESS, THIS_SOURCE, JOBS_COLLECTOR)
        start = self._series.last(metric, THIS_JOB, *matchers)
        query = f"floor(max({polled}) - max({start}))"
        return lookup(query, "{{ .Value | humanizeDuration }}", "too long")

    def time_in(self, phase: str) -> str:
        return self.time_since("training_job_phase_start_timestamp_seconds", f'phase="{phase}"')

    def reason(self, metric: str) -> str:
        """The present one, or while no agent answers, the one seen last."""
        now = self._series.now(metric, THIS_JOB)
        seen = f"max_over_time(timestamp({now})[{duration(self._series.settings.look_back)}:1m])"
        return lookup(f"topk(1, {now} or on () {seen})", "{{ .Labels.reason }}", "unknown")

    def dashboard(self, name: str) -> dict[str, str]:
        source = "{{ with $labels.source }}?var-source={{ urlquery . }}{{ end }}"
        return {"dashboard_url": f"{self._grafana}/d/traintrace-{name}{source}"}

    def job_links(self) -> dict[str, str]:
        submitted = self._series.last("training_job_submitted_timestamp_seconds", THIS_JOB)
        start = lookup(
            f"(min({submitted}) - {_LINK_MARGIN_SECONDS}) * 1000",
            '{{ printf "%.0f" .Value }}',
            "now-24h",
        )
        source, job_id = _escaped("source"), _escaped("job_id")
        query = f"var-source={source}&var-job_id={job_id}&from={start}&to=now"
        links = {"dashboard_url": f"{self._grafana}/d/traintrace-job?{query}"}
        if self._agent:
            links["job_url"] = f"{self._agent}/jobs/{source}/{job_id}"
        return links


def _escaped(label: str) -> str:
    # A path does not read "+" as a space.
    return f'{{{{ $labels.{label} | urlquery | reReplaceAll "[+]" "%20" }}}}'

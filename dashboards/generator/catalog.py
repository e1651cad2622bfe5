"""Every dashboard, as the text that is committed."""

import json

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.generator import agent_health, cluster, job, overview, queue, usage
from dashboards.site import json_text


def generated_dashboards() -> dict[str, str]:
    built = [
        page.dashboard().build() for page in (overview, job, queue, cluster, usage, agent_health)
    ]
    return {
        f"{dashboard.uid}.json": json_text(json.loads(JSONEncoder().encode(dashboard)))
        for dashboard in built
    }

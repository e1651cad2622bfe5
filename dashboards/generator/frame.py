"""What every dashboard has: variables, links to the others, and rows of panels."""

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders.dashboard import (
    Dashboard,
    DashboardLink,
    DatasourceVariable,
    QueryVariable,
    Row,
)
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from dashboards.generator.panels import PROMETHEUS
from dashboards.generator.promql import of_agents
from dashboards.site import JOB_UID

GRID_WIDTH = 24
TITLES = {
    "traintrace-overview": "Overview",
    JOB_UID: "Job",
    "traintrace-queue": "Queue and capacity",
    "traintrace-cluster": "Cluster",
    "traintrace-usage": "Usage",
    "traintrace-agent": "Agent health",
}

# Panels side by side. They share the width equally, and take the height of the first.
Line = Sequence[Builder[model.Panel]]


def frame(uid: str, about: str, since: str, sections: Mapping[str, Sequence[Line]]) -> Dashboard:
    """A section with an empty title has no heading."""
    dashboard = (
        Dashboard(f"traintrace / {TITLES[uid]}")
        .uid(uid)
        .description(about)
        .tags(["traintrace"])
        .readonly()
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .time(f"now-{since}", "now")
        .refresh("1m")
        .links([_link_to(other) for other in TITLES if other != uid])
        .variables([*_variables(one_source=uid == JOB_UID)])
    )
    panel_id = 0
    for title, lines in sections.items():
        if title:
            panel_id += 1
            dashboard.with_row(Row(title).id(panel_id))
        for line in lines:
            first = line[0].build().grid_pos
            assert first is not None
            for panel in line:
                panel_id += 1
                built = panel.build()
                built.id_val = panel_id
                built.grid_pos = model.GridPos(h=first.h, w=GRID_WIDTH // len(line))
                dashboard.with_panel(panel)
    return dashboard


def variable(name: str, label: str, query: str) -> QueryVariable:
    return (
        QueryVariable(name)
        .label(label)
        .datasource(PROMETHEUS)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def link(title: str, url: str) -> DashboardLink:
    return DashboardLink(title).type(model.DashboardLinkType.LINK).url(url)


def _variables(*, one_source: bool) -> list[Builder[model.VariableModel]]:
    build = "traintrace_build_info"
    source = variable("source", "Source", f"label_values({of_agents('training_jobs')}, source)")
    return [
        DatasourceVariable("datasource").label("Data source").type("prometheus"),
        _any_of(variable("job", "Scrape job", f"label_values({build}, job)")),
        _any_of(
            variable("instance", "Instance", f'label_values({build}{{job=~"$job"}}, instance)')
        ),
        source if one_source else _any_of(source),
    ]


def _any_of(choice: QueryVariable) -> QueryVariable:
    everything = model.VariableOption(text="All", value="$__all")
    return choice.multi(True).include_all(True).all_value(".+").current(everything)


def _link_to(uid: str) -> DashboardLink:
    # The Job dashboard takes one source, so it cannot be handed "All".
    if uid == JOB_UID:
        target = link(TITLES[uid], f"/d/{uid}?var-datasource=${{datasource:percentencode}}")
    else:
        target = link(TITLES[uid], f"/d/{uid}").include_vars(True)
    return target.icon("dashboard").keep_time(True)

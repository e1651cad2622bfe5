"""Tables: instant queries, merged on their shared labels, then named and ordered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grafana_foundation_sdk.builders import table as sdk_table
from grafana_foundation_sdk.builders.common import TableSortByFieldState
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    ValueMap,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards.generator.panels import ABSENT, PROMETHEUS, query
from dashboards.generator.style import thresholds

# Grafana 12.2 renamed the first of these to the second.
HIDDEN = {"custom.hidden": True, "custom.hideFrom.viz": True}


@dataclass(frozen=True)
class Column:
    """A label of the table's rows or, with an expression, a figure merged into them."""

    title: str
    label: str = ""
    expression: str = ""
    unit: str = ""
    meanings: ValueMap | None = None
    settings: Mapping[str, object] | None = None

    def properties(self) -> list[DynamicConfigValue]:
        settings = dict(self.settings or {})
        if self.unit:
            settings["unit"] = self.unit
        if self.meanings:
            settings |= {
                "mappings": [self.meanings],
                "custom.cellOptions": {"type": "color-text"},
            }
        return [DynamicConfigValue(name, value) for name, value in settings.items()]


SOURCE = Column("Source", "source")


def share(title: str, expression: str) -> Column:
    gauge = {"custom.cellOptions": {"type": "gauge", "mode": "basic"}, "min": 0, "max": 1}
    color = {"color": {"mode": "fixed", "fixedColor": "blue"}}
    return Column(title, expression=expression, unit="percentunit", settings=gauge | color)


def table(
    title: str,
    about: str,
    rows: Sequence[str],
    columns: Sequence[Column],
    *,
    descending: str = "",
) -> sdk_table.Panel:
    """The first of `rows` makes the rows, and the others add labels. Their values are unused."""
    queries = {f"labels_{index}": expression for index, expression in enumerate(rows)}
    titles = {}
    for column in columns:
        if column.expression:
            ref_id = column.title.lower().replace(" ", "_")
            queries[ref_id] = column.expression
            titles[f"Value #{ref_id}"] = column.title
        else:
            titles[column.label] = column.title
    # The value field of a lone query has no suffix.
    unused = ["Time", "Value", *(f"Value #labels_{index}" for index in range(len(rows)))]
    layout = {
        "excludeByName": dict.fromkeys(unused, True),
        "indexByName": {field: index for index, field in enumerate(titles)},
        "renameByName": titles,
    }
    panel = (
        sdk_table.Panel()
        .title(title)
        .description(about)
        .unit("none")
        .datasource(PROMETHEUS)
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(DataTransformerConfig("organize", options=layout))
        .thresholds(thresholds("text"))
        .no_value(ABSENT)
        .filterable(True)
        .min_width(90)
        .height(8)
    )
    for ref_id, expression in queries.items():
        panel.with_target(query(expression, ref_id).instant().format(PromQueryFormat.TABLE))
    for column in columns:
        if properties := column.properties():
            panel.override_by_name(column.title, properties)
    if descending:
        panel.sort_by([TableSortByFieldState().display_name(descending).desc(True)])
    return panel

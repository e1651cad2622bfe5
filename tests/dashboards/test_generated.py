"""The committed dashboards are what the generator makes."""

import pytest

from tests.support import REPOSITORY
from tests.support.golden import assert_matches_committed


# The SDK prefers schema v2, which Grafana before 12 cannot load.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_dashboards_are_the_generated_ones():
    # Imported here, so that the mark covers the warnings that the import gives.
    from dashboards.generator.catalog import generated_dashboards

    generated = generated_dashboards()

    for name, text in generated.items():
        assert_matches_committed(f"dashboards/grafana/{name}", text)
    committed = (REPOSITORY / "dashboards" / "grafana").glob("*.json")
    assert {path.name for path in committed} == set(generated)

"""The committed dashboards are what the generator makes."""

from dashboards.generator.catalog import generated_dashboards
from tests.support import REPOSITORY
from tests.support.golden import assert_matches_committed


def test_the_committed_dashboards_are_the_generated_ones():
    generated = generated_dashboards()

    for name, text in generated.items():
        assert_matches_committed(f"dashboards/grafana/{name}", text)
    committed = (REPOSITORY / "dashboards" / "grafana").glob("*.json")
    assert {path.name for path in committed} == set(generated)

"""The Prometheus rules, checked and unit-tested by promtool."""

from tests.support import RULES
from tests.support.processes import require_program, run_to_success


def test_rules_are_valid():
    promtool = require_program("promtool", package="prometheus")
    assert "SUCCESS" in run_to_success(promtool, "check", "rules", RULES)


def test_rules_pass_their_unit_tests():
    promtool = require_program("promtool", package="prometheus")
    assert "SUCCESS" in run_to_success(promtool, "test", "rules", RULES.with_suffix(".test.yml"))

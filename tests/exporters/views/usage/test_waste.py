"""Waste by cause and node, and the attempts behind each figure, through the real ledger."""

import html
import re
from urllib.parse import parse_qsl

import pytest

from agent.model.observations import Failure
from agent.model.states import FailureReason, RestartCause, State
from agent.model.users import User, Users
from exporters.views.query import Query, QueryError
from exporters.views.usage.attempts import list_attempts
from exporters.views.usage.cells import seen_part, shown_cells, shown_total_cost
from exporters.views.usage.request import ReportSettings
from exporters.web.pages.usage import csv_name, usage_page
from tests.exporters.views.usage.test_sums import DAY, HOUR, T0, at, cells, polled, report, tell
from traintrace.report import run_report
from traintrace.scan import ReportFormat

USERS = Users({"alice": User("vision", ("asmith",)), "bob": User("speech")})
TIME_LIMIT = Failure(FailureReason.TIME_LIMIT, "It reached its time limit")
XID = Failure(FailureReason.ERROR_EXIT, "Xid 79: GPU has fallen off the bus", node="n2")


def ran(rig, job_id, hours, failure=None, start=T0, **facts):
    state = State.FAILED if failure else State.SUCCEEDED
    end = start + hours * HOUR
    tell(rig, job_id, state, start, start, start, ended_at=end, failure=failure, **facts)


@pytest.fixture
def rig():
    rig = polled(users=USERS)
    ran(rig, "fine", 1, systems=("n1",), user="asmith")
    ran(rig, "lent", 2, user="alice", labels={"team": "Speech"}, accelerator_type="H100")
    ran(rig, "xid", 3, XID, systems=("n1", "n2", "n3"), user="bob")
    ran(rig, "planned", 50, TIME_LIMIT, systems=("n1", "n2"))
    return rig


def test_a_planned_time_out_is_expected_and_not_failed(rig):
    document = report(rig, by="cause")

    names = ("cause", "failed_jobs", "failed_accelerator_hours", "expected_accelerator_hours")
    assert cells(document, *names) == [
        ("time_limit", 0, 0, 100),
        ("gpu_fault", 1, 6, 0),
        (None, 0, 0, 0),
        (None, 0, 0, 0),
    ]
    assert list(document["advice"]) == ["time_limit", "gpu_fault"]
    assert "which node" in document["advice"]["gpu_fault"]


def test_an_attempt_that_failed_and_was_requeued_has_failed_hours():
    rig, failure = polled(), Failure(FailureReason.HARDWARE, "One of its nodes failed")
    ran(rig, "a", 1, failure, interrupted=RestartCause.HARDWARE)
    ran(rig, "a", 5, start=T0 + DAY)

    names = ("outcome", "cause", "failed_accelerator_hours")
    assert cells(report(rig, by="outcome,cause"), *names) == [
        ("succeeded", None, 0),
        ("restarted", "node_failure", 2),
    ]


def test_nodes_share_an_attempts_hours_and_the_total_has_it_once(rig):
    document = report(rig, by="node")

    assert cells(document, "node", "attempts", "accelerator_hours", "failed_accelerator_hours") == [
        ("n1", 3, 54, 2),
        ("n2", 2, 52, 2),
        (None, 1, 4, 0),
        ("n3", 1, 2, 2),
    ]
    assert document["totals"] == report(rig)["totals"]
    assert ("n2", 6) in cells(report(rig, by="failed_node"), "failed_node", "accelerator_hours")


def test_filters_follow_the_map_of_users(rig):
    def hours(**only):
        return sum(row["accelerator_hours"] for row in report(rig, by="day", **only)["totals"])

    assert (hours(user="ASmith"), hours(team="speech"), hours(team="vision")) == (106, 10, 102)
    assert (hours(user="alice", team="speech"), hours(user="nobody")) == (4, 0)


def test_the_total_cost_says_when_it_is_too_low(rig):
    assert shown_total_cost(report(rig, prices={"CSX": 10, "H100": 2})) == "1,088.00"
    assert shown_total_cost(report(rig, prices={"CSX": 10})) == "1,080.00+"
    assert report(rig)["total_cost"] is None


def test_a_figure_says_how_much_of_its_row_was_seen(rig):
    names = ("lost_accelerator_hours", "stalled_accelerator_hours", "unused_accelerator_hours")
    assert shown_cells(report(rig)["totals"][0], names) == [None, None, "not known"]
    with rig.engine.reading(rig.now) as reader, reader.db as db:
        db.execute("UPDATE ledger SET lost_seconds = NULL, stalled_seconds = 0")
        db.execute("UPDATE ledger SET training_seconds = 1 WHERE job_id IN ('fine', 'xid')")
        db.execute("UPDATE ledger SET lost_seconds = 0 WHERE job_id = 'fine'")
        db.execute("UPDATE ledger SET unused_seconds = 3600 WHERE job_id = 'planned'")

    row = report(rig)["totals"][0]

    assert shown_cells(row, names) == ["0", "0", "2.0"]
    assert [seen_part(row, name) for name in names] == ["2% seen", "7% seen", "93% seen"]


@pytest.mark.parametrize(
    ("window", "name"),
    [
        ({"since": "last-month", "until": "this-month"}, "usage-2026-02-01-until-2026-03-01.csv"),
        ({"since": "this-month", "tz": "UTC+2"}, "usage-2026-03-01-until-2026-03-04T0400.csv"),
        ({"until": "2026-03-03"}, "usage-until-2026-03-03.csv"),
    ],
)
def test_the_csv_is_named_for_its_window(rig, window, name):
    assert csv_name(report(rig, **window)) == name


@pytest.mark.parametrize(("tz", "hours"), [("UTC+2", -2), ("utc 2", -2), ("GMT-03:30", 3.5)])
def test_an_offset_has_the_sign_that_people_mean(rig, tz, hours):
    document = report(rig, since="2026-03-02", tz=tz)

    assert at(document["since"][:-1]) == T0 + hours * HOUR
    assert report(rig, since="2026-03-02", tz=document["tz"]) == document


def test_what_is_not_known_is_ranked_last_either_way(rig):
    for order, costs in (("desc", [102, 6, None]), ("asc", [6, 102, None])):
        rows = report(rig, prices={"CSX": 1}, sort="cost", order=order)["rows"]
        assert [row["cost"] for row in rows] == costs


@pytest.mark.parametrize("by", ["user", "cause,node", "day,team", "failed_node", "month,pool"])
def test_each_linked_figure_is_the_sum_of_its_attempts_even_after_they_are_pruned(rig, by):
    rig.wait(100 * DAY)
    with rig.engine.reading(rig.now) as reader:
        page = usage_page(reader, {"by": by, "since": "2026-03-02T00:30"}, ReportSettings())
        links = re.findall(r'ours"><a href="./attempts\?([^"]+)">([\d.,]+)<', page)
        assert len(links) >= 4
        for query, figure in links:
            attempts = list_attempts(reader, dict(parse_qsl(html.unescape(query))))["attempts"]
            hours = [each["hours"] for each in attempts]
            assert (f"{sum(hours):,.1f}", hours) == (figure, sorted(hours, reverse=True)), query
            assert {each["page"] for each in attempts} == {None}


def test_attempts_are_paged_and_no_filter_is_ignored(rig):
    with rig.engine.reading(rig.now) as reader:
        listing = list_attempts(reader, {"offset": "1", "limit": "2"})
        for wrong in ({"teem": "x"}, {"cause": "oom"}, {"figure": "x"}, {"without": "x"}):
            with pytest.raises(QueryError):
                list_attempts(reader, wrong)

    assert listing["total"] == 4
    assert [each["page"] for each in listing["attempts"]] == [
        "jobs/cerebras/xid",
        "jobs/cerebras/lent",
    ]


@pytest.mark.parametrize("archived", [False, True])
def test_the_job_list_filters_by_team_cause_and_node(rig, archived):
    rig.wait(2 * DAY * archived)
    assert bool(rig.state.jobs) != archived

    def listed(query):
        with rig.engine.reading(rig.now) as reader:
            jobs, total = reader.page(Query.parse(dict(parse_qsl(query))), 0, 10)
        assert total == len(jobs)
        return sorted(job.job_id for job in jobs)

    assert listed("team=vision") == ["fine", "planned"]
    assert listed("team=SPEECH") == ["lent", "xid"]
    assert listed("cause=gpu_fault") == ["xid"]
    assert listed("node=n2") == ["planned", "xid"]
    assert listed("node=n2&team=vision") == ["planned"]
    assert listed("node=n") == listed("team=nobody") == []
    for wrong in ("teem=vision", "cause=oom"):
        with pytest.raises(QueryError):
            listed(wrong)


def test_a_team_has_one_colour_in_every_chart(rig):
    ran(rig, "small", 1, user="alice", accelerator_type="H100")
    ran(rig, "large", 9, user="bob", accelerator_type="H100")
    with rig.engine.reading(rig.now) as reader:
        page = usage_page(reader, {"by": "user", "since": ""}, ReportSettings())

    legends = re.findall(r'dot series-(\d)"></span>(\w+)', page)
    assert (len(legends), len(set(legends))) == (4, 2)


def test_the_command_prints_advice_and_the_total_cost(tmp_path, capsys):
    (config := tmp_path / "site.toml").write_text("report.prices.a100 = 2\nreport.currency = 'EUR'")
    (listing := tmp_path / "sacct.txt").write_text(
        "JobID|User|State|Submit|Start|End|NodeList|AllocTRES\n"
        "1|ann|TIMEOUT|1772409600|1772409600|1772413200|g[1-2]|gres/gpu:a100=8,gres/gpu=8\n"
        "2|bob|TIMEOUT|1772409600|1772409600|1772413200|g3|gres/gpu:a100=8,gres/gpu=8\n"
    )
    asked = {"by": "cause,node", "user": "ann", "tz": "UTC"}

    assert run_report([str(listing)], asked, ReportFormat.TABLE, None, config) == 0

    printed = capsys.readouterr().out
    assert re.findall(r"^time_limit +(\w+)", printed, re.MULTILINE) == ["g1", "g2"]
    assert "Total cost: 16.00 EUR" in printed
    assert "time_limit: If it has more to do" in printed

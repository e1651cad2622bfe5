"""What the report makes of each kind of attempt, through the real engine and ledger."""

import csv
import io
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from agent.engine import Engine
from agent.model.observations import JobFacts, JobMissing, Transition
from agent.model.states import Kind, Origin, State
from agent.model.users import User, Users
from agent.store import database
from agent.store.store import Store
from agent.tracking.state import Policy
from exporters.report.csv import to_csv
from exporters.views.query import QueryError
from exporters.views.usage.cells import shown_cells
from exporters.views.usage.request import ReportSettings
from exporters.web.pages.usage import report as make_report
from exporters.web.pages.usage import usage_page
from tests.support.rig import Rig, make_source

HOUR, DAY = 3600, 86400
PHASES = (State.PENDING, State.PREPARING, State.RUNNING)


def at(text, zone="UTC"):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).timestamp()


T0 = at("2026-03-02")


def polled(now=T0, **policy):
    return Rig(make_source("cerebras", csctl=["csctl"], watch=[]), now=now, **policy)


def tell(rig, job_id, state, *times, ended_at=None, **facts):
    """Poll a job whose phases began at these times."""
    facts = {"user": "alice", "accelerators": 2, "accelerator_type": "CSX", **facts}
    rig.now = max(rig.now, *times, ended_at or 0)
    rig.observe(
        JobFacts(job_id, Origin.API, rig.now, state, ended_at=ended_at, **facts),
        *(Transition(job_id, Origin.API, t, s) for t, s in zip(times, PHASES, strict=False)),
        completes="jobs",
    )


def poll_at(rig, now):
    rig.now = now
    rig.observe(completes="jobs")


def report(rig, prices=None, **parameters):
    with rig.engine.reading(rig.now) as reader:
        return make_report(reader, parameters, ReportSettings(prices=prices or {}))


def cells(document, *names):
    return [tuple(row[name] for name in names) for row in document["rows"]]


def test_hours_are_size_times_preparing_and_running_cut_to_the_window():
    rig = polled()
    tell(rig, "a", State.FAILED, T0, T0 + HOUR, T0 + 2 * HOUR, ended_at=T0 + 30 * HOUR)
    names = ("jobs", "accelerator_hours", "failed_accelerator_hours", "wait_median_seconds")

    assert cells(report(rig), *names) == [(1, 58, 58, HOUR)]
    assert cells(report(rig, until="2026-03-03"), *names) == [(1, 46, 46, HOUR)]
    assert cells(report(rig, since="2026-03-03"), *names) == [(1, 12, 12, None)]
    assert cells(report(rig, until="2026-03-02T00:30"), *names) == [(1, 0, 0, None)]
    assert report(rig, until="2026-03-02")["rows"] == []
    assert report(rig, since="2026-03-03T06:00")["rows"] == []


def test_an_active_attempt_counts_up_to_the_last_good_poll():
    rig = polled()
    tell(rig, "runs", State.RUNNING, T0, T0, T0)
    tell(rig, "waits", State.PENDING, T0, user="bob")
    poll_at(rig, T0 + 20 * DAY)
    rig.wait(5 * HOUR)

    document = report(rig, since="2026-03-20", by="user,outcome")

    assert cells(document, "user", "outcome", "jobs", "accelerator_hours") == [
        ("alice", "active", 1, 2 * 48),
        ("bob", "active", 1, 0),
    ]
    assert document["coverage"]["until"] == "2026-03-22T00:00:00Z"
    assert not document["coverage"]["whole"]
    assert "last read at 2026-03-22," in " ".join(document["notes"])


def test_a_job_that_we_lost_sight_of_counts_as_far_as_it_was_seen():
    rig = polled()
    tell(rig, "a", State.RUNNING, T0, T0, T0)
    rig.now = T0 + 3 * HOUR
    tell(rig, "a", State.RUNNING, T0, T0, T0)
    rig.now += 60
    rig.observe(JobMissing("a", rig.now), completes="jobs")
    poll_at(rig, T0 + 9 * DAY)

    names = ("outcome", "accelerator_hours", "attempts_without_times")
    assert cells(report(rig, by="outcome"), *names) == [("unknown", 6, 1)]


def test_a_clients_word_that_ran_out_while_we_were_down_counts_no_further(tmp_path):
    rig = Rig(make_source("cerebras"), now=T0, state=tmp_path / "state.db")
    rig.observe(
        JobFacts("a", Origin.LOG, T0, State.RUNNING, accelerators=1),
        Transition("a", Origin.LOG, T0 - HOUR, State.PREPARING),
        Transition("a", Origin.LOG, T0, State.RUNNING),
        completes="jobs",
    )
    rig.now += 10 * HOUR
    rig.restart()
    poll_at(rig, rig.now)

    assert cells(report(rig, by="outcome"), "outcome", "accelerator_hours") == [("unknown", 1)]


def test_a_removed_source_keeps_its_hours_up_to_its_last_poll(tmp_path):
    rig = polled(state=tmp_path / "state.db")
    tell(rig, "a", State.RUNNING, T0, T0, T0)
    poll_at(rig, T0 + 5 * HOUR)
    rig.engine.close()
    store = Store(database.connect(tmp_path / "state.db"), 1)
    rig.engine = Engine(store, [make_source("cortex")], Policy(), rig.now)

    for days in (1, 40):
        rig.wait(days * DAY)
        document = report(rig, by="source")
        assert cells(document, "source", "accelerator_hours") == [("cerebras", 10)]
        assert "cerebras: no longer configured" in " ".join(document["notes"])


def test_what_is_not_known_is_not_zero_and_is_counted():
    rig = polled()
    tell(rig, "a", State.SUCCEEDED, T0, T0, T0, ended_at=T0 + HOUR, user="a", accelerators=None)
    tell(rig, "b", State.SUCCEEDED, submitted_at=T0, ended_at=T0 + HOUR, user="b")
    tell(rig, "c", State.CANCELLED, T0, ended_at=T0 + HOUR, user="c")
    tell(
        rig,
        *("d", State.SUCCEEDED, T0, T0, T0),
        ended_at=T0 + HOUR,
        user="d",
        accelerators=None,
        kind=Kind.COMPILE,
    )
    tell(rig, "e", State.SUCCEEDED, user="e")

    document = report(rig)

    names = ("user", "accelerator_hours", "attempts_without_size", "attempts_without_times")
    assert cells(document, *names, "compile_hours") == [
        ("a", None, 1, 0, None),
        ("b", None, 0, 1, None),
        ("c", 0, 0, 0, None),
        ("d", 0, 0, 0, 1),
    ]
    # Nothing told of their progress, so nothing shows that none of it was lost.
    assert set(cells(document, "lost_accelerator_hours", "stalled_accelerator_hours")) == {
        (None, None)
    }
    assert document["notes"][1:] == [
        "The report leaves out 1 job with no known time.",
        (
            "The hours and cost of 1 attempt are not known, and are left out, "
            "because the platform gave no number of accelerators."
        ),
        "The hours of 1 attempt are missing or too low, because a start or an end was not seen.",
    ]


def test_no_sum_hides_an_attempt_of_unknown_size():
    rig, names = polled(), ("accelerator_hours", "failed_accelerator_hours", "cost")
    tell(rig, "waits", State.PENDING, T0)
    tell(rig, "a", State.FAILED, T0, T0, T0, ended_at=T0 + HOUR, accelerators=None)

    (row,) = report(rig, prices={"CSX": 1})["rows"]
    assert [row[name] for name in names] == [None, None, None]
    assert shown_cells(row, names) == ["not known", None, "not known"]
    with rig.engine.reading(rig.now) as reader:
        page = usage_page(reader, {"since": "2026-03-02"}, ReportSettings())
    assert "The ledger is complete" in page
    assert "notice stale" in page
    assert "Hours not known" in page

    tell(rig, "b", State.FAILED, T0, T0, T0, ended_at=T0 + HOUR)
    (row,) = report(rig, prices={"CSX": 1})["rows"]
    assert shown_cells(row, names) == ["2.0+", "2.0+", "2.00+"]


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("Europe/Paris", "2026-03-29", 23),
        ("Europe/Paris", "2026-10-25", 25),
        ("America/Havana", "2026-03-08", 23),  # which has no midnight
        ("America/Havana", "2026-11-01", 25),  # which has two
        ("Australia/Lord_Howe", "2026-04-05", 24.5),
    ],
)
def test_days_are_the_askers_own_across_a_change_of_clocks(zone, day, hours):
    rig, start = polled(), at(day, zone) - DAY
    tell(rig, "a", State.SUCCEEDED, start, start, start, ended_at=start + (48 + hours) * HOUR)

    document = report(rig, by="day", tz=zone)

    assert cells(document, "accelerator_hours") == [(48,), (2 * hours,), (48,)]
    assert document["rows"][1]["day"] == day
    assert document["totals"][0]["jobs"] == 1


def test_a_long_job_is_one_job_in_each_period_and_in_all():
    rig = polled()
    tell(rig, "a", State.FAILED, T0, T0, T0, ended_at=at("2026-04-07"), accelerators=1)
    names = ("jobs", "failed_jobs", "accelerator_hours")

    assert cells(report(rig), *names) == [(1, 1, 36 * 24)]
    assert cells(report(rig, by="month"), *names) == [(1, 1, 30 * 24), (1, 1, 6 * 24)]
    assert cells(report(rig, by="week,month", since="2026-03-30"), "week", "month", *names) == [
        ("2026-03-30", "2026-03", 1, 1, 48),
        ("2026-03-30", "2026-04", 1, 1, 120),
        ("2026-04-06", "2026-04", 1, 1, 24),
    ]


def test_a_requeued_job_is_one_job_and_only_its_failed_attempt_wasted_hours():
    rig, again = polled(), T0 + 10 * DAY
    tell(rig, "a", State.FAILED, T0, T0 + 100, T0 + 100, ended_at=T0 + 100 + HOUR)
    tell(rig, "a", State.SUCCEEDED, again, again + 300, ended_at=again + 300 + 10 * HOUR)
    names = ("jobs", "attempts", "failed_jobs", "accelerator_hours", "failed_accelerator_hours")

    assert cells(report(rig), *names, "wait_median_seconds", "wait_p90_seconds") == [
        (1, 2, 1, 22, 2, 200, 280)
    ]
    assert cells(report(rig, by="outcome"), *names) == [(1, 1, 0, 20, 0), (1, 1, 1, 2, 2)]


def test_waits_leave_out_what_was_intended_or_not_seen():
    rig, placed = polled(), T0 + 5 * HOUR
    tell(rig, "held", State.RUNNING, T0, placed, placed, eligible_at=placed - 60, user="a")
    rig.observe(
        JobFacts("found", Origin.API, placed, State.RUNNING, user="b", accelerators=1),
        Transition("found", Origin.API, T0, State.PENDING, observed=True),
        Transition("found", Origin.API, placed, State.RUNNING),
    )

    assert cells(report(rig), "user", "wait_median_seconds") == [("a", 60), ("b", None)]


def test_the_map_of_users_holds_for_the_past_and_a_jobs_own_team_wins():
    users = Users({"alice": User("language", ("ASMITH",))})
    rig = polled(users=users)
    for job_id, user, labels in (
        ("a", "alice", {}),
        ("b", "asmith", {}),
        ("c", "alice", {"team": "vision"}),
        ("d", "bob", {}),
    ):
        tell(rig, job_id, State.SUCCEEDED, T0, T0, ended_at=T0 + HOUR, user=user, labels=labels)

    assert cells(report(rig, by="team"), "team", "jobs") == [
        ("language", 2),
        ("vision", 1),
        (None, 1),
    ]
    assert cells(report(rig), "user", "jobs") == [("alice", 3), ("bob", 1)]


def test_cost_needs_a_price_for_the_type():
    rig = polled()
    tell(rig, "a", State.SUCCEEDED, T0, T0, ended_at=T0 + 2 * HOUR)
    tell(rig, "b", State.SUCCEEDED, T0, T0, ended_at=T0 + HOUR, accelerator_type="H200")

    document = report(rig, prices={"csx": 12.5})

    assert cells(document, "accelerator_type", "cost") == [("CSX", 50), ("H200", None)]
    assert "no cost for H200" in document["notes"][-1]


def test_a_month_is_whole_only_if_the_window_and_the_watching_take_in_all_of_it():
    rig, start = polled(), at("2026-02-20")
    tell(rig, "a", State.RUNNING, start, start, start)
    poll_at(rig, at("2026-05-10"))

    assert cells(report(rig, by="month"), "month", "partial") == [
        ("2026-02", True),
        ("2026-03", True),
        ("2026-04", False),
        ("2026-05", True),
    ]
    assert cells(report(rig, by="month", since="2026-04-02", until="2026-05"), "partial") == [
        (True,)
    ]
    assert report(rig, since="2026-04")["coverage"]["whole"]
    assert not report(rig, since="2026-04", until="2026-06")["coverage"]["whole"]
    march = report(rig, since="2026-03", until="2026-04")
    assert march["notes"][0].endswith("30d of it (96%), from 2026-03-02 to 2026-04-01 (UTC).")


def test_the_window_is_cut_at_the_ledgers_limit():
    rig = polled(keep_ledger=10 * DAY)
    tell(rig, "a", State.SUCCEEDED, T0 - 15 * DAY, T0 - 15 * DAY, ended_at=T0 - 9 * DAY)

    document = report(rig)

    assert cells(document, "accelerator_hours") == [(48,)]
    assert "Nothing before 2026-02-20 is counted" in document["notes"][1]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1", 'a;"=1', "a,=1"])
def test_no_cell_of_the_csv_is_a_formula(name):
    rig = polled()
    tell(rig, "a", State.SUCCEEDED, T0, T0, ended_at=T0 + HOUR, user=name, accelerator_type=name)

    text = to_csv(report(rig))

    (row,) = csv.DictReader(io.StringIO(text))
    assert row["user"].replace("'", "") == name
    for delimiter in ",;":
        for line in csv.reader(io.StringIO(text), delimiter=delimiter):
            assert not any(cell.startswith(tuple("=+-@\uff1d")) for cell in line)


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"since": "last tuesday"}, "since: cannot read 'last tuesday'"),
        ({"until": "2026-02-30"}, "until: cannot read '2026-02-30'"),
        ({"since": "0001-01-01"}, "since: cannot read"),
        ({"since": "2026-03-02", "until": "2026-03-02"}, "must be later than since"),
        ({"by": "user,teem"}, "unknown key 'teem'; did you mean 'team'"),
        ({"tz": "Mars/Olympus"}, "'Mars/Olympus' is not a time zone"),
        ({"tz": "../../etc/passwd"}, "is not a time zone"),
        ({"tz": "Europe"}, "is not a time zone"),
        ({"tz": "AAA99"}, "is not a time zone"),
        ({"from": "2026-03-02"}, "unknown parameter 'from'"),
    ],
)
def test_a_bad_parameter_is_named(parameters, named):
    with pytest.raises(QueryError, match=named):
        report(polled(), **parameters)

"""A clock that steps, code that crashes and a platform that stalls, each under a real daemon."""

import sys
import time

import pytest

from tests.support.daemon import LAST_SUCCESS, Daemon, cerebras_source, cortex_source
from tests.support.stories import running_job, stuck_job
from tests.support.waiting import wait_for

FINISHED = "training_jobs_finished_total"
UP = "traintrace_collector_up"
DAY = 86400

# Files in the daemon's folder switch the faults on.
LAUNCHER = """
import os, runpy, time
from agent import engine
real_time = time.time
time.time = lambda: real_time() + float(os.readlink("offset"))
def breakable(owner, name):
    real = getattr(owner, name)
    def call(*arguments, **options):
        if os.path.exists(name):
            raise ZeroDivisionError
        return real(*arguments, **options)
    setattr(owner, name, call)
breakable(engine, "advance")
breakable(engine.Engine, "tick_source")
from agent.collect.runner import forecasting, polling
breakable(forecasting.Forecaster, "due")
real_poll = polling._poll
async def poll(source, schedule, *rest):
    if os.path.exists("poll"):
        import dataclasses
        poller = dataclasses.replace(schedule.poller, poll=lambda context: 1 / 0)
        schedule = dataclasses.replace(schedule, poller=poller)
    await real_poll(source, schedule, *rest)
polling._poll = poll
runpy.run_module("traintrace", run_name="__main__")
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "faulty"


@pytest.fixture
def faulty(folder, cluster):
    with Daemon(folder, (sys.executable, "-c", LAUNCHER)) as daemon:
        set_offset(folder, 0)
        yield daemon


def set_offset(folder, seconds):
    (folder / "next").symlink_to(str(seconds))
    (folder / "next").replace(folder / "offset")


def step_clock(daemon, folder, offset):
    set_offset(folder, offset)

    def polled_by_the_new_clock(scrape):
        last = scrape.value(LAST_SUCCESS, collector="jobs")
        return last and abs(last - time.time() - offset) < 600

    daemon.wait_for(polled_by_the_new_clock, "a poll after the step")


def test_clock_steps_prune_nothing_and_later_reports_still_win(faulty, folder, cluster):
    old, job = running_job(cluster), running_job(cluster)
    faulty.start(cerebras_source(cluster))
    faulty.wait_for_state(job.id, "running")
    cluster.finish(old)
    faulty.wait_for(lambda scrape: scrape.total(FINISHED) == 1, "the first count")
    cluster.forget(old)

    step_clock(faulty, folder, 90 * DAY)
    faulty.wait_for_fresh_poll("cerebras")
    step_clock(faulty, folder, -DAY)
    cluster.finish(job, "failed")

    faulty.wait_for_state(job.id, "failed")
    scrape = faulty.wait_for(lambda scrape: scrape.total(FINISHED) == 2, "sealing")
    assert scrape.state(old.id) == "succeeded"

    assert faulty.stop() == 0
    set_offset(folder, 90 * DAY)
    faulty.start_again()
    assert faulty.get(f"/api/v1/jobs/cerebras/{old.id}").status == 200
    assert "Traceback" not in faulty.log()


def test_crashes_show_in_health_and_pass(faulty, folder, cluster):
    job = running_job(cluster)
    faulty.start(cerebras_source(cluster))
    faulty.wait_for_state(job.id, "running")

    for broken, part in [
        ("poll", "jobs"),
        ("advance", "jobs"),
        ("advance", "files"),
        ("tick_source", "tracking"),
    ]:
        line = f"cerebras/{part} is failing".encode()
        (folder / broken).touch()
        wait_for(lambda line=line: line in faulty.get("/-/healthy").body, f"{broken} to show")
        assert faulty.scrape().state(job.id) == "running"
        (folder / broken).unlink()
        wait_for(lambda line=line: line not in faulty.get("/-/healthy").body, "recovery")

    cluster.finish(job)
    faulty.wait_for(lambda scrape: scrape.total(FINISHED) == 1, "the count")
    assert "crashed with ZeroDivisionError" in faulty.log()
    assert faulty.stop() == 0


def test_a_crash_in_choosing_what_to_forecast_shows_in_health_and_passes(faulty, folder, cluster):
    line = b"cerebras/forecasts is failing"
    faulty.start(cerebras_source(cluster))
    (folder / "due").touch()
    wait_for(lambda: line in faulty.get("/-/healthy").body, "the crash to show")
    assert "forecasting crashed with ZeroDivisionError" in faulty.log()

    (folder / "due").unlink()
    stuck_job(cluster)
    wait_for(lambda: line not in faulty.get("/-/healthy").body, "recovery")
    assert faulty.stop() == 0


def test_a_stalled_platform_holds_up_no_other_source_and_no_stop(daemon, cluster, downloads):
    cluster.begin_outage("hang")
    daemon.start(cerebras_source(cluster, files=False, timeout="10m"), cortex_source(downloads))
    wait_for(cluster.hung_pids, "a call to hang")

    scrape = daemon.wait_for_fresh_poll("cortex")
    assert scrape.value(UP, source="cortex") == 1
    assert scrape.value(LAST_SUCCESS, source="cerebras", collector="jobs") is None
    assert daemon.stop() == 0

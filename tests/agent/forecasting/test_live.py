"""Forecasts as the daemon makes, keeps, shows and scores them."""

import pytest

from agent.collect.runner.forecasting import Forecaster
from agent.forecasting.backtest import replay
from agent.model.forecast import Outlook
from agent.model.inventory import Inventory, Pool
from agent.model.observations import Batch, JobFacts, Progress, Transition, Wait
from agent.model.states import Kind, Origin, PendingReason, State
from agent.model.values import instant
from agent.store import ledger
from exporters.views.waits import entry_of, waits_document
from exporters.web.pages.render import job_page
from tests.support.pages import views
from tests.support.queues import busy_queue
from tests.support.rig import Rig, make_source

PAST = busy_queue(150)
T0 = float(max(job.ended_at for job in PAST))
HOUR = 3600


class Queue(Rig):
    def __init__(self, folder, past=PAST, **settings):
        source = make_source("cerebras", csctl=["csctl"], watch=[], **settings)
        super().__init__(source, now=T0, state=folder / "state.db", tracing=False, forecasting=True)
        self.pools = []
        self.observe(*(seen for job in past for seen in self._ended(job)))

    def _open(self):
        super()._open()
        self.forecaster = Forecaster("cerebras")

    def _facts(self, job_id, state, **facts):
        return JobFacts(job_id, Origin.API, self.now, state, kind=Kind.EXECUTE, **facts)

    def _ended(self, job):
        facts = {"user": job.user, "accelerators": job.gpus, "time_limit": job.time_limit}
        yield self._facts(job.job_id, State.SUCCEEDED, submitted_at=job.submitted_at, **facts)
        states = (State.PENDING, State.RUNNING, State.SUCCEEDED)
        for state, at in zip(states, job[-3:], strict=True):
            yield Transition(job.job_id, Origin.API, at, state)

    def submit(self, job_id, accelerators=8, **facts):
        facts |= {"user": "u1", "accelerators": accelerators, "time_limit": 4 * HOUR}
        self.move(job_id, State.PENDING, submitted_at=self.now, **facts)

    def move(self, job_id, state, attempt=0, **facts):
        step = Transition(job_id, Origin.API, self.now, state, attempt)
        self.observe(self._facts(job_id, state, **facts), step)

    def say(self, job_id, wait):
        self.now += 1
        self.observe(self._facts(job_id, State.PENDING, wait=wait))

    def poll(self, after=0.0):
        self.wait(after)
        pools = [Inventory(tuple(self.pools))] if self.pools else []
        self.apply(Batch(inventories=pools), completes="jobs")
        return self.forecast()

    def forecast(self):
        if job_ids := self.forecaster.due(self.state, self.now):
            with self.engine.reading(self.now) as reader:
                forecasts = self.forecaster.forecast(reader, job_ids)
            self.engine.set_forecasts("cerebras", forecasts)
        return job_ids

    def range_of(self, job_id):
        return self.state.jobs[job_id].forecast

    def view(self, job_id):
        return views(self).job("cerebras", job_id)

    @property
    def scored(self):
        return {result.value: count for (_, result), count in self.counters.forecasts.items()}


@pytest.fixture
def queue(tmp_path):
    return Queue(tmp_path)


@pytest.fixture
def waiting(queue):
    for number in range(20):
        queue.submit(f"ahead-{number:02}")
    queue.wait(1)
    queue.submit("j")
    queue.poll(120)
    return queue


def test_the_api_the_page_and_the_metric_give_one_range(waiting):
    view, scrape = waiting.view("j"), waiting.scrape()
    figures = [instant(view["forecast"][f"start_p{level}"]) for level in (10, 50, 90)]

    assert waiting.now < figures[0] < figures[1] < figures[2]
    assert figures == [
        scrape.value("training_job_estimated_start_timestamp_seconds", job_id="j", bound=bound)
        for bound in ("lower", "median", "upper")
    ]
    assert f"likely to start {view['likely_start']}, going by the waits of" in job_page(view.typed)
    assert waiting.range_of("ahead-00").start_p50 < figures[1]


def test_the_daemon_forecasts_what_the_backtest_does(waiting):
    with waiting.engine.reading(waiting.now) as reader:
        (source,) = waits_document(reader).sources
    *_, trial = replay([entry_of(wait) for wait in source.waits], waiting.now + 1)

    live = waiting.range_of("j")
    assert trial.job_id == "j"
    assert [waiting.now + seconds for seconds in trial.forecast] == pytest.approx(
        [live.start_p10, live.start_p50, live.start_p90], rel=0, abs=1
    )


def test_with_too_little_evidence_only_the_platforms_estimate_is_shown(tmp_path):
    queue = Queue(tmp_path, PAST[:8])
    queue.submit("j", wait=Wait(expected_start=T0 + HOUR))
    queue.poll(120)

    assert queue.view("j")["forecast"] is None
    assert queue.view("j")["start_outlook"] == (
        "There is no forecast yet: that takes a daemon that knows 10 past waits. "
        "The platform's own estimate is in 58m."
    )
    assert "estimated_start" not in queue.scrape_text()


def test_the_middle_figure_is_no_later_than_the_platforms_estimate(waiting):
    first = waiting.range_of("j")
    waiting.say("j", Wait(expected_start=waiting.now + 300))
    waiting.poll(20)

    assert waiting.range_of("j").start_p50 == waiting.now + 279
    assert waiting.range_of("j").start_p90 > first.start_p50


@pytest.mark.parametrize(
    ("reason", "words"),
    [(PendingReason.INTENDED, "its wait is intended"), (PendingReason.UNSCHEDULABLE, "cannot")],
)
def test_a_wait_that_is_intended_or_endless_has_no_figure_and_delays_nobody(waiting, reason, words):
    first = waiting.range_of("j")
    for number in range(20):
        waiting.say(f"ahead-{number:02}", Wait(reason))

    assert waiting.range_of("ahead-05") is None
    assert waiting.poll(20) == ["j"]
    assert words in waiting.view("ahead-05")["start_outlook"]
    assert waiting.range_of("j").start_p50 < first.start_p50
    assert waiting.scored == {}


def test_polls_that_change_nothing_move_no_range(waiting):
    job = waiting.state.jobs["j"]
    for _ in range(4):
        assert "j" in waiting.poll(15)

    assert waiting.state.jobs["j"] is job


def test_nothing_is_done_with_no_pending_job_or_no_new_poll(queue):
    assert queue.poll(60) == []
    queue.submit("j")
    assert queue.poll(60) == ["j"]

    queue.wait(30 * 86400)
    assert queue.forecast() == []
    assert queue.view("j")["likely_start"] is None
    assert queue.view("j")["start_outlook"].startswith("Its last forecast ran out")


def test_a_job_that_outlasts_its_range_gets_a_new_one_and_is_scored_on_the_first(waiting):
    first = waiting.range_of("j")
    waiting.restart()
    assert waiting.range_of("j") == first

    waiting.poll(first.start_p90 - waiting.now + 60)
    second = waiting.range_of("j")
    assert second.start_p10 >= waiting.now
    assert "longer than nine in ten like it" in waiting.view("j")["start_outlook"]

    waiting.wait(second.start_p50 - waiting.now)
    waiting.move("j", State.RUNNING)
    waiting.restart()
    waiting.poll(60)
    assert waiting.range_of("j") is None
    assert waiting.scored == {"late": 1}


def test_each_wait_is_scored_once_by_where_it_ended(waiting):
    waiting.move("ahead-19", State.RUNNING)
    waiting.move("ahead-18", State.CANCELLED)
    assert waiting.scored == {"early": 1}

    waiting.wait(waiting.range_of("j").start_p50 - waiting.now)
    waiting.move("j", State.RUNNING)
    waiting.wait(60)
    waiting.move("j", State.PENDING, attempt=1)
    waiting.poll(60)
    assert waiting.scored == {"early": 1, "within": 1}
    assert (waiting.range_of("j").attempt, waiting.range_of("j").outlasted) == (1, False)

    waiting.wait(waiting.range_of("j").start_p90 - waiting.now + 1)
    waiting.move("j", State.CANCELLED, attempt=1)
    assert waiting.scored == {"early": 1, "within": 1, "late": 1}
    assert waiting.scrape().value(
        "training_forecasts_scored_total", basis="alike_jobs", result="within"
    )


def test_a_forecast_that_comes_after_the_start_is_dropped(waiting):
    stale = waiting.range_of("j")
    waiting.move("j", State.RUNNING)
    waiting.engine.set_forecasts("cerebras", {"j": Outlook(stale), "gone": Outlook(stale)})
    waiting.move("j", State.SUCCEEDED)

    assert waiting.range_of("j") is None
    assert sum(waiting.scored.values()) == 1


def test_the_next_job_goes_by_the_holders_own_expected_ends(tmp_path):
    queue = Queue(tmp_path, past=[])
    queue.pools = [Pool("cs", "CS-3", limit=3, in_use=3, available=0)]
    for job_id, hours in (("a", 1), ("b", 2), ("c", 9)):
        queue.move(job_id, State.RUNNING, accelerators=1)
        queue.observe(Progress(job_id, queue.now, 10, remaining=hours * HOUR))
    queue.submit("next", accelerators=2)
    queue.wait(1)
    queue.submit("later", accelerators=1)
    queue.poll(10)

    assert queue.view("next")["start_outlook"] == (
        "It is likely to start in 1h to 2h30m, going by the expected end of the 2 jobs in its way."
    )
    assert queue.range_of("later") is None


def test_only_the_latest_of_the_ledger_is_read(waiting):
    with waiting.engine.reading(waiting.now) as reader:
        rows = list(ledger.latest_rows(reader.db, "cerebras", 30))

    finished = {row.job_id for row in rows if row.state is None}
    assert finished == {job.job_id for job in PAST if job.submitted_at >= PAST[-30].submitted_at}
    assert len(rows) - len(finished) == 21

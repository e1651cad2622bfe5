"""The method, through the replay that scores it."""

import math
import random

import pytest
from msgspec.structs import replace

from agent.forecasting.backtest import judge, replay, score
from agent.forecasting.cases import CASES_KEPT, Case, Cases, quantiles
from agent.forecasting.entries import Entry
from agent.forecasting.history import History
from agent.model.job import QueueKey
from agent.model.states import Kind
from tests.support.queues import PastJob, busy_queue

QUEUE = QueueKey("train", kind=Kind.JOB)


def entries(jobs):
    return [Entry(job.job_id, 0, Kind.JOB, QUEUE, *job[1:]) for job in jobs]


def forecasts(history):
    return {trial.job_id: trial.forecast for trial in replay(history, math.inf)}


@pytest.mark.parametrize("seed", range(3))
def test_changing_the_future_changes_no_earlier_forecast(seed):
    history, chance = entries(busy_queue(400, seed=seed)), random.Random(seed)
    waited = [entry for entry in history if entry.started_at > entry.joined_at + 3600]
    cut = waited[len(waited) * 2 // 3].joined_at + 120

    def otherwise(entry):
        if entry.joined_at > cut:
            return replace(entry, user="new", size=500, time_limit=60)
        if entry.started_at > cut:
            start = chance.choice([cut + 1, cut + 10**6, math.inf])
            return replace(entry, started_at=start, left_at=min(start + 5, cut + 10**7))
        return (
            replace(entry, left_at=cut + chance.randrange(1, 10**6))
            if entry.left_at > cut
            else entry
        )

    before, after = forecasts(history), forecasts([otherwise(entry) for entry in history])
    without_later_jobs = forecasts([entry for entry in history if entry.joined_at <= cut])

    earlier = [e.job_id for e in history if e.joined_at + 120 <= cut and before.get(e.job_id)]
    assert len(earlier) > 50
    assert [after[id_] for id_ in earlier] == [before[id_] for id_ in earlier]
    assert [without_later_jobs[id_] for id_ in earlier] == [before[id_] for id_ in earlier]
    assert after != before


def test_ranges_hold_about_eight_in_ten_and_beat_the_recent_waits():
    verdict = judge(list(replay(entries(busy_queue(1500)), math.inf)))

    assert verdict.without_forecast == 0
    assert 0.7 < verdict.forecast.within < 0.92
    assert verdict.forecast.loss < 0.7 * verdict.baseline.loss


def test_the_order_of_the_input_makes_no_difference():
    history = entries(busy_queue(200))
    assert forecasts(history[::-1]) == forecasts(history)


def test_a_burst_that_has_only_just_come_does_not_hide_the_earlier_waits():
    past = busy_queue(300)
    at = past[-1].ended_at
    burst = [
        PastJob(f"b{n}", "u1", 8, 3600, at + n // 50, at + n * 900, at + n * 900 + 3600)
        for n in range(1, 500)
    ]
    p10, _, p90 = forecasts(entries(past + burst))["b499"]

    assert p10 > 3600
    assert p90 > 86400


def test_a_crowd_gets_about_the_ranges_that_each_job_would_get_alone():
    past = entries(busy_queue(600))
    at = past[-1].joined_at
    crowd = [
        replace(
            entry, job_id=f"c{entry.job_id}", joined_at=at, started_at=math.inf, left_at=math.inf
        )
        for entry in past
    ]
    history = History(past + crowd)
    history.advance(at + 120)
    cases = [Case.of(e, history.queues[QUEUE].situation(e, at + 120), at + 120) for e in crowd]

    together = history.forecast(cases)[::10]
    alone = [history.forecast([case])[0] for case in cases[::10]]

    factors = sorted(abs(math.log(a.p50 / b.p50)) for a, b in zip(together, alone, strict=True))
    assert factors[len(factors) * 9 // 10] < math.log(1.5)


def test_compiles_say_nothing_of_execute_jobs():
    *compiles, last = [replace(e, kind=Kind.COMPILE) for e in entries(busy_queue(200))]
    last = replace(last, started_at=math.inf, left_at=math.inf)

    assert forecasts([*compiles, last])[last.job_id]
    assert forecasts([*compiles, replace(last, kind=Kind.EXECUTE)])[last.job_id] is None


def test_waits_that_have_not_ended_lengthen_the_quantiles():
    ended = [(float(n), False, 1.0) for n in range(1, 99)]

    assert quantiles(ended) == [10, 50, 90]
    assert quantiles(ended + [(0.5, True, 1.0)] * 50) == [10, 50, 90]
    low, middle, high = quantiles(ended + [(200.0, True, 1.0)] * 50)
    assert (low, middle) == (15, 75)
    assert high == pytest.approx(200 + math.log(51 / 149 / 0.1))


def test_the_score_is_the_pinball_loss_on_the_logarithm():
    result = score([((0, 60, 180), 420), ((0, 60, 180), 60)])

    doublings = (0.1 * 3 + 0.5 * 2 + 0.9 * 1) + (0.1 * 1 + 0 + 0.1 * 1)
    assert result.loss == pytest.approx(doublings * math.log(2) / 6)
    assert (result.early, result.within, result.late) == (0, 0.5, 0.5)


@pytest.mark.parametrize(("kept", "spread"), [(40, 1), (250, 1), (CASES_KEPT, 0.1), (2000, 3)])
def test_the_search_finds_the_same_cases_as_a_comparison_with_each(kept, spread):
    chance, store = random.Random(kept), Cases()
    *cases, job = (
        Case(entry, 0.0, tuple(chance.gauss(0, spread) for _ in range(3)), 0.0)
        for entry in entries(busy_queue(kept + 1))
    )
    for case in cases:
        store.add(case)

    def distance(newer, case):
        staleness = math.sqrt(0.5 * math.log1p(newer / 20))
        return math.hypot(
            math.dist(case.point, job.point), case.entry.user != job.entry.user, staleness
        )

    every = sorted(enumerate(cases[::-1][:CASES_KEPT]), key=lambda each: distance(*each))
    assert {case for _, case in store.nearest(job)} == {case for _, case in every[:100]}

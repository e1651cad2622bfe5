"""Each boundary between phases comes from the input that knows it best."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.model.observations import Failure, JobFacts, Transition
from agent.model.states import PHASES, Bound, FailureReason, Origin, State
from agent.tracking.evidence.merge import Ending
from agent.tracking.jobs.requeues import in_attempts, with_requeues
from agent.tracking.jobs.timeline import reconciled, timeline_of
from exporters.views.jobs import job_document
from tests.support.pages import Answer
from tests.support.rig import Rig, make_source

T0 = 1_790_000_000.0
PENDING, PREPARING, RUNNING = State.PENDING, State.PREPARING, State.RUNNING


def told(origin, *steps):
    return [
        Transition("j", origin, T0 + at, state, bound=Bound(*more or [0]))
        for at, state, *more in steps
    ]


RUN_META = told(Origin.FILE, (0, PENDING), (20, RUNNING, Bound.NOT_BEFORE))


@pytest.mark.parametrize(
    ("others", "seconds"),
    [
        ([], {"pending": 20, "running": 980}),
        (
            told(Origin.LOG, (0, PENDING), (900, RUNNING, Bound.NOT_AFTER)),
            {"pending": 20, "running": 980},
        ),
        (
            told(Origin.LOG, (0, PENDING), (50, RUNNING)),
            {"pending": 20, "preparing": 30, "running": 950},
        ),
        (
            told(Origin.LOG, (0, PENDING), (20.5, PREPARING), (50, RUNNING)),
            {"pending": 20.5, "preparing": 29.5, "running": 950},
        ),
        (
            told(Origin.LOG, (0, PENDING), (300, PREPARING), (400, RUNNING, Bound.NOT_AFTER)),
            {"pending": 20, "preparing": 380, "running": 600},
        ),
        (
            told(Origin.LOG, (0, PENDING), (20, PREPARING), (1000, State.FAILED)),
            {"pending": 20, "preparing": 980},
        ),
        (
            told(Origin.API, (0, PENDING), (12, PREPARING), (45, RUNNING)),
            {"pending": 12, "preparing": 33, "running": 955},
        ),
        (told(Origin.API, (100, PENDING), (145, RUNNING)), {"pending": 45, "running": 855}),
    ],
)
def test_boundaries(others, seconds):
    rig = Rig(make_source("cerebras"), now=T0 + 2000)

    rig.observe(JobFacts("j", Origin.LOG, T0, State.FAILED, ended_at=T0 + 1000), *RUN_META, *others)

    assert rig.jobs["j"].closed_seconds() == seconds


def test_a_log_that_is_silent_about_the_start_does_not_keep_the_job_pending():
    rig = Rig(make_source("cerebras"), now=T0 + 2000)

    rig.observe(JobFacts("j", Origin.LOG, T0, PENDING), *told(Origin.LOG, (0, PENDING)), *RUN_META)

    assert (rig.jobs["j"].state, rig.jobs["j"].stuck_at) == ("running", None)


def test_a_failure_has_the_most_specific_message_and_every_fact_that_any_input_gives():
    rig = Rig(make_source("cerebras", csctl=["csctl"]), now=T0)
    generic = Failure(FailureReason.UNKNOWN, "a replica failed", node="n1", specificity=-1)
    cause = Failure(FailureReason.ERROR_EXIT, "weight-2 exited", exit_code=250)

    rig.observe(
        JobFacts("j", Origin.API, T0, State.FAILED, failure=generic),
        JobFacts("j", Origin.LOG, T0, State.FAILED, failure=cause),
    )

    assert rig.jobs["j"].facts.failure == Failure("error_exit", "weight-2 exited", 250, "n1")


def test_a_failure_that_may_yet_prove_to_be_a_cancel_alerts_nobody():
    rig = Rig(make_source("cerebras"), now=T0)
    rig.observe(JobFacts("j", Origin.LOG, T0, State.FAILED, ended_at=T0, provisional_until=T0 + 60))
    assert (rig.jobs["j"].failure_seen_at, rig.jobs["j"].attention) == (None, None)

    rig.wait(60)

    assert (rig.jobs["j"].failure_seen_at, rig.jobs["j"].attention) == (T0 + 60, "failed")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1, 7, 600]), min_size=3, max_size=3),
    st.sets(st.sampled_from(["scheduled", "ready", "stepped"])),
    st.booleans(),
    st.booleans(),
)
def test_the_table_the_metrics_and_the_spans_give_the_same_phases(gaps, lines, meta_first, live):
    scheduled, ready, stepped = itertools.accumulate(gaps)
    steps = {
        "scheduled": (scheduled, PREPARING),
        "ready": (ready, RUNNING),
        "stepped": (stepped, RUNNING, Bound.NOT_AFTER),
    }
    log = told(Origin.LOG, (0, PENDING), *(steps[name] for name in lines))
    meta = told(Origin.FILE, (0, PENDING), (scheduled, RUNNING, Bound.NOT_BEFORE))
    rig = Rig(make_source("cerebras"), now=T0)
    rig.wait(2000)
    rig.observe(JobFacts("j", Origin.LOG, T0, RUNNING, submitted_at=T0))
    for of_one_file in (meta, log) if meta_first else (log, meta):
        rig.observe(*of_one_file)
        rig.wait(1)
    rig.observe(completes="jobs" if live else None)
    rig.observe(
        JobFacts("j", Origin.LOG, rig.now, State.FAILED, ended_at=rig.now), completes="jobs"
    )

    shown = [(p["phase"], p["seconds"]) for p in Answer(job_document(rig.jobs["j"]))["phases"]]
    spans = sorted((s.start, s.end, s.name) for s in rig.spans() if s.name in PHASES)
    assert sorted((name, end - start) for start, end, name in spans) == sorted(shown)
    assert all(earlier[1] == later[0] for earlier, later in itertools.pairwise(spans))
    elapsed = rig.scrape().select("training_job_phase_elapsed_seconds")
    assert [(sample.labels["phase"], sample.value) for sample in elapsed] == shown


def test_a_span_does_not_overlap_one_that_was_sent_before_better_evidence_came():
    rig = Rig(make_source("cerebras"), now=T0)
    rig.wait(1000)
    running = JobFacts("j", Origin.LOG, rig.now, RUNNING)
    rig.observe(
        running, *told(Origin.LOG, (0, PENDING), (900, RUNNING, Bound.NOT_AFTER)), completes="jobs"
    )

    rig.observe(
        *RUN_META,
        JobFacts("j", Origin.API, rig.now, State.FAILED, ended_at=rig.now),
        completes="jobs",
    )

    extents = [(span.start - T0, span.end - T0) for span in rig.spans() if span.name in PHASES]
    assert extents == [(0, 900), (900, 1000)]


def test_a_job_whose_log_goes_on_after_a_provisional_end_is_running():
    rig = Rig(make_source("cerebras"), now=T0)
    rig.observe(JobFacts("j", Origin.LOG, T0, State.SUCCEEDED, provisional_until=T0 + 3600))
    rig.wait(1000)

    rig.observe(JobFacts("j", Origin.LOG, rig.now, RUNNING), completes="jobs")

    assert (rig.jobs["j"].state, rig.counters.finished) == ("running", {})


def test_an_outcome_that_its_input_may_yet_change_is_not_counted():
    rig = Rig(make_source("cerebras"), now=T0)
    hopeful = JobFacts("j", Origin.LOG, T0, State.SUCCEEDED, ended_at=T0, provisional_until=T0 + 60)
    rig.observe(hopeful, completes="jobs")
    rig.wait(30)
    rig.observe(JobFacts("j", Origin.LOG, rig.now, State.FAILED), completes="jobs")
    rig.wait(30)
    rig.observe(completes="jobs")

    assert rig.counters.finished == {("job", "failed"): 1}


def test_the_short_cuts_for_a_plain_history_change_no_timeline():
    chance, taken = random.Random(0), 0

    def rarely(usual, *others):
        return usual if chance.random() < 0.9 else chance.choice(others)

    for _ in range(5000):
        states = sorted(chance.sample(list(State), chance.randint(2, 4)), key=list(State).index)
        times = sorted(T0 + chance.choice((0, 0.5, 10, 20, 30)) for _ in states)
        origin, state = chance.choice(list(Origin)), rarely(states[-1], *State)
        steps = sorted(
            Transition(
                "j",
                rarely(origin, *Origin),
                rarely(at, *times),
                each,
                rarely(0, 1),
                rarely(False, True),
                rarely(Bound.EXACT, *Bound),
            )
            for at, each in zip(times, states, strict=True)
        )
        endings = [Ending(rarely(times[-1], *times), State.FAILED, T0)] * chance.randrange(2)

        assert list(timeline_of(steps, state)) == reconciled(steps, state)
        assert with_requeues(steps, endings, state) == in_attempts(steps, endings, state)
        taken += timeline_of(steps, state) is steps
    assert taken > 100

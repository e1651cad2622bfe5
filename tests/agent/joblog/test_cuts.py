"""Where a reading is cut makes no difference, nor whether lines are taken many at once."""

import random
from datetime import UTC
from itertools import pairwise

import pytest

from agent.joblog import stream
from agent.joblog.dating import _Clock
from agent.joblog.patterns import Patterns
from agent.joblog.stream import Stream, StreamState
from tests.agent.joblog.test_causes import ENDS
from tests.agent.joblog.test_progress_lines import LAYOUTS
from tests.support.job_output import loop, megatron

PARTS = [
    *(case[0] for case in (*LAYOUTS.values(), *ENDS.values())),
    loop(*range(1, 60)),
    loop(*range(1, 20), *range(5, 30)),
    "".join(map(megatron, range(1, 30))),
    "".join(f"Epoch {e} [{n}/20] loss 1.{n}\n" for e in (1, 2) for n in range(1, 21)),
    "".join(f"{n % 2}: step {n // 2} loss 1.{n}\n" for n in range(2, 40)),
]


def state_after(pieces):
    saved = None
    for piece in pieces:
        state = stream.restore(saved, StreamState) if saved else StreamState()
        (reader := Stream(state, Patterns())).feed(piece)
        saved = reader.save()
    figures, found = state.figures, reader.errors.found(state.position)
    return figures.step, str(figures.loss), figures.epoch, figures.total, found


@pytest.mark.parametrize("seed", range(5))
def test_any_lines_in_any_pieces(seed):
    chance = random.Random(seed)
    for _ in range(60):
        lines = "\n".join(chance.choices(PARTS, k=4)).encode().splitlines(keepends=True)
        cuts = sorted({0, len(lines), *chance.choices(range(len(lines)), k=3)})
        pieces = [b"".join(lines[a:b]) for a, b in pairwise(cuts)]

        assert state_after([b"".join(lines)]) == state_after(pieces) == state_after(lines), lines


def spelt_variously(chance):
    """Steps whose numbers have forms that JSON knows, and some that it does not."""
    forms = chance.sample(["1.5", "0.25", "2", "0.0", "1.5e-05", "01.5", "3.", "1e999"], k=2)
    return "".join(
        f"2026-03-02 02:10:{n:02},{chance.randrange(1000):03} step {n:02} "
        f"loss {chance.choice(forms)} | {chance.choice(['0.0', '9.5'])} samples/s\n"
        for n in range(30)
    )


def test_steps_taken_at_once_give_the_same_events(monkeypatch):
    def events(text, fewest_at_once):
        monkeypatch.setattr(stream, "_FEWEST_AT_ONCE", fewest_at_once)
        (reader := Stream(StreamState(), Patterns())).feed(text.encode())
        return repr(reader.progress.events)

    chance = random.Random(0)
    for text in (*PARTS, *(spelt_variously(chance) for _ in range(40))):
        assert events(text, 8) == events(text, 10**9), text


def test_times_read_at_once_are_the_same():
    chance, clock = random.Random(0), _Clock(UTC)
    seconds = [":00", ":05,250", ":59.000001", ":00,0", ":0", "", ":05+02:00", ":07 PM"]
    for _ in range(300):
        written = [f"2026-03-02 02:10{each}".encode() for each in chance.choices(seconds, k=2)]

        assert clock.times_of(written) == list(map(clock.time_of, written))

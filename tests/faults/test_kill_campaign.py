"""The short form of `python -m bench.faults`."""

from bench.faults import run_campaign


def test_kills_in_the_middle_of_work_lose_nothing_and_double_nothing(tmp_path):
    result = run_campaign(tmp_path, kills=6, seed=1)

    assert result.faults == []
    assert result.mid_work > 0

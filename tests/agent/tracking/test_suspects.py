"""Which nodes are suspect, and which must not be."""

from itertools import count

import pytest

from agent.model.causes import RootCause
from agent.model.ledger import Ending
from agent.tracking.suspects import CLEARING_RUN, find_suspects
from bench.suspect_nodes import DAY, measure
from exporters.views.words.nodes import node_evidence

UNKNOWN, GPU_FAULT = RootCause.UNKNOWN, RootCause.GPU_FAULT
PEOPLE = ("ada", "bob", "eve")
NODES = tuple(f"n{number}" for number in range(8))


class Cluster:
    """A quarter of its past jobs failed."""

    def __init__(self):
        self.endings, self._ids = [], count()
        for number in range(48):
            self.end(PEOPLE[number % 3], NODES[number // 6], cause=None if number % 4 else UNKNOWN)

    def end(self, user, *nodes, cause=None, name="train", named=None, gpus=1, apart=4000):
        at = (self.endings[-1].at if self.endings else 0) + apart
        self.endings.append(Ending(at, str(next(self._ids)), user, name, gpus, nodes, cause, named))

    def suspects(self, known=()):
        return [node.name for node in find_suspects(self.endings, known)]


@pytest.fixture
def cluster():
    return Cluster()


def test_a_node_that_kills_six_jobs_of_six_is_suspect_until_jobs_end_well_on_it(cluster):
    for user in PEOPLE * 2:
        cluster.end(user, "bad", cause=UNKNOWN)

    (node,) = find_suspects(cluster.endings)
    assert node_evidence(node) == (
        "6 of its last 6 jobs failed, for 3 people. Causes: 6 unknown. On other nodes, 25% of jobs "
        "failed this week. See 53, 52, 51, 50, 49."
    )
    cluster.end("ada", "bad")
    assert cluster.suspects(known={"bad"}) == ["bad"]
    for _ in range(CLEARING_RUN):
        cluster.end("ada", "bad")
    assert cluster.suspects(known={"bad"}) == []


@pytest.mark.parametrize("users", [["ada"], ["ada", "bob"]])
def test_broken_sweeps_on_one_node_do_not_make_it_suspect(cluster, users):
    for user in users * 500:
        cluster.end(user, "n0", cause=RootCause.EXCEPTION, name="sweep", apart=1)
    assert cluster.suspects() == []


def test_large_jobs_do_not_make_all_of_their_nodes_suspect(cluster):
    for user in PEOPLE * 4:
        cluster.end(user, *(f"big{number}" for number in range(16)), cause=UNKNOWN, name="large")
    assert cluster.suspects() == []


def test_only_the_node_that_large_failures_have_in_common_is_suspect(cluster):
    for number, user in enumerate(PEOPLE * 6):
        cluster.end(user, "bad", *NODES[number % 4 * 2 :][:2], cause=UNKNOWN)
        cluster.end(user, *NODES[number % 5 :][:3])
    assert cluster.suspects() == ["bad"]


def test_a_clusters_only_node_has_nothing_to_be_compared_with(cluster):
    cluster.endings.clear()
    for user in PEOPLE * 10:
        cluster.end(user, "only", cause=UNKNOWN)
    assert cluster.suspects() == []


def test_an_outage_of_the_whole_cluster_blames_no_node(cluster):
    for user in PEOPLE * 4:
        for node in NODES:
            cluster.end(user, node, cause=UNKNOWN, apart=1)
    assert cluster.suspects() == []


@pytest.mark.parametrize("cause", [RootCause.TIME_LIMIT, RootCause.DIVERGED])
def test_what_no_node_can_cause_is_not_held_against_one(cluster, cause):
    for user in PEOPLE * 9:
        cluster.end(user, "good", cause=cause)
    assert cluster.suspects() == []


@pytest.mark.parametrize(
    ("nodes", "named", "gpus", "suspects"),
    [
        (NODES, "n3.cluster.example", 64, ["n3"]),
        (NODES, None, 64, []),
        (["n2"], None, 1, ["n2"]),
        ([], "worker-4", None, ["worker-4"]),
        (["n2"], None, 0, []),
    ],
)
def test_a_gpu_fault_makes_only_the_node_that_it_names_suspect(
    cluster, nodes, named, gpus, suspects
):
    cluster.end("ada", *nodes, cause=GPU_FAULT, named=named, gpus=gpus)
    assert cluster.suspects() == suspects


def test_a_sweep_that_finds_no_gpu_on_any_node_blames_none(cluster):
    for node in NODES:
        cluster.end("ada", node, cause=GPU_FAULT, name="sweep", apart=5)
    assert cluster.suspects() == []


def test_a_month_of_500_nodes():
    result = measure(seed=1, kill_share=0.9, every=3 * DAY, causes=True)

    assert 0.22 < result.failed_share < 0.28
    assert len(result.false_suspects) <= 1
    assert result.missed == 0

from agent.model.inventory import Inventory, Node, Pool, WorkerCache
from agent.model.observations import Batch
from agent.tracking.step import Pass
from tests.support.rig import Rig, make_source


def test_each_part_is_replaced_whole_and_leaves_when_it_goes_stale():
    rig = Rig(make_source("cerebras"))

    def report(fresh_for, **parts):
        batch = Batch(inventories=[Inventory(**parts)])
        rig.engine.apply("cerebras", batch, rig.now, completed=Pass("poll", rig.now, fresh_for))

    report(600, worker_caches=(WorkerCache("w1", 0.5),))
    report(90, nodes=(Node("gone", healthy=True),))
    report(90, nodes=(Node("a", healthy=False),) * 2, pools=(Pool("p", "CSX", float("inf"), 1),))
    scrape = rig.scrape()
    assert scrape.labels("training_node_healthy")["node_name"] == "a"
    assert scrape.value("training_capacity_limit_accelerators") == float("inf")
    assert scrape.value("training_capacity_available_accelerators") is None

    rig.wait(90)

    scrape = rig.scrape()
    assert scrape.select("training_node_healthy") == []
    assert scrape.value("training_worker_cache_usage_ratio", node_name="w1") == 0.5

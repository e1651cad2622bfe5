"""Polling a simulated Slurm: what the captures and the real cluster's story do not show."""

from dataclasses import replace

import pytest

from agent.collect.plugin.collectors import PollContext, PollError, UnavailableError
from agent.sources.slurm import fields
from agent.sources.slurm.capacity import read_inventory
from agent.sources.slurm.commands import split_rows
from agent.sources.slurm.mappings import explain_wait
from agent.sources.slurm.output_paths import output_paths
from agent.sources.slurm.pollers import advise
from exporters.views.words.jobs import next_step

DAY = 86400


def running(slurm, rig, name="a", **fields):
    job = slurm.submit(name, rig.now - 60, **fields)
    slurm.start(job, rig.now - 30)
    return job


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]


async def test_each_requeue_is_an_attempt_with_its_cause_and_size(slurm, make_rig):
    rig = make_rig()
    job = running(slurm, rig)
    await rig.poll()
    for state in ("PREEMPTED", "NODE_FAIL"):  # both between two polls
        rig.wait(100)
        slurm.requeue(job, state, rig.now)
        job.gpus -= 2
        slurm.start(job, rig.now + 20)
    rig.wait(100)

    await rig.poll()

    seen = rig.jobs[job.id]
    assert outcomes(seen) == ["preempted", "restarted", None]
    assert [restart.cause for restart in seen.restarts] == ["preempted", "hardware"]
    assert [row.accelerators for row in rig.ledger] == [8, 6, 4]
    assert rig.scrape().total("training_jobs_finished_total") == 0


async def test_a_failure_stays_one_although_a_later_requeue_overwrites_it(slurm, make_rig):
    rig = make_rig(history="1h")
    job = running(slurm, rig)
    slurm.finish(job, "FAILED", rig.now)
    await rig.poll()
    slurm.requeue(job, "REQUEUED", rig.now + 10)  # which accounting gives as the attempt's end
    rig.wait(20)

    await rig.poll("jobs", "history")

    assert outcomes(rig.jobs[job.id]) == ["failed", None]
    assert rig.ledger[0].held_seconds == 30


async def test_history_does_not_take_a_preemption_for_an_end(slurm, make_rig):
    rig = make_rig(history="1h")
    job = running(slurm, rig)
    await rig.poll()
    rig.wait(50)
    slurm.requeue(job, "PREEMPTED", rig.now)

    await rig.poll("history")

    assert rig.jobs[job.id].state == "running"


@pytest.mark.parametrize("gap", [600, 40 * DAY], ids=["soon", "when only the ledger remembers"])
async def test_a_reused_id_is_a_new_job(slurm, make_rig, gap):
    rig = make_rig()
    first = running(slurm, rig)
    slurm.finish(first, "FAILED", rig.now + 1)
    await rig.poll()
    slurm.unlist(first)
    slurm.accounted.clear()
    for _ in range(3):
        rig.wait(gap / 3)
    second = running(slurm, rig, number=first.number)
    await rig.poll()
    slurm.requeue(second, "REQUEUED", rig.now)

    await rig.poll()

    assert [(row.job_id, row.outcome) for row in rig.ledger] == [
        (first.id, "failed"), (f"{first.id}~2", "restarted"), (f"{first.id}~2", None),
    ]  # fmt: skip


async def test_a_large_array_is_one_job_until_its_tasks_start(slurm, make_rig):
    rig = make_rig()
    rest = slurm.submit("sweep", rig.now - 60, array=7, tasks="1-9999%4")
    task = running(slurm, rig, "sweep", array=7, tasks="0")
    await rig.poll()
    assert {id_: (job.run_id, job.facts.tasks) for id_, job in rig.jobs.items()} == {
        "7_0": ("7", 1), "7_9999": ("7", 9999),
    }  # fmt: skip

    slurm.requeue(task, "PREEMPTED", rig.now)
    rest.tasks = "0,1-9999%4"  # Slurm folds the requeued task back in
    slurm.unlist(task)
    await rig.poll()
    assert (rig.jobs["7_0"].state, outcomes(rig.jobs["7_0"])) == ("pending", ["preempted", None])
    assert (await rig.poll()).observations == []

    rest.tasks = "9999"
    slurm.listed.append(task)
    for each in (rest, task):
        slurm.start(each, rig.now)
    await rig.poll()
    assert [(job.state, job.facts.tasks, len(job.attempts)) for job in rig.jobs.values()] == [
        ("running", 1, 2), ("running", 1, 1),
    ]  # fmt: skip


def states(rig):
    return {job_id: (job.state, job.facts.tasks) for job_id, job in rig.jobs.items()}


def cancel_without_naming_tasks(slurm, array, at):
    """After `scancel --user`, only accounting still says which tasks were waiting."""
    slurm.finish(array, "CANCELLED", at)
    slurm.listed[slurm.listed.index(array)] = replace(array, array=None, tasks="N/A")
    slurm.publish()


async def test_a_cancelled_array_stays_one_job_although_its_row_names_no_task(slurm, make_rig):
    rig = make_rig(history="1h")
    array = slurm.submit("sweep", rig.now - 60, number=7, array=7, tasks="0-99")
    await rig.poll()
    cancel_without_naming_tasks(slurm, array, rig.now)

    await rig.poll()
    assert states(rig) == {"7_99": ("cancelled", 100)}

    rig.restart()
    await rig.poll("jobs", "history")
    assert states(rig) == {"7_99": ("cancelled", 100)}


async def test_an_array_that_is_first_met_after_its_cancel_counts_once(slurm, make_rig):
    rig = make_rig(history="1h")
    array = slurm.submit("sweep", rig.now - 60, number=7, array=7, tasks="0-99")
    cancel_without_naming_tasks(slurm, array, rig.now)

    await rig.poll("jobs", "history")

    assert [(row.job_id, row.outcome) for row in rig.ledger] == [("7", "cancelled")]


async def test_an_array_whose_cancel_the_controller_has_forgotten(slurm, make_rig):
    rig = make_rig()
    array = slurm.submit("sweep", rig.now - 60, number=7, array=7, tasks="0-99")
    await rig.poll()
    slurm.finish(array, "CANCELLED", rig.now)
    slurm.unlist(array)

    await rig.poll()

    assert states(rig) == {"7_99": ("cancelled", 100)}


async def test_the_last_tasks_of_an_array_are_cancelled(slurm, make_rig):
    rig = make_rig()
    array = slurm.submit("sweep", rig.now - 60, number=7, array=7, tasks="0-99")
    await rig.poll()
    array.tasks = "0-39"  # neither command keeps a trace of the others
    slurm.publish()

    await rig.poll()

    assert states(rig) == {"7_39": ("pending", 40), "7_99": ("cancelled", 1)}
    assert rig.jobs["7_99"].ended_at == rig.now


async def test_a_boot_and_a_pause_are_phases_of_one_attempt(slurm, make_rig):
    rig = make_rig()
    job = running(slurm, rig)
    for state in ("CONFIGURING", "RUNNING", "SUSPENDED", "SUSPENDED", "RUNNING", "RUNNING"):
        job.state = state
        slurm.publish()
        rig.restart()
        rig.wait(60)
        await rig.poll()

    phases = [(phase.name, phase.attempt) for phase in rig.jobs[job.id].phases]
    assert phases == [
        (name, 0) for name in ("pending", "preparing", "running", "pending", "running")
    ]


async def test_a_dependency_stays_linked_after_it_is_met(slurm, make_rig):
    rig = make_rig()
    first, other = running(slurm, rig), running(slurm, rig)
    dependency = f"afterok:{first.id}(unfulfilled),after:{other.id}+5(unfulfilled)"
    second = slurm.submit("b", rig.now, reason="Dependency", dependency=dependency)
    await rig.poll()
    assert rig.jobs[second.id].diagnosis.blocked_by == (first.id, other.id)

    slurm.finish(first, "COMPLETED", rig.now)
    slurm.start(second, rig.now + 1)
    await rig.poll()

    job = rig.jobs[second.id]
    assert ([relation.job_id for relation in job.relations], job.waiting_for) == ([first.id], ())


@pytest.mark.parametrize(
    ("expected", "attention"), [({}, None), ({"expected_failures": []}, "failed")]
)
async def test_the_time_limit_alerts_only_if_asked(slurm, make_rig, expected, attention):
    rig = make_rig(**expected)
    job = running(slurm, rig)
    await rig.poll()
    assert rig.jobs[job.id].times_out_at == int(job.started_at) + DAY
    slurm.finish(job, "TIMEOUT", rig.now)

    await rig.poll()

    seen = rig.jobs[job.id]
    assert (seen.facts.failure.reason, seen.attention) == ("time_limit", attention)
    assert bool(seen.failure_seen_at) == bool(attention)


@pytest.mark.parametrize(
    "filter_",
    [
        {"users": ["alice", "al"]},
        {"accounts": ["research"]},
        {"partitions": ["train"]},
        {"gpu_jobs_only": True},
    ],
)
async def test_a_filter_holds_for_the_queue_and_for_history(slurm, make_rig, filter_):
    rig = make_rig(history="1h", **filter_)
    other = {"user": "bob", "account": "other", "partition": "spot", "gpus": 0}
    wanted = [slurm.submit("a", rig.now, partition="spot,train"), running(slurm, rig)]
    _, unwanted = slurm.submit("b", rig.now, **other), running(slurm, rig, **other)
    for job in (wanted[1], unwanted):
        slurm.finish(job, "COMPLETED", rig.now - 5)
        slurm.unlist(job)

    await rig.poll("jobs", "history")

    assert rig.jobs.keys() == {job.id for job in wanted}
    assert {row.team for row in rig.ledger} == {"research"}


async def test_the_account_is_exported_as_the_team_unless_that_is_left_to_the_map(slurm, make_rig):
    rig = make_rig()
    job = running(slurm, rig)
    await rig.poll()
    assert rig.jobs[job.id].labels == {"team": "research"}
    rig.engine.close()

    rig = make_rig(account_as_team=False)
    job = running(slurm, rig)
    await rig.poll()
    assert (rig.jobs[job.id].labels, rig.jobs[job.id].stated_owner) == ({}, ("alice", None))


async def test_history_is_read_once_in_windows_of_a_day_at_most(slurm, make_rig):
    rig = make_rig(history="3d")
    for days in (5, 2.5, 0.5):
        job = slurm.submit("old", rig.now - days * DAY - 2 * DAY)
        slurm.start(job, job.submitted_at + 60)
        slurm.finish(job, "FAILED", rig.now - days * DAY)
        slurm.unlist(job)

    await rig.poll("jobs", "history")
    calls = len(slurm.calls())
    rig.restart()
    await rig.poll("jobs", "history")

    assert (calls, len(slurm.calls())) == (1 + 3, 2 + 3)
    assert [(job.predates_agent, job.attention) for job in rig.jobs.values()] == [
        (True, None),
        (True, "failed"),
    ]
    assert [row.held_seconds for row in rig.ledger] == [2 * DAY - 60] * 2


async def test_jobs_that_left_the_queue_unseen_cost_one_call(slurm, make_rig):
    rig = make_rig()
    jobs = [running(slurm, rig) for _ in range(30)]
    await rig.poll()
    for job in jobs:
        slurm.finish(job, "OUT_OF_MEMORY", rig.now)
        slurm.unlist(job)

    await rig.poll()

    assert [call[0] for call in slurm.calls()] == ["squeue", "squeue", "sacct"]
    assert {(job.state, job.facts.failure.reason) for job in rig.jobs.values()} == {
        ("failed", "out_of_memory")
    }


@pytest.mark.parametrize("fault", [None, "Problem talking to the database"])
async def test_a_job_that_was_last_listed_after_its_end_still_ends(slurm, make_rig, fault):
    rig = make_rig(history="1h")
    job, ended_at = running(slurm, rig), int(rig.now) - 10
    slurm.finish(job, "COMPLETING", ended_at)
    await rig.poll()
    job.state, slurm.faults["sacct"] = "COMPLETED", fault
    slurm.unlist(job)

    await rig.poll()
    assert rig.jobs[job.id].state == ("stopping" if fault else "succeeded")

    slurm.faults.clear()
    slurm.publish()
    await rig.poll()
    assert (rig.jobs[job.id].state, rig.jobs[job.id].ended_at) == ("succeeded", ended_at)


async def test_only_changed_rows_are_news_unless_the_last_poll_was_not_committed(slurm, make_rig):
    rig = make_rig()
    changed, _ = running(slurm, rig), running(slurm, rig)
    await rig.poll()
    slurm.finish(changed, "COMPLETED", rig.now)

    lost = await rig.source.pollers[0].poll(PollContext(rig.now, rig.jobs, rig.cursors))
    await rig.poll()

    assert {seen.job_id for seen in lost.observations} == {changed.id}
    assert rig.jobs[changed.id].state == "succeeded"


async def test_slurms_estimate_is_kept_until_it_moves_far(slurm, make_rig):
    rig = make_rig()
    job, start = slurm.submit("a", rig.now), int(rig.now) + DAY
    kept = []
    for estimate in (start, start + 600, start + DAY, None):
        job.expected_start = estimate
        slurm.publish()
        await rig.poll()
        kept.append(rig.jobs[job.id].facts.wait.expected_start)

    assert kept == [start, start, start + DAY, None]


async def test_check_tells_of_private_data_and_of_missing_accounting(slurm, make_rig):
    rig = make_rig()
    slurm.configuration = {"PrivateData": "accounts,jobs"}
    slurm.faults["sacct"] = "Slurm accounting storage is disabled"
    slurm.publish()

    (note,) = await advise(rig.source.settings)
    with pytest.raises(UnavailableError, match="costs only history"):
        await rig.poll("jobs", "history")

    assert note.found.startswith("PrivateData hides jobs")


async def test_output_that_is_not_slurms_never_means_no_jobs(make_rig):
    with pytest.raises(PollError, match="printed other fields"):
        await make_rig(squeue=["echo", "Welcome to the cluster"]).poll()


def test_a_name_may_begin_with_a_line_break():
    output = b"1@@\nx\ny@@a@@\n2@@y@@b@@\n" * 20_000  # so that blocks end at each kind of line
    assert split_rows(output, "@@", 3) == ["1\0\nx\ny\0a", "2\0y\0b"] * 20_000


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("QOSMaxGRESPerJob", "unschedulable"),
        ("AssocMaxWallDurationPerJobLimit", "unschedulable"),
        ("launch failed requeued held", "unschedulable"),
        ("ReservationDeleted", "unschedulable"),
        ("ReqNodeNotAvail, Reserved for maintenance", "intended"),
        ("AssocMaxJobsLimit", "concurrency_limit"),
        ("MaxGRESPerAccount", "quota"),
        ("AssocGrpBillingMinutes", "quota"),
        ("Prolog", "unknown"),
        (None, "unknown"),
    ],
)
def test_reasons_that_the_story_does_not_reach(words, reason):
    assert explain_wait(words)[0] == reason


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu:4", {"": 4}),
        ("gres/gpu", {"": 1}),
        ("gres/gpu:a100", {"a100": 1}),
        ("gres:gpu:3090:2", {"3090": 2}),
        ("gpu:a100:2(S:0,1),gpu:1g.5gb:7(IDX:2-5,7),shard:8", {"a100": 2, "1g.5gb": 7}),
        ("gpumem:80,(null)", {}),
    ],
)
def test_gpus_in_a_list_of_resources(gres, gpus):
    assert fields.gpus_by_type(gres) == gpus


def test_the_symbols_in_an_output_path():
    row = {"jobid": "21", "arrayjobid": "15", "arraytaskid": "3", "name": "a%j", "username": "al"}
    row |= {"nodelist": "n[07-09]", "restartcnt": "0", "workdir": "/work"}
    paths = output_paths(row | {"stdout": "%u/%x-%A_%3a-%N-%%.out", "stderr": "/logs/%j.err"})

    assert paths == ("/logs/21.err", "/work/al/a%j-15_003-n07-%.out")


def sizes(rig):
    return {job.facts.name: job.facts.accelerators for job in rig.jobs.values()}


async def test_with_default_accounting_gpus_come_from_the_request_and_stay(slurm, make_rig):
    rig = make_rig(history="1h")
    slurm.configuration["AccountingStorageTRES"] = "cpu,mem,node"
    two_nodes = {"NodeList": "h[1-2]", "tres-alloc": "cpu=32,node=2", "NumNodes": "2"}
    shown = {
        "per-node": two_nodes,
        "per-job": {"tres-per-node": "N/A", "tres-per-job": "gres:gpu:3"},
        "per-task": {"tres-per-node": "N/A", "tres-per-task": "cpu=2,gres/gpu=2", "NumTasks": "3"},
        "exclusive": two_nodes | {"OverSubscribe": "NO"},
        "part of a node": {"OverSubscribe": "NO", "tres-alloc": "cpu=2"},
        "unlisted node": {"OverSubscribe": "NO", "NodeList": "x1"},
        "no request": {"tres-per-node": "N/A"},
    }
    jobs = [running(slurm, rig, name, gpus=1, shown=own) for name, own in shown.items()]
    expected = dict(zip(shown, (2, 3, 6, 16, 1, None, None), strict=True))
    await rig.poll()
    assert sizes(rig) == expected

    jobs[0].state, jobs[0].shown = "COMPLETING", {}  # one of its two nodes is done
    slurm.publish()
    await rig.poll()
    assert sizes(rig) == expected

    for job in (*jobs, running(slurm, rig, "only in sacct")):
        slurm.finish(job, "COMPLETED", rig.now)
        slurm.unlist(job)
    rig.wait(60)
    await rig.poll("jobs", "history")

    assert sizes(rig) == expected | {"only in sacct": None}
    assert [row.accelerators for row in rig.ledger] == [*expected.values(), None]


async def test_a_job_without_gpus_counts_0_where_the_site_tracks_them(slurm, make_rig):
    rig = make_rig(history="1h")
    running(slurm, rig, "alone", gpus=0)
    await rig.poll()
    assert sizes(rig) == {"alone": 0}

    slurm.finish(job := running(slurm, rig, "past", gpus=0), "COMPLETED", rig.now - 5)
    slurm.unlist(job)
    await rig.poll("history")
    assert sizes(rig) == {"alone": 0, "past": 0}


def test_an_array_task_with_no_output_option_writes_to_the_arrays_default():
    row = {"jobid": "21", "arrayjobid": "15", "arraytaskid": "3", "name": "a", "username": "al"}
    row |= {"nodelist": "n1", "restartcnt": "0", "workdir": "/w", "stdout": "/w/slurm-21.out"}

    assert output_paths(row) == ("/w/slurm-15_3.out",)
    assert output_paths(row | {"arraytaskid": "N/A"}) == ("/w/slurm-21.out",)
    assert output_paths(row | {"stdout": "/w/slurm-%j.out"}) == ("/w/slurm-21.out",)


QOS_REFUSED = "Job's QOS not permitted to use this partition (train allows high not normal)"


@pytest.mark.parametrize(
    ("words", "more", "reason", "advice"),
    [
        ("DependencyNeverSatisfied", {}, "unschedulable", "change its Dependency"),
        ("InvalidAccount", {}, "unschedulable", "Give it an account"),
        ("InvalidAccount", {"account": "(null)"}, "unknown", "platform's own tools"),
        (QOS_REFUSED, {}, "unschedulable", "Give it a QOS"),
        (QOS_REFUSED, {"partition": "train,spot"}, "capacity", "Wait"),
        (QOS_REFUSED.replace("QOS", "account"), {}, "unschedulable", "Give it an account"),
        ("uid 1000 not in group permitted to use this partition", {}, "unschedulable", "group"),
        ("Reservation r1 was deleted", {}, "unschedulable", "reservation is gone"),
        ("launch failed requeued held", {}, "unschedulable", "scontrol release"),
        ("QOSMinGRES", {}, "unschedulable", "Ask for more"),
        ("PartitionTimeLimit", {}, "unschedulable", "less time"),
        ("QOSMaxGRESPerJob", {}, "unschedulable", "Ask for less"),
        ("AssocGrpBillingMinutes", {}, "quota", "used up"),
        ("AssocGrpGRESRunMinutes", {}, "quota", "same limit"),
        ("Licenses", {}, "capacity", "licence"),
    ],
)
async def test_the_advice_fits_slurms_reason(slurm, make_rig, words, more, reason, advice):
    rig = make_rig()
    job = slurm.submit("a", rig.now, reason=words, **more)

    await rig.poll()

    assert rig.jobs[job.id].diagnosis.reason == reason
    assert advice in next_step(rig.jobs[job.id])


@pytest.mark.parametrize(
    ("state", "healthy"),
    [
        ("allocated+cloud+not_responding+powering_up", True),
        ("idle+not_responding", False),
        ("idle*", False),
        ("down+not_responding+powering_up", False),
    ],
)
def test_a_node_that_is_powering_up_is_healthy(state, healthy):
    row = {"nodelist": "n1", "partitionname": "p", "available": "up", "statecomplete": state}
    inventory = read_inventory([row | {"gres": "gpu:4", "gresused": "", "reason": "none"}], ())

    assert (inventory.nodes[0].healthy, inventory.totals[0].limit) == (healthy, 4 * healthy)


async def test_no_variable_sends_squeue_to_another_cluster_than_sacct(make_rig, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    rig = make_rig(squeue=["sh", "-c", 'printf %s "$SLURM_CLUSTERS"'])

    assert (await rig.poll()).observations == []


@pytest.mark.parametrize("accounting", [None, "Slurm accounting storage is disabled"])
@pytest.mark.parametrize(
    ("begins", "restarts"),
    [((60, 60, 60, 60), 0), ((0, 121, 121, 121), 3), ((0, 120, 120, 120), 3)],
    ids=["scrontab", "requeued", "requeued on the minute by chance"],
)
async def test_the_next_run_of_a_cron_job_is_no_restart(
    slurm, make_rig, accounting, begins, restarts
):
    rig = make_rig(now=(at := 1_800_000_000))
    slurm.faults["sacct"] = accounting
    job = slurm.submit("a", at)
    for number, delay in enumerate(begins):
        if number:
            slurm.requeue(job, "REQUEUED", at)
        job.shown = {"EligibleTime": str(at + delay)}
        slurm.start(job, at + delay)
        rig.now = at = at + 300
        await rig.poll()

    assert len(rig.jobs[job.id].attempts) == 4
    assert rig.scrape().total("training_run_restarts_total") == restarts
    assert rig.scrape().total("training_job_restarts_total") == restarts


async def test_running_a_job_again_after_its_success_is_no_restart(slurm, make_rig):
    rig = make_rig()
    job = running(slurm, rig)
    slurm.finish(job, "COMPLETED", rig.now)
    await rig.poll()
    slurm.requeue(job, "REQUEUED", rig.now + 10)
    rig.wait(20)

    await rig.poll()

    assert (outcomes(rig.jobs[job.id]), rig.jobs[job.id].restarts) == (["succeeded", None], ())


@pytest.mark.parametrize(
    ("fault", "after_a_minute", "after_an_hour"),
    [
        (None, ("running", False), ("unknown", True)),
        ("Problem talking to the database", ("running", False), ("unknown", False)),
        ("Slurm accounting storage is disabled", ("unknown", True), ("unknown", True)),
    ],
)
async def test_one_empty_list_loses_no_job(slurm, make_rig, fault, after_a_minute, after_an_hour):
    rig = make_rig()
    job = running(slurm, rig)
    await rig.poll()

    async def seen_after(seconds):
        rig.wait(seconds)
        await rig.poll()
        return rig.jobs[job.id].state, rig.jobs[job.id].missing

    slurm.faults["sacct"] = fault
    slurm.unlist(job)
    assert await seen_after(60) == ("running", False)
    assert await seen_after(60) == after_a_minute
    assert await seen_after(3600) == after_an_hour

    slurm.listed.append(job)
    slurm.publish()
    assert await seen_after(60) == ("running", False)


async def test_waiting_jobs_do_not_shorten_the_next_window(slurm, make_rig, monkeypatch):
    monkeypatch.setattr("agent.sources.slurm.history._ROWS_PER_POLL", 3)
    rig = make_rig(history="4d")
    for _ in range(3):
        slurm.submit("waiting", rig.now - 5 * DAY)

    for _ in range(4):
        await rig.poll("jobs", "history")

    assert rig.state.record.read_back == pytest.approx((rig.now - 4 * DAY, rig.now), abs=60)

"""Slurm jobs that carry on each other's training, and sweeps, through the source and its views."""

from types import SimpleNamespace

import pytest

from agent.collect.runner.polling import context_of
from agent.model.events import EVENT_KINDS, Subscription
from exporters.views.words.messages import message_of
from exporters.web.pages.render import job_page
from tests.support.job_output import bar, traceback, trainer
from tests.support.pages import views
from tests.support.rig import PollingRig
from tests.support.runs import page_of
from traintrace.ask.why import story
from traintrace.demo.slurm import SlurmCluster

T0 = 1_790_000_000.0


class Cluster:
    def __init__(self, folder):
        self.slurm = SlurmCluster(folder / "cluster")
        settings = {**self.slurm.settings, "watch": [str(self.slurm.home)]}
        self.rig = PollingRig("slurm", folder, settings, now=T0)
        everything = Subscription("r", frozenset(EVENT_KINDS), frozenset(), 1e9)
        self.rig.set_policy(subscriptions=(everything,))

    def submit(self, name="long", **fields):
        waits = {"reason": "Dependency"} if "dependency" in fields else {}
        return self.slurm.submit(name, self.rig.now, **waits, **fields)

    async def train(self, job, steps, end=None, of=380, loss=2.0, last=""):
        """Run a job that logs a step in every ten seconds."""
        self.slurm.start(job, self.rig.now)
        await self.rig.poll("jobs", "files")
        for step in steps:
            with self.slurm.output_of(job).open("a") as output:
                output.write(f"step {step}/{of} loss {loss}\n" + last * (step == steps[-1]))
            self.rig.wait(9)
            await self.rig.poll("files")
        if end:
            self.slurm.finish(job, end, self.rig.now)
            await self.rig.poll("jobs", "files")

    def run_of(self, job):
        return views(self.rig).run("slurm", job.id)

    def outcome_of(self, job):
        return views(self.rig).run_status({"source": "slurm", "job_id": job.id})["outcome"]

    def why(self, job):
        run, own = self.run_of(job).typed, views(self.rig).job("slurm", job.id).typed
        return "\n".join(story(own, own, run, SimpleNamespace(page_url=str)))

    def messages(self):
        waiting, _ = self.rig.engine.waiting_notifications("r", self.rig.now)
        reader = views(self.rig).reader
        return [message_of(e, None, reader) for e in waiting.values()]


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


@pytest.mark.parametrize("how", ["dependency", "singleton"])
async def test_a_chain_is_one_run(cluster, how):
    jobs = [cluster.submit()]
    for _ in range(3):
        after = f"afterany:{jobs[-1].id}" if how == "dependency" else how
        jobs.append(cluster.submit(dependency=f"{after}(unfulfilled)"))
    await cluster.train(jobs[0], range(10, 170, 10))
    run = cluster.run_of(jobs[3])
    assert (run["run_id"], run["state"]) == (jobs[0].id, "running")
    assert run["jobs_to_follow"] == [job.id for job in jobs[1:]]

    cluster.slurm.finish(jobs[0], "TIMEOUT", cluster.rig.now)
    await cluster.rig.poll("jobs", "files")
    assert cluster.outcome_of(jobs[0]) is None
    await cluster.train(jobs[1], range(110, 390, 10), "COMPLETED")
    for spare in jobs[2:]:
        cluster.slurm.finish(spare, "CANCELLED", cluster.rig.now)
    await cluster.rig.poll("jobs", "files")
    cluster.rig.restart()

    run = cluster.run_of(jobs[1])
    steps = [(each["first_step"], each["last_step"], each["linked_by"]) for each in run["attempts"]]
    assert steps == [(10, 160, None), (110, 380, how)]
    assert (run["time_budget"]["lost"], run["time_budget"]["queue"]) == (60, 2)
    assert run["attempts"][1]["time_budget"]["queue"] == 2
    assert (cluster.outcome_of(jobs[0]), len(run["training"])) == ("succeeded", 44)
    assert "1m was lost to one time-out" in run["summary"]
    assert "Its jobs are one run because each" in cluster.why(jobs[1])
    assert len({span.span_id for span in cluster.rig.spans()}) == len(cluster.rig.spans())


@pytest.mark.parametrize(
    ("steps", "fields", "is_linked"),
    [
        ((60, 70), {}, True),
        ((30, 40), {}, True),
        ((10, 20), {}, False),
        ((500, 510), {}, False),
        ((60, 70), {"name": "other"}, False),
        ((60, 70), {"user": "bob"}, False),
    ],
)
async def test_a_name_alone_links_nothing_but_a_resume_does(cluster, steps, fields, is_linked):
    first = cluster.submit()
    await cluster.train(first, range(10, 60, 10), "TIMEOUT")
    sent = {span.span_id: span for span in cluster.rig.spans()}

    await cluster.train(second := cluster.submit(**fields), steps)

    assert (cluster.rig.jobs[second.id].run_id == first.id) == is_linked
    assert all(sent.setdefault(span.span_id, span) == span for span in cluster.rig.spans())


async def test_a_dependency_that_is_never_met_leaves_the_run_failed(cluster):
    first = cluster.submit()
    second = cluster.submit(dependency=f"afterok:{first.id}(unfulfilled)")
    await cluster.train(first, [10])
    second.reason = "DependencyNeverSatisfied"

    await cluster.train(first, [20], "FAILED")

    assert (cluster.outcome_of(second), cluster.rig.jobs[first.id].attention) == ("failed",) * 2


async def test_a_chain_that_only_accounting_tells_of(cluster):
    slurm, at = cluster.slurm, T0 - 9000
    jobs = [slurm.submit("long", at, eligible_at=at + 1000 * n) for n in range(3)]
    for job, end in zip(jobs, ("TIMEOUT", "TIMEOUT", "COMPLETED"), strict=True):
        slurm.start(job, job.eligible_at + 5)
        slurm.finish(job, end, job.eligible_at + 998)
        slurm.unlist(job)
    await cluster.rig.poll("jobs", "history", "history")
    (files,) = (each for each in cluster.rig.source.pollers if each.on_request)
    context = context_of(cluster.rig.engine.snapshot, "slurm", cluster.rig.now)
    cluster.rig.apply(await files.on_request(context, list(cluster.rig.jobs.values())))

    run = cluster.run_of(jobs[2])

    assert [each["linked_by"] for each in run["attempts"]] == [None, "released", "released"]
    assert (run["state"], run["time_budget"]["queue"]) == ("succeeded", 19)


@pytest.mark.parametrize(("total", "chained"), [(3800, False), (3800, True), (900, False)])
async def test_a_job_that_cannot_finish_in_its_time(cluster, total, chained):
    job = cluster.submit(shown={"TimeLimit": "20:00"})
    if chained:
        cluster.submit(dependency=f"afterany:{job.id}(unfulfilled)")
    cluster.slurm.output_of(job).write_text("step 140/380 loss 2\nSaved checkpoint\n")

    await cluster.train(job, range(150, 250, 10), of=total)

    known, warned = cluster.rig.jobs[job.id], total > 900 and not chained
    assert known.estimated_end.at == pytest.approx(cluster.rig.now + total - 240)
    assert (known.attention == "will_time_out") == warned
    assert ("It will take 3 more jobs" in cluster.why(job)) == (total > 900)
    told = [each.body for each in cluster.messages() if "will not finish" in each.title]
    assert ["100 steps before its latest, and 1m40s of work" in each for each in told] == [
        True
    ] * warned


async def test_a_sweep_has_a_table_and_one_message(cluster):
    tasks = [cluster.submit("sweep", array=9000, tasks=str(n)) for n in (2, 10, 3, 1)]
    oom = traceback("torch.OutOfMemoryError: CUDA out of memory")
    await cluster.train(tasks[0], [10], "FAILED", loss=0.1, last=oom)
    await cluster.train(tasks[1], [10], "COMPLETED", last=oom)
    await cluster.train(tasks[2], [10], "COMPLETED", loss=0.5)
    assert cluster.messages() == []

    await cluster.train(tasks[3], [10], "COMPLETED", loss=0.7)
    cluster.rig.wait(86400)

    (message,) = cluster.messages()
    run = cluster.run_of(tasks[0])
    assert (message.title, message.tone) == ("sweep ended with 2 succeeded, 2 failed", "failure")
    assert [task["job_id"] for task in run["tasks"]] == [f"9000_{n}" for n in (1, 2, 3, 10)]
    for output in (message.body, cluster.why(tasks[0]), page_of(cluster.rig, tasks[0].id)):
        assert "2 failed (9000_2, 9000_10). Out of GPU memory" in output
        assert "The best final loss is 0.5, of 9000_3." in output


async def test_a_record_tells_the_wait_for_a_predecessor_from_the_queue(cluster):
    first = cluster.submit()
    second = cluster.submit(dependency=f"afterany:{first.id}(unfulfilled)")
    await cluster.train(first, [10, 20, 30], "TIMEOUT")
    cluster.rig.wait(60)
    await cluster.train(second, [40])

    timeline = cluster.why(second).partition("Timeline")[2]

    assert f"Chained behind {first.id} for 32s" in timeline
    assert "Pending for 1m2s" in timeline


async def test_an_exit_with_0_after_a_crash_is_not_green(cluster):
    job = cluster.submit()
    await cluster.train(job, [10], "COMPLETED", last=traceback("ValueError: bad batch"))

    own = views(cluster.rig).job("slurm", job.id)

    assert own["state"] == "succeeded"
    for page in (job_page(own.typed), page_of(cluster.rig, job.id)):
        assert 'class="badge failed"' in page
        assert "succeeded" not in page


@pytest.mark.parametrize("end", ["CANCELLED", "lost"])
async def test_a_sweep_ends_with_its_message_however_its_last_task_goes(cluster, end):
    first, last = (cluster.submit("sweep", array=9000, tasks=str(n)) for n in (1, 2))
    await cluster.train(first, [10], "FAILED")
    await cluster.train(last, [10])
    cluster.rig.restart()

    if end == "lost":
        cluster.slurm.accounted.remove(last)
        cluster.slurm.unlist(last)
    else:
        cluster.slurm.finish(last, end, cluster.rig.now)
    for _ in range(4):
        await cluster.rig.poll("jobs", "files")
        cluster.rig.wait(600)
        cluster.rig.restart()

    word = "unknown" if end == "lost" else "cancelled"
    assert [each.title for each in cluster.messages()] == [f"sweep ended with 1 {word}, 1 failed"]


async def test_a_sweeps_message_goes_by_the_failure_that_concerns_most_people(cluster):
    tasks = [cluster.submit("sweep", array=9000, tasks=str(n)) for n in (1, 2)]
    for task, error in zip(tasks, ("OSError: No space left", "KeyError: 'a'"), strict=True):
        await cluster.train(task, [10], "FAILED", last=traceback(error))

    waiting, _ = cluster.rig.engine.waiting_notifications("r", cluster.rig.now)
    assert [event.root_cause for event in waiting.values()] == ["disk_full"]


async def test_jobs_that_were_cancelled_before_their_turn_follow_nothing(cluster):
    jobs = [cluster.submit(shown={"TimeLimit": "20:00"})]
    for _ in range(2):
        jobs.append(cluster.submit(dependency=f"afterany:{jobs[-1].id}(unfulfilled)"))
    await cluster.train(jobs[0], range(10, 110, 10), of=3800)
    assert cluster.rig.jobs[jobs[0].id].attention is None

    for spare in jobs[1:]:
        cluster.slurm.finish(spare, "CANCELLED", cluster.rig.now)
    await cluster.rig.poll("jobs", "files")
    assert cluster.rig.jobs[jobs[0].id].attention == "will_time_out"

    cluster.slurm.finish(jobs[0], "TIMEOUT", cluster.rig.now)
    await cluster.train(resumed := cluster.submit(), [90, 100, 110])
    assert cluster.rig.jobs[resumed.id].run_id == jobs[0].id


async def test_a_requeue_is_no_wait_for_a_namesake(cluster):
    slurm, rig = cluster.slurm, cluster.rig
    first, second = cluster.submit(), cluster.submit()
    for job in (first, second):
        await cluster.train(job, [10])
    slurm.requeue(second, "PREEMPTED", rig.now)
    second.shown = {"EligibleTime": str(int(rig.now + 120))}
    slurm.finish(first, "COMPLETED", rig.now + 100)
    rig.wait(130)

    await cluster.train(second, [20])

    assert rig.jobs[second.id].run_id == second.id


@pytest.mark.parametrize("appends", [True, False])
async def test_a_chain_that_writes_to_one_file(cluster, appends):
    path, shown = cluster.slurm.home / "run.log", dict.fromkeys(("STDOUT", "STDERR"), "run.log")
    cluster.slurm.output_of = lambda _: path
    first = cluster.submit(shown=shown)
    second = cluster.submit(dependency=f"afterany:{first.id}(unfulfilled)", shown=shown)
    await cluster.train(first, range(10, 60, 10), "TIMEOUT")
    await cluster.rig.poll("files", "files")
    cluster.rig.restart()
    path.write_text(path.read_text() * appends)

    await cluster.train(second, [50, 60], "COMPLETED")
    await cluster.rig.poll("files")

    run = cluster.run_of(second)
    assert [(a["first_step"], a["last_step"]) for a in run["attempts"]] == [(10, 50), (50, 60)]
    assert run["time_budget"]["lost"] == 10
    assert not [key for key in cluster.rig.cursors if key.startswith("output:")]


async def test_a_fresh_start_whose_bar_is_believed_late_resumes_nothing(cluster):
    jobs = [cluster.submit(), cluster.submit()]
    for job in jobs:
        await cluster.train(job, [])
        cluster.slurm.output_of(job).write_text(
            "".join(trainer(n) if n % 10 == 0 else bar(n) for n in range(1, 35))
        )
        cluster.rig.wait(70)
        await cluster.train(job, [], "FAILED")

    assert cluster.rig.jobs[jobs[1].id].run_id == jobs[1].id


async def test_the_news_of_a_failure_keeps_its_advice_after_a_requeue(cluster):
    job = cluster.submit()
    await cluster.train(job, [10, 20], "NODE_FAIL")
    cluster.rig.wait(900)
    await cluster.rig.poll("jobs", "files")
    cluster.slurm.requeue(job, "NODE_FAIL", cluster.rig.now)
    await cluster.train(job, [30])

    (failed,) = (each for each in cluster.messages() if each.title == "long failed")
    assert "What to do: Tell the operator which node failed" in failed.body


async def test_a_message_names_the_jobs_in_the_way(cluster):
    first = cluster.submit("prepare")
    cluster.submit(dependency=f"afterok:{first.id}(failed)").reason = "DependencyNeverSatisfied"
    await cluster.train(first, [10])
    cluster.rig.wait(900)
    await cluster.rig.poll("jobs", "files")

    (stuck,) = (each for each in cluster.messages() if "stuck" in each.title)
    assert f"prepare ({first.id})" in stuck.body


async def test_a_job_whose_steps_could_not_be_timed_is_not_said_to_have_had_none(cluster):
    job = cluster.submit()
    cluster.slurm.start(job, cluster.rig.now)
    await cluster.rig.poll("jobs", "files")
    cluster.rig.wait(8)
    cluster.slurm.output_of(job).write_text("step 1/9 loss 2.0\nstep 2/9 loss 1.9\n")
    cluster.slurm.finish(job, "COMPLETED", cluster.rig.now)
    await cluster.rig.poll("jobs", "files")

    run = cluster.run_of(job)
    assert (run["step"], run["time_budget"]["training"]) == (2, 0)
    assert "the share that trained is not known" in run["summary"]

"""Progress from a job's own output file."""

import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agent.collect.plugin.collectors import PollError
from agent.collect.runner.polling import context_of
from agent.joblog import patterns
from agent.joblog.output import JobOutput
from agent.joblog.patterns import compile_pattern
from agent.model.states import State
from agent.model.values import iso
from agent.readers.files.mounts import Mounts
from agent.sources.slurm import output, output_file
from agent.store import usage
from agent.tracking.budget.stretches import attempt_stretches, totals
from tests.support.job_output import bar, loop, traceback, trainer
from tests.support.pages import views
from tests.support.samples import SAMPLES, epoch
from traintrace.ask.why import story

START = epoch("2026-03-02T09:59:00Z")
OUTPUTS = SAMPLES / "slurm/output"
PATTERNS = [r"it=(?P<step>\d+) loss=(?P<loss>\S+) (?P<rate>[\d.]+)/s", r"saved (?P<checkpoint>\S+)"]


class Running:
    def __init__(self, slurm, rig):
        self.slurm, self.rig, self.simulated = slurm, rig, slurm.submit("a", START - 10)
        self.path = slurm.output_of(self.simulated)
        slurm.start(self.simulated, START)

    @property
    def job(self):
        return self.rig.jobs[self.simulated.id]

    @property
    def budget(self):
        job = self.job
        stretches = [s for attempt in job.attempts for s in attempt_stretches(job, attempt)]
        spent = totals(stretches, self.rig.now)
        return {category: round(seconds) for category, seconds in spent.items() if round(seconds)}

    @property
    def why(self):
        api = views(self.rig)
        job, run = api.job("slurm", self.simulated.id), api.run("slurm", self.job.run_id)
        return "\n".join(story(job.typed, job.typed, run.typed, SimpleNamespace(page_url=str)))

    async def end(self, state):
        self.slurm.finish(self.simulated, state, self.rig.now + 1)
        for _ in range(2):
            await self.look(10)

    async def write(self, text, after=10):
        with self.path.open("a", newline="") as file:
            file.write(text)
        self.rig.wait(after)
        await self.rig.collect("files")

    async def look(self, after):
        self.rig.wait(after)
        for name in ("jobs", "files"):
            await self.rig.collect(name)


@pytest.fixture
def start(slurm, make_rig):
    async def start(**settings):
        settings = {"watch": [str(slurm.home)], "timezone": "UTC", **settings}
        running = Running(slurm, make_rig(START, **settings))
        await running.look(0)
        return running

    return start


def sample(name):
    return (OUTPUTS / name).read_bytes().decode()


@pytest.mark.parametrize(("name", "rate"), [("megatron.out", 125), ("torchtitan.out", None)])
async def test_lines_with_their_own_times(start, name, rate):
    run = await start()

    await run.write(sample(name), after=180)

    journal = run.job.journal
    last, (saved,) = journal.training[-1], journal.checkpoints
    assert (last.at, last.step, last.loss, last.samples_per_second) == (START + 170, 30, 8.5, rate)
    assert (journal.evaluation[-1].loss, saved.step, int(saved.at)) == (9.25, 20, START + 150)
    assert "CANARY" not in repr([run.job, run.rig.cursors])
    assert run.budget["startup"] >= 60


@pytest.mark.parametrize(("seconds", "lengths"), [("20.00", [20]), ("7258118399", [])])
async def test_a_save_has_a_length_only_if_that_is_credible(start, seconds, lengths):
    run, text = await start(), sample("torchtitan.out").replace("Saving the checkpoint.", "")

    await run.write(text.replace("in 20.00", f"in {seconds}"), after=180)

    assert [round(save.end - save.start) for save in run.job.journal.intervals] == lengths
    assert len(run.job.journal.checkpoints) == 1


async def test_a_clock_in_another_zone_does_not_make_a_job_idle(start):
    run = await start(timezone="Asia/Tokyo")

    await run.write(sample("megatron.out"), after=180)

    assert run.job.last_progress_at == START + 170


async def test_megatron_leaves_out_a_loss_that_is_not_a_number(start):
    run, line = await start(), sample("megatron.out").splitlines(keepends=True)[-1]

    await run.write(line.replace(" lm loss: 8.500000E+00 |", "").replace("0 |\n", "1 |\n"), 180)

    assert run.job.attention == "loss_not_finite"


@pytest.mark.parametrize("piece", [10**6, 97])
async def test_the_real_trainer_however_its_output_is_cut(start, piece):
    run, text = await start(), sample("transformers.out")

    for offset in range(0, len(text), piece):
        await run.write(text[offset : offset + piece], after=1)

    journal = run.job.journal
    steps = [point.step for point in journal.training]
    assert (steps[-1], journal.training[-1].loss, steps) == (15, 3.001, sorted(steps))
    assert (journal.evaluation[-1].loss, journal.checkpoints[-1].step) == (2.962, 15)


async def test_the_trainer_of_release_4_with_its_streams_in_one_file(start):
    run = await start()
    bar = "\r {0}%|#| {0}/100 [00:{0}0<01:30,  1.00s/it]"
    for step in range(1, 5):
        await run.write(bar.format(step))
    assert run.job.last_progress_at is None

    await run.write(bar.format(5) + "{'loss': nan, 'grad_norm': nan, 'epoch': 0.05}\n")

    assert (run.job.journal.training[-1].step, run.job.attention) == (5, "loss_not_finite")
    assert run.job.estimated_end.at == run.rig.now + 90
    assert run.budget == {"queue": 10, "startup": 10, "training": 40}


async def test_other_output_that_stops_is_silent_and_never_idle(start):
    run = await start()
    await run.write("step 3 of the set-up\n\r 50%|#| 1/2 [00:01<00:01,  1.00it/s]\n")

    await run.look(3590)
    assert run.job.attention is None
    await run.look(86400)

    assert (run.job.last_progress_at, run.job.attention) == (None, "silent")
    assert "Its last line: 50%|#| 1/2" in run.why
    assert "unless it is run with -u" in run.why


async def test_a_stall_and_the_work_that_a_requeue_loses(start, slurm):
    run = await start(patterns=PATTERNS)
    for step in range(1, 11):
        await run.write(f"it={step} loss=2.5 40/s\n" + "saved /CANARY\n" * (step == 6))
    await run.look(899)
    assert run.job.attention is None
    await run.look(101)
    assert run.job.attention == "idle"

    slurm.requeue(run.simulated, "PREEMPTED", run.rig.now)
    slurm.start(run.simulated, run.rig.now + 20)
    run.path.write_text("")
    await run.look(20)
    for step in (7, 8):
        await run.write(f"it={step} loss=2.5 40/s\n")

    assert run.job.attention is None
    assert [saved.checkpoint_id for saved in run.job.journal.checkpoints] == ["step-6"]
    assert run.budget == {"queue": 30, "startup": 20, "training": 60, "lost": 40, "stalled": 1000}


async def test_resuming_shows_a_checkpoint_of_which_no_line_told(start, slurm):
    run = await start(patterns=PATTERNS)
    for step in range(1, 11):
        await run.write(f"it={step} loss=2.5 40/s\n")
    slurm.requeue(run.simulated, "PREEMPTED", run.rig.now)
    slurm.start(run.simulated, run.rig.now + 20)
    await run.look(20)

    await run.write("it=9 loss=2.5 40/s\n")

    assert run.budget["lost"] == 20


async def test_a_slowdown(start):
    run = await start(patterns=PATTERNS)
    for step, rate in enumerate([40] * 20 + [10] * 12):
        await run.write(f"it={step} loss=2.5 {rate}/s\n", after=60)

    assert run.job.attention == "slowed"


async def test_time_in_which_nobody_read_the_file_is_unaccounted(start):
    run = await start(patterns=PATTERNS)
    for step in (1, 2):
        await run.write(f"it={step} loss=2.5 40/s\n")
    run.rig.restart()

    await run.write("it=500 loss=1.5 40/s\n", after=5000)

    assert run.budget == {"queue": 10, "startup": 10, "training": 10, "unaccounted": 5000}


async def _quiet_for_500_seconds(run):
    for _ in range(50):
        await run.write("")


@pytest.mark.parametrize(
    ("first_line", "steps", "budget"),
    [
        ("loading\n", loop(*range(1, 101)), {"unaccounted": 521}),
        ("loading\n", loop(1, 2) + "saving checkpoint at iteration 2\n", {"unaccounted": 521}),
        ("***** Running training *****\n", loop(1, 2), {"startup": 10, "unaccounted": 511}),
        ("***** Running training *****\n", trainer(1, 51), {"startup": 420, "training": 100}),
        ("loading\n", loop(1), {"startup": 520}),
    ],
    ids=["plain", "with a save", "after a heading", "a bar has a clock", "a step by itself"],
)
async def test_steps_that_lay_in_a_buffer_are_not_start_up(start, first_line, steps, budget):
    run = await start()
    await run.write(first_line)
    await _quiet_for_500_seconds(run)
    await run.write(steps)

    await run.end("COMPLETED")

    # The second between its last line and its end is left out.
    spent = {category: seconds for category, seconds in run.budget.items() if seconds > 1}
    assert spent == budget | {"queue": 10}


@pytest.mark.parametrize(
    ("held_back", "budget"),
    [(False, {"startup": 520, "training": 10}), (True, {"unaccounted": 520, "training": 510})],
)
async def test_the_next_steps_show_whether_the_first_had_been_held_back(start, held_back, budget):
    run = await start()
    await run.write("loading\n")
    await _quiet_for_500_seconds(run)
    await run.write(loop(1, 2, 3))
    run.rig.restart()
    if held_back:
        await _quiet_for_500_seconds(run)

    await run.write(loop(4, 5, 6))

    assert run.budget == budget | {"queue": 10}


async def test_a_long_backlog_is_read_from_its_start(start, monkeypatch):
    monkeypatch.setattr(output_file, "ROUND_SECONDS", 0)
    run = await start()

    await run.write(loop(1) + "Saved checkpoint\n" + loop(*range(2, 30_000)), after=9000)

    journal = run.job.journal
    assert [journal.training[0].step, journal.training[-1].step] == [1, 29_999]
    assert journal.training[0].at < START + 100
    assert [saved.step for saved in journal.checkpoints] == [1]


@pytest.mark.parametrize("how", ["elsewhere", "glob", "link", "pipe", "left over"])
async def test_a_file_that_is_not_to_be_read(start, slurm, tmp_path, how):
    (tmp_path / "other").mkdir()
    watch = {"elsewhere": tmp_path / "other", "glob": slurm.home / "*.log"}.get(how, slurm.home)
    run = await start(patterns=PATTERNS, watch=[str(watch)])
    if how == "link":
        run.path.symlink_to(tmp_path / "other/file")
    if how == "pipe":
        os.mkfifo(run.path)
    else:
        run.path.write_text("it=1 loss=2.5 40/s\n")
    if how == "left over":
        os.utime(run.path, (START - 3600, START - 3600))

    await run.look(10)

    assert run.job.last_progress_at is None


async def test_a_folder_that_is_gone_is_an_outage_and_no_stall(start, slurm):
    run = await start(patterns=PATTERNS, watch=[f"{slurm.home}/*.out"])
    await run.write("it=1 loss=2.5 40/s\n")
    slurm.home.rename(slurm.home.with_name("unmounted"))

    with pytest.raises(PollError, match="cannot read"):
        await run.look(5000)

    assert (run.job.journal.training[-1].step, run.job.attention) == (1, None)


async def test_the_last_lines_count_and_then_the_cursor_goes(start, slurm):
    run = await start(patterns=PATTERNS)
    run.path.write_text("it=1 loss=2.5 40/s\n")
    slurm.finish(run.simulated, "COMPLETED", START + 5)

    for _ in range(3):
        await run.look(10)

    assert run.job.last_progress_at == START + 5
    assert not [key for key in run.rig.cursors if key.startswith("output")]


@pytest.mark.parametrize(
    ("pattern", "fault"),
    [
        (r"step (?P<step>\d+", "is not a regular expression"),
        (r"step (\d+)", "must name a figure"),
        (r"(?P<stpe>\d+)", "may name only the groups step"),
        (r"(?P<step>(\d+)+)x", "can take too long"),
        (r"^(\w+\s?)*(?P<step>\d+)$", "can take too long"),
        (r"(?:a|a[ab]?)+(?P<step>\d)$", "can take too long"),
    ],
)
def test_a_bad_or_runaway_pattern_is_refused(pattern, fault):
    with pytest.raises(ValueError, match=fault):
        compile_pattern(pattern)


async def test_a_pattern_that_runs_away_only_on_a_real_line_is_dropped(start, monkeypatch):
    monkeypatch.setattr(patterns, "MATCH_SECONDS", 0.05)
    run = await start(patterns=[r"(?:#|#[#@]?)+(?P<step>\d)$", *PATTERNS])

    await run.write("#" * 200 + "1 \nit=4 loss=2.5 40/s\n")

    assert run.job.journal.training[-1].step == 4
    assert ["took too long" in fault.detail for fault in run.rig.rejections] == [True]


@pytest.mark.parametrize("name_it", [os.rename, os.symlink, os.link])
@pytest.mark.parametrize(("uid", "is_read"), [(os.getuid(), True), (os.getuid() + 1, False)])
async def test_only_a_file_of_the_jobs_owner_is_read(slurm, start, name_it, uid, is_read):
    run, private = await start(), slurm.home / "private.log"
    private.write_text(sample("megatron.out"))
    name_it(private, run.path)
    run.simulated.shown = {"UserID": str(uid)}
    slurm.publish()

    await run.look(180)

    assert bool(run.job.journal.training) == is_read


OOM = "torch.OutOfMemoryError: CUDA out of memory. TOKEN=abc"


def timed(at, step, loss=2.5):
    return f"{iso(at)[:19]} step {step} loss {loss}\n"


@pytest.mark.parametrize(
    ("state", "text", "cause", "reason", "attention"),
    [
        ("FAILED", traceback(OOM), "gpu_memory", "out_of_memory", "failed"),
        ("FAILED", traceback(OOM, top="main"), "gpu_memory", "out_of_memory", "failed"),
        ("FAILED", "", "unknown", "error_exit", "failed"),
        ("COMPLETED", traceback(OOM) + "done\n", "gpu_memory", "out_of_memory", "failed"),
        ("COMPLETED", "step 30 loss nan\n", "diverged", "error_exit", "failed"),
        ("COMPLETED", traceback(OOM, top="main"), None, None, None),
        ("COMPLETED", "job.sh: line 9:  81 Terminated    nvidia-smi -l 5\n", None, None, None),
        ("COMPLETED", traceback("KeyboardInterrupt"), None, None, None),
        ("COMPLETED", "Training finished\njob.sh: line 9:  81 Killed    board\n", None, None, None),
        ("COMPLETED", "job.sh: line 9:  81 Killed    python\n", "killed", "error_exit", "failed"),
        ("OUT_OF_MEMORY", "Killed\n", "host_memory", "out_of_memory", "failed"),
        ("TIMEOUT", "Terminated\n", "time_limit", "time_limit", None),
        ("TIMEOUT", traceback(OOM), "gpu_memory", "time_limit", "failed"),
        ("CANCELLED", traceback("KeyboardInterrupt"), None, None, None),
    ],
)
async def test_slurms_word_and_the_outputs(start, state, text, cause, reason, attention):
    run = await start()
    await run.write(loop(10, 20) + text)
    assert run.job.failure is None

    await run.end(state)

    failure = run.job.failure
    assert (failure and failure.root_cause, failure and failure.reason) == (cause, reason)
    assert (run.job.attention, "abc" in run.why) == (attention, False)


async def test_a_crash_that_its_script_hides_is_told_with_the_exit_code(start):
    run = await start()
    await run.write(loop(10) + traceback(OOM))

    await run.end("COMPLETED")

    status = views(run.rig).run_status({"source": "slurm", "job_id": run.job.job_id})
    assert (run.job.state, status["outcome"]) == (State.SUCCEEDED, "failed")
    assert "Failed 19s ago, though it exited with 0.\nOut of GPU memory: torch." in run.why
    run.rig.wait(86400)
    errors = [span.error for name in ("job", "training run") for span in run.rig.spans(name)]
    assert errors == [run.job.failure.message] * 2


async def test_a_job_that_requeues_itself_has_not_failed(start, slurm):
    run = await start()
    await run.write(loop(10) + "error: *** JOB 1 ON h1 CANCELLED AT 10:00 DUE TO JOB REQUEUE\n")
    slurm.requeue(run.simulated, "REQUEUED", run.rig.now + 1)
    for _ in range(2):
        await run.look(10)

    with run.rig.engine.reading(run.rig.now) as reader:
        failed = usage.parts(reader.db, "slurm", ["cause"], (0, START + 99), START + 99, "failed")
        first = run.job.attempts[0]
        assert (first.outcome, first.root_cause, list(failed)) == ("restarted", "preempted", [])


async def test_an_attempt_that_empties_a_long_file_is_read_at_once(start, slurm):
    run = await start()
    await run.write("hello\n" + loop(*range(1, 9000)))
    slurm.requeue(run.simulated, "PREEMPTED", run.rig.now + 1)
    slurm.start(run.simulated, run.rig.now + 5)
    run.path.write_text("hello\n" + loop(8000, 8001))

    await run.look(10)

    assert run.job.step == 8001


async def test_the_time_after_the_last_sound_checkpoint_is_lost(start):
    run = await start()
    for step in range(1, 10):
        saved = "Saving checkpoint\nSaved checkpoint\n" * (step % 3 == 0)
        await run.write(f"step {step} loss {'nan' if step > 4 else 2}\n{saved}")

    await run.end("COMPLETED")

    assert (run.budget["training"], run.budget["lost"]) == (20, 60)
    assert "The checkpoint to resume from: step-3" in run.why


async def test_where_saves_are_not_logged_the_lost_time_is_not_known(start):
    run = await start()
    for step in (10, 20, 30):
        await run.write(trainer(step))

    await run.end("TIMEOUT")

    assert ("lost" in run.budget, run.rig.ledger[0].lost_seconds) == (False, None)
    assert "how much training was lost is not known" in run.why


@pytest.mark.parametrize(
    ("first", "attention"),
    [
        ("Evaluating on 256000 samples\n", None),
        ("saving checkpoint at iteration 20\n", None),
        ("Training completed\n", None),
        (bar(1, 9, "Generating: ") + "\n", None),
        ("", "idle"),
    ],
)
async def test_output_that_grows_in_other_work_is_not_idle(start, first, attention):
    run = await start()
    await run.write(loop(10, 20) + first)
    for _ in range(8):
        await run.write("something else\n", after=600)
        await run.look(0)
    assert run.job.attention == attention

    await run.look(4000)

    assert run.job.attention == "idle"


async def test_a_hang_before_the_first_loss(start):
    run = await start()
    await run.write("***** Running training *****\n" + bar(0))

    await run.look(3601)

    assert run.job.attention == "idle"


async def test_bursts_set_the_pace(start):
    run, idle = await start(stuck_after={"running": "30s"}), 0
    for burst in range(5):
        lines = (timed(run.rig.now - 69 + n, 80 * burst + n) for n in range(burst and -10, 70))
        await run.write("".join(lines), after=0)
        await run.look(80)
        idle += run.job.attention == "idle"

    assert idle == 1


async def test_no_line_is_later_than_its_file(start):
    run = await start()
    run.path.write_text(trainer(10, 20))
    os.utime(run.path, (START + 100, START + 100))

    await run.look(5000)

    assert (run.job.last_progress_at, run.job.attention) == (pytest.approx(START + 100), "idle")


async def test_a_file_that_is_touched_whole_hours_after_its_last_line_is_in_no_other_zone(start):
    run = await start()

    await run.write(timed(START + 90, 1) + timed(START + 100, 2), after=3700)
    await run.look(0)

    assert (run.job.last_progress_at, run.job.attention) == (START + 100, "idle")


async def test_an_earlier_jobs_lines_and_an_earlier_attempts_are_not_its_own(start, slurm):
    run = await start()
    await run.write(timed(START - 86000, 900, "nan") + "starting afresh\n")
    assert (run.job.journal.training, run.job.output_status) == ((), "no_progress_lines")
    await run.write(timed(run.rig.now, 1, "nan"))
    assert run.job.attention == "loss_not_finite"

    slurm.requeue(run.simulated, "REQUEUED", run.rig.now + 1)
    await run.look(20)

    assert run.job.attention is None


async def test_a_file_that_jobs_share_is_nobodys(start, slurm):
    run, other = await start(), slurm.submit("b", START)
    other.shown = dict.fromkeys(("STDOUT", "STDERR"), str(run.path))
    slurm.start(other, START)
    await run.look(10)

    await run.write(loop(10))

    assert {(job.output_status, job.journal.training) for job in run.rig.jobs.values()} == {
        ("shared", ())
    }


@pytest.mark.parametrize(("silent_for", "attention"), [(10, None), (1000, "idle")])
async def test_output_that_is_gone_neither_starts_nor_ends_a_stall(start, silent_for, attention):
    run = await start()
    await run.write(loop(10, 20))
    await run.look(silent_for)
    away = run.path.rename(run.path.with_name("away"))

    for _ in range(2):
        await run.look(5000)

    (problem,) = views(run.rig).status()["problems"]
    assert (run.job.attention, run.job.output_status) == (attention, "missing")
    assert "The output of 1 running job cannot be read" in problem["message"]
    assert "Check that its file system is mounted" in run.why
    away.rename(run.path)
    await run.write(loop(30))
    assert (run.job.attention, run.job.output_status) == (None, "read")


@pytest.mark.parametrize(
    ("mode", "allowed", "is_quoted"),
    [(0o644, False, True), (0o640, False, False), (0o600, True, True)],
)
async def test_a_private_files_line_is_not_kept_but_its_cause_is(
    start, monkeypatch, mode, allowed, is_quoted
):
    monkeypatch.setattr(os, "geteuid", lambda: 61001)
    monkeypatch.setattr(
        output_file, "Path", lambda _: SimpleNamespace(parents=[])
    )  # pytest's are closed
    run = await start()
    policy = replace(run.rig.engine.policy, quotes_private_text=allowed)
    run.rig.engine.reconfigure([run.rig.source], policy, 10**6, run.rig.now)
    await run.look(0)
    run.path.touch()
    run.path.chmod(mode)
    await run.write(traceback("PermissionError: CANARY"))
    kept = repr(run.rig.cursors)

    await run.end("FAILED")

    assert (run.job.failure.root_cause, run.job.failure.exception) == (
        "permission",
        "PermissionError",
    )
    assert ("CANARY" in kept, "CANARY" in repr(run.job)) == (is_quoted, is_quoted)


@pytest.mark.parametrize("name", ["slurm-{}.out", "logs/fit_{}.err"])
async def test_a_job_that_ended_unseen_is_read_when_someone_asks(slurm, make_rig, name):
    job = slurm.submit("a", START - 9000)
    slurm.start(job, START - 8000)
    slurm.finish(job, "FAILED", START - 7000)
    slurm.unlist(job)
    (slurm.home / "logs").mkdir()
    (slurm.home / name.format(job.id)).write_text(loop(10) + traceback(OOM))
    (slurm.home / name.format(f"{job.id}1")).write_text(loop(99))
    rig = make_rig(START, watch=[str(slurm.home)])
    await rig.poll("jobs", "history", "history", "files")
    assert rig.jobs[job.id].failure.root_cause == "unknown"

    (files,) = (poller for poller in rig.source.pollers if poller.on_request)
    context = context_of(rig.engine.snapshot, "slurm", rig.now)
    rig.apply(await files.on_request(context, [rig.jobs[job.id]]))

    known = rig.jobs[job.id]
    assert (known.failure.root_cause, known.journal.training[-1].step) == ("gpu_memory", 10)


async def test_a_hung_mount_stalls_only_its_own_jobs(start, slurm, tmp_path, monkeypatch):
    far, answers, real_stat = tmp_path / "far", threading.Event(), os.stat
    far.mkdir()

    async def with_two_mounts(mounts):
        mounts.file_systems = {"/": "ext4", str(far): "nfs"}

    def stat(path, **options):
        if str(path).startswith(str(far)) and threading.current_thread().name.startswith("mount"):
            answers.wait()
        return real_stat(path, **options)

    monkeypatch.setattr(Mounts, "refresh", with_two_mounts)
    monkeypatch.setattr(output, "_POLL_SECONDS", 1.0)
    monkeypatch.setattr(os, "stat", stat)
    answers.set()
    other = slurm.submit("b", START - 10, shown={"STDOUT": str(far / "b.out")})
    slurm.start(other, START)
    (far / "b.out").write_text(loop(1, 2))
    run = await start(watch=[str(slurm.home), str(far)])
    answers.clear()
    try:
        for step in (10, 20):
            await run.write(loop(step))
            assert run.job.journal.training[-1].step == step
        assert views(run.rig).job("slurm", other.id)["output_status"] == "unreadable"
    finally:
        answers.set()


async def test_a_request_reads_each_ended_job_to_its_end_or_not_at_all(
    slurm, make_rig, monkeypatch
):
    jobs = [slurm.submit("a", START - 9000) for _ in range(2)]
    for job in jobs:
        slurm.start(job, START - 8000)
        slurm.finish(job, "FAILED", START - 7000)
        slurm.unlist(job)
        slurm.output_of(job).write_text(loop(*range(1, 20_001)) + traceback(OOM))
    rig = make_rig(START, watch=[str(slurm.home)])
    await rig.poll("jobs", "history", "history")
    (files,) = (poller for poller in rig.source.pollers if poller.on_request)
    begun = []  # a request's time runs out as soon as it has begun with a job
    monkeypatch.setattr(output, "time", SimpleNamespace(monotonic=lambda: 11 * len(begun)))
    monkeypatch.setattr(output, "JobOutput", lambda *given: begun.append(1) or JobOutput(*given))
    monkeypatch.setattr(output_file, "ROUND_SECONDS", 0)

    for read in ([20_000, None], [20_000, 20_000]):
        context = context_of(rig.engine.snapshot, "slurm", rig.now)
        rig.apply(await files.on_request(context, list(rig.jobs.values())))
        assert [job.step for job in rig.jobs.values()] == read

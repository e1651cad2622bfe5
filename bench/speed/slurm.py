"""Slurm at a national centre's size: a long queue, a large sweep, and a long chain.

Tracing, forecasts, job output, the map of users and a notification receiver are all on. Each figure
is the daemon's own CPU time, from just before the work until the daemon is at rest again. None
includes Slurm's commands, which the simulator stands in for.
"""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.speed.measuring import MB, Figure, Measured, await_true, measured, only_waiting, under
from traintrace.demo.slurm import SlurmCluster, SlurmJob

QUEUED = 60_000
POLLED = 20_000
RUNNING = 4_000
TASKS = 10_000
ENDING = 4_000
POLLS = 5
INTERVAL_SECONDS = 8
ASKS = 60  # a whole interval, so that the figure has its share of a poll
SUCCEEDED = b'training_jobs{source="slurm",kind="job",state="succeeded"'
FINISHED = b'training_jobs_finished_total{source="slurm"'
SPANS_SENT = b"traintrace_spans_exported_total"


def run(folder: Path) -> Iterator[Figure]:
    for part in (_polls, _long_queue, _wait, _sweep, _chain):
        cluster = SlurmCluster(folder / part.__name__ / "cluster")
        with measured(folder / part.__name__ / "daemon") as daemon:
            yield from part(cluster, daemon)


def _polls(cluster: SlurmCluster, daemon: Measured) -> Iterator[Figure]:
    """Poll a queue of which 1% changes between polls. The jobs' output is read only at the start.

    Then reload with another deadline, so that every job is read, worked out and forecast again.
    """
    dice = _fill(cluster, POLLED)
    _start(
        cluster, daemon, interval=f"{INTERVAL_SECONDS}s", collectors={"files": {"interval": "1h"}}
    )
    await_true(lambda: _is_at_rest(daemon), "the spans to be sent", 0)
    costs = []
    _await_poll(daemon)
    for _ in range(POLLS):
        change(cluster, dice, POLLED // 100)
        before = daemon.cpu_seconds()
        _await_poll(daemon)
        costs.append(daemon.cpu_seconds() - before)
    peak = daemon.peak_rss() / MB
    daemon.await_total(SUCCEEDED, POLLS * POLLED // 400)  # a change can just miss a poll
    work = f"Poll {POLLED:,} Slurm jobs, of which {POLLED // 100} changed"
    text = f"{statistics.median(costs):.2f} CPU-s, and {max(costs):.2f} at most, in {POLLS} polls"
    yield under(work, text, max(costs), "CPU-s", goal=1, floor=1)
    yield under(f"{work}: memory", f"{peak:.0f} MB at the peak", peak, "MB", goal=300, floor=300)
    _configure(cluster, daemon, stuck_after={"preparing": "47m"})
    seconds = _spent(daemon, daemon.reload)
    text = f"{seconds:.1f} CPU-s; {daemon.peak_rss() / MB:.0f} MB at the peak"
    yield Figure(f"A reload that changes the settings of those {POLLED:,}", text)


def _long_queue(cluster: SlurmCluster, daemon: Measured) -> Iterator[Figure]:
    """Start on a new state. The first row ends when the jobs can be seen, and the next at rest.

    The scrapes have the default series cap, and 1% of the jobs change between the two. The reload
    adds a user to the map, which changes no job.
    """
    dice = _fill(cluster, QUEUED)
    _start(cluster, daemon)
    seen = daemon.cpu_seconds()
    yield _row(f"Start, and first poll of {QUEUED:,} Slurm jobs", seen, goal=8, floor=33)
    _rest(daemon)
    yield Figure("Their first spans and forecasts", f"{daemon.cpu_seconds() - seen:.1f} CPU-s")
    yield _row("Their overview page, the first time", _get(daemon, "/"), goal=0.2, floor=1)
    yield _row("The same, as it refreshes", _get(daemon, "/"), goal=0.2, floor=0.4)
    yield _row("Their first scrape", _get(daemon, "/metrics"), goal=4, floor=9)
    _configure(cluster, daemon, users=("user1", "newcomer"))
    before = daemon.cpu_seconds()
    daemon.reload()
    own = daemon.cpu_seconds() - before
    _rest(daemon)
    whole = daemon.cpu_seconds() - before
    text = f"{whole:.2f} CPU-s, of which {whole - own:.2f} are the polls that it sets off"
    yield under("A reload with them", text, whole, "CPU-s", goal=1, floor=3.5)
    change(cluster, dice, QUEUED // 100)
    _spent(daemon, daemon.reload)
    yield _row("Their next scrape", _get(daemon, "/metrics"), goal=0.3, floor=0.9)
    assert daemon.total(SUCCEEDED) == QUEUED // 400
    peak = daemon.peak_rss() / MB
    yield under("Peak RSS in all that", f"{peak:.0f} MB", peak, "MB", goal=450, floor=650)


def _wait(cluster: SlurmCluster, daemon: Measured) -> Iterator[Figure]:
    """Ask each second what `traintrace wait` asks. The figure is all that the daemon uses.

    Four tasks run and ten wait. The others have left memory, and 1% of those have failed.
    """
    now, ended = time.time(), TASKS - 14
    with cluster.at_once():
        for task in range(TASKS - 10):
            job = cluster.submit("sweep", now - 900, array=1, tasks=str(task), gpus=1)
            cluster.start(job, now - 800)
            if task < ended:
                cluster.finish(job, "COMPLETED" if task % 100 else "FAILED", now - 700)
        cluster.submit("sweep", now - 900, array=1, tasks=f"{TASKS - 10}-{TASKS - 1}", gpus=1)
        cluster.listed = cluster.listed[ended:]
    _start(cluster, daemon, history="1h", interval="1m", otlp={"close_run_after": "1m"})
    daemon.await_total(b"training_jobs{", TASKS - 9, every=1)
    # They are counted and traced only after the next pass over the files, and it rests until then.
    await_true(lambda: daemon.total(SPANS_SENT) >= 4 * ended, "the ended tasks' spans", 1)
    _rest(daemon)
    with only_waiting():
        before = daemon.cpu_seconds()
        for _ in range(ASKS):
            status = json.loads(_run_status(daemon, cluster.listed[0]) or b"")
            assert status["running"]
            assert len(status["failed_job_ids"]) == TASKS // 100
            time.sleep(1)
        each = (daemon.cpu_seconds() - before) / ASKS
    yield _row(f"One second of `wait` on a {TASKS:,}-task array", each, goal=0.02, floor=0.04)


def _sweep(cluster: SlurmCluster, daemon: Measured) -> Iterator[Figure]:
    """End every task between two polls. The figure runs until all are counted and traced."""
    now = time.time()
    with cluster.at_once():
        for task in range(ENDING):
            cluster.start(cluster.submit("sweep", now - 90, array=1, tasks=str(task)), now - 60)
    _start(cluster, daemon)
    yield _row(f"A sweep of {ENDING:,} ends at once", _end(cluster, daemon, "COMPLETED"), 20, 20)


def _chain(cluster: SlurmCluster, daemon: Measured) -> Iterator[Figure]:
    """Take in jobs of one name that each wait for the one before, and then cancel them all."""
    with cluster.at_once():
        for _ in range(ENDING):
            waits = {"dependency": "singleton(unfulfilled)", "reason": "Dependency"}
            cluster.submit("train", time.time() - 60, **waits)
    _start(cluster, daemon)
    yield _row(f"Start with a chain of {ENDING:,} jobs of one name", daemon.cpu_seconds(), 7, 7)
    assert json.loads(_run_status(daemon, cluster.listed[-1]) or b"")["run_id"] == "4101"
    yield _row("All of them are cancelled at once", _end(cluster, daemon, "CANCELLED"), 20, 20)


def _end(cluster: SlurmCluster, daemon: Measured, state: str) -> float:
    _rest(daemon)
    with cluster.at_once():
        for job in cluster.listed:
            cluster.finish(job, state, time.time())
    # A reload has every collector poll. The second lets that of the files have its say on the ends.
    seconds = _spent(daemon, daemon.reload) + _spent(daemon, daemon.reload)
    assert daemon.total(FINISHED) == ENDING
    return seconds


def _fill(cluster: SlurmCluster, jobs: int) -> random.Random:
    dice, now = random.Random(0), time.time()
    with cluster.at_once():
        for number in range(jobs):
            job = submit(cluster, dice, now - 600 + 300 * number / jobs)
            if number < RUNNING:
                cluster.start(job, now - 200, f"h{number % 4 + 1}")
    return dice


def submit(cluster: SlurmCluster, dice: random.Random, at: float) -> SlurmJob:
    return cluster.submit(
        f"run-{cluster.next_number}",
        at,
        user=f"user{dice.randrange(300)}",
        account=f"account{dice.randrange(40)}",
        partition=dice.choice(("train", "spot")),
        gpus=dice.choice((1, 2, 4, 8)),
    )


def change(cluster: SlurmCluster, dice: random.Random, changes: int) -> None:
    """A quarter each end, start, arrive, and wait for a new reason."""
    share, now = changes // 4, time.time()
    waiting = dice.sample([job for job in cluster.listed if job.reason == "Priority"], 2 * share)
    with cluster.at_once():
        for job in dice.sample([job for job in cluster.listed if job.state == "RUNNING"], share):
            cluster.finish(job, "COMPLETED", now)
        for starting, limited in zip(waiting[:share], waiting[share:], strict=True):
            cluster.start(starting, now)
            limited.reason = "QOSMaxGRESPerUser"
            submit(cluster, dice, now)


def _configure(
    cluster: SlurmCluster,
    daemon: Measured,
    *,
    users: tuple[str, ...] = ("user1",),
    otlp: dict[str, str] | None = None,
    **settings: object,
) -> Path:
    """Unless `settings` give an interval, only a start or a reload makes it poll."""
    urls = cluster.home.parent / "urls"
    urls.write_text(f"json://{daemon.receiver.url.removeprefix('http://')}/unheard\n")
    urls.chmod(0o600)
    source = {"type": "slurm", **cluster.settings, "watch": [cluster.home], "timeout": "5m"}
    return daemon.write_config(
        source | {"history": "1m", "interval": "1h"} | settings,
        otlp={"endpoint": daemon.receiver.url, **(otlp or {})},
        users={name: {"team": "vision"} for name in users},
        notify=[{"urls_file": urls, "users": ["nobody"]}],
    )


def _start(cluster: SlurmCluster, daemon: Measured, **settings: object) -> None:
    """Return as soon as the first poll has been committed."""
    daemon.start_with_flags("--config", _configure(cluster, daemon, **settings))
    await_true(lambda: _run_status(daemon, cluster.listed[0]), "the first poll", 0.25)


def _run_status(daemon: Measured, job: SlurmJob) -> bytes | None:
    reply = daemon.get(f"/api/v1/run-status?source=slurm&job_id={job.id}")
    return reply.body if reply.status == 200 else None


def _row(work: str, seconds: float, goal: float, floor: float) -> Figure:
    return under(work, f"{seconds:.3g} CPU-s", seconds, "CPU-s", goal=goal, floor=floor)


def _get(daemon: Measured, path: str) -> float:
    before = daemon.cpu_seconds()
    assert daemon.get(path).status == 200
    return daemon.cpu_seconds() - before


def _spent(daemon: Measured, work: Callable[[], object]) -> float:
    before = daemon.cpu_seconds()
    work()
    _rest(daemon)
    return daemon.cpu_seconds() - before


def _rest(daemon: Measured) -> None:
    """Wait for longer than the forecaster takes to notice a poll."""
    await_true(lambda: _is_at_rest(daemon, 2.5), "the daemon to rest", 0)


def _await_poll(daemon: Measured) -> None:
    """Wait until a poll has been committed, and all that followed from it has been done."""
    before = daemon.bytes_read()
    await_true(lambda: daemon.bytes_read() > before + 100 * POLLED, "a poll", 0.2)
    await_true(lambda: _is_at_rest(daemon), "the poll's end", 0)


def _is_at_rest(daemon: Measured, seconds: float = 1.5) -> bool:
    """It uses next to no CPU, and waits for none of Slurm's commands."""
    before = daemon.cpu_seconds()
    time.sleep(seconds)
    return daemon.cpu_seconds() - before < 0.02 * seconds and not daemon.runs_a_command()

"""Short job histories on the simulated cluster that many tests begin with."""

from tests.support.waiting import minutes_ago
from traintrace.demo.cerebras import CerebrasCluster, Job, Kind, Run


def running_job(cluster: CerebrasCluster, run: Run | None = None, kind: Kind = "execute") -> Job:
    """Submitted ten minutes ago, pending for 60 seconds, preparing for 30, and now running."""
    submitted = minutes_ago(10)
    with cluster.at_once():
        job = cluster.submit(run or cluster.new_run("training"), kind, at=submitted)
        cluster.schedule(job, at=submitted + 60)
        cluster.start(job, at=submitted + 90)
    return job


def stuck_job(cluster: CerebrasCluster, user: str = "carol") -> Job:
    """Queued for 45 minutes, against a default limit of 30."""
    return cluster.submit(cluster.new_run("waiting", user=user), "execute", at=minutes_ago(45))

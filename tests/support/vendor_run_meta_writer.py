"""Runs in the cerebras-appliance environment, and has the vendor's client write run_meta.json.

Each line of stdin is a JSON array that names one step. "done" on stdout confirms it.
"""

import json
import sys
import time

from cerebras.appliance.cluster.client import ClusterManagementClient
from cerebras.appliance.pb.workflow.appliance.common.common_config_pb2 import JobMode


def main(run_meta: str) -> None:
    # Skipping the constructor leaves the client with no cluster address and no way to connect.
    client = object.__new__(ClusterManagementClient)
    client.run_meta_file = run_meta
    client.namespace = "job-operator"
    for line in sys.stdin:
        match json.loads(line):
            case ["submit", job_id, mode, workflow_id]:
                client.log_job(job_id, JobMode.Job.Value(mode), f"/logs/{job_id}", workflow_id)
            case ["schedule", job_id]:
                client.scheduled_time = time.time_ns()
                client.log_scheduled_time(job_id)
            case ["compiled", job_id]:
                client.log_cache_compile(job_id, "/compiles/cs_1234", cluster_callback=False)
            case ["end", job_id]:
                client.log_end_time(job_id)
            case step:
                raise ValueError(f"unknown step: {step}")
        print("done", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

"""Cortex Training's words, in the model's terms."""

import re

_SUB_JOB_ID = re.compile(r"(?P<job>.+):(?P<type>[A-Za-z_-]+):\d+")


def split_sub_job_id(sub_job_id: str) -> tuple[str, str | None]:
    """Give the job id and the sub-job's type from `<job>:<type>:<n>`."""
    match = _SUB_JOB_ID.fullmatch(sub_job_id)
    return (match["job"], match["type"].lower()) if match else (sub_job_id, None)

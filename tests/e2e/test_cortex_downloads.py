"""The daemon runs the user's client, and reads what it fetches."""

from tests.support.cortex_command import CortexCommand
from traintrace.demo.cortex import ExecutionLog
from traintrace.demo.cortex_service import CortexService


def test_a_downloaded_log_is_found_without_being_watched_by_name(daemon, downloads, tmp_path):
    command = CortexCommand(tmp_path / "command")
    with CortexService() as service:
        job = service.submit()
        job.move("RUNNING")
        staged = ExecutionLog(tmp_path / "staged", job_id=job.job_id)
        staged.append("step")
        command.answer(job.job_id, files={"execution.jsonl": staged.path.read_text()})

        daemon.start(
            {
                "type": "cortex",
                "config_file": str(service.write_config(tmp_path / "cortex.json")),
                "interval": "200ms",
                "collectors": {"downloads": {"interval": "200ms"}},
                "download": {"directory": str(downloads), "command": command.argv, "every": "1s"},
            }
        )

        daemon.wait_for(
            lambda scrape: scrape.operation_counts(staged.sub_job_id) == {"step": 1}, "the step"
        )
    assert {call["no_telemetry"] for call in command.calls} == {"1"}

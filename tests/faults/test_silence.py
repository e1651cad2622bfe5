"""An API that accepts a connection and says nothing, and a disk that sends no notifications."""

import json
import socket
import sys

from tests.support.daemon import Daemon, cortex_source
from traintrace.demo.cortex import ExecutionLog

WITHOUT_NOTIFICATIONS = """
import runpy, watchfiles
watchfiles.watch = lambda *folders, **options: iter(())
runpy.run_module("traintrace", run_name="__main__")
"""


def test_a_stalled_api_fails_at_its_deadline_and_holds_up_nothing(daemon, downloads, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        config = {"url": f"http://127.0.0.1:{mute.getsockname()[1]}", "database": "DB"}
        (tmp_path / "cortex.json").write_text(json.dumps(config))
        stalled = {"config_file": tmp_path / "cortex.json", "timeout": "1s"}
        daemon.start(cortex_source(downloads) | stalled)
        log = ExecutionLog(downloads)
        log.append("step")

        daemon.wait_for(lambda s: s.value("traintrace_collector_up", collector="jobs") == 0, "down")

        daemon.wait_for(lambda s: s.operation_counts(log.sub_job_id) == {"step": 1}, "the file")
        assert b"cortex/jobs is failing" in daemon.get("/-/healthy").body
        assert daemon.stop() == 0


def test_appends_are_read_where_no_notification_ever_comes(downloads, tmp_path):
    log = ExecutionLog(downloads)
    with Daemon(tmp_path / "daemon", [sys.executable, "-c", WITHOUT_NOTIFICATIONS]) as daemon:
        daemon.start(cortex_source(downloads))
        for _ in range(3):
            log.append("step")
            daemon.wait_for(
                lambda s: s.operation_counts(log.sub_job_id) == log.counts, "the append"
            )

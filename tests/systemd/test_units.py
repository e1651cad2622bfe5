"""The units and the example config. No service is started."""

import re
import subprocess
import sys

import pytest

from tests.support import REPOSITORY
from tests.support.daemon import Daemon, cerebras_source, unprivileged
from tests.support.processes import require_program, run_to_success
from tests.support.stories import running_job
from traintrace.assets import render_assets, write_assets
from traintrace.config import Flags, load_config, load_settings

SHIPPED = REPOSITORY / "systemd"


@pytest.fixture
def analyze():
    return require_program("systemd-analyze", package="systemd")


@pytest.fixture
def full_example(tmp_path):
    """The example config with every setting switched on."""
    path = tmp_path / "config.toml"
    path.write_text(re.sub(r"(?m)^#(?=\S)", "", (SHIPPED / "config.example.toml").read_text()))
    return path


@pytest.mark.parametrize(("scope", "folder"), [("--system", "."), ("--user", "user")])
@pytest.mark.parametrize("setuid", [False, True])
def test_systemd_has_no_complaint(
    analyze, scope, folder, setuid, full_example, tmp_path, monkeypatch
):
    python = tmp_path / "100% odd path"
    python.symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    write_assets(
        tmp_path,
        render_assets(load_settings(full_example, locate_credentials=False), setuid=setuid),
    )
    argv = [analyze, scope, "verify", tmp_path / "systemd" / folder / "traintrace.service"]

    result = subprocess.run(argv, capture_output=True, text=True, check=False)

    assert result.returncode == 0, result.stderr
    assert "traintrace" not in result.stdout + result.stderr  # a wrong key is only a warning


def test_the_system_unit_is_exposed_no_more_than_3_in_10(analyze):
    report = run_to_success(analyze, "security", "--offline=true", SHIPPED / "traintrace.service")

    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 3.0


def test_the_example_config_starts_with_csctl_alone():
    (source,) = load_config(SHIPPED / "config.example.toml", Flags()).open_sources()

    assert (source.settings.csctl, source.settings.watch) == (("csctl",), ())


def test_every_setting_in_the_example_config_works(full_example, tmp_path, monkeypatch):
    (tmp_path / "cortex.json").write_text('{"base_url": "http://127.0.0.1:1", "database": "D"}')
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))

    cerebras, cortex, slurm = load_config(full_example, Flags()).open_sources()

    assert cerebras.settings.stuck_after.capacity == 4 * 3600
    assert cortex.settings.config_file == str(tmp_path / "cortex.json")
    assert slurm.settings.gpu_jobs_only


def test_an_unreadable_folder_is_counted_until_access_is_granted(cluster, tmp_path):
    job = running_job(cluster, kind="compile")
    cluster.finish(job)
    (folder,) = cluster.runs_directory.iterdir()
    folder.chmod(0)

    def counts(scrape):
        names = ("traintrace_watched_files", "traintrace_unreadable_paths")
        return [scrape.value(name, root=str(cluster.runs_directory)) for name in names]

    with Daemon(tmp_path / "daemon", unprivileged()) as daemon:
        daemon.start(cerebras_source(cluster, csctl=False))
        daemon.wait_for(lambda scrape: counts(scrape) == [0, 1], "the folder to be counted")
        assert f"{folder}: Permission denied" in daemon.log()

        folder.chmod(0o700)
        daemon.wait_for_state(job.id, "succeeded")
        scrape = daemon.wait_for(lambda scrape: counts(scrape)[1] == 0, "the count to clear")
        assert counts(scrape)[0] > 0

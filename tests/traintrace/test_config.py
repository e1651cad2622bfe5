import pytest

from agent.collect.plugin.settings import SettingsError
from tests.support.samples import traintrace
from traintrace.config import Flags, load_config

SOURCE = '[[sources]]\ntype = "cerebras"\nwatch = ["runs"]\n'


@pytest.mark.parametrize(
    ("toml", "named"),
    [
        ('lisen = "x"', "unknown key 'lisen'; did you mean 'listen'?"),
        ('listen = "10464"', "listen: '10464' is not HOST:PORT"),
        ("listen = ", "not valid TOML"),
        (SOURCE + "intervall = 1", "'sources[0].intervall'; did you mean 'interval'?"),
        (SOURCE + "interval = 30", "sources[0].interval: 30 is not a duration"),
        (SOURCE + 'interval = "0s"', "`interval` must be more than zero"),
        (SOURCE + 'stuck_after = { queued = "1m" }', "'sources[0].stuck_after.queued'"),
        (SOURCE + 'csctl = "csctl"', "sources[0].csctl: expected `array`"),
        ('[[sources]]\ntype = "slurm"\nsqueue = []', "sources[0].squeue: expected `array` of"),
        (SOURCE + 'name = "a/b"', "`name` 'a/b' may hold only"),
        (SOURCE + SOURCE, "two sources have the name 'cerebras'"),
        ('[[sources]]\ntype = "pbs"', "sources[0].type is 'pbs'; it must be one of cerebras"),
        ('[[sources]]\ntype = "cerebras"', "'cerebras' has nothing to watch"),
        (SOURCE + '[otlp]\nendpoint = "tempo:4318"', "otlp.endpoint: expected a URL"),
        (SOURCE + "[limits]\nmax_series = 0", "limits.max_series"),
        (SOURCE + 'labels = ["a-b", "a_b"]', "`labels` has keys that differ only"),
        (SOURCE + '[otlp]\ntimeout = "0s"', "otlp: `timeout` must be more than zero"),
        ("", "nothing to follow"),
    ],
)
def test_a_wrong_key_or_value_gets_one_line_that_names_it(toml, named, tmp_path):
    (tmp_path / "config.toml").write_text(toml)

    result = traintrace("run", "--config", "config.toml", "--state-dir", "state", cwd=tmp_path)

    (line,) = result.stderr.splitlines()
    assert named in line
    assert result.returncode == 2


def test_flags_make_sources_named_after_their_platforms():
    config = load_config(None, Flags(watch=["a"], csctl="csctl -n 'my team'", interval="1m30s"))

    cerebras, cortex = config.open_sources()
    assert (cerebras.name, cortex.name) == ("cerebras", "cortex")
    assert cerebras.settings.csctl == ("csctl", "-n", "my team")
    assert (cortex.settings.watch, cortex.settings.interval) == (("a",), 90)
    assert str(config.listen) == "127.0.0.1:10464"


def test_flags_win_over_the_file_and_add_to_its_sources(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('listen = "127.0.0.1:1"\n' + SOURCE)

    config = load_config(path, Flags(watch=["more"], listen="[::1]:2"))

    assert (config.listen.host, config.listen.port) == ("::1", 2)
    assert config.source_settings[0].watch == ("runs", "more")


def test_any_text_may_name_a_systemd_credential(tmp_path, monkeypatch):
    path = tmp_path / "config.toml"
    path.write_text(
        SOURCE + 'csctl = ["csctl", "--csconfig=${CREDENTIALS_DIRECTORY}/cs", "$HOME/x"]\n'
        '[otlp]\nheaders_file = "$CREDENTIALS_DIRECTORY/otlp-headers"'
    )
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", "/run/c")

    config = load_config(path, Flags())

    assert config.source_settings[0].csctl == ("csctl", "--csconfig=/run/c/cs", "$HOME/x")
    assert config.settings.otlp.headers_file == "/run/c/otlp-headers"

    monkeypatch.delenv("CREDENTIALS_DIRECTORY")
    with pytest.raises(SettingsError, match="the unit needs LoadCredential=cs:PATH"):
        load_config(path, Flags())

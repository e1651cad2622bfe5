"""Each attempt's own nodes and cause, from Slurm's accounting to the ledger."""

import random

from agent.model.nodes import folded, unfolded
from agent.sources.slurm.fields import node_names
from exporters.views import schema
from exporters.views.jobs import job_document
from exporters.views.words.record import attempt_words
from traintrace.config import Flags, load_config
from traintrace.scan.command import read_paths

SACCT = """\
JobID|JobName|User|State|Submit|Start|End|NodeList|NNodes|AllocTRES|ExitCode
7|a|ada|NODE_FAIL|1772409600|1772409600|1772413200|gpu009|1|gres/gpu=8|1:0
7|a|ada|REQUEUED|1772413300|1772413400|1772417000|gpu[010-011]|2|gres/gpu=8|3:0
7|a|ada|TIMEOUT|1772417100|1772417200|1772420800|gpu[001-128]|128|gres/gpu=1024|0:0
"""


def test_any_names_come_back_from_their_short_text():
    chance = random.Random(1)
    stems = ("gpu", "gpu0", "", "a,b", "r[1-2]", "5%2C", "é\n")
    for _ in range(300):
        stem, first = chance.choice(stems), chance.randrange(120)
        names = [f"{stem}{n}" for n in range(first, first + chance.randrange(30))]
        names = (*names, *filter(None, chance.choices(stems, k=2)), *names[::2])
        assert unfolded(folded(names)) == names
    assert folded(node_names("gpu[0001-4096],spare7")) == "gpu[0001-4096],spare7"


def test_each_attempt_keeps_its_own_nodes_cause_and_exit_code(tmp_path):
    (path := tmp_path / "sacct.txt").write_text(SACCT)
    config = load_config(None, Flags(watch=[str(path)]), locate_credentials=False)

    with read_paths([str(path)], config).engine.reading(1772420900) as reader:
        attempts = reader.job("slurm", "7").attempts
        rows = reader.db.execute(
            "SELECT node_list, root_cause, failed_node, expected FROM ledger ORDER BY attempt"
        ).fetchall()

    assert [len(each.nodes) for each in attempts] == [1, 2, 128]
    assert attempts[1].failure.exit_code == 3
    assert rows == [
        ("gpu009", "node_failure", "gpu009", 0),
        ("gpu[010-011]", "unknown", None, 0),
        ("gpu[001-128]", "time_limit", None, 1),
    ]


def test_a_command_names_an_attempts_nodes_from_the_daemons_json(tmp_path):
    (path := tmp_path / "sacct.txt").write_text(SACCT)
    config = load_config(None, Flags(watch=[str(path)]), locate_credentials=False)
    job = read_paths([str(path)], config).engine.snapshot.sources["slurm"].jobs["7"]

    received = schema.decode(schema.encode(job_document(job).attempts[1]), schema.AttemptEntry)

    assert attempt_words(received).endswith("on gpu[010-011]")

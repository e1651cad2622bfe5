"""Whatever happens to a log on disk, the count is that of the distinct records it has shown."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.support.execution_log import records, steps
from tests.support.rig import Rig, make_source

few = st.integers(0, 4)
share = st.integers(0, 99)


class LogOnDisk(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.log = self.home / "watched/execution.jsonl"
        self.log.parent.mkdir()
        self.rig = Rig(
            make_source("cortex"),
            state=self.home / "state.db",
            backfill=float("inf"),
            tracing=False,
        )
        self.shown = set()
        self.first = self.last = self.rotations = 0  # the log holds the records first..last
        self.log.touch()

    def teardown(self):
        self.rig.engine.close()
        shutil.rmtree(self.home)

    def grow(self, count):
        self.last += count
        self.shown |= set(range(self.first, self.last))
        return records(self.first, self.last)

    def write(self, data):
        with self.log.open("ab") as log:
            log.write(data)

    def look(self):
        self.rig.read(self.log.parent)
        assert steps(self.rig) == len(self.shown)

    def begin_anew(self, count):
        self.first = self.last
        self.log.write_bytes(self.grow(count))

    @rule(count=st.sampled_from([1, 3, 40]))
    def append(self, count):
        self.write(records(self.last, self.last + count))
        self.grow(count)

    @rule(cut=share, restart=st.booleans())
    def half_written_line(self, cut, restart):
        line = records(self.last, self.last + 1)
        self.write(line[:cut])
        self.look()
        if restart:
            self.rig.restart()
        self.write(line[cut:])
        self.grow(1)

    @precondition(lambda self: self.last > self.first)
    @rule(move=st.sampled_from([Path.rename, shutil.copy]), unread=few, fresh=few)
    def rotate_by_rename_or_copy_truncate(self, move, unread, fresh):
        self.append(unread)
        self.rotations += 1
        move(self.log, f"{self.log}.{self.rotations}")
        self.begin_anew(fresh)

    @rule(cut=share, more=few, restart=st.booleans())
    def download_again_in_place(self, cut, more, restart):
        known = records(self.first, self.last)
        self.log.write_bytes(known[: len(known) * cut // 100])
        self.look()
        if restart:
            self.rig.restart()
        self.log.write_bytes(self.grow(more))

    @rule(more=few)
    def replace_by_rename(self, more):
        (self.home / "partial").write_bytes(self.grow(more))
        (self.home / "partial").rename(self.log)

    @rule(missing=few)
    def shorter_copy(self, missing):
        self.log.write_bytes(records(self.first, self.last - missing))
        self.rig.read(self.log.parent, at_rest=True)
        self.look()
        self.log.write_bytes(self.grow(0))

    @rule(same_log=st.booleans(), count=few)
    def delete(self, same_log, count):
        self.log.unlink()
        self.look()
        if same_log:
            self.log.write_bytes(self.grow(count))
        else:
            self.begin_anew(count)

    @rule(count=st.sampled_from([1, 50]))
    def another_log_in_the_same_inode(self, count):
        self.begin_anew(count)

    @rule()
    def restart(self):
        self.rig.restart()

    @invariant()
    def each_record_counts_once(self):
        self.look()
        assert self.rig.rejections == []


TestLogOnDisk = LogOnDisk.TestCase
TestLogOnDisk.settings = settings(
    max_examples=25,
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

"""A simulated Cortex Training sub-job, as seen through its downloaded execution.jsonl."""

import itertools
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

import orjson

BULK_OPERATIONS = ("fwd-bwd", "fwd-bwd", "fwd-bwd", "step")
BULK_DURATION_SECONDS = 0.001
REQUEST_BYTES = 4096
RESPONSE_BYTES = 128


class ExecutionLog:
    """Writes `<directory>/<sub_job_id>/execution.jsonl` and keeps the true totals of it."""

    def __init__(
        self,
        directory: Path,
        *,
        job_id: str | None = None,
        job_type: str = "training",
        console: Callable[[str], None] | None = None,
    ) -> None:
        """`console` is given each line as it is logged, whenever the file gets it."""
        self._console = console
        self.job_id = job_id or str(uuid.uuid4())
        self.sub_job_id = f"{self.job_id}:{job_type}:0"
        self.path = directory / self.sub_job_id / "execution.jsonl"
        self.counts: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self._staged: list[bytes] = []

    def append(
        self,
        operation: str,
        duration: float = 0.5,
        *,
        error: str | None = None,
        at: float | None = None,
    ) -> None:
        """Add one operation that ended at `at` (epoch seconds, by default now) to the file."""
        self.stage(operation, duration, error=error, at=at)
        self._append_lines(self._take_staged())

    def append_many(self, count: int, *, at: float | None = None) -> None:
        """Add `count` back-to-back operations, the last of which ended at `at`."""
        start = (time.time() if at is None else at) - count * BULK_DURATION_SECONDS
        records = (
            self._record(operation, BULK_DURATION_SECONDS, None, start + n * BULK_DURATION_SECONDS)
            for n, operation in zip(range(1, count + 1), itertools.cycle(BULK_OPERATIONS))
        )
        self._append_lines(itertools.chain(self._take_staged(), records))

    def stage(
        self,
        operation: str,
        duration: float = 0.5,
        *,
        error: str | None = None,
        at: float | None = None,
    ) -> None:
        """Log an operation on the service's side only. The next write brings it into the file."""
        ended = time.time() if at is None else at
        self._staged.append(self._record(operation, duration, error, ended))

    def download_in_place(self) -> None:
        """Truncate the file and write the whole log again, as client 0.0.3 does."""
        downloaded = self.path.read_bytes() if self.path.exists() else b""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(downloaded + b"".join(self._take_staged()))

    def download_by_rename(self) -> None:
        """Swap in a new file that holds the whole log, as newer clients do."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f".{self.path.name}.partial")
        if self.path.exists():
            shutil.copyfile(self.path, partial)
        with partial.open("ab") as file:
            file.writelines(self._take_staged())
        partial.chmod(0o600)
        partial.replace(self.path)

    def _take_staged(self) -> list[bytes]:
        staged, self._staged = self._staged, []
        return staged

    def _append_lines(self, lines: Iterable[bytes]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.writelines(lines)

    def _record(self, operation: str, duration: float, error: str | None, ended: float) -> bytes:
        self.counts[operation] += 1
        if error is not None:
            self.errors[operation] += 1
        sizes = (
            f'"request_bytes": {REQUEST_BYTES}, "response_bytes": {RESPONSE_BYTES}, '
            if operation == "fwd-bwd"
            else ""
        )
        # A template keeps the service's spacing at several times the speed of json.dumps.
        line = (
            f'{{"ts": "{_timestamp(ended)}", "level": "INFO", "logger": "app.job_metrics", '
            f'"msg": "job_metrics", "zone_id": "zone-sim", "host": "head-sim", '
            f'"job_id": "{self.sub_job_id}", "op": "{operation}", "event": "job_metrics", '
            f'"op_start": "{_timestamp(ended - duration)}", "duration_s": {duration}, '
            f'{sizes}"error": {orjson.dumps(error).decode()}}}\n'
        )
        if self._console:
            self._console(line.rstrip())
        return line.encode()


def _timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="microseconds")

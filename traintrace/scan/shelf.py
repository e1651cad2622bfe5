"""Reads a saved listing of any length for its ledger alone, as `report` and `backtest` need.

A job that has ended goes through tracking's own functions, but not through the engine, since no
figure of its rows depends on its neighbours. (Its `run_id` does, and neither command reads that.)
Its evidence goes on a shelf on disk, where the engine finds it if another file tells of the job.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import msgpack, structs

from agent.collect.plugin.collectors import FileContext, PartParser
from agent.engine import Engine
from agent.model.job import Job
from agent.model.observations import Batch, JobFacts, Observation
from agent.model.values import latest_credible
from agent.readers.files.content import Content
from agent.store import database, ledger
from agent.store.store import Store
from agent.tracking.budget.ledger import ledger_rows
from agent.tracking.coverage import edges_of_listing
from agent.tracking.evidence.future_times import without_future_times
from agent.tracking.evidence.merge import Evidence, merge
from agent.tracking.jobs.lifecycle import stored_job
from agent.tracking.state import JobRecord, StepContext

_BLOCK_BYTES = 2**18
_PARSING_SHARE = 0.2  # of the time, for the progress bar
_NOTHING = JobRecord()


class Shelf(Store):
    """A store in a temporary file, whose archive is only each job's evidence."""

    def __init__(self) -> None:
        super().__init__(database.connect(None, may_spill=True), outbox_capacity=0)
        self.db.execute(
            "CREATE TABLE shelf (source, job_id, evidence, PRIMARY KEY (source, job_id))"
        )

    def load_archived(self, source: str, job_id: str) -> JobRecord | None:
        query = "SELECT evidence FROM shelf WHERE source = ? AND job_id = ?"
        row = self.db.execute(query, (source, job_id)).fetchone()
        return JobRecord(evidence=msgpack.decode(row[0], type=Evidence)) if row else None

    def put(self, jobs: Sequence[tuple[Job, Evidence]], context: StepContext) -> None:
        source = context.source.name
        rows = {job.job_id: ledger_rows(job, 0, context) for job, _ in jobs}
        with self.db:
            self.db.executemany(
                "REPLACE INTO shelf VALUES (?, ?, ?)",
                [(source, job.job_id, msgpack.encode(evidence)) for job, evidence in jobs],
            )
            ledger.write(self.db, source, rows, context.now)


class ShelvedJobs(Mapping[str, Job]):
    """One source's jobs from earlier files, whether the engine holds them or the shelf."""

    def __init__(self, shelf: Shelf, engine: Engine, source: str) -> None:
        state = engine.snapshot.sources[source]
        self._shelf, self._source, self._in_engine = shelf, source, state.jobs
        self._is_first = ledger.is_empty(shelf.db, source)  # then no job need be looked for
        self.context = StepContext(state.source, state.record, engine.policy, time.time())

    def _shelved(self, job_id: str) -> JobRecord | None:
        return None if self._is_first else self._shelf.load_archived(self._source, job_id)

    def __getitem__(self, job_id: str) -> Job:
        if job_id not in self._in_engine and (record := self._shelved(job_id)):
            return stored_job(job_id, record, self.context)
        return self._in_engine[job_id]

    def __iter__(self) -> Iterator[str]:
        rows = self._shelf.db.execute("SELECT job_id FROM shelf WHERE source = ?", (self._source,))
        return iter({*self._in_engine, *(job_id for (job_id,) in rows)})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def take(self, observations: list[Observation]) -> list[Observation]:
        """Shelve the jobs that have ended, and give back what the engine must see of the others."""
        by_job: defaultdict[str, list[Observation]] = defaultdict(list)
        for seen in observations:
            by_job[seen.job_id].append(seen)
        ended, left = list[tuple[Job, Evidence]](), list[Observation]()
        for job_id, own in by_job.items():
            _, ahead = without_future_times(own, self.context.now)
            if ahead or job_id in self._in_engine:
                left += own
                continue
            evidence = merge((self._shelved(job_id) or _NOTHING).evidence, own)
            job = stored_job(job_id, structs.replace(_NOTHING, evidence=evidence), self.context)
            if job.final:
                ended.append((job, evidence))
            else:
                left += own
        self._shelf.put(ended, self.context)
        return left


def read_listing(
    path: str,
    content: Content,
    parse: PartParser,
    jobs: ShelvedJobs,
    on_read: Callable[[Mapping[str, int]], None],
) -> Batch:
    """Shelve a file's finished jobs, and give the rest of it as one batch for the engine."""
    size = content.status.st_size

    def blocks() -> Iterator[bytes]:
        offset = 0
        while block := content.read(offset, _BLOCK_BYTES):
            offset += len(block)
            on_read({path: int(_PARSING_SHARE * min(offset, size))})
            yield block

    now, modified_at = jobs.context.now, content.status.st_mtime
    modified_at = now if modified_at > latest_credible(now) else modified_at
    file = FileContext(path, modified_at, jobs, jobs.context.source.settings, now)
    rest, edges = Batch(), list[JobFacts]()
    for part, share in parse(blocks(), file):
        edges = edges_of_listing([*edges, *part.observations])
        rest.extend(Batch(jobs.take(part.observations), part.rejections))
        on_read({path: int(size * (_PARSING_SHARE + (1 - _PARSING_SHARE) * share))})
    faults = {fault.detail: structs.replace(fault, where=path) for fault in rest.rejections}
    # From the edges, the engine learns which time the whole listing covers.
    return Batch([*edges, *rest.observations], list(faults.values()))

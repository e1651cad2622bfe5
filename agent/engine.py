"""The only writer: it tracks a batch, commits the result, and only then publishes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from agent.model.observations import Batch
from agent.model.spans import Span
from agent.seam.source import Source
from agent.store.outbox import OutboxCounts
from agent.store.store import Store
from agent.tracking.state import Policy, SourceRecord, SourceState
from agent.tracking.step import Pass, advance

# A pass that found nothing is worth writing down only this often.
_IDLE_COMMIT_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Everything committed so far. Any thread may read it."""

    sources: Mapping[str, SourceState]
    cursors: Mapping[str, Mapping[str, bytes]]
    outbox: OutboxCounts


class Engine:
    def __init__(
        self,
        store: Store,
        sources: Sequence[Source],
        policy: Policy,
        now: float,
        *,
        first_start: float | None = None,
    ) -> None:
        self._store = store
        self.policy = policy
        self._committed_at: dict[str, float] = {}
        # Platforms give whole seconds, and a job that ends in our first one is not history.
        new = SourceRecord(math.floor(now) if first_start is None else first_start)
        self.snapshot = Snapshot(
            {
                source.name: SourceState(
                    source, store.load_source(source.name) or new, store.load_jobs(source.name)
                )
                for source in sources
            },
            {source.name: store.load_cursors(source.name) for source in sources},
            store.outbox.counts(),
        )
        for source in sources:
            self.apply(source.name, Batch(), now, review_all=True)

    def apply(
        self,
        source: str,
        batch: Batch,
        now: float,
        *,
        completed: Pass | None = None,
        review_all: bool = False,
    ) -> None:
        """Take a batch. If this raises, nothing has changed, and the batch may be sent again."""
        before = self.snapshot
        state, changes = advance(
            before.sources[source],
            batch,
            self.policy,
            now,
            completed=completed,
            review_all=review_all,
        )
        news = changes.records or changes.pruned or changes.touches_spans
        overdue = abs(now - self._committed_at.get(source, 0.0)) >= _IDLE_COMMIT_SECONDS
        outbox = None
        if news or batch.cursors or batch.rejections or overdue:
            outbox = self._store.commit(source, state.record, changes, batch.cursors)
            self._committed_at[source] = now
        self.snapshot = Snapshot(
            {**before.sources, source: state},
            {**before.cursors, source: _moved(before.cursors[source], batch.cursors)},
            outbox or before.outbox,
        )

    def tick(self, now: float) -> None:
        """Make the changes that need only time to pass."""
        for name, state in self.snapshot.sources.items():
            if state.next_change_at <= now:
                self.apply(name, Batch(), now)

    def peek_spans(self, limit: int) -> dict[int, Span]:
        return self._store.outbox.peek(limit)

    def settle_spans(self, row_ids: Sequence[int], dropped: int) -> None:
        self.snapshot = replace(self.snapshot, outbox=self._store.settle_spans(row_ids, dropped))

    def close(self) -> None:
        self._store.close()


def _moved(cursors: Mapping[str, bytes], moves: Mapping[str, bytes | None]) -> Mapping[str, bytes]:
    if not moves:
        return cursors
    return {key: value for key, value in {**cursors, **moves}.items() if value is not None}

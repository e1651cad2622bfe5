"""The only writer: it tracks a batch, commits the result, and only then publishes it."""

import contextlib
import logging
import math
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from agent.collect.plugin.source import Source
from agent.model.forecast import Outlook
from agent.model.observations import Batch, Rejection
from agent.model.spans import Span
from agent.snapshot import Faults, JobReader, Snapshot
from agent.store import archive, notifications
from agent.store.database import ReadConnections, is_damage, is_write_failure
from agent.store.outbox import OutboxCounts
from agent.store.store import SourceArchive, Store
from agent.tracking.clock import all_due, reconfigured, rewound
from agent.tracking.queues.forecasts import with_forecasts
from agent.tracking.state import Changes, Draft, Policy, SourceRecord, SourceState, StepContext
from agent.tracking.step import Pass, advance

log = logging.getLogger(__name__)

T = TypeVar("T")

# The time of a pass that changed nothing is committed only this often.
_IDLE_COMMIT_SECONDS = 60.0
# A leap in time this long may be a wrong clock, so pruning then waits as long again.
_LEAP_SECONDS = 86400.0
_PRUNES_PER_HISTORY = 1000  # so a row is kept at most a thousandth longer than asked


class Engine:
    def __init__(
        self,
        store: Store,
        sources: Sequence[Source],
        policy: Policy,
        now: float,
        *,
        first_start: float | None = None,
        doubt_leaps: bool = False,
    ) -> None:
        self._store = store
        self._doubt_leaps = doubt_leaps
        self._no_pruning_until: float | None = None
        self._pruned_at = -math.inf
        self._unsaved: dict[str, Changes] = {}  # by source: what a start could not write yet
        self._needs_rebuild = False
        self._peeked = store.outbox
        self._committed_at: dict[str, float] = {}
        self._publishing = threading.Lock()  # held while the disk is ahead of the snapshot
        self.notifications_added: Counter[str] = Counter()  # by receiver; replaced, not changed
        self.policy = policy
        # Rounded down, or a job that ends in our first second would seem to predate the agent.
        new = SourceRecord(math.floor(now) if first_start is None else first_start)
        self.snapshot = Snapshot(
            {source.name: self._load(source, new) for source in sources},
            {source.name: store.load_cursors(source.name) for source in sources},
            store.outbox.counts(),
            archive.counts(store.db),
            policy,
            ReadConnections(store.db),
        )
        states = self.snapshot.sources.values()
        self.latest_time = max(
            (at for state in states for at in state.record.last_success.values()), default=now
        )
        self.set_clock(now)
        self._resume(self.snapshot, now)

    def reconfigure(
        self, sources: Sequence[Source], policy: Policy, outbox_capacity: int, now: float
    ) -> None:
        """Work out again, as a start would, the jobs that may change. Publish all in one go."""
        self.set_clock(now)
        self._write(lambda: None)
        held, states, cursors = self.snapshot, {}, {}
        for source in sources:
            name = source.name
            if old := held.sources.get(name):
                states[name] = reconfigured(old, held.policy, source, policy)
                cursors[name] = held.cursors[name]
            else:
                states[name] = self._load(source, SourceRecord(math.floor(now)))
                cursors[name] = self._store.load_cursors(name)
        self._store.limit_outbox(outbox_capacity)
        self._resume(replace(held, sources=states, cursors=cursors, policy=policy), now)

    def _load(self, source: Source, if_new: SourceRecord) -> SourceState:
        record = self._store.load_source(source.name) or if_new
        return all_due(SourceState(source, record, self._store.load_jobs(source.name)))

    def _resume(self, stored: Snapshot, now: float) -> None:
        """Work out the stored jobs, and publish them even if that cannot be committed yet.

        That is safe on a full disk, since another start would work out the same.
        """
        policy = replace(stored.policy, doubts_clock=bool(self._no_pruning_until), starting=True)
        # An endpoint that has just been added gets the traces that are still within the backfill.
        since = now - policy.backfill if policy.tracing else math.inf
        states, unsaved = dict(stored.sources), {}
        for name, state in states.items():
            untraced = archive.untraced_since(self._store.db, name, since)
            on_disk = SourceArchive(self._store, name)
            try:
                states[name], unsaved[name] = advance(
                    state, Batch(), on_disk, policy, now, review=untraced
                )
            except sqlite3.Error:
                raise
            except Exception:
                log.exception("%s: cannot resume its jobs", name)  # the next step tries again
        self.policy, self._unsaved = stored.policy, unsaved
        self.snapshot = replace(stored, sources=states)
        try:
            self._write(lambda: None)
        except (sqlite3.Error, OSError) as error:
            if not is_write_failure(error):
                raise
            log.warning("cannot write the state: %s", error)

    @contextlib.contextmanager
    def reading(self, now: float, faults: Faults | None = None) -> Iterator[JobReader]:
        """Give any thread a reader of the present state, which later commits do not change."""
        with contextlib.ExitStack() as stack:
            with self._publishing:
                snapshot = self.snapshot
                db = stack.enter_context(snapshot.connections.transaction())
            yield JobReader(snapshot, db, now, faults or {})

    def set_clock(self, now: float) -> None:
        """Take note of the time, which may have stepped either way."""
        step, self.latest_time = now - self.latest_time, now
        if step < 0:
            log.warning("the clock went back by %.0f s", -step)
            self._change_sources(lambda state: rewound(state, now))
            if self._no_pruning_until:
                self._no_pruning_until = now + _LEAP_SECONDS
        elif step > _LEAP_SECONDS and self._doubt_leaps:
            log.warning("%.0f days passed unseen, so pruning waits for a day", step / 86400)
            self._no_pruning_until = now + _LEAP_SECONDS
        elif self._no_pruning_until and now >= self._no_pruning_until:
            self._no_pruning_until = None
            self._change_sources(all_due)

    @property
    def _policy_now(self) -> Policy:
        return replace(self.policy, doubts_clock=True) if self._no_pruning_until else self.policy

    def _change_sources(self, change: Callable[[SourceState], SourceState]) -> None:
        sources = {name: change(state) for name, state in self.snapshot.sources.items()}
        self.snapshot = replace(self.snapshot, sources=sources)

    def apply(
        self,
        source: str,
        batch: Batch,
        now: float,
        *,
        completed: Pass | None = None,
        review_all: bool = False,
    ) -> list[Rejection]:
        """Take a batch, and give what tracking rejected of it.

        If this raises, nothing has changed, and the batch may be sent again.
        """
        self.set_clock(now)

        def step() -> list[Rejection]:
            before = self.snapshot.sources[source]
            state, changes = advance(
                before,
                batch,
                SourceArchive(self._store, source),
                self._policy_now,
                now,
                completed=completed,
                review=before.records if review_all else (),
            )
            overdue = abs(now - self._committed_at.get(source, 0.0)) >= _IDLE_COMMIT_SECONDS
            if changes or batch.cursors or batch.rejections or overdue:
                self._commit(state, changes, batch.cursors)
            else:
                self._publish(state)
            return changes.rejections

        rejections = self._write(step)
        if completed:  # the clock may have gone back while this pass was under way
            self.latest_time = max(now, completed.started_at)
        return rejections

    def set_forecasts(self, source: str, outlooks: Mapping[str, Outlook]) -> None:
        def step() -> None:
            before = self.snapshot.sources[source]
            context = StepContext(before.source, before.record, self._policy_now, self.latest_time)
            state, changes = with_forecasts(before, outlooks, context)
            if changes:
                self._commit(state, changes, {})

        self._write(step)

    def _commit(
        self, state: SourceState, changes: Changes, cursors: Mapping[str, bytes | None]
    ) -> None:
        name, store = state.source.name, self._store
        # Only a job that moves to or from the archive could be seen twice, or not at all.
        with self._publishing if changes.touches_archive else contextlib.nullcontext():
            store.commit(name, state.record, changes, cursors, self.latest_time)
            news: dict[str, Any] = {}
            if cursors:
                moved = Draft(self.snapshot.cursors[name])
                for key, value in cursors.items():
                    moved.put(key, value)
                news["cursors"] = {**self.snapshot.cursors, name: moved.table}
            if changes.touches_spans or changes.pruned:
                news["outbox"] = store.outbox.counts()
            if changes.touches_archive:
                news["archived"] = archive.counts(store.db)
            self._publish(state, **news)
        self._committed_at[name] = self.latest_time
        if added := Counter(each.receiver for each in changes.notifications):
            self.notifications_added = self.notifications_added + added

    def _publish(self, state: SourceState, **news: Any) -> None:
        sources = {**self.snapshot.sources, state.source.name: state}
        self.snapshot = replace(self.snapshot, sources=sources, **news)

    def tick_source(self, name: str, now: float) -> None:
        """Make the changes to a source's jobs that need only time to pass."""
        self.set_clock(now)
        if self.snapshot.sources[name].next_change_at <= now:
            self.apply(name, Batch(), now)

    def is_time_to_prune(self, now: float) -> bool:
        interval = self.policy.keep_history / _PRUNES_PER_HISTORY
        return not self._no_pruning_until and abs(now - self._pruned_at) >= interval

    def prune(self, now: float) -> None:
        """Delete a batch of what has been kept for long enough on disk, if it is time to look."""
        if self.is_time_to_prune(now):
            more = self._write(partial(self._prune_batch, now))
            self._pruned_at = -math.inf if more else now

    def _prune_batch(self, now: float) -> bool:
        store, more = self._store, False
        for name in store.source_names():
            state = self.snapshot.sources.get(name)
            with self._publishing:
                pruned = store.prune(
                    name,
                    state.record if state else None,
                    jobs_before=now - self.policy.keep_history,
                    ledger_before=now - self.policy.keep_ledger,
                    now=now,
                )
                outbox, archived = store.outbox.counts(), archive.counts(store.db)
                self.snapshot = replace(self.snapshot, outbox=outbox, archived=archived)
                if state and pruned.record:
                    self._publish(replace(state, record=pruned.record))
            more |= pruned.more
        return more

    @property
    def is_saved(self) -> bool:
        return not (self._unsaved or self._needs_rebuild)

    def save(self) -> None:
        """Write something, to learn whether writing works."""
        for state in self.snapshot.sources.values():
            self._write(partial(self._commit, state, Changes(), {}))

    def peek_spans(self, limit: int) -> dict[int, Span]:
        spans = self._write(lambda: self._store.outbox.peek(limit))
        self._peeked = self._store.outbox
        return spans

    def settle_spans(self, row_ids: Sequence[int], dropped: int) -> None:
        def settle() -> OutboxCounts:
            if self._peeked is not self._store.outbox:  # those rows were in a file now set aside
                return self.snapshot.outbox
            return self._store.settle_spans(row_ids, dropped)

        counts = self._write(settle)
        self.snapshot = replace(self.snapshot, outbox=counts)

    def waiting_notifications(self, receiver: str, now: float) -> notifications.Waiting:
        return self._write(lambda: notifications.waiting(self._store.db, receiver, now))

    def settle_notifications(self, row_ids: Sequence[int]) -> None:
        self._write(lambda: self._store.settle_notifications(row_ids))

    def _write(self, use_store: Callable[[], T]) -> T:
        """Call `use_store`, after writing what is unsaved. If the file is damaged, replace it."""
        try:
            self._catch_up()
            return use_store()
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            self.snapshot.connections.close()
            self._store.set_aside(error)
            self._needs_rebuild = True
        self._catch_up()
        return use_store()

    def _catch_up(self) -> None:
        if self._needs_rebuild:
            held, store = self.snapshot, self._store
            outbox = store.rebuild(held.sources, held.cursors, held.outbox)
            self.snapshot = replace(
                held,
                outbox=outbox,
                archived=archive.counts(store.db),
                connections=ReadConnections(store.db),
            )
            self._needs_rebuild = False
        for name, changes in list(self._unsaved.items()):
            self._commit(self.snapshot.sources[name], changes, {})
            del self._unsaved[name]

    def close(self) -> None:
        self.snapshot.connections.close()
        self._store.close()

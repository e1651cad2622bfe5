"""Reads `training.jsonl`, a sub-job's forward-backward calls and optimizer steps.

Each point has the last completed step and the latest loss. So a call's loss goes on to the next
step row, whether or not the call names that step.
"""

from collections import defaultdict

from msgspec import Struct

from agent.collect.plugin.collectors import FileContext
from agent.collect.plugin.cursors import encoded, restore
from agent.model import values
from agent.model.observations import Observation, Progress, Rejection
from agent.sources.cortex.logs.metric_rows import (
    Row,
    RowError,
    metric_format,
    require_room,
    take_rows,
    word,
)
from agent.sources.cortex.mappings import split_sub_job_id
from agent.tracking.evidence.journal import worth_keeping


class _Known(Struct, frozen=True, array_like=True, gc=False):
    at: float = 0.0
    step: int | None = None
    loss: float | None = None


class _TrainingLog:
    def __init__(self, saved: bytes | None, context: FileContext) -> None:
        self._known = restore(saved, dict[str, _Known]) if saved else {}
        self._read_at = context.read_at
        self._points: defaultdict[str, list[Progress]] = defaultdict(list)

    def feed(self, lines: bytes) -> list[Rejection]:
        rejections = take_rows(lines, self._take, self._read_at)
        for job_id, points in self._points.items():
            self._points[job_id] = worth_keeping(points)
        return rejections

    def _take(self, row: Row) -> None:
        if word(row.fields.get("kind")) not in ("", "training"):
            raise RowError("`kind` is not training")
        if not isinstance(row.fields.get("metrics"), dict | None):
            raise RowError("`metrics` is not an object")
        step, loss = _completed_step(row), _loss(row)
        require_room(self._known, row)
        known = self._known.get(row.sub_job_id, _Known())
        if row.at >= known.at:  # a late row must not borrow figures from after its time
            step = known.step if step is None else step
            loss = known.loss if loss is None else loss
            self._known[row.sub_job_id] = _Known(row.at, step, loss)
        job_id, _ = split_sub_job_id(row.sub_job_id)
        self._points[job_id].append(Progress(job_id, row.at, step, loss, sub_job_id=row.sub_job_id))

    def drain(self, *, caught_up: bool) -> list[Observation]:
        points, self._points = self._points, defaultdict(list)
        return [point for of_job in points.values() for point in of_job]

    def save(self) -> bytes:
        return encoded(self._known)


def _completed_step(row: Row) -> int | None:
    if word(row.fields.get("op")) != "step":
        return None
    written = row.fields.get("step")
    if written is None:
        written = values.mapping(row.fields.get("metrics")).get("global_steps")
    if written is None:
        return None
    if (step := values.integer(written)) is None or step < 0:
        raise RowError("the step is not a count")
    return step


def _loss(row: Row) -> float | None:
    """Give a row's loss. NaN and infinity are kept, since they show that training diverged."""
    written = values.mapping(row.fields.get("metrics")).get("avg_loss")
    if (loss := values.loss(written)) is None and written is not None:
        raise RowError("`avg_loss` is not a number")
    return loss


TRAINING_LOG = metric_format(
    "training.jsonl",
    is_typical=lambda fields: word(fields.get("kind")) == "training",
    resume=_TrainingLog,
)

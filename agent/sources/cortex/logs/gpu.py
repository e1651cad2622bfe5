"""Reads `gpu.jsonl`, the samples of a sub-job's GPUs and hosts."""

import io
import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json, msgpack

from agent.collect.plugin.collectors import FileContext
from agent.collect.plugin.cursors import encoded, restore
from agent.model import values
from agent.model.idleness import Idleness
from agent.model.observations import Observation, Rejection, Usage
from agent.model.states import RejectReason
from agent.readers.jsontext import decode_lines, object_lines
from agent.sources.cortex.logs.metric_rows import (
    Row,
    RowError,
    metric_format,
    require_room,
    take_rows,
    word,
)
from agent.sources.cortex.mappings import split_sub_job_id

MAX_DEVICES = 4096  # GPUs and hosts, in one file
_SILENT_SECONDS = 300.0  # several of the uploads, which come about once a minute
_MAX_AMOUNT = 2.0**53
# By `kind`: the word for its devices, the key that numbers them, and their figures.
_KINDS = {
    "gpu": (
        "gpu",
        "global_gpu_index",
        ("fb_used_bytes", "fb_free_bytes", "gpu_util_pct", "power_watts"),
    ),
    "system": ("host", "worker_num", ("cpu_util_pct", "mem_used_bytes", "mem_total_bytes")),
}


class _Sample(Struct, frozen=True, array_like=True, gc=False):
    at: float
    is_gpu: bool
    busy_ratio: float | None
    memory_ratio: float | None
    memory_bytes: float | None = None
    power_watts: float | None = None


class _SubJob(Struct, array_like=True):
    at: float = 0.0
    devices: dict[str, _Sample] = {}
    idleness: Idleness | None = None

    def takes(self, at: float, device_at: float) -> bool:
        """Say whether a sample is newer than its device's last. If so, move on to its time."""
        if at <= device_at or at < self.at - _SILENT_SECONDS:
            return False
        # Devices share a sample time, and the fuller reading must count as the later one.
        self.at = at if at > self.at else math.nextafter(self.at, math.inf)
        return True

    def tally(self, sub_job_id: str, at: float, busy_ratio: float | None, limit: float) -> None:
        """Add one GPU's sample. A GPU with no figure may be at work, and so ends an idle time."""
        if self.idleness is None and busy_ratio is not None:
            self.idleness = Idleness(split_sub_job_id(sub_job_id)[0], sub_job_id, 0.0)
        if self.idleness is not None:
            busiest = 1.0 if busy_ratio is None else busy_ratio
            self.idleness = self.idleness.measured(at, busiest, limit)

    def drop_silent(self) -> None:
        since = self.at - _SILENT_SECONDS
        self.devices = {key: last for key, last in self.devices.items() if last.at >= since}


_Amount = Annotated[float, Meta(ge=0, le=_MAX_AMOUNT)]
_Index = Annotated[int, Meta(ge=0, le=2**53)]


class _PlainRow(Struct, gc=False):
    """A row's figures. For one in the usual form, the decoder checks them as `_checked` would."""

    sub_job_id: str
    sample_ts: str
    kind: Literal["gpu", "system"] | None = None
    worker_num: _Index | None = None
    global_gpu_index: _Index | None = None
    gpu_util_pct: Annotated[float, Meta(ge=0, le=100)] | None = None
    fb_used_bytes: _Amount | None = None
    fb_free_bytes: _Amount | None = None
    power_watts: _Amount | None = None
    cpu_util_pct: _Amount | None = None
    mem_used_bytes: _Amount | None = None
    mem_total_bytes: _Amount | None = None

    def sample(self, at: float) -> _Sample:
        if self.kind == "system":
            memory = _ratio(self.mem_used_bytes, self.mem_total_bytes)
            return _Sample(at, False, _ratio(self.cpu_util_pct, 100), memory)
        used, free = self.fb_used_bytes, self.fb_free_bytes
        memory = None if used is None or free is None else _ratio(used, used + free)
        return _Sample(at, True, _ratio(self.gpu_util_pct, 100), memory, used, self.power_watts)


_plain_rows = json.Decoder(_PlainRow)


class _GpuLog:
    def __init__(self, saved: bytes | None, context: FileContext) -> None:
        self._read_at = context.read_at
        self._limit = context.settings.stuck_after.unused
        self._latest = values.latest_credible(context.read_at)
        self._sub_jobs = restore(saved, dict[str, _SubJob], self._upgrade) if saved else {}

    def _upgrade(self, unversioned: bytes) -> dict[str, _SubJob]:
        """Forget sub-jobs dated in the future, since all their later rows would seem old."""
        known = msgpack.decode(unversioned, type=dict[str, _SubJob])
        return {id_: sub_job for id_, sub_job in known.items() if sub_job.at <= self._latest}

    def feed(self, lines: bytes) -> list[Rejection]:
        quick = self._took_quickly(lines)
        rejections = [] if quick else take_rows(lines, self._take, self._read_at)
        for sub_job in self._sub_jobs.values():
            sub_job.drop_silent()
        return rejections

    def _took_quickly(self, lines: bytes) -> bool:
        """Take the rows at once if all are ordinary, and of one sub-job's known devices."""
        written = io.BytesIO(lines).readlines()
        rows = decode_lines(_plain_rows, object_lines(written))
        if not rows or len(rows) < len(written):
            return False
        ids = {row.sub_job_id for row in rows}
        if len(ids) != 1 or (sub_job := self._sub_jobs.get(ids.pop())) is None:
            return False
        times = {text: values.instant(text) or math.inf for text in {r.sample_ts for r in rows}}
        devices = [
            f"host {row.worker_num}" if row.kind == "system" else f"gpu {row.global_gpu_index}"
            for row in rows
        ]
        last_at = {device: sample.at for device, sample in sub_job.devices.items()}
        if max(times.values()) > self._latest or not last_at.keys() >= {*devices}:
            return False
        newest, worked_at = {}, 0.0
        for device, row in zip(devices, rows, strict=True):
            if sub_job.takes(at := times[row.sample_ts], last_at[device]):
                last_at[device], newest[device] = at, row
                # Once a GPU is seen at work, the others sampled with it cannot change the tally.
                if at != worked_at and row.kind != "system":
                    percent = row.gpu_util_pct
                    sub_job.tally(row.sub_job_id, at, percent and percent / 100, self._limit)
                    worked_at = at if percent and percent >= 1 else 0.0
        for device, row in newest.items():
            sub_job.devices[device] = row.sample(last_at[device])
        return True

    def _take(self, row: Row) -> None:
        device, sample = _checked(row)
        require_room(self._sub_jobs, row)
        sub_job = self._sub_jobs.get(row.sub_job_id) or _SubJob()
        known = sub_job.devices.get(device)
        if not known and sum(len(each.devices) for each in self._sub_jobs.values()) >= MAX_DEVICES:
            detail = f"the file names more than {MAX_DEVICES} GPUs and hosts"
            raise RowError(detail, RejectReason.TOO_LARGE)
        if sub_job.takes(row.at, known.at if known else 0.0):
            sub_job.devices[device] = sample
            self._sub_jobs[row.sub_job_id] = sub_job
            if sample.is_gpu:
                sub_job.tally(row.sub_job_id, row.at, sample.busy_ratio, self._limit)

    def drain(self, *, caught_up: bool) -> list[Observation]:
        return [
            *(_usage(sub_job_id, sub_job) for sub_job_id, sub_job in self._sub_jobs.items()),
            *(sub_job.idleness for sub_job in self._sub_jobs.values() if sub_job.idleness),
        ]

    def save(self) -> bytes:
        return encoded(self._sub_jobs)


def _checked(row: Row) -> tuple[str, _Sample]:
    """Give a row's device and its sample, or raise `RowError`."""
    if (kind := word(row.fields.get("kind")) or "gpu") not in _KINDS:
        raise RowError("`kind` is neither gpu nor system")
    device, numbered_by, keys = _KINDS[kind]
    if (number := values.integer(row.fields.get(numbered_by))) is None:
        raise RowError(f"`{numbered_by}` is missing, or is not a number")
    fields: dict[str, Any] = {"kind": kind, **{key: _measured(row, key) for key in keys}}
    return f"{device} {number}", _PlainRow(row.sub_job_id, "", **fields).sample(row.at)


def _measured(row: Row, key: str) -> float | None:
    written, most = row.fields.get(key), 100 if key == "gpu_util_pct" else _MAX_AMOUNT
    if written is None or (isinstance(written, float) and math.isnan(written)):
        return None
    if (value := values.number(written)) is None or not 0 <= value <= most:
        raise RowError(f"`{key}` is not a number, or is out of range")
    return value


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole is not None and whole >= 1 else None


def _usage(sub_job_id: str, sub_job: _SubJob) -> Usage:
    gpus = [sample for sample in sub_job.devices.values() if sample.is_gpu]
    hosts = [sample for sample in sub_job.devices.values() if not sample.is_gpu]
    return Usage(
        split_sub_job_id(sub_job_id)[0],
        sub_job_id,
        sub_job.at,
        accelerator_ratio=_mean(gpu.busy_ratio for gpu in gpus),
        accelerator_memory_ratio=_mean(gpu.memory_ratio for gpu in gpus),
        accelerator_memory_bytes=_total([gpu.memory_bytes for gpu in gpus]),
        power_watts=_total([gpu.power_watts for gpu in gpus]),
        cpu_ratio=_mean(host.busy_ratio for host in hosts),
        memory_ratio=_mean(host.memory_ratio for host in hosts),
    )


def _mean(figures: Iterable[float | None]) -> float | None:
    measured = [figure for figure in figures if figure is not None]
    return fmean(measured) if measured else None


def _total(figures: Sequence[float | None]) -> float | None:
    """Give the sum, or None if a GPU has no figure, since that would count it as zero."""
    measured = [figure for figure in figures if figure is not None]
    return math.fsum(measured) if measured and len(measured) == len(figures) else None


GPU_LOG = metric_format(
    "gpu.jsonl",
    is_typical=lambda fields: "global_gpu_index" in fields or word(fields.get("kind")) == "system",
    resume=_GpuLog,
)

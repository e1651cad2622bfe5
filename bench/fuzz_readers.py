"""Targets that decode and recognise files, and that hold each fast path to its careful twin."""

import gzip
import tempfile
import zlib
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from msgspec import msgpack

from agent.model.journal import Journal
from agent.model.observations import Progress
from agent.readers.files import content, recognition
from agent.sources.cerebras.log import reader
from agent.sources.cerebras.log.lines import read_lines
from agent.sources.cortex.logs import gpu
from agent.sources.cortex.logs.records import Record, read_carefully, read_records
from agent.tracking.evidence.future_times import without_future_times
from agent.tracking.evidence.journal import merge_journal
from bench.fuzz_trial import NOW, SAMPLES, Target, source_of

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_TEXT = "first line\r\nzweite Zeile: größer\n第三行 \U0001f680\n" * 5


@contextmanager
def _file_of(data):
    """With small blocks, a small input crosses as many of their edges as a large file does."""
    with (
        tempfile.TemporaryFile(buffering=0) as file,
        patch.multiple(content, _BLOCK=61, _LOOK_BACK_BYTES=16, HEAD_BYTES=40),
        patch.object(recognition, "_CHUNK_BYTES", 700),
    ):
        file.write(data)
        yield file


def _read_in_pieces(file):
    """Read as a log is read: from one opening to the next, and looking back a little."""
    whole, earlier = b"", None
    while True:
        opened = content.Content(file.fileno())
        if earlier:
            opened.resume(earlier)
        back = min(len(whole), 9)
        piece, earlier = opened.read(len(whole) - back, 300), opened
        assert piece[:back] == whole[len(whole) - back :]
        if len(piece) == back:
            return whole
        whole += piece[back:]


def _any_bytes(trial, data):
    with _file_of(data) as file:
        whole = content.Content(file.fileno()).read(0, 2**24)
        assert _read_in_pieces(file) == whole


def _any_text(trial, data):
    """However a text is saved, it reads the same. Cut short, it gives its beginning."""
    text, choice = "{ " + data.decode(errors="replace"), zlib.crc32(data)
    saved = text.encode(_ENCODINGS[choice % len(_ENCODINGS)])
    cut = choice // 64 % len(saved)
    members = gzip.compress(saved[:cut], mtime=0) + gzip.compress(saved[cut:], mtime=0)
    for form in (saved, members):
        with _file_of(form) as file:
            assert _read_in_pieces(file) == text.encode()
    with _file_of(members[: max(2, cut)]) as file:
        beginning = _read_in_pieces(file)
    assert len(beginning) < 4 or text.encode().startswith(beginning)  # fewer show no encoding


@cache
def _formats():
    return recognition.Formats([source_of(name) for name in ("cerebras", "cortex", "slurm")])


def _recognise(trial, data):
    """A console log is found whether it is searched whole, or as it grows."""
    formats, search, cut = _formats(), recognition.Search(), zlib.crc32(data) % (len(data) + 1)
    for match in formats.all:
        match.format.recognises(data)
    candidates = formats.by_suffix("mytest.log")
    with _file_of(b"  " + data[:cut]) as file:  # the spaces rule out gzip and UTF-16
        early = search.find(content.Content(file.fileno()), candidates)
        file.write(data[cut:])
        found = early or search.find(content.Content(file.fileno()), candidates)
    assert bool(found) == any(match.format.recognises(data) for match in candidates)


def _execution_both_ways(trial, data):
    def meaning(record):
        figures = (record.duration_s, record.request_bytes, record.response_bytes)
        return record.job_id, record.op, record.error or None, record.ts, record.op_start, figures

    careful = [read_carefully(line) for line in data.split(b"\n")]
    records, rejections, _ = read_records(data + b"\n")
    assert [*map(meaning, records)] == [meaning(r) for r in careful if isinstance(r, Record)]
    assert [each.line for each in rejections] == [
        index for index, result in enumerate(careful) if isinstance(result, tuple)
    ]


def _gpu_both_ways(trial, data):
    def read():
        parser = gpu.GPU_LOG.resume(None, trial.file)
        return parser.feed(data + b"\n"), parser.save()

    with patch.object(gpu._GpuLog, "_took_quickly", lambda *_: False):
        careful = read()
    assert read() == careful


def _steps_both_ways(trial, data):
    def read():
        parser = reader.RUN_LOG.resume(None, trial.file)
        rejections = parser.feed(data + b"\n")
        seen, future = without_future_times(parser.drain(caught_up=True), NOW)
        journals = [
            merge_journal(Journal(), [each for each in seen if each.job_id == job_id])
            for job_id in sorted({each.job_id for each in seen})
        ]
        others = [each for each in seen if not isinstance(each, Progress)]
        return msgpack.encode(journals), others, rejections, future, parser.save()

    with patch.object(reader, "read_blocks", lambda lines, _: read_lines(lines)):
        careful = read()
    assert read() == careful


def _log_of_steps():
    stamp = "2026-03-02 02:{:02}:00,000 INFO:   ".format
    lines = [
        stamp(0) + "Initiating a new execute wsjob against the cluster server.",
        stamp(1) + "Execute job id: wsjob-a, remote log path: /a",
        *(
            f"{stamp(step)}| Train Device=CSX, Step={step}, Loss={step % 7}.5, "
            "Rate=9.00 samples/sec, GlobalRate=9.00 samples/sec"
            for step in range(2, 30)
        ),
    ]
    return "\n".join(lines).encode()


def _later_gpu_rows():
    rows = (SAMPLES / "cortex/metrics/gpu.jsonl").read_bytes()
    return b"".join(rows.replace(b"T09:05:", b"T09:%d:" % minute) for minute in (10, 11, 12, 30))


_SAVED_FORMS = [_TEXT.encode(encoding) for encoding in _ENCODINGS]

READER_TARGETS = {
    "decoding-bytes": Target(
        _any_bytes,
        composed=[*_SAVED_FORMS, *(gzip.compress(form, mtime=0) for form in _SAVED_FORMS)],
        byte_mutations=1,
    ),
    "decoding-text": Target(_any_text, composed=[_TEXT.encode()], byte_mutations=0.8),
    "recognition": Target(
        _recognise,
        ("cerebras/*.log", "cerebras/jobs_table*", "cortex/*/*.jsonl", "slurm/*/sacct_parsable2*"),
        byte_mutations=0.5,
    ),
    "fast-path-execution": Target(
        _execution_both_ways, ("cortex/execution/*",), byte_mutations=0.5
    ),
    "fast-path-gpu": Target(_gpu_both_ways, composed=[_later_gpu_rows()], byte_mutations=0.5),
    "fast-path-steps": Target(_steps_both_ways, composed=[_log_of_steps()], byte_mutations=0.5),
}

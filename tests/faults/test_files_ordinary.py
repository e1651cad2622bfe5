"""However a file was saved, it gives what the tidy one gives."""

import gzip
import os
import re

import pytest

from tests.support.execution_log import records
from tests.support.rig import Rig, make_source, read_sample
from tests.support.samples import SAMPLES, epoch

META, LOG, RUN_LOG, CSCTL = "run_meta.json", "execution.jsonl", "run.log", "jobs.json"
TIDY = {
    META: (SAMPLES / "cerebras/run_meta_2.10_restart.json").read_text(),
    LOG: records(0, 3).decode(),
    RUN_LOG: (SAMPLES / "cerebras/console_2.5_and_later.log").read_text(),
    CSCTL: (SAMPLES / "cerebras/jobs_list.json").read_text(),
}
JSON = (META, LOG, CSCTL)
TIME = r'"(\d{4}-\d\d-\d\d)T([\d:]+)Z"'


def swap(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text)


FORMS = {
    "BOM": (TIDY, lambda text: text.encode("utf-8-sig")),
    "CRLF": (TIDY, swap("\n", "\r\n")),
    "UTF-16": (TIDY, lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "UTF-16 without a BOM": (TIDY, lambda text: text.encode("utf-16-le")),
    "final newline or none": (TIDY, lambda text: text[:-1] if text[-1] == "\n" else text + "\n"),
    "blank lines": (TIDY, lambda text: "\n" + text.replace("\n", "\n\n")),
    "gzip": (TIDY, lambda text: gzip.compress(text.encode())),
    "colour": (TIDY, swap(r"(?m)^(.+)$", "\x1b[32m\\1\x1b[0m")),
    "prompt": (TIDY, lambda text: "[ada@login ~]$ cat saved\n" + text),
    "banner": (TIDY, lambda text: "*** Welcome to the cluster ***\n" + text),
    "trailing commas": (JSON, swap(r'("|null)(\s*\})', r"\1,\2")),
    "letter case": (
        (LOG, CSCTL),
        swap(r'"(step|job_metrics|[A-Z]{6,})"(?!:)', lambda m: m[0].swapcase()),
    ),
    "numbers as strings": (JSON, swap(r'(?m)": ([\d.]+)(,|$)', r'": "\1"\2')),
    "NaN": (JSON, swap(r'"(op|namespace)":', r'"extra": NaN, "\1":')),
    "NaN loss": ((RUN_LOG,), swap("Loss=8.12500", "Loss=nan")),
    "time with an offset": (JSON, swap(TIME, r'"\1T\2.000+00:00"')),
    "time as Go prints it": (JSON, swap(TIME, r'"\1 \2 +0000 UTC"')),
    "time with no zone": (JSON, swap(TIME, r'"\1 \2"')),
    "epoch milliseconds": (JSON, swap(TIME, lambda m: str(int(epoch(m[0][1:-1]) * 1000)))),
    "time with a T and a point": ((RUN_LOG,), swap(r"(?m)^([\d-]{10}) ([\d:]{8}),", r"\1T\2.")),
}


def read(name, content, *folders):
    for folder in folders:
        folder.mkdir()
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        os.utime(folder / name, (1_790_000_100,) * 2)
    rig = read_sample(
        "cortex" if name == LOG else "cerebras", *(folder / name for folder in folders)
    )
    assert rig.jobs
    assert rig.problems == {}
    figures = {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for sample in rig.scrape().samples
        if sample.name.startswith("training_")
    }
    jobs = {id_: (job.state, job.submitted_at, job.facts.ended_at) for id_, job in rig.jobs.items()}
    return jobs, figures, [(fault.line, fault.detail) for fault in rig.rejections]


@pytest.fixture(autouse=True)
def one_moment(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1_790_000_200.0)


@pytest.mark.parametrize(
    ("form", "name"), [(form, name) for form in FORMS for name in FORMS[form][0]]
)
def test_an_untidy_file_gives_the_clean_result(form, name, tmp_path):
    untidy = FORMS[form][1](TIDY[name])
    assert untidy != TIDY[name]

    *result, faults = read(name, untidy, tmp_path / "untidy")

    assert result == list(read(name, TIDY[name], tmp_path / "tidy")[:2])
    # In a JSON log, a line of prose cannot be told from a damaged record.
    prose = name == LOG and form in ("prompt", "banner")
    assert [(line, detail[:14]) for line, detail in faults] == [(1, "not valid JSON")] * prose


@pytest.mark.parametrize("name", TIDY)
def test_two_copies_in_oddly_named_folders_count_once(name, tmp_path):
    twice = read(name, TIDY[name], tmp_path / "é t:é", tmp_path / "copy (2)")

    assert twice == read(name, TIDY[name], tmp_path / "tidy")


def test_a_document_caught_empty_or_torn_keeps_its_last_good_parse(tmp_path):
    rig = Rig(make_source("cerebras"), backfill=float("inf"))
    states = []
    for size in (None, 0, 500, None):
        (tmp_path / META).write_text(TIDY[META][:size])
        os.utime(tmp_path / META, (1_790_000_200,) * 2)
        rig.read(tmp_path)
        states.append({id_: job.state for id_, job in rig.jobs.items()})

    assert states[0]
    assert (states, rig.rejections) == ([states[0]] * 4, [])

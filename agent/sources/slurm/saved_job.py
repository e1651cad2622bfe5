"""A job's output that someone saved. Nothing else is known of the job."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from agent.collect.plugin.collectors import FileContext, FormatError
from agent.collect.plugin.source import SavedOutput
from agent.joblog.failure import Weight
from agent.joblog.output import JobOutput
from agent.joblog.patterns import Patterns
from agent.joblog.state import Look, OutputState
from agent.joblog.stream import Streams
from agent.model.causes import RootCause
from agent.model.observations import Batch, JobFacts, Output
from agent.model.states import Origin, OutputStatus, State
from agent.model.values import text
from agent.readers.files.content import HEAD_BYTES, Content, open_content
from agent.readers.files.cursor import FileCursor
from agent.readers.files.logs import read_log
from agent.sources.slurm.mappings import ENDINGS
from agent.sources.slurm.output_file import plan_round
from agent.sources.slurm.output_paths import is_standard_error
from agent.sources.slurm.settings import SlurmSettings

_STREAM = re.compile(r"(?<![a-z])(?:(?:std)?(?:out(?:put)?|err(?:or)?)|log|txt|gz|[oe](?=\d*$))\b")
_ID = re.compile(r"slurm[-_.](\d+(?:_\d+)?)|(?<![\d.])(\d{4,}(?:_\d+)?)\D*$")
_OUTPUT_NAME = re.compile(r"\.(?:out|err|[oe]\d+)(?:\.gz)?$")


def read_saved(paths: Sequence[str], settings: SlurmSettings) -> Iterator[SavedOutput]:
    """Read each job's files. One that shows no sign of being a job's output is passed over."""
    taken: set[str] = set()
    for files in _by_job(paths):
        name = os.path.basename(files[0]).removesuffix(".gz")
        job_id = id_in_name(name) or text(name) or "job"
        job_id = text(files[0], 1000) or job_id if job_id in taken else job_id
        taken.add(job_id)
        with suppress(OSError, FormatError):  # the scan has already said what is wrong with it
            yield from _read(job_id, files, settings)


def id_in_name(path: str) -> str | None:
    number = _ID.search(os.path.basename(path).removesuffix(".gz"))
    return number[1] or number[2] if number else None


def _by_job(paths: Sequence[str]) -> list[list[str]]:
    """Put each standard error after its standard output."""
    ordered = sorted(paths, key=is_standard_error)
    if list(map(is_standard_error, ordered)) == [False, True]:
        return [ordered]
    jobs: dict[object, list[str]] = {}
    for path in ordered:
        key = os.path.dirname(path), _STREAM.sub("", os.path.basename(path).lower()).strip("._-")
        is_pair = is_standard_error(path) and len(jobs.get(key, ())) == 1
        jobs.setdefault(key if is_pair or key not in jobs else path, []).append(path)
    return list(jobs.values())


def _read(job_id: str, paths: Sequence[str], settings: SlurmSettings) -> Iterator[SavedOutput]:
    look = Look(job_id, None, None, settings.stuck_after, settings.zone)
    output, patterns, now = JobOutput(OutputState(), look), Patterns(settings.patterns), time.time()
    batch = Batch()
    with ExitStack() as stack:
        files: dict[int, tuple[Content, FileCursor]] = {}
        for index, path in enumerate(paths):
            content = stack.enter_context(open_content(path, [os.path.realpath(path)]))
            if b"\0" in content.read(0, HEAD_BYTES).lstrip(b"\0")[:1024]:
                return
            files |= {index: (content, FileCursor())} if content.status.st_size else {}
        while files:
            for index, (content, cursor) in list(files.items()):
                streams = Streams(patterns, ENDINGS, output.state.is_trainer, is_over=True)
                modified_at = min(now, content.status.st_mtime)
                file = FileContext(paths[index], modified_at, {}, settings, now)
                start, deadline = plan_round(content, cursor, settings, output, index, modified_at)
                read = read_log(
                    content, streams.format, start, file, at_rest=True, deadline=deadline
                )
                unread = max(1, content.status.st_size - read.cursor.offset) * read.behind
                if streams.last:
                    output.take(index, streams.last, modified_at, unread=unread, may_quote=True)
                batch.rejections += read.batch.rejections
                files[index] = content, read.cursor
                if not read.behind:
                    del files[index]
                yield SavedOutput({paths[index]: read.cursor.offset})
            batch.observations += output.news()
    report = replace(output.report(now), paths=tuple(text(path, 1000) or "" for path in paths))
    report = _without_doubtful_error(report, output.state)
    if report.status is OutputStatus.READ or report.failure or _OUTPUT_NAME.search(paths[0]):
        batch.observations += [report, _facts(report, output.state)]
        yield SavedOutput(dict.fromkeys(paths, 0), batch)


def _without_doubtful_error(report: Output, state: OutputState) -> Output:
    """With no word that the job failed, a complaint counts only where the output ends."""
    goes_on = any(each.merit and not each.error for each in state.streams.values())
    errors = [each.error for each in state.streams.values() if each.error]
    goes_on |= report.finished and all(each.weight is Weight.HINT for each in errors)
    has_died = any(each.is_fatal for each in errors)
    return replace(report, failure=None) if goes_on and not has_died else report


def _facts(report: Output, state: OutputState) -> JobFacts:
    failure = report.failure
    cause = failure.root_cause if failure else None
    errors = (each.error for each in state.streams.values() if each.error)
    if cause is RootCause.KILLED and any(each.weight is Weight.SCHEDULER for each in errors):
        ended = State.CANCELLED
    elif failure:
        ended = State.FAILED
    else:
        ended = State.ENDED if report.finished else State.UNKNOWN
    at = state.at or report.grew_at or 0.0
    return JobFacts(report.job_id, Origin.LOG, at, ended, folder=report.paths[0])

"""`traintrace wait`: follows a whole run until it runs, is over, or needs its owner."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator

from agent.collect.plugin.source import Question
from agent.model.states import Kind, State
from agent.model.users import Users, own_account
from agent.model.values import counted
from exporters.notify.receivers import Receiver, open_audience
from exporters.notify.sender import send
from exporters.notify.settings import OWN_URLS_FILE, NotifySettings
from exporters.views.schema import Match, RunStatus
from exporters.views.words.formats import clock
from exporters.views.words.messages import Message, plain
from exporters.views.words.record import cause_of
from traintrace.ask import Goal
from traintrace.ask.answering import answering
from traintrace.ask.following import ASK_SECONDS, EXIT_CODES, follow
from traintrace.ask.lookup import Api, find_run, search
from traintrace.tables import print_json

log = logging.getLogger(__name__)

_RETRY_SECONDS = (0.0, 2.0, 10.0)
_SUBMISSION_SECONDS = 3.0  # in which a job that has just been submitted gets listed
_LONGEST_SEARCH_SECONDS = 180.0
_LISTED_FAILURES = 10
_LONGEST_LINE = 600  # of a message


async def wait(
    url: str | None,
    wanted: str,
    source: str | None,
    goal: Goal,
    *,
    restart_within: float | None,
    as_json: bool,
    notify: bool,
) -> int:
    """Each change goes to standard error, and the end to standard output."""
    tables = [NotifySettings(urls_file=OWN_URLS_FILE)] * notify
    receivers = open_audience(tables, Users()).receivers  # so that a bad file fails at once
    async with answering(url, Question(own_account(), wanted), source) as (daemon, name):
        match = await _find(daemon, name, source)
        # A run's id can change when more is learned of it. A job's cannot.
        query = {"source": match.source, "job_id": match.member_id}
        if restart_within is not None:
            query["restart_within"] = str(restart_within)
        status, code = await follow(
            lambda: daemon.get(RunStatus, "run-status", **query),
            lambda each: _exit_code(each, goal),
        )
    lines, link = list(filter(None, _ending(status))), daemon.page_url(status.page)
    if as_json:
        print_json(status)
    else:
        print(*filter(None, [*lines, link]), sep="\n", flush=True)
    job = status.current_job
    title = f"{plain(job.name or job.job_id)}: {job.headline}"
    body = "\n".join(filter(None, [*(plain(line, _LONGEST_LINE) for line in lines), link]))
    for receiver in receivers:
        fitted = body.encode()[: receiver.longest_body].decode(errors="ignore")
        await _tell(receiver, Message(title, fitted, "failure" if code else "success"))
    return code


async def _tell(receiver: Receiver, message: Message) -> None:
    """Warn of a message that cannot be sent. The exit code stays that of the run."""
    for pause in _RETRY_SECONDS:
        await asyncio.sleep(pause)
        if not (fault := await send(receiver, message)):
            return
    log.warning("no message went to %s: %s", receiver.name, fault)


def _ending(status: RunStatus) -> Iterator[str | None]:
    job = status.current_job
    yield f"{job.job_id}: {job.headline}."
    yield cause_of(job)
    if others := [each for each in status.failed_job_ids if each != job.job_id]:
        listed = ", ".join(others[:_LISTED_FAILURES]) + ", ..." * (len(others) > _LISTED_FAILURES)
        yield f"{counted(len(others), 'other job')} of its run failed: {listed}"
    yield status.summary


async def _find(daemon: Api, wanted: str, source: str | None) -> Match:
    """A run that has only just been submitted is not known until the next poll."""
    began, asked_at, said = time.monotonic(), None, False
    while time.monotonic() - began < _LONGEST_SEARCH_SECONDS:
        found = await search(daemon, wanted, source)
        by_id = found.matched_by not in (None, "name", "folder")
        asked_at = asked_at or found.now
        caught_up = (found.read_through or 0.0) >= asked_at + _SUBMISSION_SECONDS
        if by_id or caught_up or any(match.active for match in found.matches):
            break
        if not said:
            print(f"{clock(found.now)}  Waiting for the next poll", file=sys.stderr)
            said = True
        await asyncio.sleep(ASK_SECONDS)
    return await find_run(daemon, wanted, source)


def _exit_code(status: RunStatus, goal: Goal) -> int | None:
    job = status.current_job
    if status.outcome == State.FAILED:
        return EXIT_CODES["failed"]
    if status.outcome:
        is_well = status.outcome != State.CANCELLED and _reached(status, goal)
        return 0 if is_well else EXIT_CODES["cancelled"]
    if goal is not Goal.DONE and status.running:
        return 0
    if goal is Goal.COMPILED and status.compiled:
        return 0
    if job.missing and not job.final:
        return EXIT_CODES["missing"]
    if job.state != State.PENDING and job.attention in ("stuck", "idle"):
        return EXIT_CODES[job.attention or ""]
    return None


def _reached(status: RunStatus, goal: Goal) -> bool:
    """Say whether a run that is over got as far as the goal."""
    job = status.current_job
    trains = job.kind not in (Kind.COMPILE, Kind.IMAGE_BUILD)
    ran = trains and (job.started_at is not None or job.state == State.SUCCEEDED)
    return goal is Goal.DONE or ran or (goal is Goal.COMPILED and status.compiled)

"""Puts events into words: one message for an event, or one digest for many."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from msgspec.structs import replace

from agent.model.conditions import ConditionName
from agent.model.events import EVENT_KINDS, FAILED, FINISHED, STARTED, JobEvent
from agent.model.observations import Failure
from agent.model.states import State
from agent.model.values import brief_duration, counted, text
from agent.snapshot import JobReader
from agent.tracking.queues.blockers import Blockers
from exporters.views.jobs import job_document
from exporters.views.links import page_path, run_path
from exporters.views.runs import run_document
from exporters.views.search import find_run
from exporters.views.words.formats import clock, words
from exporters.views.words.jobs import (
    NO_NAMES,
    Names,
    blocker_names,
    deadline_note,
    failure_advice,
    next_step,
    start_outlook,
    wait_evidence,
)
from exporters.views.words.record import failure_words
from exporters.views.words.runs import checkpoint_sentence, finish_sentence, sweep_sentences

_TONES = {STARTED: "info", FINISHED: "success", FAILED: "failure"}
_GRAVITY = {kind: rank for rank, kind in enumerate(EVENT_KINDS)}
_LONGEST_NAME, _LONGEST_CAUSE = 80, 300
_LONGEST_POSTSCRIPT = 800
_LISTED = 20
# Chat services make mentions and links of these even in plain text, and differ in their escapes.
_LOOKALIKES = str.maketrans("<>", "\u2039\u203a")
_BREAK_AFTER = re.compile(r"@|&(?=#?\w+;)|:(?=//)|\](?=[(\[:])|=(?=\?)|\.(?=[^\W\d_]{2})")
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True, slots=True)
class Message:
    title: str
    body: str
    tone: str = "info"  # one of Apprise's types, which sets the colour

    def shortest(self) -> "Message":
        """Give only the title, and the last line, which says where to read more."""
        return Message(self.title, self.body.rpartition("\n")[2], self.tone)


def plain(said: str, limit: int = _LONGEST_NAME) -> str:
    """Make someone else's words one line that can ping nobody and link to nothing."""
    line = text(said, limit + 1) or ""
    line = f"{line[:limit]}…" if len(line) > limit else line
    return _BREAK_AFTER.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", line.translate(_LOOKALIKES))


def message_of(event: JobEvent, base_url: str | None, reader: JobReader | None = None) -> Message:
    """`base_url` is that of the pages, if a browser can reach them."""
    names, postscript = NO_NAMES, None
    if reader and (state := reader.snapshot.sources.get(event.source)):
        names, postscript = blocker_names(event.diagnosis, state), _postscript(event, reader)
    about = [
        f"{'Sweep' if event.tasks else 'Compile job' if event.compile else 'Job'} "
        + plain(event.job_id),
        event.name and f"named {plain(event.name)}",
        event.user and f"of {plain(event.user)}",
        f"on {plain(event.source)}",
        event.attempt and f"attempt {event.attempt + 1}",
    ]
    exited_well = event.kind == FAILED and event.state is State.SUCCEEDED and not event.tasks
    only_compiled = event.compile and event.state is State.SUCCEEDED
    lines = [
        ", ".join(each for each in about if each),
        f"It {_happened(event)}{_span(event)}, at {clock(event.at)} UTC.",
        exited_well and "Its script exited with 0.",
        not (event.tasks and postscript) and _cause(event, _LONGEST_CAUSE, names),
        only_compiled and "No job has followed it, so its run seems to be over.",
        event.diagnosis and f"What to do: {event.diagnosis.advice}",
        postscript,
        _link(base_url, (run_path if event.tasks else page_path)(event.source, event.job_id))
        or f"More: traintrace why {plain(event.job_id)}",
    ]
    title = f"{plain(event.name or event.job_id)} {_happened(event)}"
    return Message(title, "\n".join(each for each in lines if each), _tone(event))


def _postscript(event: JobEvent, reader: JobReader) -> str | None:
    """Say what is known by now, which may be more than when the event happened."""
    job = reader.job(event.source, event.job_id)
    if job and event.condition and event.state is State.PENDING:
        state, now = reader.snapshot.sources[job.source], reader.now
        named = Blockers(state).named_in(job).diagnosis
        whom = None
        if named and named != job.diagnosis:  # the event has the platform's own words already
            evidence = wait_evidence(replace(named, words=None), blocker_names(named, state))
            whom = plain(evidence, _LONGEST_CAUSE)
        return "\n".join(
            filter(None, [whom, deadline_note(job, now), start_outlook(job, state, now)])
        )
    if job and event.condition is ConditionName.WILL_TIME_OUT:
        own = job_document(job)
        sentences = finish_sentence(own, reader.now), checkpoint_sentence(own, own.last_checkpoint)
        return plain(" ".join(filter(None, [*sentences, next_step(job)])), _LONGEST_POSTSCRIPT)
    ended = event.kind in (FINISHED, FAILED)
    if not (ended and (run := find_run(reader, event.source, event.job_id))):
        return None
    document = run_document(run, reader.now)
    lines: list[str | None] = []
    if event.tasks and document.sweep:
        lines += (plain(each, _LONGEST_CAUSE) for each in sweep_sentences(document.sweep))
    elif job and event.kind == FAILED and job.superseded_by:
        # It takes a while to be sure of a failure, so this can follow the news of the restart.
        lines.append(f"Its run has since gone on, in job {plain(job.superseded_by)}.")
    elif job and job.chain.next_job_id:
        lines.append(f"Job {plain(job.chain.next_job_id)} is chained after it.")
    elif event.kind == FAILED:  # the job itself may have been requeued since
        lines.append(f"What to do: {failure_advice(event.failure or Failure())}")
    return "\n".join([*filter(None, lines), f"Its run: {document.summary}"])


def digest_of(events: Sequence[JobEvent], base_url: str | None, longest: int) -> Message:
    """List the gravest first, as many as the receiver has room for."""
    ranked = sorted(events, key=lambda event: (_GRAVITY[event.kind], event.at, event.job_id))
    kinds = Counter(words(event.kind) for event in ranked)
    jobs = counted(len({(event.source, event.job_id) for event in events}), "job")
    title = f"{jobs}: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}"
    first, last = (clock(edge(event.at for event in events)) for edge in (min, max))
    heading = f"At {first} UTC:" if first == last else f"From {first} to {last} UTC:"
    owners = {event.user for event in events}
    owner = owners.pop() if len(owners) == 1 else None
    link = _link(base_url, f"?user={quote(owner, safe='')}" if owner else "") or "traintrace jobs"
    lines = [_digest_line(event) for event in ranked[:_LISTED]]
    while True:
        more = len(events) - len(lines)
        closing = f"And {more} more: {link}" if more else f"More: {link}"
        body = "\n".join([heading, *lines, closing])
        # Limits are in bytes as sent, and escapes for Markdown or HTML add to those of JSON.
        if not lines or len(json.dumps(body)) <= longest * 0.8:
            return Message(title, body, _tone(ranked[0]))
        lines.pop()


def _digest_line(event: JobEvent) -> str:
    about = ", ".join(plain(each) for each in (event.name, event.user) if each)
    cause = _cause(event, _LONGEST_NAME)
    line = f"{plain(event.job_id)}{f' ({about})' if about else ''} {_happened(event)}"
    return f"{line}. {cause}" if cause else line


def _tone(event: JobEvent) -> str:
    if event.kind == FINISHED and event.state is not State.SUCCEEDED:
        return "info"
    return _TONES.get(event.kind, "warning")


def _happened(event: JobEvent) -> str:
    if event.tasks:
        return f"ended with {', '.join(f'{n:,} {state}' for state, n in event.tasks.items())}"
    if event.condition:
        return event.condition.about.news
    if event.kind == FINISHED and event.state is State.SUCCEEDED:
        return "finished compiling" if event.compile else "finished successfully"
    # A failure that is only `finished` is one that the site expects.
    endings = {State.CANCELLED: "was cancelled", State.FAILED: "ended early"}
    return endings.get(event.state, event.kind) if event.kind == FINISHED else event.kind


def _span(event: JobEvent) -> str:
    lasted = "after waiting" if event.kind == STARTED else "after running for"
    lasted = event.condition.about.lasted if event.condition else lasted
    return "" if event.seconds is None else f" {lasted} {brief_duration(event.seconds)}"


def _cause(event: JobEvent, limit: int, names: Names = NO_NAMES) -> str | None:
    if event.diagnosis:
        evidence = plain(wait_evidence(event.diagnosis, names), limit)
        return f"Reason: {words(event.diagnosis.reason)}. {evidence}"
    if failure := event.failure:
        said, node = failure.message, failure.node
        quoted = replace(failure, message=said and plain(said, limit), node=node and plain(node))
        return f"Cause: {failure_words(quoted)}"
    return plain(event.end_note, limit) if event.end_note else None


def _link(base_url: str | None, path: str) -> str | None:
    return f"{base_url.rstrip('/')}/{path}" if base_url else None

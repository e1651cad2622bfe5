"""Reads `flexai training list` and `inspect`.

Only the NAME column and `runtime.status` are confirmed, so everything else is optional.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode, urlsplit, urlunsplit

from agent.collect.plugin.collectors import FormatError
from agent.collect.plugin.readings import stated, web_link
from agent.model import values
from agent.model.observations import Failure, JobFacts, Rejection, Wait
from agent.model.states import FailureReason, Origin, PendingReason, RejectReason, State
from agent.readers.jsontext import parse_json_document, printed_text

STATES = {
    "pending": State.PENDING,
    "scheduling": State.PENDING,
    "enqueued": State.PENDING,
    "building": State.PREPARING,
    "in progress": State.RUNNING,
    "stop in progress": State.STOPPING,
    "succeeded": State.SUCCEEDED,
    "failed": State.FAILED,
    "stopped": State.CANCELLED,
    "rejected": State.FAILED,
    "interrupted": State.FAILED,
}
_BY_LETTERS = {status.replace(" ", ""): status for status in STATES}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{1,61}[A-Za-z0-9]")

_SEPARATOR = "│"
_RULE = re.compile(r"[\s\u2500-\u257f]*")

_FAILURES = {
    "failed": Failure(),
    "rejected": Failure(FailureReason.NOT_SCHEDULED, "FlexAI rejected the job."),
    "interrupted": Failure(message="FlexAI reports the job as interrupted."),
}
_ENQUEUED = Wait(PendingReason.CAPACITY, "enqueued")
# An "@" after the host may end a password that holds a "/", so such an address does not match.
_REPOSITORY = re.compile(
    r"(?P<scheme>[a-z+]+://)?(?:[^/?#]*@)?(?P<place>[\w.-]+[:/][\w.~%+/-]+)(?:[?#][^@]*)?",
    re.ASCII | re.IGNORECASE,
)
_VIEW_PARAMETER = re.compile(r"orgId|from|to|refresh|var-(?!.*(?i:token|key|secret|auth|sig)).+")


def is_name(value: str) -> bool:
    """Say whether a job or checkpoint can be called this. No such word can pass for a flag."""
    return _NAME.fullmatch(value) is not None


def status_of(value: object) -> str:
    """Give a known status in its documented spelling, and any other as it was written."""
    written = values.text(value, 60) or ""
    return _BY_LETTERS.get(re.sub(r"[\s_-]", "", written.lower()), written)


def state_of(status: str | None) -> State:
    return STATES.get(status or "", State.UNKNOWN)


@dataclass(frozen=True, slots=True)
class JobTable:
    statuses: dict[str, str]  # by name; empty where the table gives none
    rejections: list[Rejection]


def parse_listing(data: bytes) -> JobTable:
    header: list[str] = []
    listing = JobTable({}, [])
    for number, line in enumerate(printed_text(data).splitlines(), 1):
        if _RULE.fullmatch(line):
            continue
        cells = [cell.strip() for cell in line.split(_SEPARATOR)]
        if not header:
            titles = [cell.upper() for cell in cells]
            header = titles if "NAME" in titles else []
            continue
        row = dict(zip(header, cells, strict=True)) if len(cells) == len(header) else {}
        name = row.get("NAME")
        if name and is_name(name):
            listing.statuses[name] = status_of(row.get("STATUS"))
        elif name != "":  # a row with a blank name continues the one above
            detail = "a line with no valid job name"
            listing.rejections.append(
                Rejection(RejectReason.INVALID, detail, number, "flexai training list")
            )
    if not header:
        raise FormatError("no table with a NAME column")
    if listing.rejections and not listing.statuses:
        raise FormatError("no row of the table has a valid job name")
    return listing


@dataclass(frozen=True, slots=True)
class Inspection:
    status: str
    uid: str | None  # tells apart the jobs that have had one name
    created_at: float | None
    user: str | None
    device: str | None
    nodes: int | None
    accelerators: int | None
    details: dict[str, str]
    links: dict[str, str]

    @property
    def state(self) -> State:
        return state_of(self.status)

    def facts(self, job_id: str, name: str, at: float) -> JobFacts:
        return JobFacts(
            job_id,
            Origin.API,
            at,
            state=self.state,
            platform_state=self.status,
            name=name,
            user=self.user,
            nodes=self.nodes,
            # The count may be for each node or for the job. With one node, that is the same.
            accelerators=self.accelerators if self.nodes == 1 else None,
            accelerator_type=self.device,
            failure=_FAILURES.get(self.status),
            wait=_ENQUEUED if self.status == "enqueued" else Wait(),
            details=self.details,
            links=self.links,
        )


def parse_inspection(data: bytes) -> Inspection:
    reply = values.mapping(parse_json_document(data))
    runtime, metadata = values.mapping(reply.get("runtime")), values.mapping(reply.get("metadata"))
    if "status" not in runtime or not isinstance(runtime["status"], str | None):
        raise FormatError("it has no `runtime.status`")
    # Neither the section nor the case of these keys is known.
    fields = {
        key.lower(): value
        for section in (metadata, values.mapping(reply.get("config")), runtime)
        for key, value in section.items()
        if value not in (None, "")
    }
    created_at = values.instant(fields.get("createdat"))
    created = None if created_at is None else values.iso(created_at)
    nodes, accelerators = _count(fields.get("nodes")), _count(fields.get("accelerator"))
    return Inspection(
        status=status_of(runtime["status"]),
        uid=values.text(metadata.get("id")) or created,
        created_at=created_at,
        user=values.text(fields.get("creatoruserid")),
        device=values.text(fields.get("device")),
        nodes=nodes,
        accelerators=accelerators,
        details=stated(
            created=created,
            accelerator_count=None if nodes == 1 else values.text(accelerators),
            repository=_repository(fields.get("repositoryurl")),
            revision=values.text(fields.get("repositoryrevision")),
            commit=values.text(fields.get("repositoryrevisionsha")),
            datasets=_datasets(fields),
        ),
        links=stated(
            platform_dashboard=_link(fields.get("dashboardurl")),
            tensorboard=_link(fields.get("tensorboardurl")),
        ),
    )


def _count(value: object) -> int | None:
    count = values.integer(value)
    return count if count is not None and count > 0 else None


def _datasets(fields: Mapping[str, object]) -> str | None:
    items = values.sequence(fields.get("datasets"))
    names = values.texts([values.mapping(item).get("name", item) for item in items])
    return values.message(", ".join(names))


def _repository(value: object) -> str | None:
    match = _REPOSITORY.fullmatch(value.strip()) if isinstance(value, str) else None
    return values.message((match["scheme"] or "") + match["place"]) if match else None


def _link(value: object) -> str | None:
    """Give a link with only the parameters that choose a view, since any other may be a token."""
    if (link := web_link(value)) is None:
        return None
    parts = urlsplit(link)
    kept = [pair for pair in parse_qsl(parts.query) if _VIEW_PARAMETER.fullmatch(pair[0])]
    return urlunsplit(parts._replace(query=urlencode(kept), fragment=""))

"""Reads whatever csctl printed, just now or into a file: JSON, YAML or a table."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import msgspec
import yaml

from agent.collect.plugin.collectors import (
    DocumentFormat,
    FileContext,
    FormatError,
    require_few_faults,
)
from agent.model import values
from agent.model.observations import Batch, JobMissing
from agent.readers.jsontext import parse_json, parse_json_document
from agent.sources.cerebras.csctl.inventory import read_inventory_objects, read_inventory_rows
from agent.sources.cerebras.csctl.jobs import JobContext, Listed, read_job_objects, read_job_table
from agent.sources.cerebras.csctl.tables import has_table, lines_of, parse_tables
from agent.sources.cerebras.mappings import SAVED_LISTING, Resource

_LONG_LISTING_BYTES = 2**18

_MAX_DEPTH = 50
_FIRST_LINE = re.compile(r"\s*(?:items|meta|hostPath|cpu[A-Z]\w+):(?:\s|$)")
_LATER_LINE = re.compile(r"$|[\s#-]|\w+:(?:\s|$)")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


@dataclass(slots=True)
class Output:
    batch: Batch = field(default_factory=Batch)
    lists_jobs: bool = False  # with every entry read, so that a job not in it was not listed


def parse_output(data: bytes, context: JobContext, expected: Resource | None = None) -> Output:
    if len(data) > _LONG_LISTING_BYTES and (jobs := _long_job_listing(data)):
        _require(Resource.JOBS, expected)
        return Output(read_job_objects(map(parse_json, map(bytes, jobs)), context), lists_jobs=True)
    if data.lstrip().startswith(b"{"):
        return _read_document(parse_json_document(data), context, expected)
    lines = lines_of(data)
    if has_table(lines):
        return _read_tables(lines, context, expected)
    if _has_yaml(lines):
        return _read_document(_parse_yaml(lines), context, expected)
    if b"{" not in data:
        raise FormatError("it is not JSON, YAML or a table with a known header")
    return _read_document(parse_json_document(data), context, expected)


class _RawItems(msgspec.Struct):
    items: list[msgspec.Raw]


def _long_job_listing(data: bytes) -> list[msgspec.Raw] | None:
    """Split a listing into its jobs: parsed whole, it takes ten times its size."""
    try:
        items = msgspec.json.decode(data, type=_RawItems).items
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return items if items and _resource_of(parse_json(bytes(items[0]))) is Resource.JOBS else None


def _read_tables(lines: Sequence[str], context: JobContext, expected: Resource | None) -> Output:
    output = Output()
    for resource, table in parse_tables(lines).items():
        _require(resource, expected)
        output.batch.rejections += table.rejections
        if resource is Resource.JOBS:
            output.batch.extend(read_job_table(table, context))
            output.lists_jobs = not table.rejections
        else:
            output.batch.extend(read_inventory_rows(resource, table.rows.values()))
    return output


def _read_document(document: object, context: JobContext, expected: Resource | None) -> Output:
    fields = values.mapping(document)
    is_list = "items" in fields and isinstance(fields["items"], list | None)
    if not is_list and "meta" not in fields:
        raise FormatError("expected an object with `items` or `meta`")
    items = values.sequence(fields["items"]) if is_list else [document]
    # An empty list could be of any resource, so it is taken for the one that was asked for.
    resource = next(filter(None, map(_resource_of, items)), None if items else expected)
    if resource is None and items:
        raise FormatError(
            "no item is a job, node, cache or volume with a `meta.name`, or a session"
        )
    if resource is None or _require(resource, expected) is Resource.JOBS:
        return Output(read_job_objects(items, context), lists_jobs=is_list)
    return Output(read_inventory_objects(resource, items))


def _resource_of(item: object) -> Resource | None:
    fields = values.mapping(item)
    status = values.mapping(fields.get("status"))
    if "meta" not in fields:
        return (
            Resource.SESSIONS if "name" in fields and values.mapping(fields.get("state")) else None
        )
    if "spec" in fields or "phase" in status:
        return Resource.JOBS
    if "role" in fields or "wseInUse" in fields:
        return Resource.CLUSTER
    if "diskUsagePercent" in status:
        return Resource.WORKER_CACHE
    return Resource.VOLUMES if "nfs" in fields or "hostPath" in fields else None


def _require(resource: Resource, expected: Resource | None) -> Resource:
    if expected not in (None, resource):
        raise FormatError(f"it lists {resource}, not {expected}")
    return resource


def _has_yaml(lines: Sequence[str]) -> bool:
    return any(map(_FIRST_LINE.match, lines))


def _parse_yaml(lines: Sequence[str]) -> object:
    """Parse the one document among the lines, passing over a shell prompt above and below."""
    first = next(index for index, line in enumerate(lines) if _FIRST_LINE.match(line))
    body = list(takewhile(_LATER_LINE.match, lines[first:]))
    if _has_yaml(lines[first + len(body) :]) or any(
        line.startswith(("  ", "- ")) for line in lines[first + len(body) :]
    ):
        raise FormatError(
            f"not valid YAML: other text interrupts it at line {first + len(body) + 1}"
        )
    try:
        text = "\n".join(body)
        events = yaml.parse(textwrap.dedent(text) if text[0].isspace() else text, _LOADER)
        document = _value(next(e for e in events if isinstance(e, yaml.NodeEvent)), events, 0)
        if any(isinstance(event, yaml.CollectionStartEvent) for event in events):
            raise FormatError("not valid YAML: more follows the first document")
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {first + mark.line + 1}" if mark else ""
        raise FormatError(f"not valid YAML{place}") from error
    return document


def _value(event: yaml.Event, events: Iterator[yaml.Event], depth: int) -> object:
    if isinstance(event, yaml.ScalarEvent):
        return event.value if event.style else _WORDS.get(event.value, event.value)
    if isinstance(event, yaml.AliasEvent):
        raise FormatError("the YAML has an alias, which csctl never prints")
    if depth > _MAX_DEPTH:
        raise FormatError("the YAML is nested too deeply")
    inside = takewhile(lambda each: not isinstance(each, yaml.CollectionEndEvent), events)
    if isinstance(event, yaml.SequenceStartEvent):
        entries = (_value(each, events, depth + 1) for each in inside)
        return list(_while_few_are_bad(entries) if depth == 1 else entries)
    mapping: dict[str, object] = {}
    for key in inside:
        if not isinstance(key, yaml.ScalarEvent) or key.value in mapping:
            raise FormatError("not valid YAML: a key is repeated, or is not text")
        mapping[key.value] = _value(next(events), events, depth + 1)
    return mapping


def _while_few_are_bad(items: Iterator[object]) -> Iterator[object]:
    """YAML is slow to parse, so a listing of bad items is given up before its end."""
    nameless = 0
    for item in items:
        nameless += not (isinstance(item, dict) and ("meta" in item or "name" in item))
        require_few_faults(nameless, "an item has no name")
        yield item


def _recognises(head: bytes) -> bool:
    if re.search(rb'"(items|meta)"\s*:', head):
        return True
    lines = lines_of(head)
    return has_table(lines) or _has_yaml(lines)


def _parse(data: bytes, file: FileContext) -> Batch:
    path = values.text(file.path, 4096) or ""
    earlier = [job for job in file.jobs.values() if job.facts.hints.get(SAVED_LISTING) == path]
    saved_at = [job.facts.at for job in earlier]
    context = JobContext(
        file.jobs,
        file.modified_at,
        file.settings.dashboard_url,
        Listed(min(saved_at), max(saved_at)) if saved_at else None,
        hints={SAVED_LISTING: path},
    )
    output = parse_output(data, context)
    # Where the cluster is polled, its own answer decides what is missing.
    if output.lists_jobs and not file.settings.csctl:
        listed = {seen.job_id for seen in output.batch.observations}
        output.batch.observations += (
            JobMissing(job.job_id, file.modified_at)
            for job in earlier
            if job.job_id not in listed and not job.final
        )
    return output.batch


SAVED_OUTPUT = DocumentFormat(
    name="csctl output", file_names=(), recognises=_recognises, parse=_parse
)

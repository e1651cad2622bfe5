"""A finished span, in a form that belongs to no wire format."""

from msgspec import Struct

Attributes = dict[str, str | int | float | bool | list[str]]


class SpanLink(Struct, frozen=True, array_like=True):
    trace_id: str
    span_id: str
    attributes: Attributes


class Span(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    source: str
    platform: str
    job_id: str  # the job whose removal also forgets this span
    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    start: float
    end: float
    attributes: Attributes
    error: str | None = None
    links: tuple[SpanLink, ...] = ()

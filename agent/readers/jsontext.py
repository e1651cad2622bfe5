"""Reads JSON as programs print it, and as people save it."""

import json
import re
from typing import TypeVar

import msgspec

from agent.collect.plugin.collectors import FormatError
from agent.model.values import without_colour

T = TypeVar("T")

_DOCUMENT_START = re.compile(r'^[ \t\r]*(?:\{|\[\s*[\[{\]"]|null\s*\Z)', re.MULTILINE)
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(?:\{|$)")
_TRAILING_COMMA = re.compile(r",\s*+[\]}]")
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|,(?=\s*+[\]}])')
_DECODER = json.JSONDecoder(strict=False)

PLAIN_TEXT = "not valid JSON: the line is plain text"
# A word or a tag in brackets, and then another word. No JSON value begins so.
is_plain_text = re.compile(rb"(?:[!#-Z\\-z|-~][!-~]*+|\[[\w :.,/+-]*+\]:?) ++[!-~]").match


def printed_text(data: bytes) -> str:
    """Give what a program printed, without colour codes. Bytes that are not UTF-8 are replaced."""
    return without_colour(data.decode(errors="replace"))


def parse_json(data: bytes) -> object:
    """Parse one value, allowing trailing commas, NaN, colour codes and stray bytes in strings."""
    return _only_value(printed_text(data))


def parse_json_line(line: bytes) -> dict[str, object] | None:
    """Give the object on one line of a JSON log, or None for a blank line."""
    text = printed_text(line).strip(" \t\r\0").removeprefix("\ufeff")
    if not text:
        return None
    if text[0] != "{" and is_plain_text(text.encode()):
        raise FormatError(PLAIN_TEXT)
    if _ARRAY_OF_OBJECTS.match(text):
        raise FormatError("a JSON array, not one object on each line; convert it with jq -c '.[]'")
    try:
        fields = _only_value(text)
    except FormatError as error:
        if "}\r{" in text:
            raise FormatError(r"lines that end in CR alone; convert with tr '\r' '\n'") from error
        raise
    if not isinstance(fields, dict):
        raise FormatError("the line is not a JSON object")
    return fields


def object_lines(lines: list[bytes]) -> list[bytes]:
    """Give the lines that begin with a brace."""
    return [line for line in lines if line[0] == 0x7B]


def decode_lines(decoder: msgspec.json.Decoder[T], lines: list[bytes]) -> list[T] | None:
    """Decode some `object_lines` in a single call. Give None unless each is exactly one object."""
    try:
        decoded = decoder.decode_lines(b"".join(lines))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return decoded if len(decoded) == len(lines) else None


def parse_json_document(data: bytes) -> object:
    """As `parse_json`, also passing over a shell prompt or a banner above and below."""
    content = printed_text(data)
    start = _DOCUMENT_START.search(content)
    if start is None:
        raise FormatError("no JSON in it" if content.strip() else "empty")
    value, rest = _first_value(
        content[start.start() :].lstrip(), content.count("\n", 0, start.start())
    )
    if _DOCUMENT_START.search(rest) or rest.lstrip().startswith((",", "}", "]")):
        raise FormatError("not valid JSON: more follows the first document")
    return value


def _only_value(content: str) -> object:
    value, rest = _first_value(content.strip(), 0)
    if rest.strip(", \t\r\n"):
        raise FormatError("not valid JSON: more text follows the value")
    return value


def _first_value(content: str, lines_before: int) -> tuple[object, str]:
    """Give the value with which the text begins, and the text after it."""
    if _TRAILING_COMMA.search(content):  # far quicker than the substitution
        content = _STRING_OR_TRAILING_COMMA.sub(lambda match: match[1] or " ", content)
    try:
        value, end = _DECODER.raw_decode(content)
    except json.JSONDecodeError as error:
        if error.pos >= len(content.rstrip()) or error.msg.startswith("Unterminated"):
            raise FormatError("the JSON is cut off") from error
        line = error.lineno + lines_before
        place = f"line {line}, column {error.colno}" if line > 1 else f"column {error.colno}"
        raise FormatError(f"not valid JSON: {error.msg.removesuffix(' at')} at {place}") from error
    except (RecursionError, ValueError) as error:
        raise FormatError("the JSON is nested too deeply, or a number is too long") from error
    return value, content[end:]

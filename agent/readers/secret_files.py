"""Reads a file that holds a credential. No error quotes its content."""

import codecs
import os

from agent.collect.plugin.settings import SettingsError

_MAX_BYTES = 2**20


def read_secret(path: str, setting: str = "") -> bytes:
    """Give the content, without a byte order mark. Errors begin with the name of the `setting`."""
    prefix = f"{setting}: " if setting else ""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"{prefix}cannot read {path}: {error.strerror}") from error
    if len(content) > _MAX_BYTES:
        raise SettingsError(f"{prefix}{path} is larger than {_MAX_BYTES // 2**20} MiB")
    return content.removeprefix(codecs.BOM_UTF8)


def secret_lines(path: str, setting: str) -> list[tuple[int, str]]:
    """Give each line that is neither blank nor a comment, with its number."""
    try:
        lines = map(str.strip, read_secret(path, setting).decode().splitlines())
    except UnicodeDecodeError:  # not chained, since it holds the file's content
        raise SettingsError(f"{setting}: {path} is not UTF-8 text") from None
    return [(n, line) for n, line in enumerate(lines, 1) if line and not line.startswith("#")]

"""Compares generated text with a committed copy. `make golden` rewrites the copies."""

import os

from tests.support import REPOSITORY


def assert_matches_committed(relative_path, text):
    path = REPOSITORY / relative_path
    if os.environ.get("UPDATE_GOLDEN"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert path.read_text() == text, f"{relative_path} is out of date: run `make golden`"

"""The platform samples, and a way to put files through `traintrace scan`."""

import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "samples"


def expected(platform):
    """Give each sample's entry in `expected.json`, by file name."""
    return json.loads((SAMPLES / platform / "expected.json").read_text())["files"]


def epoch(text):
    return None if text is None else datetime.fromisoformat(text).timestamp()


def traintrace(*arguments, **options):
    command = [sys.executable, "-m", "traintrace", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)

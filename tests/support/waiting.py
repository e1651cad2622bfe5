"""Waiting on conditions, so that no test depends on how fast the machine is."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Only a failing test waits this long.
PATIENCE_SECONDS = 45.0


def wait_for(
    condition: Callable[[], T | None],
    what: str,
    *,
    explain: Callable[[], object] = lambda: "",
) -> T:
    """Return the condition's first truthy result, or fail with what `explain` returns."""
    __tracebackhide__ = True
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}\n{explain()}")
        time.sleep(0.05)
    return result


def wait_for_next_second() -> None:
    """Platform times are whole seconds; after this they are later than everything so far."""
    this_second = int(time.time())
    wait_for(lambda: int(time.time()) > this_second, "the next second")


def minutes_ago(minutes: float) -> int:
    return int(time.time() - minutes * 60)

"""How Python words a traceback. Every platform's log can hold one."""

import re

HEADING = "Traceback (most recent call last)"
# One of these comes before a traceback that does not end its program.
HARMLESS = ("Exception ignored", "--- Logging error", "Error in atexit", "Error in sys.exit")


def exception_in(traceback: str) -> str:
    """Give all that follows the last frame, since an exception can have several lines."""
    _, frame, rest = traceback.strip().rpartition('\n  File "')
    raised = re.search(r"\n\S", rest) if frame else None
    return rest[raised.start() + 1 :] if raised else rest.rpartition("\n")[2]

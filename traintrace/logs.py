"""The program's own log, on standard error."""

import logging
import re
import sys
import time

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")


class _Formatter(logging.Formatter):
    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802 - logging's own name
        # Messages name other users' files, whose names must not drive the terminal.
        return _CONTROL.sub(lambda match: repr(match[0])[1:-1], super().formatMessage(record))


def start_logging(*, daemon: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    layout = "%(asctime)s %(levelname)s %(message)s" if daemon else "traintrace: %(message)s"
    handler.setFormatter(_Formatter(layout, "%Y-%m-%dT%H:%M:%SZ"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.getLogger("watchfiles").setLevel(logging.WARNING)

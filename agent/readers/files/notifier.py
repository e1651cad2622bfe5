"""Hurries the next poll when a folder changes. Polling alone is always enough."""

import logging
import threading
from collections.abc import Callable, Collection

import watchfiles

log = logging.getLogger(__name__)

_MAX_FOLDERS = 256
_STEP_MS = 25


class Notifier:
    """Calls back when a folder changes. For local disks only: a hung mount blocks all threads."""

    def __init__(self, on_change: Callable[[], object]) -> None:
        self._on_change = on_change
        self._folders: list[str] = []
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, folders: Collection[str]) -> None:
        wanted = sorted(folders)[:_MAX_FOLDERS]
        if wanted == self._folders:
            return
        self._stop.set()
        self._folders, self._stop = wanted, threading.Event()
        if wanted:
            self._thread = threading.Thread(
                target=self._listen, args=(wanted, self._stop), name="notifier", daemon=True
            )
            self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._thread:
            # The watcher is native code, which must not outlive the interpreter.
            self._thread.join(timeout=1.0)

    def _listen(self, folders: list[str], stop: threading.Event) -> None:
        try:
            for _ in watchfiles.watch(
                *folders,
                watch_filter=None,
                debounce=2 * _STEP_MS,
                step=_STEP_MS,
                stop_event=stop,
                recursive=False,
                force_polling=False,
                raise_interrupt=False,
            ):
                self._on_change()
        except (OSError, RuntimeError, UnicodeError) as error:
            log.debug("change notifications are off: %s", error)

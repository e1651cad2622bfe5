"""Runs traintrace with reads that fail while a given folder holds `hang` or `stale`."""

import errno
import os
import runpy
import sys
import time
from pathlib import Path

switches = Path(sys.argv.pop(1))
real_pread, real_scandir = os.pread, os.scandir


def pread(*arguments):
    while (switches / "hang").exists():
        time.sleep(0.05)
    if (switches / "stale").exists():
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
    return real_pread(*arguments)


def scandir(path):
    if os.stat(path).st_mode & 0o777 == 0:  # root would be let in
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return real_scandir(path)


os.pread, os.scandir = pread, scandir
runpy.run_module("traintrace", run_name="__main__")

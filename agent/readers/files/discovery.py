"""Finds files below a watched path, listing again only the folders that have changed."""

import contextlib
import fnmatch
import os
import stat
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import reduce

from agent.readers.files.content import is_within

MAX_WATCHED_FILES = 100_000
# A folder changed this recently could change again without its time moving.
_TIME_GRAIN_NS = 2 * 10**9

# What is left of a glob, part by part. The empty pattern has matched: all below it is watched.
Patterns = frozenset[tuple[str, ...]]
_MATCHED: Patterns = frozenset({()})


@dataclass(frozen=True, slots=True)
class Root:
    path: str
    patterns: Patterns = _MATCHED

    def covers(self, real_path: str) -> bool:
        """Say whether a search from here would come to this path."""
        if not is_within(real_path, [self.path]):
            return False
        names = filter(None, real_path.removeprefix(self.path).split("/"))
        return () in reduce(_below, names, self.patterns)


def root_of(watched: str) -> Root:
    """Split a watched path into the folder to start from and the glob below it."""
    path = os.path.abspath(os.path.expanduser(watched))
    parts = path.split("/")
    first = next((i for i, part in enumerate(parts) if _has_wildcard(part)), None)
    if first is None or os.path.lexists(path):
        return Root(os.path.realpath(path))
    start = os.path.realpath("/".join(parts[:first]) or "/")
    return Root(start, _with_empty_stars({tuple(parts[first:])}))


def _has_wildcard(part: str) -> bool:
    return any(character in part for character in "*?[")


def _with_empty_stars(patterns: set[tuple[str, ...]]) -> Patterns:
    """Add what each pattern becomes when a leading `**` matches nothing."""
    shorter = {pattern[1:] for pattern in patterns if pattern[:1] == ("**",)}
    return frozenset(patterns | _with_empty_stars(shorter) if shorter else patterns)


def _below(patterns: Patterns, name: str) -> Patterns:
    """Give what is left to match below `name`. Hidden names match only when spelt out."""
    hidden = name.startswith(".")
    if () in patterns:
        return frozenset() if hidden else _MATCHED
    left = set()
    for pattern in patterns:
        if hidden and not pattern[0].startswith("."):
            continue
        if pattern[0] == "**":
            left.add(pattern)
        elif fnmatch.fnmatchcase(name, pattern[0]):
            left.add(pattern[1:])
    return _with_empty_stars(left)


@dataclass(slots=True)
class Found:
    files: dict[str, bool] = field(default_factory=dict)  # True when the user named it
    unreadable: dict[str, str] = field(default_factory=dict)  # folders, with the cause
    maybe_logs: set[str] = field(default_factory=set)  # only their content can tell
    mounts: list[Root] = field(default_factory=list)  # left for another thread to walk

    def add(self, other: "Found") -> None:
        self.files |= {
            path: named or self.files.get(path, False) for path, named in other.files.items()
        }
        self.maybe_logs |= other.maybe_logs
        self.unreadable |= other.unreadable

    def __contains__(self, path: str) -> bool:
        return path in self.files or path in self.maybe_logs


@dataclass(frozen=True, slots=True)
class _FolderContents:
    changed_ns: int | None
    files: tuple[tuple[str, bool], ...]
    maybe_logs: tuple[str, ...]
    folders: tuple[tuple[str, Patterns], ...]


class Walker:
    """Searches below a root. It follows no link to a folder: those inside are found anyway."""

    def __init__(
        self, root: Root, file_names: Collection[str], suffixes: Collection[str] = ()
    ) -> None:
        self.root = root
        self._file_names = {*file_names, *(f"{name}.gz" for name in file_names)}
        self._suffixes = (*suffixes, *(f"{suffix}.gz" for suffix in suffixes))
        self._listings: dict[str, _FolderContents] = {}

    def walk(self, mount_points: Collection[str] = ()) -> Found:
        """Give the files that are there now. Raises `OSError` if the root cannot be read."""
        found = Found()
        if () in self.root.patterns and not os.path.isdir(self.root.path):
            os.stat(self.root.path)
            found.files[self.root.path] = True
            return found
        listings = {}
        stack = [(self.root.path, self.root.patterns)]
        while stack:
            path, patterns = stack.pop()
            if path in mount_points and path != self.root.path:
                found.mounts.append(Root(path, patterns))
                continue
            try:
                listing = listings[path] = self._list(path, patterns, mount_points)
            except OSError as error:
                if path == self.root.path:
                    raise
                if not isinstance(error, FileNotFoundError | NotADirectoryError):
                    found.unreadable[path] = error.strerror or str(error)
                continue
            if listing.files or listing.maybe_logs:
                _add_within_limits(path, listing, found)
            stack += listing.folders
        self._listings = listings
        return found

    def _list(
        self, path: str, patterns: Patterns, mount_points: Collection[str]
    ) -> _FolderContents:
        changed_ns = os.stat(path).st_ctime_ns
        known = self._listings.get(path)
        if known and known.changed_ns == changed_ns:
            return known
        settled = abs(time.time_ns() - changed_ns) > _TIME_GRAIN_NS
        globbing = () not in patterns
        files, maybe_logs, folders = [], [], []
        for name, is_folder in _entries(path, patterns, mount_points):
            if is_folder:
                if left := _below(patterns, name):
                    folders.append((os.path.join(path, name), left))
            elif globbing:
                if () in _below(patterns, name):
                    files.append((os.path.join(path, name), True))
            elif name in self._file_names:
                files.append((os.path.join(path, name), False))
            elif name.endswith(self._suffixes) and not name.startswith("."):
                maybe_logs.append(os.path.join(path, name))
        return _FolderContents(
            changed_ns if settled else None, tuple(files), tuple(maybe_logs), tuple(folders)
        )


def _add_within_limits(folder: str, listing: _FolderContents, found: Found) -> None:
    if len(found.files) + len(listing.files) > MAX_WATCHED_FILES:
        found.unreadable[folder] = f"more than {MAX_WATCHED_FILES:,} files to watch"
    else:
        found.files.update(listing.files)
    # These are counted apart, so that other programs' logs crowd out none of the files above.
    if len(found.maybe_logs) + len(listing.maybe_logs) > MAX_WATCHED_FILES:
        found.unreadable[folder] = f"more than {MAX_WATCHED_FILES:,} logs to search"
    else:
        found.maybe_logs.update(listing.maybe_logs)


def _entries(
    path: str, patterns: Patterns, mount_points: Collection[str]
) -> Iterator[tuple[str, bool]]:
    """Give the names in a folder that may match, each with whether it is a folder."""
    if not all(pattern and not _has_wildcard(pattern[0]) for pattern in patterns):
        with os.scandir(path) as entries:
            yield from ((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
        return
    # Names that are spelt out need no listing, which a home folder often does not allow.
    for name in {pattern[0] for pattern in patterns}:
        with contextlib.suppress(FileNotFoundError):
            below = os.path.join(path, name)
            # A mount may hang, so only its own thread touches it.
            yield name, below in mount_points or stat.S_ISDIR(os.lstat(below).st_mode)

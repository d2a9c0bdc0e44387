"""The baseline: a record of what a host folder held when it was mounted as an overlay, and of what was applied since.

Times of change show that the host has written a file, but not that it has removed one or swapped a folder. Runs in a
helper; the host is read with the caller's rights.
"""

import contextlib
import fcntl
import functools
import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from capsule_client.trees.holes import blocks_of, data_runs

from ....linux.descriptors import closing
from ....linux.paths import FOLDER, openat2
from ....linux.process import close_all_but
from .rights import Rights
from .stacks import Node

Path = tuple[str, ...]
# Each line is a path and then one of: a folder's inode and names; its mode; an entry's time of change, null once it is
# removed, with the version of the capsule's copy if that was equal to it.
NAME = "baseline"
PATIENCE_SECONDS = 0.02
MOST_NAMES = 1_000_000
PERMISSIONS = 0o1777
MOST_HASHED_BYTES = 64 * 1024 * 1024


def _line(path: Path, *facts: object) -> str:
    """Format one line of the baseline's file."""
    return json.dumps(["/".join(path), *facts]) + "\n"


def _survey(top: int) -> Iterator[str]:
    """Yield the baseline's lines for each folder of a tree, breadth first, until `MOST_NAMES` have been listed."""
    waiting: list[Path] = [()]
    count = 0
    for path in waiting:
        line = ""
        with (
            contextlib.suppress(OSError),
            closing(openat2("/".join((".", *path)), FOLDER, root=top, links=False, mounts=False)) as fd,
            os.scandir(fd) as found,
        ):
            entries = list(found)
            waiting += [(*path, entry.name) for entry in entries if entry.is_dir(follow_symlinks=False)]
            count += len(entries)
            folder = os.fstat(fd)
            line = _line(path, folder.st_ino, [entry.name for entry in entries])
            line += _line(path, "mode", folder.st_mode & PERMISSIONS)
        # No folder is open at this yield, since `record` may fork here and close all descriptors.
        yield line
        if count > MOST_NAMES:
            return


def record(top: int, rights: Rights, folder: str) -> None:
    """Write the baseline of the open host folder `top` into `folder`.

    A large tree is finished by a process of its own, so that the mount does not wait for it.
    """
    lines = _survey(top)
    until = time.monotonic() + PATIENCE_SECONDS
    with open(f"{folder}/{NAME}", "w") as file, rights.assumed():
        fcntl.flock(file, fcntl.LOCK_EX)
        if _write(lines, file, lambda: time.monotonic() > until) or os.fork():
            return
        try:
            close_all_but(top, file.fileno())
            _write(lines, file, lambda: os.fstat(file.fileno()).st_nlink == 0)
        finally:
            os._exit(0)


def _write(lines: Iterator[str], file: TextIO, enough: Callable[[], bool]) -> bool:
    """Write lines until `enough` says to stop, and say whether all were written."""
    for line in lines:
        print(line, end="", file=file, flush=True)
        if enough():
            return False
    return True


@contextlib.contextmanager
def _finished(folder: str) -> Iterator[Iterator[bytes]]:
    """Open a baseline's file, after waiting for the process that may still be recording it."""
    with open(f"{folder}/{NAME}", "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        file.seek(0)
        yield file


def copy(source: str, target: str) -> None:
    """Copy the baseline from one overlay's folder to another's."""
    with _finished(source):
        shutil.copyfile(f"{source}/{NAME}", f"{target}/{NAME}")


class Listing(NamedTuple):
    """The inode of a host folder, and the names that it held."""

    inode: int
    names: set[str]


class Stamp(NamedTuple):
    """An entry as both sides last agreed on it: its time of change on the host, and the capsule's version."""

    changed: int | None
    version: str | None = None


class Facts(NamedTuple):
    """All that a baseline's file says, by path."""

    listings: dict[str, Listing]
    modes: dict[str, int]
    stamps: dict[str, Stamp]

    def learn(self, line: list[Any]) -> None:
        """Take in one line, which overrides what earlier ones said of its path."""
        match line:
            case [path, inode, list(names)]:
                self.listings[path] = Listing(inode, set(names))
            case [path, "mode", mode]:
                self.modes[path] = mode
            case [path, changed, version]:
                self.stamps[path] = Stamp(changed, version)
                if changed is None or version:
                    self.listings.pop(path, None)
                parent, _, name = path.rpartition("/")
                if listing := self.listings.get(parent):
                    if changed is None:
                        listing.names.discard(name)
                    else:
                        listing.names.add(name)


def _version(copy: Node) -> str:
    """Return text that identifies an entry's mode and content, and so is the same for a fork's copy.

    A file that is too large to hash is identified by its inode and time of change instead.
    """
    import hashlib  # Kept out of the launcher, whose memory every capsule copies.

    found = copy.stat
    if not stat.S_ISREG(found.st_mode):
        return f"{found.st_mode} {copy.target() if stat.S_ISLNK(found.st_mode) else ''}"
    if found.st_size > MOST_HASHED_BYTES:
        return f"{found.st_ino} {found.st_ctime_ns} {found.st_size}"
    with closing(copy.open()) as fd:
        runs = list(data_runs(fd, found))
        digest = hashlib.sha256(b"" if runs == [(0, found.st_size)] else ascii((runs, found.st_size)).encode())
        for offset, length in blocks_of(runs):
            digest.update(os.pread(fd, length, offset))
    return f"{found.st_mode} {digest.hexdigest()}"


class Baseline:
    """Reads and adds to one overlay's baseline, which is loaded on first use. Paths are relative to the host folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    @functools.cached_property
    def _facts(self) -> Facts:
        facts = Facts({}, {}, {})
        with _finished(self._folder) as lines:
            for line in lines:
                # A full disk or a kill may have cut a line short.
                with contextlib.suppress(ValueError):
                    facts.learn(json.loads(line))
        return facts

    def listing(self, path: Path) -> Listing | None:
        """Return what a folder held, if that was recorded."""
        return self._facts.listings.get("/".join(path))

    def has(self, path: Path) -> bool | None:
        """Say whether the host had this entry, or return None if its folder was not recorded."""
        listing = self.listing(path[:-1])
        return listing and path[-1] in listing.names

    def applied_at(self, path: Path) -> int | None:
        """Return the time of change that the host's entry had when both sides last agreed on it, if noted."""
        stamp = self._facts.stamps.get("/".join(path))
        return stamp and stamp.changed

    def has_its_mode(self, path: Path, folder: os.stat_result) -> bool | None:
        """Say whether a folder has the mode on which both sides last agreed, or return None if that is not known."""
        mode = self._facts.modes.get("/".join(path))
        return None if mode is None else mode == folder.st_mode & PERMISSIONS

    def only_the_host_changed(self, path: Path, host: Node | None, copy: Node | None) -> bool:
        """Say whether, since the two were last equal, the host's entry has changed and the capsule's has not."""
        stamp = self._facts.stamps.get("/".join(path))
        if stamp is None or stamp.changed == (host and host.stat.st_ctime_ns):
            return False
        if copy is None:
            return stamp.changed is None
        return bool(stamp.version and self.has(path)) and stamp.version == _version(copy)

    @functools.cached_property
    def _notes(self) -> TextIO:
        """The baseline's file, open for appending."""
        file = open(f"{self._folder}/{NAME}", "a", buffering=1)  # noqa: SIM115 - for the helper's short life
        # The last line may have been cut short.
        file.write("\n")
        return file

    def note(self, path: Path, changed: int | None, copy: Node | None = None) -> None:
        """Record an entry's time of change on the host, or its removal, when both sides agree on it."""
        self._notes.write(_line(path, changed, copy and _version(copy)))

    def note_mode(self, path: Path, mode: int) -> None:
        """Record the mode of a folder, when both sides agree on it."""
        self._notes.write(_line(path, "mode", mode & PERMISSIONS))

    def note_equal(self, path: Path, host: Node, copy: Node) -> None:
        """Record that the host's entry and the capsule's copy are equal, unless that is already known."""
        if copy.is_folder and not self.has_its_mode(path, host.stat):
            self.note_mode(path, host.stat.st_mode)
        elif not copy.is_folder and self.applied_at(path) != host.stat.st_ctime_ns:
            self.note(path, host.stat.st_ctime_ns, copy)

    def note_new_folder(self, path: Path, inode: int, mode: int) -> None:
        """Record an empty folder that an apply has just made on the host."""
        self._notes.write(_line(path, inode, []))
        self.note_mode(path, mode)

"""Describing a capsule's present files as a tree of listings, without reading them.

A file is the same version for as long as its inode and ctime are. An index keeps those from one survey to the next.
"""

import contextlib
import ctypes
import fcntl
import marshal
import os
import signal
import stat
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from capsule_client.trees.records import DEEPEST

from ....link.failures import Failure
from ....linux.descriptors import closing
from ....linux.libc import libc
from ....linux.mountinfo import filesystem_of
from ....linux.paths import FOLDER
from ..as_root.copying import ENTRY_BYTES
from ..common.stacks import is_whiteout
from .listings import WHITEOUT, FolderRecord
from .store import Store

CLOCK_REALTIME_COARSE = 5
WAIT_BEFORE_AND_WRITE = 3
# By a file's inode and ctime, its id.
type Versions = dict[tuple[int, int], str]
# By a folder's inode, the fields of its `Seen`.
type Folders = dict[int, tuple[Any, ...]]


class Seen(NamedTuple):
    """One folder, as a survey found it. It has few objects, so that a large index loads quickly."""

    ctime: int
    # The names of its files, joined by slashes, and their packed inodes and ctimes.
    files: str
    inodes: bytes
    times: bytes
    folders: dict[str, str]
    listing: str
    text: bytes

    @property
    def names(self) -> list[str]:
        return self.files.split("/") if self.files else []


def _pack(numbers: Iterable[int]) -> bytes:
    # In later versions the bytes also depend on how many references an object has.
    return marshal.dumps(list(numbers), 2)


def read_attributes(fd: int) -> dict[str, str]:
    return {key: os.getxattr(fd, key).hex() for key in os.listxattr(fd) if key != "security.selinux"}


def _will_show_writes(parent: int, name: str, found: os.stat_result) -> bool:
    """See to it that the next write to a file changes its ctime, and say whether that is certain.

    A write through a mapping does so only if the page is clean. A lease is granted only if no writer has the file.
    """
    with closing(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)) as fd:
        try:
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            # A filesystem with no device of its own may never clean a page.
            whole = ctypes.c_int64(0)
            return bool(os.major(found.st_dev)) and libc.sync_file_range(fd, whole, whole, WAIT_BEFORE_AND_WRITE) == 0
    return True


class TreeSurvey:
    """One pass over a capsule's files, which must stand still until it is saved."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._listings = store.listings
        # The folders by inode, and the files that are in no folder's record yet: from the last survey, and this one's.
        index: tuple[Folders, Versions] = store.read_index() or ({}, {})
        self._before, self._noted_before = index
        self._now: Folders = {}
        self._noted: Versions = {}
        # The versions that this survey has named, and those whose next write may not show.
        self._named: Versions = {}
        self._doubtful: set[str] = set()
        self._latest = 0
        self._is_in_memory = False

    def take(self, top: int, paths: list[str]) -> str:
        """Describe those of these paths that exist, and return the listing that has each as an entry."""
        self._is_in_memory = filesystem_of(top) in ("tmpfs", "ramfs")
        entries = {}
        for path in paths:
            if os.access(path, os.F_OK, dir_fd=top):
                found = os.lstat(path, dir_fd=top)
                if stat.S_ISDIR(found.st_mode):
                    entries[path] = self._folder(top, path, 0)
                else:
                    entries[path] = self._version(top, path, found, {})
                    self.note(found, entries[path])
        return self._listings.add_top(entries)

    def _folder(self, parent: int, name: str, depth: int) -> str:
        if depth > DEEPEST:
            raise Failure(f"a tree is more than {DEEPEST} folders deep", "limitExceeded")
        with closing(os.open(name, FOLDER, dir_fd=parent)) as fd:
            found = os.fstat(fd)
            seen = Seen(*self._before[found.st_ino]) if found.st_ino in self._before else None
            if seen and seen.ctime == found.st_ctime_ns:
                # It has the same entries, and so need not be listed.
                files, inner = seen.names, list(seen.folders)
            else:
                with os.scandir(fd) as listed:
                    kinds = {each.name: each.is_dir(follow_symlinks=False) for each in listed}
                files, inner = [each for each in kinds if not kinds[each]], [each for each in kinds if kinds[each]]
            folders = {each: self._folder(fd, each, depth + 1) for each in inner}
            if seen:
                self._listings.texts[seen.listing] = seen.text
            if not (seen and self._is_unchanged(fd, found, folders, seen)):
                seen = self._describe(fd, files, folders, self._versions_in(seen) if seen else {})
        self._now[found.st_ino] = tuple(seen)
        return seen.listing

    @staticmethod
    def _is_unchanged(fd: int, found: os.stat_result, folders: dict[str, str], seen: Seen) -> bool:
        if (seen.ctime, seen.folders) != (found.st_ctime_ns, folders):
            return False
        return seen.times == _pack([os.lstat(name, dir_fd=fd).st_ctime_ns for name in seen.names])

    def _versions_in(self, seen: Seen) -> Versions:
        ids = map(self._listings.get(seen.listing).entries.__getitem__, seen.names)
        return dict(zip(zip(marshal.loads(seen.inodes), marshal.loads(seen.times), strict=True), ids, strict=True))

    def _describe(self, fd: int, files: list[str], folders: dict[str, str], known: Versions) -> Seen:
        found, stats = os.fstat(fd), {name: os.lstat(name, dir_fd=fd) for name in files}
        ids = {name: self._version(fd, name, each, known) for name, each in stats.items()}
        facts = stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, found.st_mtime_ns, read_attributes(fd)
        weight = sum(each.st_size + ENTRY_BYTES for each in stats.values()) + ENTRY_BYTES
        id = self._listings.add(FolderRecord(*facts, ids | folders, weight))
        inodes = _pack(each.st_ino for each in stats.values())
        times = _pack(0 if ids[name] in self._doubtful else each.st_ctime_ns for name, each in stats.items())
        ctime = found.st_ctime_ns if self._is_fine(found) else 0
        return Seen(ctime, "/".join(files), inodes, times, folders, id, self._listings.texts[id])

    def _version(self, parent: int, name: str, found: os.stat_result, known: Versions) -> str:
        if is_whiteout(found):
            return WHITEOUT
        key = found.st_ino, found.st_ctime_ns
        if id := known.get(key) or self._noted_before.get(key) or self._named.get(key):
            return id
        id = self._named[key] = ("h" if found.st_nlink > 1 else "f") + os.urandom(8).hex()
        # In memory, a write through a mapping may never change the ctime.
        is_quiet = stat.S_ISREG(found.st_mode) and (self._is_in_memory or not _will_show_writes(parent, name, found))
        if not self._is_fine(found) or is_quiet:
            self._doubtful.add(id)
        return id

    def _is_fine(self, found: os.stat_result) -> bool:
        """Take account of an entry's ctime, and say whether its filesystem keeps parts of a second."""
        self._latest = max(self._latest, found.st_ctime_ns)
        return found.st_ctime_ns % 10**9 != 0

    def note(self, found: os.stat_result, id: str) -> None:
        """Tell the next survey which version a file is."""
        if self._is_fine(found) and id not in self._doubtful:
            self._noted[found.st_ino, found.st_ctime_ns] = id

    def save(self) -> None:
        # A write within the same tick of the clock would leave the ctime as it is.
        while 0 <= self._latest - time.clock_gettime_ns(CLOCK_REALTIME_COARSE) < 10**8:
            time.sleep(0.0005)
        # A full disk only makes the next survey take all files for new.
        with contextlib.suppress(OSError):
            self._store.write_index((self._now, self._noted))

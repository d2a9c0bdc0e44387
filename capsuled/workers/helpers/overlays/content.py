"""Telling whether an entry has changed: quickly by its stamp, and else by the digest of its content."""

import functools
import os
import stat
import time
from collections.abc import Callable

from capsule_client.trees.holes import BLOCK, copy_runs, data_runs, is_sparse
from capsule_client.trees.writing import has_writer, write_all

from ....linux.descriptors import closing
from .git.index import parse_index
from .git.settings import without_logins
from .manifest import Agreed
from .tree import Tree, read_whole

# Set-id bits are carried in neither direction.
MODE_BITS = 0o171777
CONFIGS = ("config", "config.worktree")
SECOND = 1_000_000_000
# File times come from a clock that lags, so a write within this long after another may get the same time.
CLOCK_TICK = SECOND // 50
# A write through a mapping sets the time only if its page was clean, which it is again after this long.
WRITE_BACK = 60 * SECOND


@functools.cache
def load_hash() -> Callable[[bytes, int], int]:
    """Return the hash function, which takes bytes and a seed.

    The launcher does without it, since every capsule shares its memory. A helper calls this before it takes a caller's
    rights, with which it may be unable to import anything.
    """
    import stringzilla

    return stringzilla.hash  # type: ignore[no-any-return]


def stamp_of(found: os.stat_result) -> int:
    """Return a number that any write to an entry changes, and that no other entry has."""
    return hash((found.st_ino, found.st_ctime_ns, found.st_mtime_ns, found.st_size))


def is_recent(moment: int) -> bool:
    """Say whether a write now could get this same time. Some filesystems keep only every other second."""
    return abs(time.time_ns() - moment) < (CLOCK_TICK if moment % SECOND else 2 * SECOND)


def reliable_stamp(found: os.stat_result, fd: int | None = None) -> int:
    """Return the stamp of a file that is about to be read, or 0 if a write could leave that as it is."""
    if abs(time.time_ns() - found.st_mtime_ns) > WRITE_BACK:
        return stamp_of(found)
    return 0 if is_recent(found.st_mtime_ns) or (fd is not None and has_writer(fd)) else stamp_of(found)


def digest_file(fd: int, found: os.stat_result, copy_to: int | None = None) -> int:
    """Hash a file's content, and perhaps copy it to an empty file. Holes are not read, and hash as zeros do."""
    has_holes = is_sparse(found)
    if has_holes and copy_to is not None:
        copy_runs(fd, copy_to, found)
    digest = 0
    end = 0
    for first, last in data_runs(fd, found):
        for offset in range(max(end, first - first % BLOCK), last, BLOCK):
            block = os.pread(fd, min(BLOCK, found.st_size - offset), offset)
            if block[:1] != b"\0" or block != bytes(len(block)):
                digest = load_hash()(block, digest ^ offset)
            if copy_to is not None and not has_holes:
                write_all(copy_to, block)
            end = offset + BLOCK
    return digest


def digest_bytes(data: bytes) -> int:
    return load_hash()(data, 0)


class Contents:
    """Describes the entries of one overlay as its manifest does."""

    def __init__(self, *, is_git_folder: bool, hides_logins: bool) -> None:
        self.hides_logins = hides_logins
        self._top = "/.git/" if is_git_folder else "/"

    def is_gits(self, path: str) -> bool:
        """Say whether a path lies in a folder of git's own."""
        return "/.git/" in self._top + path

    def counts_by_meaning(self, path: str) -> bool:
        """Say whether two files at this path can be equal with other bytes: git's index, and perhaps its config."""
        return (path.endswith("index") or (self.hides_logins and path.endswith(CONFIGS))) and self.is_gits(path)

    def describe_file(self, path: str, fd: int, found: os.stat_result, copy_to: int | None = None) -> Agreed:
        """Describe an open regular file. A git index counts only by what it stages, which `git status` leaves alone."""
        mode = found.st_mode & MODE_BITS
        is_special = self.counts_by_meaning(path)
        if is_special and path.endswith(CONFIGS):
            shown = without_logins(read_whole(fd) or b"")
            if copy_to is not None:
                write_all(copy_to, shown)
            return Agreed(mode, -1, digest_bytes(shown), [0, 0])
        digest = digest_file(fd, found, copy_to)
        if is_special and (index := parse_index(read_whole(fd) or b"")):
            return Agreed(mode, -1, digest_bytes(index.staged), [0, 0])
        return Agreed(mode, found.st_size, digest, [0, 0])

    def describe(self, tree: Tree, side: int, path: str, found: os.stat_result) -> Agreed | None:
        """Read an entry and describe it, with its stamp on this side. Returns None if it can no longer be read."""
        entry = Agreed(found.st_mode & MODE_BITS, 0, 0, [0, 0])
        try:
            if stat.S_ISREG(found.st_mode):
                with closing(tree.open(path)) as fd:
                    found = os.fstat(fd)
                    stamp = reliable_stamp(found, fd)
                    entry = self.describe_file(path, fd, found)
                entry.stamps[side] = stamp
            elif not stat.S_ISDIR(found.st_mode):
                entry.stamps[side] = reliable_stamp(found)
                if stat.S_ISLNK(found.st_mode):
                    entry = entry._replace(digest=digest_bytes(os.fsencode(tree.read_link(path))))
        except FileNotFoundError, PermissionError:
            return None
        return entry

    def matching(self, tree: Tree, side: int, path: str, found: os.stat_result, entry: Agreed) -> Agreed | None:
        """Return an entry's description if that is equal to `entry`. It is read only if it may be."""
        if found.st_mode & MODE_BITS != entry.mode:
            return None
        if stat.S_ISDIR(entry.mode) or entry.stamps[side] == stamp_of(found):
            return entry
        if stat.S_ISREG(entry.mode) and entry.size not in (-1, found.st_size):
            return None
        now = self.describe(tree, side, path, found)
        return now if now and now[:3] == entry[:3] else None

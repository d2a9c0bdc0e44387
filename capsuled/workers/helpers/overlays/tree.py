"""Reading one side of an overlay. Others may be changing it, so all goes by descriptor and no link is followed."""

import contextlib
import errno
import os
import stat
from typing import NamedTuple

from capsule_client.trees.records import DEEPEST

from ....link.failures import Failure
from ....linux.descriptors import closing
from ....linux.paths import FOLDER, openat2
from ..common.rights import OWN, Rights
from ..common.stacks import Folder, Layer, is_whiteout
from .paths import join, parent_of

# What opening a folder gives if it is gone, is something else now, or is not ours to read.
UNREACHABLE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)
READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
LARGEST_READ = 256 * 1024 * 1024


class Listing(NamedTuple):
    """A folder's own `stat`, and that of each entry."""

    folder: os.stat_result
    entries: dict[str, os.stat_result]


def is_folder(found: os.stat_result | None) -> bool:
    return found is not None and stat.S_ISDIR(found.st_mode)


def read_whole(fd: int) -> bytes | None:
    """Return the content of an open file, or None if it is not a regular file of a size that is safe to hold."""
    found = os.fstat(fd)
    if stat.S_ISREG(found.st_mode) and found.st_size <= LARGEST_READ:
        return os.pread(fd, found.st_size, 0)
    return None


class Tree:
    """A plain folder. It keeps the folders on the way to the last path open, so work in order is quick."""

    def __init__(self, top: int, rights: Rights = OWN, only: str | None = None) -> None:
        """With `only`, the tree has just the entry of that name."""
        self.top = top
        self.rights = rights
        self._only = only
        # The folders on which something is mounted. They count as empty.
        self.mount_points: set[str] = set()
        self._trail = [("", Folder([(Layer(changed=False), top)], ""), contextlib.ExitStack())]

    def _enter(self, parent: Folder, path: str, stack: contextlib.ExitStack) -> Folder:
        """Open the folder at a path, given the one above it. It has no levels if it cannot be reached."""
        child = Folder([], "", depth=parent.depth + 1)
        for layer, above in parent.levels:
            try:
                with self.rights.assumed():
                    fd = openat2(path.rpartition("/")[2], FOLDER, root=above, mounts=False)
            except OSError as error:
                if error.errno == errno.EXDEV:
                    self.mount_points.add(path)
                elif error.errno not in UNREACHABLE:
                    raise
            else:
                stack.callback(os.close, fd)
                child.levels.append((layer, fd))
        return child

    def _open_folder(self, path: str) -> Folder:
        trail = self._trail
        if trail[-1][0] == path:
            return trail[-1][1]
        if path.count("/") >= DEEPEST:
            raise Failure(f"a tree is more than {DEEPEST} folders deep", "limitExceeded")
        while len(trail) > 1 and not f"{path}/".startswith(f"{trail[-1][0]}/"):
            trail.pop()[2].close()
        for name in filter(None, path[len(trail[-1][0]) :].split("/")):
            stack = contextlib.ExitStack()
            inner = join(trail[-1][0], name)
            trail.append((inner, self._enter(trail[-1][1], inner, stack), stack))
        return trail[-1][1]

    def refresh(self) -> None:
        """Close the open folders, which a write may have replaced."""
        while len(self._trail) > 1:
            self._trail.pop()[2].close()

    def _list_level(self, fd: int, path: str) -> dict[str, os.stat_result]:
        names = [self._only] if self._only and not path else os.listdir(fd)
        lstat = os.lstat
        try:
            return {name: lstat(name, dir_fd=fd) for name in names}
        except FileNotFoundError, PermissionError:
            entries = {}
            for name in names:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    entries[name] = lstat(name, dir_fd=fd)
            return entries

    def listing(self, path: str) -> Listing | None:
        """List a folder, or return None if it cannot be reached."""
        for _, fd in self._open_folder(path).levels:
            with self.rights.assumed():
                return Listing(os.fstat(fd), self._list_level(fd, path))
        return None

    def locate(self, path: str) -> tuple[int, str, os.stat_result] | None:
        """Return an entry's folder, name and `stat`. The folder is open until the next call."""
        folder, _, name = path.rpartition("/")
        for _, fd in self._open_folder(folder).levels:
            try:
                return fd, name, os.lstat(name, dir_fd=fd)
            except OSError as error:
                if error.errno not in UNREACHABLE:
                    raise
        return None

    def look(self, path: str) -> os.stat_result | None:
        """Return an entry's `stat`, if there is one."""
        found = self.locate(path)
        return found and found[2]

    def holder(self, path: str) -> tuple[int, str]:
        """Return the open folder that holds an entry, and its name. Raises if the folder is gone."""
        folder, _, name = path.rpartition("/")
        for _, fd in self._open_folder(folder).levels:
            return fd, name
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def open(self, path: str) -> int:
        fd, name = self.holder(path)
        with self.rights.assumed():
            return os.open(name, READING, dir_fd=fd)

    def read_link(self, path: str) -> str:
        fd, name = self.holder(path)
        return os.readlink(name, dir_fd=fd)

    def read(self, path: str) -> bytes | None:
        """Return a regular file's content, or None if there is no such file to be read."""
        try:
            with closing(self.open(path)) as fd:
                return read_whole(fd)
        except OSError as error:
            if error.errno not in (*UNREACHABLE, errno.ENXIO, errno.ENAMETOOLONG):
                raise
        return None

    def allows(self, path: str, access: int) -> bool:
        """Say whether our rights give this access to an entry, or to the top for the empty path."""
        fd, name = self.holder(path)
        with self.rights.assumed():
            return os.access(name or ".", access, dir_fd=fd, effective_ids=True)

    def is_under_a_mount(self, path: str) -> bool:
        """Say whether something is mounted at or above a path."""
        self._open_folder(path if is_folder(self.look(path)) else parent_of(path))
        return any(f"{path}/".startswith(f"{point}/") for point in self.mount_points)


class LayeredTree(Tree):
    """An overlay's upper layer on a stored copy, read as the kernel would show them."""

    def __init__(self, top: Folder) -> None:
        super().__init__(top.levels[0][1])
        self._trail = [("", top, contextlib.ExitStack())]

    def _enter(self, parent: Folder, path: str, stack: contextlib.ExitStack) -> Folder:
        return parent.enter(path.rpartition("/")[2], stack)

    def listing(self, path: str) -> Listing | None:
        levels = self._open_folder(path).levels
        entries: dict[str, os.stat_result] = {}
        for _, fd in reversed(levels):
            entries |= self._list_level(fd, path)
        visible = {name: found for name, found in entries.items() if not is_whiteout(found)}
        return Listing(os.fstat(levels[0][1]), visible) if levels else None

    def locate(self, path: str) -> tuple[int, str, os.stat_result] | None:
        found = super().locate(path)
        return None if found and is_whiteout(found[2]) else found

    def holder(self, path: str) -> tuple[int, str]:
        if len(self._open_folder(parent_of(path)).levels) == 1:
            return super().holder(path)
        if found := self.locate(path):
            return found[0], found[1]
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

"""Making a file or folder under a temporary name, so that it appears whole or not at all.

The temporary name follows from the real one, so a repeat finds what a killed copy left and removes it.
A lock tells that from the work of a copy that is still running.
"""

import contextlib
import fcntl
import itertools
import os
import zlib
from collections.abc import Iterator

from ..wire.descriptors import closing
from .removal import FOLDER, remove_tree


def _temporary_name(name: bytes, attempt: int) -> bytes:
    return b".capsuled-%08x-%d" % (zlib.crc32(name), attempt)


def _is_at(fd: int, parent: int, name: bytes) -> bool:
    """Say whether an open file still has this name."""
    try:
        return os.path.samestat(os.fstat(fd), os.lstat(name, dir_fd=parent))
    except FileNotFoundError:
        return False


def _lock(fd: int, parent: int, name: bytes) -> bool:
    """Try to lock a file, and say whether it is now ours alone and still has this name."""
    # A filesystem without locks must still take copies.
    with contextlib.suppress(OSError):
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return _is_at(fd, parent, name)


def clear_leftover(parent: int, name: bytes, attempt: int = 0) -> bool:
    """Remove what a killed copy to this name left behind, and say whether there was anything."""
    temporary = _temporary_name(name, attempt)
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), closing(os.open(temporary, flags, dir_fd=parent)) as fd:
        if _lock(fd, parent, temporary):
            remove_tree(temporary, parent, force=True)
            return True
    return False


def create(parent: int, name: bytes, mode: int, *, folder: bool) -> int:
    """Make and open a file or folder that must not exist yet."""
    if not folder:
        return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
    os.mkdir(name, mode, dir_fd=parent)
    return os.open(name, FOLDER, dir_fd=parent)


def _claim(parent: int, name: bytes, mode: int, folder: bool) -> tuple[int, bytes]:
    """Create and lock an entry under the first temporary name that no running copy uses."""
    for attempt in itertools.count():
        clear_leftover(parent, name, attempt)
        temporary = _temporary_name(name, attempt)
        with contextlib.suppress(FileExistsError):
            fd = create(parent, temporary, mode, folder=folder)
            if _lock(fd, parent, temporary):
                return fd, temporary
            os.close(fd)
    raise AssertionError


@contextlib.contextmanager
def staged(parent: int, name: bytes, mode: int, *, folder: bool = False) -> Iterator[tuple[int, bytes]]:
    """Yield a new file or folder in `parent`, and its temporary name. It is removed unless the block renames it."""
    fd, temporary = _claim(parent, name, mode, folder)
    with closing(fd):
        try:
            yield fd, temporary
        finally:
            if _is_at(fd, parent, temporary):
                remove_tree(temporary, parent, force=True)


@contextlib.contextmanager
def parent_of(path: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the open folder that holds a path, and the path's name in it."""
    folder, name = os.path.split(path)
    with closing(os.open(folder or b".", os.O_PATH | os.O_DIRECTORY)) as parent:
        yield parent, name or b"."

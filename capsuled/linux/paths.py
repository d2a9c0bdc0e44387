"""Opening paths that someone else controls."""

import errno
import os
import stat
import struct

from .descriptors import closing
from .libc import check, libc, syscall
from .mounts import AT_FDCWD

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
RESOLVE_NO_XDEV = 0x01
RESOLVE_NO_MAGICLINKS = 0x02
RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_IN_ROOT = 0x10


def openat2(
    path: str, flags: int, mode: int = 0, *, root: int | None = None, links: bool = True, mounts: bool = True
) -> int:
    """Open without following a link of `/proc`; with `root`, as if that folder were `/`."""
    resolve = (RESOLVE_NO_MAGICLINKS if links else RESOLVE_NO_SYMLINKS) | (0 if mounts else RESOLVE_NO_XDEV)
    how = struct.pack("3Q", flags | os.O_CLOEXEC, mode, resolve | (0 if root is None else RESOLVE_IN_ROOT))
    while True:
        try:
            return syscall(437, path, AT_FDCWD if root is None else root, os.fsencode(path), how, len(how))
        except BlockingIOError:
            # The kernel asks for another try when any rename or mount raced with a "..".
            if root is None:
                raise


def require_regular(mode: int, path: str) -> None:
    """Raise unless a mode is that of a regular file."""
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)


def open_regular(path: str, flags: int, mode: int = 0) -> int:
    """Open a regular file, and refuse at once what could block or never end."""
    fd = openat2(path, flags | os.O_NONBLOCK | os.O_NOCTTY, mode)
    try:
        require_regular(os.fstat(fd).st_mode, path)
    except OSError:
        os.close(fd)
        raise
    return fd


def read_regular(path: str, limit: int) -> bytes:
    """Read a regular file whole. One of more than `limit` bytes is refused."""
    with open(open_regular(path, os.O_RDONLY), "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise OSError(errno.EFBIG, f"Larger than {limit} bytes", path)
        return file.read()


def write_setting(path: str, text: str) -> None:
    """Write to a kernel file, which takes its value in one call."""
    with closing(os.open(path, os.O_WRONLY)) as fd:
        os.write(fd, text.encode())


def renameat2(one: str, other: str, flags: int, folder: int = AT_FDCWD) -> None:
    """Rename within a folder, with `RENAME_NOREPLACE` or `RENAME_EXCHANGE` as flags."""
    check(libc.renameat2(folder, os.fsencode(one), folder, os.fsencode(other), flags), other)


def make_folders(path: str, uid: int, gid: int) -> None:
    """Make a folder and its missing parents, and give the new ones to this owner."""
    if os.path.isdir(path):
        return
    make_folders(os.path.dirname(path.rstrip("/")) or "/", uid, gid)
    if not os.path.isdir(path):
        os.mkdir(path, 0o755)
        os.chown(path, uid, gid, follow_symlinks=False)

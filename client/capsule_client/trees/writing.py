"""Giving one file new content, so that a write that fails leaves the old."""

import contextlib
import errno
import fcntl
import io
import os
import signal
import stat
from collections.abc import Iterable, Iterator
from typing import IO

from ..wire.descriptors import closing
from .holes import Run, blocks_of, data_runs
from .records import ZEROS
from .staging import parent_of, staged

# Extended attributes that a new file gets by itself.
LABELS = {"security.selinux"}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
Content = bytes | Iterable[bytes]


def _pieces(content: Content) -> Iterable[bytes]:
    return [content] if isinstance(content, bytes) else content


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def fill(fd: int, content: Content) -> None:
    """Write into an empty regular file, keeping holes."""
    for piece in _pieces(content):
        if piece is ZEROS:
            os.ftruncate(fd, os.lseek(fd, len(piece), os.SEEK_CUR))
        else:
            write_all(fd, piece)


def append(fd: int, content: Content) -> None:
    """Add to a file that is open for appending. A failure takes that back, unless another writer has added too."""
    start = end = os.fstat(fd).st_size
    try:
        for piece in _pieces(content):
            view = memoryview(piece)
            while view:
                written = os.write(fd, view)
                view = view[written:]
                end += written
    except BaseException:
        if os.fstat(fd).st_size == end:
            os.ftruncate(fd, start)
        raise


def _overwrite(fd: int, source: IO[bytes], runs: list[Run]) -> None:
    """Copy over a file's content. The space is reserved first, so that a full disk leaves the old content whole."""
    old = os.fstat(fd)
    size = source.seek(0, os.SEEK_END)
    old_runs = [(start, min(end, size)) for start, end in data_runs(fd, old)]
    try:
        for start, end in runs:
            os.posix_fallocate(fd, start, end - start)
    except OSError as error:
        if error.errno in NO_ROOM:
            os.ftruncate(fd, old.st_size)
            raise
    for offset, length in blocks_of(runs, old_runs):
        os.lseek(fd, source.seek(offset), os.SEEK_SET)
        write_all(fd, source.read(length))
    os.ftruncate(fd, size)


def _overwrite_from(fd: int, source: int) -> None:
    """Copy one open file's content over another's."""
    runs = list(data_runs(source, os.fstat(source)))
    with open(source, "rb", closefd=False) as file:
        _overwrite(fd, file, runs)


@contextlib.contextmanager
def _spool(path: bytes) -> Iterator[int]:
    """Yield a scratch file beside a path or, if that folder is not ours to write in, in the temporary folder."""
    if not os.access(os.path.dirname(path) or b".", os.W_OK, effective_ids=True):
        path = os.path.join(os.environb.get(b"TMPDIR") or b"/tmp", os.path.basename(path))
    with parent_of(path) as (parent, name), staged(parent, name, 0o600) as (fd, _):
        yield fd


def _write_in_place(fd: int, path: bytes, content: Content) -> None:
    """Write new content through an open file, which so keeps its inode."""
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        for piece in _pieces(content):
            write_all(fd, piece)
    elif isinstance(content, bytes):
        _overwrite(fd, io.BytesIO(content), [(0, len(content))])
    else:
        # The file is not touched until all has arrived.
        with _spool(os.path.realpath(path)) as spool:
            fill(spool, content)
            _overwrite_from(fd, spool)


def has_writer(fd: int) -> bool:
    """Say whether any process has a file open for writing, in which case the kernel grants no lease on it."""
    try:
        # A lease that is broken sends a signal, and this one is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def is_being_written(name: str | bytes, parent: int | None = None) -> bool:
    """Say whether the file of this name `has_writer`."""
    try:
        with closing(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)) as fd:
            return has_writer(fd)
    except OSError as error:
        return error.errno == errno.EAGAIN


def _can_be_swapped(path: bytes, found: os.stat_result) -> bool:
    """Say whether a new file can take this one's place with no change but in its bytes."""
    folder = os.path.dirname(path) or b"."
    is_ours = found.st_uid == os.geteuid() and found.st_gid in (os.getegid(), *os.getgroups())
    is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and not found.st_mode & (stat.S_ISUID | stat.S_ISGID)
    is_writable = all(os.access(each, os.W_OK, effective_ids=True) for each in (path, folder))
    with contextlib.suppress(OSError):
        is_possible = is_ours and is_plain and is_writable and not os.path.islink(path)
        return is_possible and set(os.listxattr(path)) <= LABELS and not is_being_written(path)
    return False


def replace_entry(parent: int, name: bytes, content: Content, mode: int | None, group: int = -1) -> None:
    """Put a new file in a name's place by a rename, so that nothing is written through a link of either kind."""
    with staged(parent, name, 0o666 if mode is None else 0o600) as (fd, temporary):
        fill(fd, content)
        if group != -1:
            os.fchown(fd, -1, group)
        if mode is not None:
            os.fchmod(fd, mode)
        try:
            os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # It is a mount point.
            with closing(os.open(name, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=parent)) as target:
                _overwrite_from(target, fd)


def write_file(
    path: bytes, old: os.stat_result | None, content: Content, mode: int | None, *, follow: bool = False
) -> None:
    """Write the file at a path, which `old` describes if it exists. With no mode it keeps its own.

    A rename replaces it where that loses nothing. One that is another user's, has hard links or attributes, or is open
    for writing, is written in place.
    """
    if old is None or _can_be_swapped(path, old):
        kept_mode = stat.S_IMODE(old.st_mode) if old and mode is None else mode
        with parent_of(path) as (parent, name):
            replace_entry(parent, name, content, kept_mode, old.st_gid if old else -1)
        return
    with closing(os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if follow else os.O_NOFOLLOW))) as fd:
        os.set_blocking(fd, True)
        _write_in_place(fd, path, content)
        if mode is not None:
            os.fchmod(fd, mode)

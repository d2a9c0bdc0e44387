"""Calls on file descriptors. Some are in `os` too, but not in a Python built for an old C library, as conda's is."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterable, Iterator

from .libc import check, libc, syscall

MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    return check(libc.memfd_create(os.fsencode(name), MFD_CLOEXEC), "memfd_create")


def pidfd_open(pid: int) -> int:
    return syscall(434, "pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: signal.Signals) -> None:
    syscall(424, "pidfd_send_signal", pidfd, number, None, 0)


def copy_file_range(source: int, target: int, count: int, source_offset: int, target_offset: int) -> int:
    start, to = (ctypes.byref(ctypes.c_int64(offset)) for offset in (source_offset, target_offset))
    # The result must fit a C int.
    return check(libc.copy_file_range(source, start, target, to, ctypes.c_size_t(min(count, 2**30)), 0))


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    """Close a descriptor at the end of the block."""
    try:
        yield fd
    finally:
        os.close(fd)

"""Telling whether a copy of a host folder has survived a power cut. Runs with the launcher's privileges.

A mount does not wait for its copy to reach the disk. If the host goes down before it has, missing files would pass for
a capsule's deletions, and an apply would delete them on the host.
"""

import contextlib
import os
from collections.abc import Iterator

from ....link.failures import Failure
from ....linux.descriptors import closing
from ....linux.libc import libc
from ....linux.process import close_all_but

# Beside each copy. It holds the id of the boot in which that was made, until it is on the disk.
MARKER = "flushed"
FLUSHED = b"flushed"


def this_boot() -> bytes:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read()


def mark_new(folder: str) -> None:
    """Note that a copy is being written in this boot. A flush that began earlier keeps the old marker."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{folder}/{MARKER}")
    with open(f"{folder}/{MARKER}", "wb") as file:
        file.write(this_boot())


def flush_later(folder: str) -> None:
    """Have a process of its own wait until a copy is on the disk, and then note that."""
    with closing(os.open(f"{folder}/{MARKER}", os.O_WRONLY)) as fd:
        if os.fork() == 0:
            try:
                close_all_but(fd)
                if libc.syncfs(fd) == 0:
                    os.write(fd, FLUSHED)
                    os.fsync(fd)
            finally:
                os._exit(0)


@contextlib.contextmanager
def flushed_afterwards(folder: str) -> Iterator[None]:
    """Count a copy as not on the disk from the block's start, until what it wrote is."""
    mark_new(folder)
    try:
        yield
    finally:
        flush_later(folder)


def require_whole(folder: str, *, if_marked: bool = False) -> None:
    """Refuse a copy that a power cut may have torn. With `if_marked`, one that was never written to passes."""
    if if_marked and not os.path.exists(f"{folder}/{MARKER}"):
        return
    with closing(os.open(f"{folder}/{MARKER}", os.O_RDONLY | os.O_CREAT, 0o600)) as fd:
        marker = os.read(fd, 64)
    if not marker.startswith(FLUSHED) and marker != this_boot():
        cause = (
            "the host went down before this overlay's copy was on the disk, so its changes cannot be told from damage"
        )
        raise Failure(f"{cause}; copy out what you need, and delete the capsule", "conflict")

"""Hearing of changes to folders."""

import os
import struct
from collections.abc import Iterator

from .libc import check, libc

IN_ATTRIB = 0x4
IN_MOVED_FROM = 0x40
IN_MOVED_TO = 0x80
IN_CREATE = 0x100
IN_DELETE = 0x200
IN_Q_OVERFLOW = 0x4000
IN_ONLYDIR = 1 << 24
IN_DONT_FOLLOW = 1 << 25
IN_ISDIR = 1 << 30
_EVENT = struct.Struct("iIII")


def inotify_init() -> int:
    return check(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "inotify_init")


def add_watch(fd: int, path: bytes, mask: int) -> None:
    check(libc.inotify_add_watch(fd, path, mask), "inotify_add_watch")


def read_masks(fd: int) -> Iterator[int]:
    """Take all events that are waiting, and yield the kind of each."""
    while True:
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            _, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            yield mask

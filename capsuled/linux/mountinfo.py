"""Reading a process's mount table."""

import os
import re
from typing import NamedTuple


class MountEntry(NamedTuple):
    """One line of `/proc/self/mountinfo`."""

    id: int
    parent: int
    root: str
    point: str
    kind: str
    options: list[str]


def _unescape(field: bytes) -> str:
    """Decode a field, in which the kernel writes spaces and the like as octal escapes."""
    if b"\\" in field:
        field = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)
    return os.fsdecode(field)


def mount_table(pid: int | str = "self") -> list[MountEntry]:
    with open(f"/proc/{pid}/mountinfo", "rb") as file:
        rows = [[_unescape(field) for field in line.rstrip(b"\n").split(b" ")] for line in file]
    return [MountEntry(int(row[0]), int(row[1]), row[3], row[4], row[-3], row[-1].split(",")) for row in rows]


def mount_id(fd: int) -> int:
    """Return the id of the mount that holds an open file."""
    with open(f"/proc/self/fdinfo/{fd}", "rb") as file:
        return int(file.read().partition(b"mnt_id:")[2].split()[0])


def filesystem_of(fd: int) -> str | None:
    """Return the type of the filesystem that holds an open file."""
    wanted = mount_id(fd)
    return next((mount.kind for mount in mount_table() if mount.id == wanted), None)

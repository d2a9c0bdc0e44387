"""Mapping the user and group ids of a user namespace to those outside it."""

import os
from collections.abc import Iterable, Sequence

from .descriptors import closing
from .paths import write_setting
from .process import CLONE_NEWUSER, clone

NOBODY = 65534


class IdMap:
    """A map of ids, as rows of (first id inside, first id outside, count)."""

    def __init__(self, rows: Iterable[Sequence[int]]) -> None:
        self.rows = [(row[0], row[1], row[2]) for row in rows if row[2]]

    def __str__(self) -> str:
        return "".join(f"{inside} {outside} {count}\n" for inside, outside, count in self.rows)

    def __contains__(self, id: int) -> bool:
        return any(inside <= id < inside + count for inside, _, count in self.rows)

    @property
    def single(self) -> bool:
        """Whether it maps just one id, as for a daemon that has no subordinate ids."""
        return self.rows[0][2] == len(self.rows) == 1

    def outside(self, id: int) -> int:
        """Translate an id to the outside. One that is not mapped becomes nobody's, or else the first there is."""
        for inside, outside, count in self.rows:
            if inside <= id < inside + count:
                return outside + id - inside
        return self.outside(NOBODY) if NOBODY in self else self.rows[0][1]

    def inside(self, id: int) -> int:
        """Translate an id to the inside. One that is not mapped becomes nobody's."""
        for inside, outside, count in self.rows:
            if outside <= id < outside + count:
                return inside + id - outside
        return NOBODY


def write_maps(pid: int, users: IdMap, groups: IdMap) -> None:
    """Give a process's new user namespace its ids."""
    write_setting(f"/proc/{pid}/uid_map", str(users))
    write_setting(f"/proc/{pid}/gid_map", str(groups))


def open_user_namespace(users: IdMap, groups: IdMap) -> int:
    """Make a user namespace with these maps and no process in it, and return its descriptor."""
    reading, writing = os.pipe()
    pid, pidfd = clone(CLONE_NEWUSER)
    if pid == 0:
        os.close(writing)
        os.read(reading, 1)
        os._exit(0)
    with closing(reading), closing(writing), closing(pidfd):
        write_maps(pid, users, groups)
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)

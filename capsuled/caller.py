"""Who is asking."""

from typing import NamedTuple


class Caller(NamedTuple):
    uid: int
    gid: int
    pid: int
    groups: list[int]

    @property
    def scope(self) -> int | None:
        """The owner whose things this caller sees; None for everyone's."""
        return self.uid or None

"""Who is asking."""

from collections.abc import Mapping
from typing import NamedTuple

from capsule_client.wire.errors import NotFound


class Caller(NamedTuple):
    uid: int
    gid: int
    pid: int
    groups: list[int]

    @property
    def scope(self) -> int | None:
        """The owner whose things this caller sees; None for everyone's."""
        return self.uid or None

    def choose[T](self, visible: Mapping[int, T], owner: int | None, what: str, remedy: str) -> T:
        """From the things of one name, by owner. Root gets another's only by naming that owner."""
        owner = self.uid if owner is None else owner
        if owner in visible:
            return visible[owner]
        others = f" of uid {owner}, only of uid {', '.join(map(str, visible))} (`owner`, or --owner, deletes that)"
        raise NotFound(f"no {what}{others if visible else ''}; {remedy}")

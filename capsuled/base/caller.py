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
        """Pick one of the things that have a name, which `visible` lists by owner.

        It is the caller's own, unless root names another owner. `what` and `remedy` go into the refusal.
        """
        owner = self.uid if owner is None else owner
        if owner in visible:
            return visible[owner]
        others = f" of uid {owner}, only of uid {', '.join(map(str, visible))} (`owner`, or --owner, deletes that)"
        raise NotFound(f"no {what}{others if visible else ''}; {remedy}")

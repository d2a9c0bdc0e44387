"""The method that follows what happens to capsules and commands."""

from typing import Literal

from .base import Answer, Call, Count
from .commands import Milliseconds


class Event(Answer):
    """One change in the life of a capsule, or of an entry of its queue."""

    cursor: int
    """What to pass as `after` to go on from here."""
    date: str
    kind: Literal[
        "created", "started", "paused", "unpaused", "restored", "ended", "deleted", "commandQueued", "commandEnded"
    ]
    capsule_id: str
    capsule_name: str | None
    command_id: str | None
    outcome: str | None
    """The status of a capsule that has ended, or a command's `endReason`."""
    exit_code: int | None
    """That of the command, or of the capsule's main process."""


class Events(Answer):
    """Some events, in order."""

    items: list[Event]
    cursor: int
    """What to pass as `after` to get the next."""


class FollowEvents(Call[Events]):
    """Answer the caller's events after a cursor, as soon as there are any."""

    method = "events.follow"
    after: Count | None = None
    """A cursor, or 0 for the oldest event that is kept. With none, the answer has only the present cursor."""
    wait_ms: Milliseconds | None = None
    """Answer after this many milliseconds even if there is no event. By default, wait for one."""
    with_commands: bool = True
    """Whether to include `commandQueued` and `commandEnded`."""

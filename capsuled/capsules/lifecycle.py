"""A capsule's states, and the one table of how it moves between them. It does no I/O of its own."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

State = Literal[
    # Its sandbox is being set up, and its queue is held.
    "starting",
    "running",
    # Its commands are held still, and no new one is spawned.
    "frozen",
    # It is getting a new sandbox on the same files.
    "renewing",
    # Its end is decided, and its processes are being stopped.
    "ending",
    # Its records and files are kept.
    "ended",
    # Only its records are kept.
    "discarded",
    # Only its audit entries are kept.
    "deleted",
]
Trigger = Literal["up", "freeze", "thaw", "renew", "end", "hurry", "close", "resume", "discard", "delete"]

TRANSITIONS: dict[tuple[State, Trigger], State] = {
    ("starting", "up"): "running",
    ("starting", "end"): "ending",
    ("running", "freeze"): "frozen",
    ("running", "renew"): "renewing",
    ("running", "end"): "ending",
    ("frozen", "thaw"): "running",
    ("frozen", "end"): "ending",
    ("renewing", "up"): "running",
    ("renewing", "end"): "ending",
    # A kill, or the death of the init, cuts the processes' grace short.
    ("ending", "hurry"): "ending",
    ("ending", "close"): "ended",
    ("ending", "discard"): "discarded",
    ("ended", "resume"): "starting",
    ("ended", "discard"): "discarded",
    ("ended", "delete"): "deleted",
    ("discarded", "delete"): "deleted",
}
# These happen only if they can be stored. The others go ahead on a full disk too, since ending wins space back.
MUST_BE_STORED: frozenset[Trigger] = frozenset({"up", "renew", "delete"})
# The states in which a capsule has no sandbox to use yet, those in which it is over, and those without files.
SETTING_UP: frozenset[State] = frozenset({"starting", "renewing"})
OVER: frozenset[State] = frozenset({"ended", "discarded", "deleted"})
WITHOUT_FILES: frozenset[State] = frozenset({"discarded", "deleted"})


class Transition(NamedTuple):
    """The event that announces a change of state."""

    trigger: Trigger
    before: State
    after: State

    def enters(self, states: frozenset[State]) -> bool:
        return self.after in states and self.before not in states


class HasState(Protocol):
    state: State


class Lifecycle:
    """The only writer of a record's state. It stores each change, and then announces it."""

    def __init__(self, record: HasState, store: Callable[[bool], None], announce: Callable[[Transition], None]) -> None:
        """`store` is told whether it must raise if it fails."""
        self._record = record
        self._store = store
        self._announce = announce

    def can(self, trigger: Trigger) -> bool:
        return (self._record.state, trigger) in TRANSITIONS

    def advance(self, trigger: Trigger) -> None:
        """Make a change that the table allows."""
        before = self._record.state
        after = self._record.state = TRANSITIONS[before, trigger]
        try:
            self._store(trigger in MUST_BE_STORED)
        except BaseException:
            self._record.state = before
            raise
        self._announce(Transition(trigger, before, after))

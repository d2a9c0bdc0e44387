"""`Site`, which tells the parts of a network about the capsule that they serve."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from ..base.concurrency import Tasks
from ..link.ops import IdRows
from ..sandbox.sandbox import Sandbox


class Site(NamedTuple):
    """One capsule's sandbox, and whose it is."""

    tasks: Tasks
    sandbox: Sandbox
    capsule_id: str
    # Its place in the store.
    number: int
    owner: int
    # What its neighbours can call it, beside its aliases.
    names: tuple[str, ...]
    # To whom its connections are given, if not the daemon's user.
    socket_owner: int | None
    ids: IdRows
    # Keeps the capsule from counting as idle during a block.
    in_use: Callable[[], contextlib.AbstractContextManager[None]]

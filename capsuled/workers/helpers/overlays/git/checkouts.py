"""Finding the git folder of a checkout."""

import os
from collections.abc import Callable
from typing import NamedTuple

# Returns the content of the file at an absolute path of the host, or None.
type Reader = Callable[[str], bytes | None]


class Checkout(NamedTuple):
    """Where a checkout's files are, where its own `HEAD` and index are, and where its refs, objects and settings."""

    top: str
    own: str
    common: str


def _follow(folder: str, text: bytes) -> str:
    return os.path.normpath(os.path.join(folder, os.fsdecode(text.partition(b"\0")[0]).strip()))


def checkout_at(read: Reader, folder: str) -> Checkout | None:
    """Describe the checkout whose top is this folder, if it is one. A worktree or submodule has a file `.git`."""
    own = f"{folder}/.git"
    if (pointer := read(own)) and pointer.startswith(b"gitdir:"):
        own = _follow(folder, pointer.removeprefix(b"gitdir:"))
    elif read(f"{own}/HEAD") is None:
        return None
    return Checkout(folder, own, _follow(own, read(f"{own}/commondir") or b""))

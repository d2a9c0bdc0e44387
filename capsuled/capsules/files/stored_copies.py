"""The stored copies of host folders, which overlays share. Each is a layer."""

import contextlib
import weakref
from collections.abc import AsyncIterator
from typing import NamedTuple, NoReturn

import trio

from ...images.layers import Layers
from ..record import CapsuleRecord, Mounted

# The newest copy of a folder is kept for the next mount: this long after the last, and this many for one user.
KEPT_SECONDS = 3600
MOST_KEPT = 8


class CopyKey(NamedTuple):
    """All that decides what a copy holds, and whose its files are."""

    owner: int
    rights: tuple[int, ...]
    path: str
    account: tuple[int, ...]
    rules: tuple[tuple[str, ...], ...]
    hides_git_logins: bool


def key_of(record: CapsuleRecord, mounted: Mounted) -> CopyKey:
    caller = mounted.caller
    mount = mounted.mount
    return CopyKey(
        caller.uid,
        (caller.gid, *sorted(caller.groups)),
        mount.host_path or "",
        (*record.account, record.base.daemon_uid),
        tuple(map(tuple, (mount.hide, mount.hide_ignored, mount.ignore))),
        mount.hide_git_logins,
    )


class StoredCopies:
    """Knows the newest copy of each folder that was mounted of late."""

    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        # Each one's layer and when it was last used, oldest first.
        self._newest: dict[CopyKey, tuple[str, float]] = {}
        self._locks = weakref.WeakValueDictionary[CopyKey, trio.Lock]()

    @contextlib.asynccontextmanager
    async def newest(self, key: CopyKey) -> AsyncIterator[str | None]:
        """Provide a folder's newest copy, if there is one. Others wait, so that they share what the block makes."""
        async with self._locks.setdefault(key, trio.Lock()):
            with contextlib.ExitStack() as stack:
                yield self.layers.keep(self._newest[key][0], stack) if key in self._newest else None

    def remember(self, key: CopyKey, name: str) -> None:
        """Make a layer the one that the next mount of a folder starts from."""
        self.layers.acquire([name])
        self._drop([key] if key in self._newest else [])
        self._newest[key] = name, trio.current_time()
        self._drop([each for each in self._newest if each.owner == key.owner][:-MOST_KEPT])

    def _drop(self, keys: list[CopyKey]) -> None:
        self.layers.release([self._newest.pop(key)[0] for key in keys])

    def kept_for(self, owner: int) -> list[str]:
        return [name for key, (name, _) in self._newest.items() if key.owner == owner]

    def forget(self, owner: int | None = None) -> None:
        """Give up a user's copies, or everyone's. Those that no capsule uses are deleted."""
        self._drop([key for key in self._newest if owner in (None, key.owner)])

    async def serve(self) -> NoReturn:
        while True:
            await trio.sleep(KEPT_SECONDS / 4)
            self._drop([key for key, (_, used) in self._newest.items() if used < trio.current_time() - KEPT_SECONDS])

"""Deleting folders: out of sight at once, off the disk in the background."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn

import structlog
import trio

from capsule_client.wire.errors import RpcError

from ..base.concurrency import Notifier
from .layout import Layout, new_key

log = structlog.get_logger()
GATHER_SECONDS = 0.05
RETRY_SECONDS = 30


class Trash:
    def __init__(self, layout: Layout, delete: Callable[[list[str]], Awaitable[None]]) -> None:
        """Take over what is in the trash folder. `delete` must remove folders whoever owns what is in them."""
        self._layout = layout
        self._delete = delete
        self._paths = [layout.path("trash", name) for name in os.listdir(layout.path("trash"))]
        self._changed = Notifier()
        # How many are at work on it, or about to add to it.
        self._busy = 0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Count the trash as not empty during the block, which is about to add to it."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._changed.notify()

    def discard(self, path: str) -> None:
        """Move a folder out of sight, to be deleted later. A relative path starts at the state folder."""
        path = self._layout.path(path)
        target = self._layout.path("trash", new_key())
        try:
            os.rename(path, target)
        except FileNotFoundError:
            return
        except OSError:
            # A full disk may have no room for the new name.
            target = path
        self._paths.append(target)
        self._changed.notify()

    @property
    def is_empty(self) -> bool:
        return not (self._paths or self._busy)

    async def emptied(self) -> None:
        await self._changed.until(lambda: self.is_empty)

    async def serve(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: self._paths)
            await trio.sleep(GATHER_SECONDS)
            with self.busy():
                await self._empty()

    async def _empty(self) -> None:
        paths = self._paths
        self._paths = []
        try:
            await self._delete(paths)
        except (RpcError, OSError) as error:
            log.warning("cannot empty the trash", error=str(error))
            self._paths += reversed(paths)
            await trio.sleep(RETRY_SECONDS)

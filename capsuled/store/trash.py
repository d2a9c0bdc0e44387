"""Deleting folders: out of sight at once, off the disk in the background."""

import contextlib
import os
from collections.abc import Iterator
from typing import NoReturn

import structlog
import trio

from capsule_client.wire.errors import RpcError

from ..base.concurrency import Pulse
from ..sandbox.launcher import Launcher
from .layout import Layout, new_key

log = structlog.get_logger()
GATHER_SECONDS = 0.05
RETRY_SECONDS = 30


class Trash:
    def __init__(self, layout: Layout, launcher: Launcher) -> None:
        self._layout = layout
        self._launcher = launcher
        self._paths = [layout.path("trash", name) for name in os.listdir(layout.path("trash"))]
        self._changed = Pulse()
        # How many are at work on it, or about to add to it.
        self._busy = 0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._changed.fire()

    def discard(self, path: str) -> None:
        target = self._layout.path("trash", new_key())
        try:
            os.rename(path, target)
        except FileNotFoundError:
            return
        except OSError:
            # A full disk may have no room for the new name.
            target = path
        self._paths.append(target)
        self._changed.fire()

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
            async with self._launcher.helper() as helper:
                await helper.call("removal.remove", paths=paths)
        except (RpcError, OSError) as error:
            log.warning("cannot empty the trash", error=str(error))
            self._paths += reversed(paths)
            await trio.sleep(RETRY_SECONDS)

"""A helper that is kept for the next piece of work. Its start and its imports would be half of a checkpoint."""

import contextlib
from collections.abc import AsyncIterator

import trio

from ..base.concurrency import Tasks
from .launcher import Helper, Launcher

IDLE_SECONDS = 10


class WarmHelper:
    def __init__(self, tasks: Tasks, launcher: Launcher) -> None:
        self._tasks = tasks
        self._launcher = launcher
        self._idle: Helper | None = None
        self._waiting = trio.CancelScope()

    @contextlib.asynccontextmanager
    async def borrow(self, *, leaves_traces: bool) -> AsyncIterator[Helper]:
        """Provide a helper for the block alone. It is killed if that fails, or `leaves_traces`, such as a mount."""
        helper, self._idle = self._idle, None
        self._waiting.cancel()
        if helper and helper.channel.closed:
            await helper.aclose()
            helper = None
        helper = helper or await self._launcher.open_helper()
        try:
            yield helper
            if not (leaves_traces or self._idle):
                self._idle, self._waiting = helper, trio.move_on_after(IDLE_SECONDS)
                self._tasks.start(self._end_unless_borrowed, self._waiting)
        finally:
            if self._idle is not helper:
                await helper.aclose()

    async def _end_unless_borrowed(self, waiting: trio.CancelScope) -> None:
        with waiting:
            await trio.sleep_forever()
        if waiting is self._waiting and (helper := self._idle):
            self._idle = None
            await helper.aclose()

"""Helpers that are slow to start, and so stay while they are in use."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

import trio

from ..base.concurrency import Tasks
from ..link.ops import Op
from ..sandbox.channel import Response
from ..sandbox.launcher import Helper, Launcher

IDLE_SECONDS = 600


class Resident:
    """A helper that starts on first use, is replaced if it dies, and ends once it has been idle for a while."""

    def __init__(
        self, tasks: Tasks, launcher: Launcher, prepare: Callable[[Helper], Awaitable[None]] | None = None
    ) -> None:
        self._tasks = tasks
        self._launcher = launcher
        self._prepare = prepare
        self._helper: Helper | None = None
        self._starting = trio.Lock()
        self._calls = 0
        self._last_used = 0.0

    @property
    def is_running(self) -> bool:
        return self._helper is not None and not self._helper.channel.closed

    async def start(self) -> None:
        """Have it running. Until the caller next waits, a request is then sent at once."""
        if not self.is_running:
            async with self._starting:
                if not self.is_running:
                    await self._start()

    async def _start(self) -> None:
        helper = await self._launcher.open_helper()
        try:
            if self._prepare:
                await self._prepare(helper)
        except BaseException:
            await helper.aclose()
            raise
        self._helper = helper
        self._last_used = trio.current_time()
        self._tasks.start(self._end_when_idle, helper)

    async def _end_when_idle(self, helper: Helper) -> None:
        while True:
            await trio.sleep(IDLE_SECONDS / 10)
            if helper.channel.closed or not (self._calls or trio.current_time() < self._last_used + IDLE_SECONDS):
                break
        await helper.aclose()

    async def call[Fields: Mapping[str, object], Result](
        self, op: Op[Fields, Result], fields: Fields, data: bytes = b"", fds: Sequence[int] = ()
    ) -> Response[Result]:
        """Send a request, and wait for its reply."""
        await self.start()
        assert self._helper is not None
        self._calls += 1
        try:
            return await self._helper.call(op, fields, data, fds)
        finally:
            self._calls -= 1
            self._last_used = trio.current_time()

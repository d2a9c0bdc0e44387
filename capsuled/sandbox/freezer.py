"""Holding a sandbox's commands still, while its init goes on answering.

The init shares a cgroup with its commands, since a spawn into another would slow every command. So all are frozen at
once, which takes microseconds, and the init is moved out of the cgroup only if that lasts.
"""

import contextlib
import time
from collections.abc import Callable

import structlog
import trio
from msgspec import Struct

from ..base.concurrency import Notifier, Tasks
from ..link import init_messages
from .cgroups import Cgroup
from .channel import Channel, LinkClosed

log = structlog.get_logger()
# A process that is stuck in the kernel never freezes, and writes nothing either.
FREEZE_SECONDS = 5
# Moving it out and back takes tens of milliseconds, so a checkpoint's freeze is left to pass.
MOVE_INIT_AFTER_SECONDS = 0.1


class FrozenTime(Struct, omit_defaults=True):
    """How long a capsule has been frozen, in nanoseconds. It is stored with the capsule."""

    before: int = 0
    # When the freeze began that is still on.
    since: int | None = None

    @property
    def total(self) -> int:
        return self.before + (max(0, time.time_ns() - self.since) if self.since else 0)

    def run(self) -> None:
        self.since = self.since or time.time_ns()

    def stop(self) -> None:
        self.before, self.since = self.total, None


class Freezer:
    def __init__(self, tasks: Tasks, channel: Channel, cgroup: Cgroup, pid: int) -> None:
        self._tasks = tasks
        self._channel = channel
        self._cgroup = cgroup
        self._pid = pid
        self._moving = trio.Lock()
        self._delay = trio.CancelScope()
        # No command may be spawned while this is true: it would be neither frozen nor limited.
        self.is_frozen = False
        # Those to wake at the thaw.
        self.waiting: set[Notifier] = set()
        self.time = FrozenTime()

    async def outlast(self, changed: Notifier, condition: Callable[[], object], due: float, frozen_before: int) -> None:
        """Wait until a condition holds, or until `due` and all the time frozen beyond `frozen_before` have passed."""
        while not condition():
            if self.is_frozen:
                self.waiting.add(changed)
                await changed.until(lambda: condition() or not self.is_frozen)
                self.waiting.discard(changed)
            elif trio.current_time() < (end := due + (self.time.total - frozen_before) / 1e9):
                with trio.move_on_at(end):
                    await changed.until(condition)
            else:
                return

    async def stay_frozen(self) -> None:
        """Make a freeze last until `thaw`, also one that an earlier daemon began."""
        self.is_frozen = True
        if self._cgroup.can_freeze:
            self._cgroup.freeze(True)
            await self._move_init_out(trio.CancelScope(), 0)
        elif self._channel.known_ops:
            await self._channel.call(init_messages.STAY_PAUSED, {})

    async def freeze(self) -> None:
        """Stop all commands. `thaw` must follow, also if this fails."""
        self.is_frozen = True
        with contextlib.suppress(LinkClosed):
            if not self._cgroup.can_freeze:
                # With no cgroup it takes SIGSTOP, which a shell with job control notices.
                await self._channel.call(init_messages.PAUSE, {})
                return
            # Any reply shows that the init has carried out every spawn that was sent before.
            await self._channel.call(init_messages.FIND_MOUNT, {"key": ""})
            self._cgroup.freeze(True)
            self._delay = trio.CancelScope()
            self._tasks.start(self._move_init_out, self._delay, MOVE_INIT_AFTER_SECONDS)
            with trio.move_on_after(FREEZE_SECONDS):
                while not self._cgroup.is_frozen():  # noqa: ASYNC110 - it takes microseconds
                    await trio.sleep(0.0002)

    async def _move_init_out(self, delay: trio.CancelScope, seconds: float) -> None:
        with delay:
            await trio.sleep(seconds)
            async with self._moving:
                if not self._channel.closed:
                    with contextlib.suppress(ProcessLookupError):
                        await trio.to_thread.run_sync(self._cgroup.move_out, self._pid)

    async def thaw(self) -> None:
        """Let the commands go on, whether this daemon or an earlier one froze them."""
        self._delay.cancel()
        if self._cgroup.can_freeze:
            with contextlib.suppress(OSError):
                self._cgroup.freeze(False)
            async with self._moving:
                await self._move_init_back()
        else:
            self._channel.send(init_messages.RESUME, {})
        self.is_frozen = False
        for waiter in self.waiting:
            waiter.notify()

    async def _move_init_back(self) -> None:
        if self._cgroup.is_init_out() and not self._channel.closed:
            try:
                await trio.to_thread.run_sync(self._cgroup.move_back, self._pid)
            except OSError as error:
                # Its commands would run with no limits.
                log.warning("cannot move an init back into its cgroup, so it is killed", error=str(error))
                self._channel.close()

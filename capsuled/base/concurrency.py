"""Small additions to trio that the whole daemon shares."""

import contextlib
import math
import os
import select
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NoReturn

import structlog
import trio

log = structlog.get_logger()

READABLE = select.EPOLLIN
WRITABLE = select.EPOLLOUT
BUSY_SECONDS = 0.03
HANGUP = select.EPOLLHUP | select.EPOLLERR


class Watcher:
    """Calls back when descriptors are ready, in the order in which they became so.

    A task for each pipe would cost more than a short command does, and trio runs tasks in random order.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[int], None]] = {}

    def watch(self, fd: int, events: int, callback: Callable[[int], None]) -> None:
        (self._epoll.modify if fd in self._callbacks else self._epoll.register)(fd, events)
        self._callbacks[fd] = callback

    def forget(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._epoll.unregister(fd)

    async def serve(self) -> NoReturn:
        while True:
            await trio.lowlevel.wait_readable(self._epoll.fileno())
            for fd, events, callback in [(fd, events, self._callbacks[fd]) for fd, events in self._epoll.poll(0, 64)]:
                if self._callbacks.get(fd) is callback:
                    try:
                        callback(events)
                    except Exception:
                        log.exception("callback failed")
                        self.forget(fd)


class Bulk:
    """Limits the threads and helpers that work on large outputs to all cores but one, while new commands keep coming.

    Without it, a round trip beside a flood of output takes twice as long.
    """

    def __init__(self) -> None:
        self._cores = trio.CapacityLimiter(max(1, len(os.sched_getaffinity(0)) - 1))
        self._busy_until = 0.0

    def make_room(self) -> None:
        self._busy_until = time.monotonic() + BUSY_SECONDS

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[bool]:
        """Wait for a turn at bulk work, and yield whether that work must give way to commands.

        Work that gives way keeps to one core, and offers it to others between small steps.
        """
        if time.monotonic() > self._busy_until:
            yield False
        else:
            async with self._cores:
                yield True


class Tasks:
    """Runs work that belongs to the daemon, not to a connection. One task's failure is logged and ends no other."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self.watcher = Watcher()
        self.bulk = Bulk()
        self._chores: list[Callable[[], object]] = []
        self._until_chores = trio.CancelScope()
        nursery.start_soon(self.watcher.serve)
        nursery.start_soon(self._serve_chores)

    def in_a_moment(self, chore: Callable[[], object]) -> None:
        """Call a function a little later, so that it does not come between a start and its first command.

        That makes the two 6% quicker.
        """
        if not self._chores:
            self._until_chores.deadline = trio.current_time() + MOMENT_SECONDS
        self._chores.append(chore)

    async def _serve_chores(self) -> NoReturn:
        while True:
            with self._until_chores:
                await trio.sleep_forever()
            self._until_chores = trio.CancelScope()
            chores, self._chores = self._chores, []
            for chore in chores:
                chore()

    def start[*Arguments](self, function: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments) -> None:
        """Run a function in a new task."""
        self._nursery.start_soon(self._guard, function, arguments, name="background")

    def start_cancellable[*Arguments](
        self, function: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments
    ) -> trio.CancelScope:
        """Run a function in a new task, and return the scope that stops it."""
        scope = trio.CancelScope()

        async def run() -> None:
            with scope:
                await function(*arguments)

        self.start(run)
        return scope

    @staticmethod
    async def _guard(function: Callable[..., Awaitable[object]], arguments: tuple[object, ...]) -> None:
        try:
            await function(*arguments)
        except Exception:
            log.exception("task failed")


class Notifier:
    """Wakes the tasks that wait for something to change. Each then checks its own condition again."""

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        if self._waiting:
            self._waiting.unpark_all()

    async def wait(self) -> None:
        await self._waiting.park()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._waiting.park()


def within(milliseconds: int | None) -> trio.CancelScope:
    """Return a scope that gives up after this long, or never."""
    return trio.move_on_after(math.inf if milliseconds is None else milliseconds / 1000)


MOMENT_SECONDS = 0.02

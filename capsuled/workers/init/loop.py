"""A small event loop: callbacks for descriptors and for times."""

import os
import select
import time
from collections.abc import Callable
from typing import NoReturn

Callback = Callable[[], None]


class Loop:
    """Calls back when a descriptor is ready or a time has come. A descriptor has one callback at a time."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, Callback] = {}
        self._timers: dict[Callback, float] = {}

    def watch(self, fd: int, callback: Callback, *, writable: bool = False) -> None:
        """Call back whenever a descriptor is readable, or else writable.

        A callback may run when nothing is ready, since a descriptor's number can be closed and reused within one round.
        """
        if fd not in self._watched:
            self._epoll.register(fd, select.EPOLLOUT if writable else select.EPOLLIN)
        self._watched[fd] = callback

    def forget(self, fd: int) -> None:
        """Stop watching a descriptor."""
        if self._watched.pop(fd, None):
            self._epoll.unregister(fd)

    def close(self, fd: int) -> None:
        """Stop watching a descriptor, and close it."""
        self.forget(fd)
        os.close(fd)

    def after(self, seconds: float, callback: Callback) -> None:
        """Call back once after a delay. This replaces any earlier timer for the same callback."""
        self._timers[callback] = time.monotonic() + seconds

    def cancel(self, callback: Callback) -> None:
        self._timers.pop(callback, None)

    def run(self) -> NoReturn:
        while True:
            wait = min(max(0, min(self._timers.values()) - time.monotonic()), 3600) if self._timers else None
            ready = [(fd, self._watched[fd]) for fd, _ in self._epoll.poll(wait, 64)]
            for fd, callback in ready:
                if self._watched.get(fd) is callback:
                    callback()
            for callback, due in list(self._timers.items()):
                if due <= time.monotonic() and self._timers.get(callback) == due:
                    del self._timers[callback]
                    callback()

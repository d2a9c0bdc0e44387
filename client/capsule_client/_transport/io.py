"""The interface through which the client waits, and its blocking form.

The client's logic is written once, as coroutines over `Io`. Under `BlockingIo` none of them ever suspends, so `drive`
runs one to its end with no event loop.
"""

import contextlib
import math
import os
import select
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Protocol

Work = Callable[["Io"], Coroutine[Any, Any, None]]


class Io(Protocol):
    """The ways in which the client waits."""

    blocks: bool

    async def send(self, connection: socket.socket, data: bytes) -> None:
        """Send all of the data."""

    async def receive(self, connection: socket.socket, size: int, timeout: float | None) -> bytes:
        """Return up to `size` bytes, or raise `TimeoutError`."""

    async def readable(self, fd: int) -> None:
        """Wait until a descriptor can be read."""

    async def sleep(self, seconds: float) -> None:
        """Wait for this long."""

    async def offload[T](self, function: Callable[[], T]) -> T:
        """Call a function that may block, without holding up an event loop."""

    def shielded(self, seconds: float = math.inf) -> contextlib.AbstractContextManager[object]:
        """Protect a block from its caller's cancellation. An async task leaves the block after `seconds`."""

    def beside(self, work: Work) -> contextlib.AbstractAsyncContextManager[None]:
        """Run `work` during the block, and stop it afterwards. It must raise nothing of its own."""


def drive[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise TypeError("the blocking client was given something to await; use AsyncClient")


class Stopped(BaseException):
    """Raised in the work of a `beside` block, to end it once the block is over."""


class BlockingIo:
    """Waits by blocking the current thread."""

    blocks = True

    def __init__(self, stop: int | None = None) -> None:
        # Readable once the work that uses this should stop.
        self._stop = stop

    async def send(self, connection: socket.socket, data: bytes) -> None:
        connection.sendall(data, socket.MSG_NOSIGNAL)

    async def receive(self, connection: socket.socket, size: int, timeout: float | None) -> bytes:
        # A blocked `recv` is also woken, for nothing, when the daemon reads our request.
        self._poll(connection.fileno(), timeout)
        return connection.recv(size)

    async def readable(self, fd: int) -> None:
        self._poll(fd, None)

    def _poll(self, fd: int, timeout: float | None) -> None:
        poll = select.poll()
        poll.register(fd, select.POLLIN)
        if self._stop is not None:
            poll.register(self._stop, select.POLLIN)
        ready = dict(poll.poll(None if timeout is None else max(0, timeout) * 1000))
        if self._stop in ready:
            raise Stopped
        if not ready:
            raise TimeoutError

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251 - blocking is the point

    async def offload[T](self, function: Callable[[], T]) -> T:
        if self._stop is not None:
            with contextlib.suppress(TimeoutError):
                self._poll(self._stop, 0)
        return function()

    def shielded(self, seconds: float = math.inf) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def beside(self, work: Work) -> AsyncIterator[None]:
        stop, trigger = os.pipe()

        def run() -> None:
            with contextlib.suppress(Stopped), open(stop, "rb", buffering=0):
                drive(work(BlockingIo(stop)))

        # It is not joined: it may be blocked in the caller's own iterator.
        threading.Thread(target=run, daemon=True).start()
        try:
            yield
        finally:
            os.close(trigger)

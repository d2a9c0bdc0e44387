"""The `Io` of the async client."""

import contextlib
import math
import socket
from collections.abc import AsyncIterator, Callable

import anyio
import anyio.lowlevel
import anyio.to_thread

from .io import Work


class AnyioIo:
    """Waits by suspending the current task, under trio or asyncio."""

    blocks = False

    async def send(self, connection: socket.socket, data: bytes) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        view = memoryview(data)
        while view:
            try:
                view = view[connection.send(view, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                await anyio.wait_writable(connection)

    async def receive(self, connection: socket.socket, size: int, timeout: float | None) -> bytes:
        with contextlib.nullcontext() if timeout is None else anyio.fail_after(timeout):
            while True:
                await anyio.wait_readable(connection)
                with contextlib.suppress(BlockingIOError):
                    return connection.recv(size)

    async def readable(self, fd: int) -> None:
        await anyio.wait_readable(fd)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def offload[T](self, function: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(function, abandon_on_cancel=True)

    def shielded(self, seconds: float = math.inf) -> contextlib.AbstractContextManager[object]:
        return anyio.move_on_after(seconds, shield=True)

    @contextlib.asynccontextmanager
    async def beside(self, work: Work) -> AsyncIterator[None]:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(work, self)
                try:
                    yield
                finally:
                    group.cancel_scope.cancel()
        except BaseExceptionGroup as errors:
            # Only the block can have raised, and its caller expects that exception itself.
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

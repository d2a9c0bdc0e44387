"""Accepting connections and copying between them."""

import contextlib
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog
import trio

from ..linux.descriptors import closing
from ..linux.pipes import enlarge

log = structlog.get_logger()
CHUNK = 256 * 1024
MOST_CONNECTIONS = 512
BROKEN = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


def reset_on_close(stream: trio.SocketStream, is_on: bool = True) -> None:
    """Choose whether closing a socket resets its connection, by which the peer learns that something is wrong."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", is_on, 0))


async def _splice(source: int, sink: int) -> None:
    """Move bytes within the kernel until the source has none ready. That takes a pipe, so it is only for a flood."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with closing(reading), closing(writing), contextlib.suppress(BlockingIOError):
        enlarge(reading)
        while left := os.splice(source, writing, 4 * CHUNK):
            while left:
                await trio.lowlevel.wait_writable(sink)
                with contextlib.suppress(BlockingIOError):
                    left -= os.splice(reading, sink, left)


async def _copy(source: trio.SocketStream, sink: trio.SocketStream) -> None:
    """Copy one direction. Until its end, closing the sink resets it, so that a part is not taken for the whole."""
    reset_on_close(sink)
    while data := await source.receive_some(CHUNK):
        await sink.send_all(data)
        if len(data) == CHUNK:
            await _splice(source.socket.fileno(), sink.socket.fileno())
    reset_on_close(sink, False)
    await sink.send_eof()


async def relay(one: trio.SocketStream, other: trio.SocketStream) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_copy, one, other)
        nursery.start_soon(_copy, other, one)


async def serve_connections(
    listener: trio.socket.SocketType, handle: Callable[[trio.SocketStream], Awaitable[None]]
) -> NoReturn:
    """Accept connections and handle each in a task. Past the limit they wait, and one's failure ends no other."""
    slots = trio.Semaphore(MOST_CONNECTIONS)

    async def serve(stream: trio.SocketStream) -> None:
        try:
            with stream.socket:
                await handle(stream)
        except* BROKEN:
            pass
        except* Exception:
            log.exception("connection failed")
        finally:
            slots.release()

    with listener:
        async with trio.open_nursery() as nursery:
            while True:
                await slots.acquire()
                with contextlib.suppress(OSError):
                    nursery.start_soon(serve, trio.SocketStream((await listener.accept())[0]))
                    continue
                slots.release()
                await trio.sleep(0.1)
    raise AssertionError

"""Accepting connections and copying between them."""

import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog
import trio

log = structlog.get_logger()
CHUNK = 256 * 1024
MOST_CONNECTIONS = 512
BROKEN = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


def reset_on_close(stream: trio.SocketStream, is_on: bool = True) -> None:
    """Choose whether closing a socket resets its connection, by which the peer learns that something is wrong."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", is_on, 0))


async def _copy(source: trio.SocketStream, sink: trio.SocketStream) -> None:
    """Copy one direction. Until its end, closing the sink resets it, so that a part is not taken for the whole."""
    reset_on_close(sink)
    while data := await source.receive_some(CHUNK):
        await sink.send_all(data)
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

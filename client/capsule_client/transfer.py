"""Copying trees, each over a connection of its own that carries raw bytes between the request and its answer."""

import contextlib
import functools
import io
import os
import socket
from collections.abc import Callable
from typing import Any

from .core import Messages, decode_answer, encode_call
from .session import Session
from .wire import tree
from .wire.daemon import Info
from .wire.files import Download, Upload

BUFFER_BYTES = 256 * 1024
ATTEMPTS = 5
Copy = Callable[[socket.socket, io.BufferedReader], None]


class _Output(io.RawIOBase):
    """A closed connection must raise, in a program that has SIGPIPE at its default too."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._connection.send(data, socket.MSG_NOSIGNAL)


def _send(path: str, progress: tree.Progress, connection: socket.socket, _: io.BufferedReader) -> None:
    # If the other side gives up, its answer says why.
    with contextlib.suppress(ConnectionError), io.BufferedWriter(_Output(connection), BUFFER_BYTES) as stream:
        tree.Sender(stream, progress).send(os.fsencode(path))


def _receive(path: str, progress: tree.Progress, _: socket.socket, stream: io.BufferedReader) -> None:
    with contextlib.suppress(InterruptedError):
        tree.Receiver(stream, progress, follows=True).receive(os.fsencode(path))


def _converse(connection: socket.socket, call: Upload | Download, copy: Copy) -> None:
    connection.sendall(encode_call(call), socket.MSG_NOSIGNAL)
    with open(connection.fileno(), "rb", BUFFER_BYTES, closefd=False) as stream:
        assert isinstance(stream, io.BufferedReader)
        while messages := Messages().feed(stream.readline()):
            if messages[0].id is not None:
                return decode_answer(call, messages[0])
            copy(connection, stream)
    raise ConnectionResetError("the daemon closed the connection")


async def transfer(session: Session, call: Upload | Download, local: str, progress: tree.Progress | None) -> None:
    """A copy that a restart cuts short starts over."""
    copy = functools.partial(_send if isinstance(call, Upload) else _receive, local, progress or (lambda _: None))
    for attempt in reversed(range(ATTEMPTS)):
        try:
            with await session.dial() as connection:
                try:
                    return await session.io.offload(functools.partial(_converse, connection, call, copy))
                finally:
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
        except OSError as error:
            # An error that names a file is about our own side of the copy.
            if error.filename is not None or not attempt:
                raise
            await session.call(Info())
    return None

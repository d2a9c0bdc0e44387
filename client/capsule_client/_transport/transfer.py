"""Copies files and trees. Each copy has its own connection, with raw bytes between the request and its answer."""

import contextlib
import functools
import io
import os
import socket
from collections.abc import Callable
from typing import Any

from ..exceptions import ConnectionFailed
from ..trees.receiver import Receiver
from ..trees.records import Progress
from ..trees.sender import Sender, send_bytes
from ..wire.daemon import Info
from ..wire.files import Download, Upload, WriteStream
from .codec import MessageReader, decode_answer, encode_call
from .session import Session

BUFFER_BYTES = 256 * 1024
ATTEMPTS = 5
Transfer = Upload | Download | WriteStream
Copy = Callable[[socket.socket, io.BufferedReader], None]


class _Output(io.RawIOBase):
    """Writes to a socket without SIGPIPE, which would kill a program that has that signal at its default."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._connection.send(data, socket.MSG_NOSIGNAL)


def _ignore_progress(_length: int) -> None:
    pass


def _sending(write: Callable[[io.BufferedIOBase], None]) -> Copy:
    """Make the copy step that writes records to the daemon."""

    def copy(connection: socket.socket, _: io.BufferedReader) -> None:
        # If the other side gives up, its answer says why.
        with contextlib.suppress(ConnectionError), io.BufferedWriter(_Output(connection), BUFFER_BYTES) as stream:
            write(stream)

    return copy


def _converse(connection: socket.socket, call: Transfer, copy: Copy) -> None:
    """Send the request, run the copy step once the daemon is ready, and read the answer."""
    connection.sendall(encode_call(call), socket.MSG_NOSIGNAL)
    with open(connection.fileno(), "rb", BUFFER_BYTES, closefd=False) as stream:
        assert isinstance(stream, io.BufferedReader)
        while messages := MessageReader().feed(stream.readline()):
            if messages[0].id is not None:
                return decode_answer(call, messages[0])
            copy(connection, stream)
    raise ConnectionResetError("the daemon closed the connection")


async def _transfer(session: Session, call: Transfer, copy: Copy) -> None:
    """Make a call that carries a tree. If a restart cuts it short, it starts over."""
    for attempts_left in reversed(range(ATTEMPTS)):
        was_sent = False
        try:
            with await session.dial() as connection:
                was_sent = True
                try:
                    return await session.io.offload(functools.partial(_converse, connection, call, copy))
                finally:
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
        except OSError as error:
            # An error that names a file is about our own side of the copy.
            if error.filename is not None or not attempts_left:
                raise
            if was_sent and not call.is_repeatable():
                raise ConnectionFailed(
                    f"the daemon went away during {call.method}, which may have been carried out"
                ) from None
            await session.call(Info())
    return None


async def write(session: Session, call: WriteStream, content: bytes) -> None:
    """Send a file's content."""
    await _transfer(session, call, _sending(lambda stream: send_bytes(stream, content)))


async def upload(session: Session, call: Upload, source: str, progress: Progress | None) -> None:
    """Send the file or tree at a local path."""

    def send(stream: io.BufferedIOBase) -> None:
        Sender(stream, progress or _ignore_progress).send(os.fsencode(source))

    await _transfer(session, call, _sending(send))


async def download(session: Session, call: Download, destination: str, progress: Progress | None) -> None:
    """Receive a file or tree, and write it at a local path."""

    def receive(_: socket.socket, stream: io.BufferedReader) -> None:
        with contextlib.suppress(InterruptedError):
            Receiver(stream, progress or _ignore_progress, follows=True).receive(os.fsencode(destination))

    await _transfer(session, call, receive)

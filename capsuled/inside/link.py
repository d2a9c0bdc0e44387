"""Packets between the daemon and the launcher, an init or a helper.

A packet is a JSON header, a newline and any bytes, with descriptors beside it, on a
`SOCK_SEQPACKET` socket. A request names its `op`; one with a number `n` gets a reply.
"""

import array
import contextlib
import errno
import json
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from capsule_client.wire.descriptors import closing

from .linux.descriptors import memfd_create

# An init outlives the daemon that made it, so any change to its packets needs a new version.
VERSION = 1
INLINE_BYTES = 32 * 1024
PACKET_BYTES = 128 * 1024 * 1024
MOST_DESCRIPTORS = 8
SPILLED = b"+"
FULL = (errno.ENOSPC, errno.EDQUOT)
_CONTROL_BYTES = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode

Json = dict[str, Any]


class Failure(Exception):
    """A request that was not carried out, for a reason that its caller should read."""

    def __init__(self, message: str, kind: str | None = None, errno: int | None = None) -> None:
        super().__init__(message)
        self.kind, self.errno = kind, errno


def explain(error: BaseException) -> str:
    if not isinstance(error, OSError) or error.strerror is None:
        return str(error) if isinstance(error, Failure | OSError) else repr(error)
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror


def printable(text: str) -> str:
    """JSON cannot carry the bytes of a file name that is not UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def errno_name(error: BaseException) -> str | None:
    return errno.errorcode.get(getattr(error, "errno", None) or 0)


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def memfd_with(data: bytes) -> int:
    fd = memfd_create("capsuled")
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    return fd


def read_memfd(fd: int) -> bytes:
    return os.pread(fd, min(os.fstat(fd).st_size, PACKET_BYTES), 0)


class Spill:
    """The bytes of a large packet, left in the memfd that they came in. That memory is charged to their sender."""

    def __init__(self, fd: int, start: int) -> None:
        self._fd = fd
        self._start = start
        self._length = min(os.fstat(fd).st_size, PACKET_BYTES) - start

    def __del__(self) -> None:
        os.close(self._fd)

    def __len__(self) -> int:
        return self._length

    def __bytes__(self) -> bytes:
        return self.read(0, self._length)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._fd, length, self._start + offset)

    def send(self, target: int, offset: int) -> int:
        """Write what a descriptor takes of the bytes from an offset on. A pipe shares the pages, with no copy."""
        return os.sendfile(target, self._fd, self._start + offset, self._length - offset)


def _open_spill(fd: int) -> tuple[bytes, bytes | Spill]:
    with closing(fd), open(fd, "rb", closefd=False) as file:
        file.seek(0)
        line = file.readline(PACKET_BYTES - 1)
        return line.removesuffix(b"\n"), Spill(os.dup(fd), len(line)) if file.peek(1) else b""


def send_packet(link: socket.socket, body: bytes, fds: Sequence[int] = ()) -> None:
    if len(body) > INLINE_BYTES:
        spilled = memfd_with(body)
        try:
            send_packet(link, SPILLED, [*fds, spilled])
        finally:
            os.close(spilled)
    elif fds:
        link.sendmsg([body], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))])
    else:
        link.send(body)


def receive_packet(link: socket.socket) -> tuple[bytes, bytes | Spill, list[int]]:
    """The header, the bytes and the descriptors. The header is empty once the peer has gone."""
    try:
        body, control, _, _ = link.recvmsg(INLINE_BYTES, _CONTROL_BYTES, _CLOEXEC)
    except ConnectionResetError:
        # The peer left packets of ours unread. What it sent before that is still there to read.
        return receive_packet(link)
    fds = array.array("i", control[0][2]).tolist() if control else []
    if body == SPILLED and fds:
        return *_open_spill(fds.pop()), fds
    header, _, data = body.partition(b"\n")
    return header, data, fds


class Link:
    """The blocking end. What it sends while the daemon is away is dropped."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd)

    def send(self, header: Json, data: bytes = b"", fds: Sequence[int] = ()) -> None:
        if self.socket.fileno() >= 0:
            with contextlib.suppress(ConnectionError):
                send_packet(self.socket, b"%b\n%b" % (_encode(header).encode(), data), fds)

    def receive(self) -> Request | None:
        header, data, fds = receive_packet(self.socket)
        return Request(self, _decode(header.decode())[0], data, fds) if header else None


class Request:
    def __init__(self, link: Link, fields: Json, payload: bytes | Spill, fds: list[int]) -> None:
        self.link, self.fields, self.payload, self.fds = link, fields, payload, fds

    @property
    def data(self) -> bytes:
        return bytes(self.payload)

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def reply(self, value: object = None, data: bytes = b"", fds: Sequence[int] = ()) -> None:
        if "n" in self.fields:
            self.link.send({"op": "reply", "n": self["n"], "value": value}, data, fds)

    def serve(self, handler: Handler) -> None:
        """Run a handler, which replies now or later. Its failure becomes the reply."""
        try:
            handler(self)
        except Exception as caught:
            if "n" not in self.fields:
                raise
            error = (
                OSError(errno.ENAMETOOLONG, "Too many folders deep") if isinstance(caught, RecursionError) else caught
            )
            problem = {
                "message": printable(explain(error)),
                "kind": getattr(error, "kind", None if isinstance(error, OSError) else "internal"),
                "errno": errno_name(error),
            }
            self.link.send({"op": "reply", "n": self["n"], "error": problem})


Handler = Callable[[Request], None]

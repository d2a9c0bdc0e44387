"""Packets between the daemon and the launcher, an init or a helper.

A packet is a JSON header, a newline and any bytes, with descriptors beside it, on a
`SOCK_SEQPACKET` socket. A request names its `op`; one with a number `n` gets a reply.
"""

import array
import os
import socket
from collections.abc import Sequence
from typing import Any

from ..linux.descriptors import closing, memfd_create

# An init outlives the daemon that made it. A new request needs no new version, since an init lists those that it has.
VERSION = 1
INLINE_BYTES = 32 * 1024
PACKET_BYTES = 128 * 1024 * 1024
MOST_DESCRIPTORS = 8
# The whole body of a packet whose real one is in its last descriptor.
SPILLED = b"+"
_CONTROL_BYTES = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)

Json = dict[str, Any]


def memfd_with(data: bytes) -> int:
    """Make a file in memory that holds these bytes, and return its descriptor."""
    fd = memfd_create("capsuled")
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    return fd


def read_memfd(fd: int) -> bytes:
    """Read a file in memory from its start, up to the size of the largest packet."""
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
    """Split a large packet's memfd into its header and its bytes, and close the descriptor."""
    with closing(fd), open(fd, "rb", closefd=False) as file:
        file.seek(0)
        line = file.readline(PACKET_BYTES - 1)
        return line.removesuffix(b"\n"), Spill(os.dup(fd), len(line)) if file.peek(1) else b""


def send_packet(link: socket.socket, body: bytes, fds: Sequence[int] = ()) -> None:
    """Send one packet. One that is too large for the socket travels as a memfd."""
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
    """Receive one packet's header, bytes and descriptors. The header is empty once the peer has gone."""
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

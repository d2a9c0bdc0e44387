"""A worker's end of its link to the daemon."""

import contextlib
import errno
import json
import socket
from collections.abc import Callable, Sequence
from typing import Any

from ..link.failures import errno_name, explain, printable
from ..link.packets import Json, Spill, receive_packet, send_packet

_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode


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
        self.link = link
        self.fields = fields
        self.payload = payload
        self.fds = fds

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

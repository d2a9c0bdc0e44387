"""A worker's end of its link to the daemon: receiving requests, finding their handlers and replying."""

import contextlib
import errno
import json
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from ..link.events import ProblemReport, WorkerEvent
from ..link.failures import Failure, errno_name, explain, printable
from ..link.ops import Op
from ..link.packets import Spill, receive_packet, send_packet
from ..linux.descriptors import close_all

_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode

type Handler[Fields, Result] = Callable[[Request[Fields, Result]], None]


class Link:
    """A blocking socket to the daemon."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd)

    def send(self, event: WorkerEvent, data: bytes = b"", fds: Sequence[int] = ()) -> None:
        """Send an event, or drop it if the daemon is away. The caller keeps its descriptors."""
        if self.socket.fileno() >= 0:
            with contextlib.suppress(ConnectionError):
                send_packet(self.socket, b"%b\n%b" % (_encode(event).encode(), data), fds)

    def receive(self) -> Request[Any, Any] | None:
        """Wait for the next request, or return None once the daemon has gone."""
        header, data, fds = receive_packet(self.socket)
        if not header:
            return None
        fields = _decode(header.decode())[0]
        return Request(self, fields, data, fds, fields["op"], fields.get("n"))


class Request[Fields, Result]:
    """One packet from the daemon, with the types that its `Op` declares. Its handler owns the descriptors."""

    # Never set. Without it, mypy would let a handler that replies with one type serve an op of another.
    _result: Result

    def __init__(
        self,
        link: Link,
        fields: Fields,
        payload: bytes | Spill,
        fds: list[int],
        op: str = "",
        number: int | None = None,
    ) -> None:
        """A request with no `number` wants no reply."""
        self.link = link
        self.fields = fields
        self.payload = payload
        self.fds = fds
        self.op = op
        self.number = number

    @property
    def data(self) -> bytes:
        """The packet's bytes, read into memory."""
        return bytes(self.payload)

    @overload
    def reply(self: Request[Fields, None], *, data: bytes = b"", fds: Sequence[int] = ()) -> None: ...
    @overload
    def reply(self, value: Result, *, data: bytes = b"", fds: Sequence[int] = ()) -> None: ...
    def reply(self, value: object = None, *, data: bytes = b"", fds: Sequence[int] = ()) -> None:
        """Send the result, if the daemon wants one."""
        if self.number is not None:
            self.link.send({"op": "reply", "n": self.number, "value": value}, data, fds)

    def serve(self, handler: Handler[Fields, Result]) -> None:
        """Run a handler, which replies now or later. An exception becomes the reply or, if none is wanted, passes."""
        try:
            handler(self)
        except Exception as error:
            if self.number is None:
                raise
            self.link.send({"op": "reply", "n": self.number, "error": _describe(error)})


def _describe(error: Exception) -> ProblemReport:
    """Put an exception into the form in which it travels. Any but a `Failure` or an `OSError` is a bug."""
    if isinstance(error, RecursionError):
        error = OSError(errno.ENAMETOOLONG, "Too many folders deep")
    kind = None
    field = None
    if isinstance(error, Failure):
        kind = error.kind
        field = error.field
    elif not isinstance(error, OSError):
        kind = "internal"
    return {"message": printable(explain(error)), "kind": kind, "errno": errno_name(error), "field": field}


def _refuse(request: Request[Any, Any]) -> None:
    """Turn down a request that has no handler, such as one that a newer daemon sends to an old init."""
    close_all(request.fds)
    request.fds = []
    if request.number is not None:
        raise Failure(f"the request {request.op!r} is not supported by this process", "unsupported")


class Handlers:
    """The table of the requests that a worker serves."""

    def __init__(self) -> None:
        self.by_name: dict[str, Handler[Any, Any]] = {}

    def add[Fields: Mapping[str, object], Result](
        self, op: Op[Fields, Result], handler: Handler[Fields, Result]
    ) -> None:
        """Enter an op's handler. mypy checks that the two agree on the fields and on the reply."""
        self.by_name[op.name] = handler

    def find(self, name: str) -> Handler[Any, Any]:
        """Return an op's handler or, if there is none, one that answers `unsupported`."""
        return self.by_name.get(name, _refuse)

"""The daemon's end of a link. It never blocks, and packets leave in the order of the calls."""

import collections
import errno
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import structlog
import trio

from capsule_client.wire import errors

from ..base.concurrency import READABLE, WRITABLE, Pulse, Watcher
from ..link.packets import Json, receive_packet, send_packet
from ..linux.descriptors import close_all
from .events import AnyEvent, Problem, Reply, decode_event

log = structlog.get_logger()
_encode = msgspec.json.Encoder().encode
# The peer is behind, or too many descriptors are in flight.
_LATER = (errno.EAGAIN, errno.ETOOMANYREFS)


class LinkClosed(errors.RpcError):
    """The process at the other end is gone."""


class CapsuleGone(LinkClosed):
    code = errors.CapsuleEnded.code
    kind = errors.CapsuleEnded.kind


class Response(NamedTuple):
    value: msgspec.Raw
    data: bytes
    fds: list[int]

    def decode[T](self, kind: type[T]) -> T:
        return msgspec.json.decode(self.value, type=kind)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _to_error(problem: Problem) -> errors.RpcError:
    if problem.kind == "internal":
        log.error("request failed inside", error=problem.message)
        return errors.RpcError(f"the daemon failed: {problem.message}")
    if problem.kind == "invalid" or not (problem.kind or problem.errno):
        return errors.InvalidParams(problem.message)
    return errors.BY_KIND.get(problem.kind or "", errors.FileError)(problem.message, problem.errno)


class Pending:
    """A request that has been sent."""

    def __init__(self) -> None:
        self.outcome: Response | errors.RpcError | None = None
        self.arrived = trio.Event()
        self.abandoned = False

    def settle(self, outcome: Response | errors.RpcError) -> None:
        self.outcome = outcome
        self.arrived.set()
        self._drop_if_abandoned()

    def _drop_if_abandoned(self) -> None:
        if self.abandoned and isinstance(self.outcome, Response):
            close_all(self.outcome.fds)

    async def get(self) -> Response:
        try:
            await self.arrived.wait()
        except trio.Cancelled:
            self.abandoned = True
            self._drop_if_abandoned()
            raise
        if isinstance(self.outcome, Response):
            return self.outcome
        raise self.outcome or AssertionError()


class Channel:
    def __init__(self, watcher: Watcher, link: socket.socket, peer: str, gone: type[LinkClosed] = LinkClosed) -> None:
        link.setblocking(False)
        self._watcher = watcher
        self._socket = link
        self._peer = peer
        self._gone_error = gone
        self._numbers = itertools.count()
        self._pending: dict[int, Pending] = {}
        self._outbox: collections.deque[tuple[bytes, list[int]]] = collections.deque()
        self._flushed = Pulse()
        self.closed = False
        self.on_event: Callable[[AnyEvent, list[int]], None] = lambda event, fds: close_all(fds)
        self.on_close: Callable[[], None] = lambda: None
        watcher.watch(link.fileno(), READABLE, self._ready)

    def send(self, op: str, fields: Json, data: bytes = b"", fds: Sequence[int] = ()) -> None:
        """The caller keeps its descriptors."""
        if self.closed:
            return
        fields["op"] = op
        body = b"%b\n%b" % (_encode(fields), data)
        if self._outbox or not self._try_send(body, fds):
            self._outbox.append((body, [os.dup(fd) for fd in fds]))
            self._watcher.watch(self._socket.fileno(), READABLE | WRITABLE, self._ready)

    def request(self, op: str, /, data: bytes = b"", fds: Sequence[int] = (), **fields: Any) -> Pending:
        pending = Pending()
        if self.closed:
            pending.settle(self._gone())
            return pending
        fields["n"] = number = next(self._numbers)
        self.send(op, fields, data, fds)
        self._pending[number] = pending
        return pending

    async def call(self, op: str, /, data: bytes = b"", fds: Sequence[int] = (), **fields: Any) -> Response:
        return await self.request(op, data, fds, **fields).get()

    async def flushed(self) -> None:
        """Wait until all that was sent would reach the peer even if the daemon died."""
        await self._flushed.until(lambda: not self._outbox)

    def _try_send(self, body: bytes, fds: Sequence[int]) -> bool:
        try:
            send_packet(self._socket, body, fds)
        except ConnectionError:
            # Reading finds the end, after whatever the peer said last.
            pass
        except OSError as error:
            if error.errno in _LATER:
                return False
            raise
        return True

    def _ready(self, events: int) -> None:
        if events & WRITABLE:
            self._flush()
        if events & ~WRITABLE:
            self._receive()

    def _flush(self) -> None:
        while self._outbox and self._try_send(*self._outbox[0]):
            close_all(self._outbox.popleft()[1])
        if not self._outbox:
            self._watcher.watch(self._socket.fileno(), READABLE, self._ready)
            self._flushed.fire()

    def _receive(self) -> None:
        fds: list[int] = []
        try:
            header, data, fds = receive_packet(self._socket)
            event = decode_event(header) if header else None
        except BlockingIOError:
            return
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            log.error("bad packet", peer=self._peer, error=str(error))
            event = None
        if event is None:
            close_all(fds)
            self.close()
        elif not isinstance(event, Reply):
            self.on_event(event, fds)
        elif pending := self._pending.pop(event.n, None):
            pending.settle(_to_error(event.error) if event.error else Response(event.value, bytes(data), fds))
        else:
            close_all(fds)

    def _gone(self) -> LinkClosed:
        return self._gone_error(f"{self._peer} ended before it answered")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._watcher.forget(self._socket.fileno())
        self._socket.close()
        while self._outbox:
            close_all(self._outbox.pop()[1])
        self._flushed.fire()
        while self._pending:
            self._pending.popitem()[1].settle(self._gone())
        self.on_close()

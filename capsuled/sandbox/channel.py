"""The daemon's end of a link. It never blocks, and packets leave in the order of the calls."""

import collections
import errno
import functools
import itertools
import os
import socket
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import structlog
import trio

from capsule_client.wire import errors

from ..base.concurrency import READABLE, WRITABLE, Notifier, Watcher
from ..link.ops import Op
from ..link.packets import receive_packet, send_packet
from ..linux.descriptors import close_all
from .events import AnyEvent, Problem, Reply, decode_event

log = structlog.get_logger()
_encode = msgspec.json.Encoder().encode
# The peer is behind, or too many descriptors are in flight.
_LATER = (errno.EAGAIN, errno.ETOOMANYREFS)
TOO_OLD = "fork it, which gives a new capsule with the same files, or start another"


class LinkClosed(errors.RpcError):
    """The process at the other end is gone."""


class CapsuleGone(LinkClosed):
    """The capsule's init is gone."""

    code = errors.CapsuleEnded.code
    kind = errors.CapsuleEnded.kind


class Response[Result](NamedTuple):
    """A worker's reply. Whoever gets it owns its descriptors."""

    value: Result
    data: bytes
    fds: list[int]


@functools.cache
def _decoder(op: Op[Any, Any]) -> Callable[[msgspec.Raw], Any]:
    _, result = typing.get_args(op.__orig_class__)  # type: ignore[attr-defined]
    return msgspec.json.Decoder(result).decode


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _to_error(problem: Problem) -> errors.RpcError:
    if problem.kind == "internal":
        log.error("request failed inside", error=problem.message)
        return errors.RpcError(f"the daemon failed: {problem.message}")
    if problem.kind == "invalid" or not (problem.kind or problem.errno):
        return errors.InvalidParams(problem.message, field=problem.field)
    return errors.BY_KIND.get(problem.kind or "", errors.FileError)(problem.message, problem.errno, problem.field)


class Pending[Result]:
    """A request that has been sent, and its outcome once that has arrived."""

    def __init__(self, op: Op[Any, Result]) -> None:
        self._op = op
        self._abandoned = False
        self.outcome: Response[Result] | errors.RpcError | None = None
        self.arrived = trio.Event()

    def accept(self, reply: Reply, data: bytes, fds: list[int]) -> None:
        """Check a reply against the type that the request promises, and make it the outcome."""
        try:
            self.settle(_to_error(reply.error) if reply.error else Response(_decoder(self._op)(reply.value), data, fds))
        except (msgspec.MsgspecError, RecursionError) as error:
            self.settle(errors.RpcError(f"the reply to {self._op.name} is malformed: {error}"))
        if not isinstance(self.outcome, Response):
            close_all(fds)

    def settle(self, outcome: Response[Result] | errors.RpcError) -> None:
        self.outcome = outcome
        self.arrived.set()
        self._close_if_abandoned()

    def _close_if_abandoned(self) -> None:
        if self._abandoned and isinstance(self.outcome, Response):
            close_all(self.outcome.fds)

    async def get(self) -> Response[Result]:
        """Wait for the reply, or raise the error that came instead."""
        try:
            await self.arrived.wait()
        except trio.Cancelled:
            self._abandoned = True
            self._close_if_abandoned()
            raise
        if isinstance(self.outcome, Response):
            return self.outcome
        raise self.outcome or AssertionError()


class Channel:
    """Sends requests to one worker, and passes on its replies and events. The caller keeps the descriptors it sends."""

    def __init__(self, watcher: Watcher, link: socket.socket, peer: str, gone: type[LinkClosed] = LinkClosed) -> None:
        """`peer` names the worker in messages, and `gone` is raised for a request that it did not live to answer."""
        link.setblocking(False)
        self._watcher = watcher
        self._socket = link
        self._peer = peer
        self._gone_error = gone
        self._numbers = itertools.count()
        self._pending: dict[int, Pending[Any]] = {}
        self._outbox: collections.deque[tuple[bytes, list[int]]] = collections.deque()
        self._flushed = Notifier()
        self.closed = False
        # The requests that the worker knows, if it may be older than the daemon.
        self.known_ops: frozenset[str] | None = None
        self.on_event: Callable[[AnyEvent, list[int]], None] = lambda event, fds: close_all(fds)
        self.on_close: Callable[[], None] = lambda: None
        watcher.watch(link.fileno(), READABLE, self._ready)

    def _send(self, op: Op[Any, Any], header: dict[str, object], data: bytes, fds: Sequence[int]) -> None:
        if self.known_ops is not None and op.name not in self.known_ops:
            raise errors.Unsupported(
                f"an older capsuled started this capsule, and its init lacks `{op.name}`; {TOO_OLD}"
            )
        body = b"%b\n%b" % (_encode(header), data)
        if self._outbox or not self._try_send(body, fds):
            self._outbox.append((body, [os.dup(fd) for fd in fds]))
            self._watcher.watch(self._socket.fileno(), READABLE | WRITABLE, self._ready)

    def send[Fields: Mapping[str, object]](
        self, op: Op[Fields, None], fields: Fields, data: bytes = b"", fds: Sequence[int] = ()
    ) -> None:
        """Send a request that wants no reply. It is dropped if the worker is gone."""
        if not self.closed:
            self._send(op, {**fields, "op": op.name}, data, fds)

    def request[Fields: Mapping[str, object], Result](
        self, op: Op[Fields, Result], fields: Fields, data: bytes = b"", fds: Sequence[int] = ()
    ) -> Pending[Result]:
        """Send a request now, whose reply can be waited for later."""
        pending = Pending(op)
        if self.closed:
            pending.settle(self._gone())
            return pending
        number = next(self._numbers)
        self._send(op, {**fields, "op": op.name, "n": number}, data, fds)
        self._pending[number] = pending
        return pending

    async def call[Fields: Mapping[str, object], Result](
        self, op: Op[Fields, Result], fields: Fields, data: bytes = b"", fds: Sequence[int] = ()
    ) -> Response[Result]:
        """Send a request, and wait for its reply."""
        return await self.request(op, fields, data, fds).get()

    async def flushed(self) -> None:
        """Wait until all that was sent would reach the worker even if the daemon died."""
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
            self._flushed.notify()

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
            pending.accept(event, bytes(data), fds)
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
        self._flushed.notify()
        while self._pending:
            self._pending.popitem()[1].settle(self._gone())
        self.on_close()

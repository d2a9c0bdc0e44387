"""The bytes of one connection. Sending never blocks, so a slow client holds up nobody."""

import collections
import contextlib
import socket
from collections.abc import Iterator

import trio

from capsule_client.wire.errors import InvalidRequest

from ..base.concurrency import HANGUP, WRITABLE, Notifier, Watcher

# A helper that borrows the socket makes it blocking for us too.
DONT_WAIT = int(socket.MSG_DONTWAIT)
READ_BYTES = 1024 * 1024
SMALL_READ_BYTES = 32 * 1024
# Whoever has much to send waits while more than this is unsent.
COMFORTABLE_BYTES = 256 * 1024


class Stream:
    def __init__(self, watcher: Watcher, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._watcher = watcher
        self.socket = connection
        self._outbox: collections.deque[memoryview] = collections.deque()
        self._read_bytes = SMALL_READ_BYTES
        self._awaiting_hangup = False
        self.unsent = 0
        self.in_flight = 0
        self.gone = False
        self.on_loan = False
        self._spent = False
        self.changed = Notifier()

    @contextlib.contextmanager
    def lent(self) -> Iterator[int]:
        """Let another process use the socket. Nobody knows how far it has read, so no request can follow."""
        if self.in_flight > 1:
            raise InvalidRequest("an upload or a download needs a connection with no other request in flight")
        self.on_loan = True
        try:
            yield self.socket.fileno()
        finally:
            self.on_loan = False
            self._spent = True
            self.changed.notify()

    async def receive(self) -> bytes:
        while not self._spent:
            try:
                data = self.socket.recv(self._read_bytes, DONT_WAIT)
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self.socket)
            except ConnectionError:
                return b""
            else:
                # A large buffer is mapped afresh for each call, which small requests should not pay for.
                self._read_bytes = READ_BYTES if len(data) >= SMALL_READ_BYTES else SMALL_READ_BYTES
                return data
        return b""

    def send(self, data: bytes) -> None:
        if not self.gone:
            self._outbox.append(memoryview(data))
            self.unsent += len(data)
            if len(self._outbox) == 1:
                self._flush()

    async def drained(self, below: int = COMFORTABLE_BYTES) -> None:
        await self.changed.until(lambda: self.unsent <= below)

    async def hung_up(self) -> None:
        """Wait until the client has closed both ways, and so can get no answer."""
        self._awaiting_hangup = True
        self._rewatch()
        await self.changed.until(lambda: self.gone)

    def _ready(self, events: int) -> None:
        if events & HANGUP:
            self._lose()
        else:
            self._flush()

    def _flush(self) -> None:
        try:
            while self._outbox:
                sent = self.socket.send(self._outbox[0], DONT_WAIT)
                self.unsent -= sent
                if sent == len(self._outbox[0]):
                    self._outbox.popleft()
                else:
                    self._outbox[0] = self._outbox[0][sent:]
        except BlockingIOError:
            pass
        except OSError:
            self._lose()
        self._rewatch()
        self.changed.notify()

    def _lose(self) -> None:
        self.gone = True
        self.unsent = 0
        self._outbox.clear()
        self._rewatch()
        self.changed.notify()

    def _rewatch(self) -> None:
        if not self.gone and (self._outbox or self._awaiting_hangup):
            self._watcher.watch(self.socket.fileno(), WRITABLE if self._outbox else 0, self._ready)
        else:
            self._watcher.forget(self.socket.fileno())

    def close(self) -> None:
        self._watcher.forget(self.socket.fileno())
        self.socket.close()

"""Sends requests over a pool of connections, and sends them again when the daemon restarts.

A connection carries one request at a time, so threads and tasks need no lock.
"""

import collections
import contextlib
import copy
import math
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec

from ..exceptions import ConnectionFailed
from ..wire.base import Call
from ..wire.commands import Attach, Cancel, OutputChunk, Run
from ..wire.daemon import Info
from ..wire.errors import CapsuleError, NotFound, RpcError
from .codec import PING_ID, Message, MessageReader, decode_answer, decode_chunk, encode_call
from .dial import Dialer
from .io import BlockingIo, Io, drive

MOST_IDLE = 16
SMALL_READ = 32 * 1024
LARGE_READ = 1024 * 1024
RETRY_SECONDS = 0.02
REVIVE_AFTER_SECONDS = 1
# How long a cancelled task waits for a daemon that is away, or for slow work.
CLEAN_UP_SECONDS = 1
CleanUp = Callable[["Session"], Coroutine[Any, Any, object]]


class Session:
    """The pool of connections that a client and its handles share."""

    def __init__(self, dialer: Dialer, io: Io, reconnect_seconds: float) -> None:
        self.dialer = dialer
        self.io = io
        self.reconnect_seconds = reconnect_seconds
        self._idle: list[socket.socket] = []
        self._kept: list[socket.socket] = []
        self._pid = os.getpid()
        self._closed = False

    async def take(self, *, to_keep: bool) -> socket.socket:
        """Take an idle connection from the pool, or open a new one. One that is `to_keep` is always new."""
        if self._pid != os.getpid():
            # A fork must not read its parent's answers.
            self._pid = os.getpid()
            self.drop_idle()
        if not to_keep:
            with contextlib.suppress(IndexError):
                return self._idle.pop()
        connection = await self.dial(to_keep=to_keep)
        connection.setblocking(self.io.blocks)
        return connection

    async def dial(self, *, to_keep: bool = False) -> socket.socket:
        """Open a connection outside the pool. If that may be slow, an event loop is not held up."""
        if self.dialer.reached and not self.dialer.is_remote:
            return self.dialer.dial()
        return await self.io.offload(lambda: self.dialer.dial(to_keep=to_keep))

    def give_back(self, connection: socket.socket, *, keep: bool) -> None:
        """Return a connection to the pool or, with `keep`, hold it open and unused until `close`."""
        if keep and not self._closed:
            self._kept.append(connection)
        elif self._closed or len(self._idle) >= MOST_IDLE:
            connection.close()
        else:
            self._idle.append(connection)

    def drop_idle(self) -> None:
        """Close the connections in the pool."""
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        """Close the connections that are not in use. The others are closed as they come back."""
        self._closed = True
        self._idle += self._kept
        self.drop_idle()

    async def call[R](self, call: Call[R]) -> R:
        """Send a request, and return its result."""
        return await Exchange(self, call).complete()

    async def remove(self, call: Call[None]) -> None:
        """Send a request that removes something. If it had to be repeated, finding nothing counts as success."""
        exchange = Exchange(self, call)
        try:
            await exchange.complete()
        except RpcError as error:
            if not (exchange.repeated and (isinstance(error, NotFound) or error.errno == "ENOENT")):
                raise

    async def clean_up(self, work: CleanUp, *, may_be_slow: bool = False) -> None:
        """Run `work` to undo an interrupted call, even though the caller is cancelled.

        If that would keep a task waiting, or a second interruption comes, a thread does the work instead.
        """
        hurried = copy.copy(self)
        is_done = False
        if not self.io.blocks:
            hurried.reconnect_seconds = min(self.reconnect_seconds, CLEAN_UP_SECONDS)
        try:
            with self.io.shielded(CLEAN_UP_SECONDS if may_be_slow else math.inf), contextlib.suppress(ConnectionFailed):
                with contextlib.suppress(RpcError):
                    await work(hurried)
                is_done = True
        finally:
            if not is_done:
                threading.Thread(target=self._clean_up_patiently, args=[work], daemon=True).start()

    def _clean_up_patiently(self, work: CleanUp) -> None:
        session = Session(self.dialer, BlockingIo(), self.reconnect_seconds)
        with contextlib.closing(session), contextlib.suppress(CapsuleError):
            drive(work(session))

    async def queue[R](self, call: Call[R], id: str) -> R:
        """Send a request that adds the entry `id` to a queue. If the call is interrupted, cancel the entry."""
        exchange = Exchange(self, call)
        return await exchange.complete(lambda: exchange.withdraw(id))


class Exchange[R]:
    """One request, its notifications and its answer.

    When the daemon restarts the request is sent again, and its output goes on from where it was.
    """

    def __init__(self, session: Session, call: Call[R], *, keeps_connection: bool = False) -> None:
        self._keeps_connection = keeps_connection
        self._session = session
        self._io = session.io
        self._call = call
        self._connection: socket.socket | None = None
        self._reader = MessageReader()
        self._arrived: collections.deque[Message] = collections.deque()
        self._read_size = SMALL_READ
        self._offset: int | None = None
        self._lost_at: float | None = None
        self._awaits_ping = False
        self._interruption: BaseException | None = None
        self._final: Message | None = None
        self._gave_up = False
        self.repeated = False
        self.on_notification: Callable[[msgspec.Raw], object] | None = None

    @property
    def sent(self) -> bool:
        """Whether the daemon may have received the request."""
        return self._connection is not None or (self.repeated and not self._gave_up)

    @property
    def answer(self) -> R:
        """The result, once `next` has returned None. If the daemon answered with an error, that is raised."""
        assert self._final is not None
        return decode_answer(self._call, self._final)

    async def complete(self, undo: Callable[[], Awaitable[None]] | None = None) -> R:
        """Send the request, and return its result.

        `undo` runs if the call is interrupted, since nobody would learn of what the request made.
        """
        try:
            while await self.next():
                pass
            return self.answer
        except BaseException as error:
            if undo and self.sent and not isinstance(error, CapsuleError):
                await undo()
            raise
        finally:
            self.close()

    async def admitted(self) -> bool:
        """Send the request, and say whether the daemon accepted it, without waiting for its result.

        The daemon admits requests in order, so a refusal comes before the answer to a ping that is sent after it.
        """
        self._awaits_ping = True
        while self._awaits_ping:
            await self._advance(None)
        return not any(message.error for message in self._arrived)

    async def next(self, deadline: float | None = None) -> OutputChunk | None:
        """Return the next chunk of output, or None once the answer has come."""
        while self._final is None:
            if not self._arrived:
                await self._advance(deadline)
            elif (message := self._arrived.popleft()).method == "commands.output":
                chunk = decode_chunk(message.params)
                self._offset = chunk.offset + len(chunk.data)
                return chunk
            elif message.method is None:
                self._final = message
            elif self.on_notification:
                self.on_notification(message.params)
        return None

    def interrupt(self, reason: BaseException) -> None:
        """Make the wait for the answer raise `reason`. It can be called from any thread."""
        self._interruption = self._interruption or reason
        if connection := self._connection:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)

    async def _advance(self, deadline: float | None) -> None:
        """Send the request if need be, and receive once. If the connection is lost, prepare for another attempt."""
        sent = self._connection is not None
        try:
            connection = self._connection or await self._send()
            sent = True
            timeout = None if deadline is None else deadline - time.monotonic()
            data = b"" if self._interruption else await self._io.receive(connection, self._read_size, timeout)
            if not data:
                raise ConnectionResetError("it closed the connection")
        except TimeoutError:
            raise
        except OSError as error:
            if self._interruption:
                raise self._interruption from None
            await self._recover(error, sent)
            return
        self._lost_at = None
        self._read_size = LARGE_READ if len(data) >= SMALL_READ else SMALL_READ
        self._take_messages(data)

    def _take_messages(self, data: bytes) -> None:
        """Queue the messages that `data` completes, except for the answer to the ping."""
        for message in self._reader.feed(data):
            if message.id == PING_ID or (message.id is None and message.error):
                self._awaits_ping = False
            if message.id != PING_ID:
                self._arrived.append(message)

    async def _send(self) -> socket.socket:
        """Send the request on a connection from the pool. If output has already come, ask only for the rest."""
        call: Call[Any] = self._call
        if self._offset is not None and isinstance(call, Run | Attach):
            command_id = call.id if isinstance(call, Run) else call.command_id
            call = Attach(command_id or "", self._offset)
        data = encode_call(call)
        if self._awaits_ping:
            data += encode_call(Info(), PING_ID)
        self._connection = await self._session.take(to_keep=self._keeps_connection)
        try:
            await self._io.send(self._connection, data)
        except BrokenPipeError:
            # A daemon that turns a connection away says why before it closes.
            if not self._connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                raise
        return self._connection

    async def _recover(self, error: OSError, sent: bool) -> None:
        """Wait a moment before the next attempt, or raise if there should be none."""
        dialer = self._session.dialer
        self._drop_connection()
        if not dialer.reached:
            raise dialer.explain(error) from None
        if sent and not self._call.is_repeatable():
            raise ConnectionFailed(f"the daemon went away during {self._call.method}, which may have been carried out")
        self.repeated = self.repeated or sent
        self._lost_at = self._lost_at or time.monotonic()
        away = time.monotonic() - self._lost_at
        if away > self._session.reconnect_seconds:
            self._gave_up = True
            raise dialer.explain(error) from None
        if away > REVIVE_AFTER_SECONDS:
            await self._io.offload(dialer.revive)
        await self._io.sleep(min(away, RETRY_SECONDS))

    def _drop_connection(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            connection.close()
        self._reader = MessageReader()
        self._arrived.clear()

    async def withdraw(self, command_id: str) -> None:
        """Cancel the entry that this call asks for."""
        if self._connection and self._final is None:
            # A cancel on another connection could overtake the request, and find no such command.
            with contextlib.suppress(OSError):
                parting = b"\n" + encode_call(Cancel(command_id), None)
                self._connection.send(parting, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        if self.sent:
            await self._session.clean_up(lambda session: session.call(Cancel(command_id)))

    def close(self) -> None:
        """Give the connection back to the pool if the answer came, and otherwise close it."""
        if self._connection and self._final and self._final.id is not None and not self._interruption:
            self._session.give_back(self._connection, keep=self._keeps_connection)
            self._connection = None
        else:
            self._drop_connection()

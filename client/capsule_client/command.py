"""A handle on one command."""

import contextlib
import re
import time
from collections.abc import AsyncGenerator
from typing import Literal

from ._transport.foreground import write_all
from ._transport.requests import new_id
from ._transport.session import Exchange, Session
from ._transport.streams import Decoders
from .exceptions import OutputEnded, OutputOverdue, checked
from .wire import commands as wire
from .wire.base import LARGEST_READ
from .wire.results import AuditEntry, Description, RunResult

# `expect` finds a match that is at most this long.
WINDOW = 1024 * 1024


class AsyncCommand:
    """A handle on one command. Iterating over it gives its output as `(channel, text)`.

    Dropping the handle, or abandoning a wait on it, leaves the command running.
    """

    def __init__(self, session: Session, id: str) -> None:
        self._session = session
        self.id = id
        self._offset = 0
        self._unmatched = ""
        self._decoders = Decoders()

    def __repr__(self) -> str:
        return f"<command {self.id}>"

    async def wait(self, wait_ms: int | None = None, *, check: bool = False) -> RunResult:
        """Wait for the command to end, and return its result. After `wait_ms`, return its progress instead.

        A non-zero exit raises `CommandFailed` only if `check` is set. A deadline raises `DeadlineExceeded`.
        """
        return checked(await self._session.call(wire.Wait(self.id, wait_ms)), check)

    async def cancel(self) -> RunResult:
        """Stop the command and all of its descendants, and return its final result."""
        return await self._session.call(wire.Cancel(self.id))

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Write to the command's input, waiting until it has room for the bytes. `close` then ends the input."""
        await write_all(self._session, self.id, data)
        if close:
            await self._session.call(wire.Write(self.id, close=True, id=new_id()))

    async def resize(self, rows: int, columns: int) -> None:
        """Set the size of the command's terminal."""
        await self._session.call(wire.Resize(self.id, rows, columns))

    async def signal(self, name: str = "SIGINT") -> None:
        """Send a signal to the command's process group."""
        await self._session.call(wire.Signal(self.id, name))

    async def describe(self) -> Description:
        """Return the command's result and queue entry, with why it ended and what it used."""
        return await self._session.call(wire.Describe(self.id))

    async def audit(self) -> AuditEntry:
        """Return the record of who asked for the command."""
        return await self._session.call(wire.GetAudit((await self.describe()).result.audit_id))

    async def read(
        self, channel: Literal["combined", "stdout", "stderr"] = "combined", offset: int = 0, length: int | None = None
    ) -> bytes:
        """Return the exact bytes that the command has written so far. A negative offset counts from the end."""
        if offset < 0:
            offset = max(0, offset + (await self._session.call(wire.Read(self.id, channel, length=0))).total_bytes)
        pieces: list[bytes] = []
        end = None if length is None else offset + length
        while end is None or offset < end:
            wanted = LARGEST_READ if end is None else min(LARGEST_READ, end - offset)
            piece = await self._session.call(wire.Read(self.id, channel, offset, wanted))
            pieces.append(piece.data)
            offset += len(piece.data)
            end = piece.total_bytes if end is None else min(end, piece.total_bytes)
        return b"".join(pieces)

    async def chunks(self, offset: int = 0) -> AsyncGenerator[wire.OutputChunk]:
        """Yield the command's output in chunks of bytes as it comes, from `offset` until the command ends."""
        with contextlib.closing(Exchange(self._session, wire.Attach(self.id, offset))) as exchange:
            while chunk := await exchange.next():
                yield chunk
            exchange.answer  # noqa: B018 - raises if the call was refused

    async def __aiter__(self) -> AsyncGenerator[tuple[wire.Channel, str]]:
        """Yield the command's output as `(channel, text)`, from its start until the command ends."""
        decoders = Decoders()
        async with contextlib.aclosing(self.chunks()) as chunks:
            async for chunk in chunks:
                if text := decoders.decode(chunk.channel, chunk.data):
                    yield chunk.channel, text
        for channel in ("stdout", "stderr"):
            if text := decoders.decode(channel, b""):
                yield channel, text

    async def expect(self, wanted: str | re.Pattern[str], timeout: float | None = 30) -> re.Match[str]:
        """Wait for a text or pattern in the output after the previous match, and return the match.

        It raises `OutputOverdue` after `timeout` seconds, and `OutputEnded` if the command ends first. A timeout of 0
        searches only what has been written so far.
        """
        pattern = re.compile(re.escape(wanted)) if isinstance(wanted, str) else wanted
        # The deadline applies only past this offset, so that a timeout of 0 still sees all that is written.
        written = 0
        if timeout == 0:
            written = (await self._session.call(wire.Read(self.id, length=0))).total_bytes
        deadline = None if timeout is None else time.monotonic() + timeout
        with contextlib.closing(Exchange(self._session, wire.Attach(self.id, self._offset))) as exchange:
            while not (match := pattern.search(self._unmatched)):
                chunk = await self._next_before(exchange, deadline if self._offset >= written else None, wanted)
                # Another task's `expect` may have taken it already.
                if fresh := chunk.data[self._offset - chunk.offset :]:
                    self._offset += len(fresh)
                    self._unmatched = self._unmatched[-WINDOW:] + self._decoders.decode(chunk.channel, fresh)
        self._unmatched = self._unmatched[match.end() :]
        return match

    async def _next_before(
        self, exchange: Exchange[RunResult], deadline: float | None, wanted: object
    ) -> wire.OutputChunk:
        """Return the next chunk of output, or raise what `expect` does when none comes."""
        try:
            if deadline is not None and time.monotonic() > deadline and exchange.sent:
                raise TimeoutError
            chunk = await exchange.next(deadline)
        except TimeoutError:
            raise OutputOverdue(f"no {wanted!r} in time; the output ends with {self._unmatched[-200:]!r}") from None
        if chunk is None:
            ending = self._unmatched[-200:]
            raise OutputEnded(
                f"it ended as {exchange.answer.status} with no {wanted!r}; the output ends with {ending!r}"
            )
        return chunk

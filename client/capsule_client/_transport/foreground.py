"""Runs one command to its end, feeding its input and passing on its output."""

import contextlib
import functools
import os
import sys
from typing import Any

from ..exceptions import checked
from ..options import CommandLine, RunOptions, Source
from ..terminal import Terminal
from ..wire.commands import Resize, Write
from ..wire.errors import CapsuleError
from ..wire.results import RunResult
from .host_terminal import raw_mode, resize_events, terminal_fd, window_size
from .io import Io
from .requests import new_id, run_call
from .session import Exchange, Session
from .streams import CHUNK, OutputSink, read_source


async def write_all(session: Session, command_id: str, data: bytes | str) -> None:
    """Write data of any size to a command's input, one request for each chunk."""
    data = data.encode() if isinstance(data, str) else data
    for start in range(0, len(data), CHUNK):
        await session.call(Write(command_id, data[start : start + CHUNK], id=new_id()))


def _host_terminal(has_input: bool) -> Terminal:
    """Return this process's own streams, for an interactive command that was given none."""
    sys.stdout.flush()
    output, input = (getattr(stream, "buffer", stream) for stream in (sys.stdout, sys.stdin))
    return Terminal(None if has_input else input, output)


def _split_input(stdin: str | bytes | None, source: Source | None) -> tuple[str | None, list[Source]]:
    """Return the input that fits in the request, which holds only short text, and the sources to write after it."""
    sources: list[Source] = [] if source is None else [source]
    if stdin is None or (isinstance(stdin, str) and len(stdin) <= CHUNK):
        return stdin, sources
    return None, [stdin, *sources]


class ForegroundRun:
    """One call of `run`. It takes out the options that the client handles, and sends the rest to the daemon."""

    def __init__(self, session: Session, capsule_id: str, command: CommandLine, options: RunOptions) -> None:
        fields: dict[str, Any] = dict(options)
        self._session = session
        self._check = fields.pop("check", False)
        self._signal = fields.pop("signal", None)
        observe = fields.pop("observe", None)
        terminal = fields.pop("terminal", None)
        stdin = fields.pop("stdin", None)
        source = fields.pop("input", None)
        if fields.get("interactive") and terminal is None:
            terminal = _host_terminal(stdin is not None or source is not None)
        if terminal and terminal.input is not None:
            stdin = None
            source = terminal.input
        stdin, self._sources = _split_input(stdin, source)
        self._keyboard = self._screen = None
        if fields.get("interactive"):
            self._keyboard = terminal_fd(source)
            self._screen = terminal_fd(terminal.output) or terminal_fd(source)
        if self._screen is not None and "rows" not in fields:
            fields["rows"], fields["columns"] = window_size(self._screen)
        self._sink = OutputSink(observe, terminal) if observe or terminal else None
        fields.update(stdin=stdin, input=bool(self._sources), observe=self._sink is not None)
        call = run_call(capsule_id, command, fields)
        self._id = call.id or ""
        self._exchange = Exchange(session, call)

    async def run(self) -> RunResult:
        """Run the command and return its result. Any exception cancels the command."""
        exchange = self._exchange
        aborting = self._signal.listening(exchange.interrupt) if self._signal else contextlib.nullcontext()
        with contextlib.closing(exchange), aborting:
            try:
                if self._sources or self._screen is not None:
                    await self._converse()
                else:
                    await self._receive()
            except BaseException:
                await exchange.withdraw(self._id)
                raise
        return checked(exchange.answer, self._check)

    async def _receive(self) -> None:
        """Pass on the output until the result comes."""
        while chunk := await self._exchange.next():
            if self._sink:
                await self._sink.deliver(chunk.channel, chunk.data)
        if self._sink:
            await self._sink.finish()

    async def _converse(self) -> None:
        """Receive the output while feeding the input and following the window's size."""
        io = self._session.io
        async with contextlib.AsyncExitStack() as stack:
            if not await self._exchange.admitted():
                await self._receive()
                return
            if self._keyboard is not None:
                stack.enter_context(raw_mode(self._keyboard))
            if self._screen is not None:
                events = stack.enter_context(resize_events())
                await stack.enter_async_context(io.beside(functools.partial(self._resize, self._screen, events)))
            if self._sources:
                await stack.enter_async_context(io.beside(self._feed))
            await self._receive()

    async def _feed(self, io: Io) -> None:
        """Write every source to the command's input, then close it. A failure interrupts the run."""
        try:
            for source in self._sources:
                async with contextlib.aclosing(read_source(source, io)) as pieces:
                    async for piece in pieces:
                        await write_all(self._session, self._id, piece)
            await self._session.call(Write(self._id, close=True, id=new_id()))
        except Exception as error:
            self._exchange.interrupt(error)

    async def _resize(self, screen: int, events: int, io: Io) -> None:
        """Resize the command's terminal whenever ours is resized."""
        with contextlib.suppress(OSError, CapsuleError):
            while True:
                await io.readable(events)
                os.eventfd_read(events)
                await self._session.call(Resize(self._id, *window_size(screen)))

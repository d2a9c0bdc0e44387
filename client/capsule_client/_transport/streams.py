"""Moves a command's input and output to and from the caller's files, iterators and callbacks."""

import codecs
import contextlib
import fcntl
import functools
import io
import os
import select
import stat
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator
from typing import IO, Any

from ..options import Source
from ..terminal import Terminal
from ..wire.commands import Channel
from .codec import BYTES
from .io import Io

CHUNK = 1024 * 1024
SMALL_PIPE = 64 * 1024


def _has_read_ahead(text: io.TextIOWrapper) -> bool:
    """Say whether a text stream holds decoded text that was not yet read. If so, it refuses new settings."""
    try:
        text.reconfigure(errors=text.errors)
    except io.UnsupportedOperation:
        return True
    return False


def _waitable(source: object) -> io.FileIO | io.BufferedReader | None:
    """Return the binary file beneath a source if it is a pipe, socket or terminal, and otherwise None.

    Waiting on it before each read lets us stop without swallowing what comes after the command's end.
    """
    binary = source.buffer if isinstance(source, io.TextIOWrapper) and not _has_read_ahead(source) else source
    if isinstance(binary, io.FileIO | io.BufferedReader) and isinstance(getattr(binary, "raw", binary), io.FileIO):
        is_stream = stat.S_IFMT(os.fstat(binary.fileno()).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
        return binary if is_stream or binary.isatty() else None
    return None


def _already_read(source: io.FileIO | io.BufferedReader) -> bytes:
    """Return what a file has in its buffer, without blocking."""
    if isinstance(source, io.FileIO):
        return b""
    blocking = os.get_blocking(source.fileno())
    os.set_blocking(source.fileno(), False)
    try:
        return source.read1(CHUNK)
    finally:
        os.set_blocking(source.fileno(), blocking)


def _reader(source: Any) -> Callable[[], bytes | str | None]:
    """Return a function that gives a source's next piece without waiting for a full chunk, and None at the end."""
    # On a stream of text, `read` would wait until it had a whole chunk.
    is_text_stream = isinstance(source, io.TextIOBase) and not source.seekable()
    for name in ("read1", "readline" if is_text_stream else "read"):
        if read := getattr(source, name, None):
            return lambda: read(CHUNK) or None
    items: Iterator[bytes | str] = iter(source)
    return functools.partial(next, items, None)


async def read_source(source: Source, waiting: Io) -> AsyncGenerator[bytes | str]:
    """Yield the pieces of anything that `run` takes as input."""
    if isinstance(source, (str, *BYTES)):
        yield source if isinstance(source, str) else bytes(source)
    elif isinstance(source, AsyncIterable):
        async for item in source:
            yield item
    elif (binary := _waitable(source)) is not None:
        fd = binary.fileno()
        yield _already_read(binary)
        while True:
            await waiting.readable(fd)
            if not (data := os.read(fd, CHUNK)):
                return
            if len(data) == SMALL_PIPE:
                # Each piece costs a round trip, so a producer that fills its pipe gets a larger one.
                with contextlib.suppress(OSError):
                    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, CHUNK)
            yield data
    else:
        read = _reader(source)
        while (piece := await waiting.offload(read)) is not None:
            yield piece


class Decoders:
    """Decodes each channel as UTF-8, keeping characters whole across chunks."""

    def __init__(self) -> None:
        new = codecs.getincrementaldecoder("utf-8")
        self._decoders: dict[Channel, codecs.IncrementalDecoder] = {"stdout": new("replace"), "stderr": new("replace")}

    def decode(self, channel: Channel, data: bytes) -> str:
        """Return the text that `data` completes. Empty data ends the channel."""
        return self._decoders[channel].decode(data, final=not data)


def _write_all(stream: IO[bytes], data: bytes) -> None:
    """Write all of the data, even to a raw stream that takes only a part at a time."""
    if not isinstance(stream, io.RawIOBase):
        stream.write(data)
        return
    view = memoryview(data)
    while view:
        written = stream.write(view)
        if written is None:
            select.select([], [stream], [])
        else:
            view = view[written:]


class OutputSink:
    """Passes a command's output on to `observe` and to the terminal's streams."""

    def __init__(self, observe: Callable[[Channel, str], object] | None, terminal: Terminal | None) -> None:
        self._observe = observe
        self._streams = {"stdout": terminal.output, "stderr": terminal.error} if terminal else {}
        self._decoders = Decoders()

    async def deliver(self, channel: Channel, data: bytes) -> None:
        """Pass on one chunk of output."""
        stream = self._streams.get(channel)
        as_text = isinstance(stream, io.TextIOBase)
        text = self._decoders.decode(channel, data) if as_text or self._observe else ""
        if stream is not None and (text if as_text else data):
            if as_text:
                stream.write(text)
            else:
                _write_all(stream, data)
            stream.flush()
        if self._observe and text and isinstance(pending := self._observe(channel, text), Awaitable):
            await pending

    async def finish(self) -> None:
        """Pass on what is left of a character that was cut short."""
        await self.deliver("stdout", b"")
        await self.deliver("stderr", b"")

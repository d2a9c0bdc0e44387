"""Moving a command's bytes without ever blocking the init."""

import collections
import os
from collections.abc import Callable

from ...link.failures import Failure
from ...link.packets import Spill
from ...linux.pipes import enlarge
from .loop import Callback, Loop
from .masking import Masker, Masks

CHUNK = 64 * 1024
# More than a pipe or a terminal holds, in chunks.
BACKLOG_CHUNKS = 32
REMEMBERED_WRITES = 256


def _read(fd: int) -> bytes | None:
    """Read a chunk. Returns None if there is nothing yet, and no bytes at the end, which a terminal shows by EIO."""
    try:
        return os.read(fd, CHUNK)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def drain(loop: Loop, fd: int) -> None:
    """Read and discard a pipe until it ends, so that processes left behind neither block nor get SIGPIPE."""

    def read() -> None:
        if _read(fd) == b"":
            loop.close(fd)

    os.set_blocking(fd, False)
    if _read(fd) == b"":
        os.close(fd)
    else:
        loop.watch(fd, read)


class Writer:
    """Writes pieces to a descriptor in order, without blocking. Once the reader is gone, they are dropped."""

    def __init__(self, loop: Loop, fd: int) -> None:
        os.set_blocking(fd, False)
        self._loop = loop
        self._fd = fd
        self._pieces: collections.deque[tuple[bytes | Spill, Callback]] = collections.deque()
        # How much of the first piece has been written.
        self._offset = 0
        self._open = True
        self._enlarged = False

    def write(self, data: bytes | Spill, taken: Callback = lambda: None) -> None:
        """Queue a piece, and call `taken` once all of it has been written or dropped."""
        if len(data) >= CHUNK and self._open and not self._enlarged:
            self._enlarged = True
            enlarge(self._fd)
        self._pieces.append((data, taken))
        if len(self._pieces) == 1:
            self._flush()

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.close(self._fd)
            self._flush()

    def _write_some(self, data: bytes | Spill) -> int:
        """Write from the offset on, and return how many bytes are done with."""
        remaining = len(data) - self._offset
        if not (remaining and self._open):
            return remaining
        try:
            if isinstance(data, Spill):
                return data.send(self._fd, self._offset)
            return os.write(self._fd, memoryview(data)[self._offset :])
        except BlockingIOError:
            return 0
        except OSError:
            return remaining

    def _flush(self) -> None:
        """Write queued pieces until none is left or the descriptor is full."""
        while self._pieces:
            data, taken = self._pieces[0]
            self._offset += self._write_some(data)
            if self._offset < len(data):
                self._loop.watch(self._fd, self._flush, writable=True)
                return
            self._pieces.popleft()
            self._offset = 0
            taken()
        if self._open:
            self._loop.forget(self._fd)


def _part(data: bytes | Spill, start: int, length: int) -> bytes:
    """Return a range of a packet's bytes, without reading the rest into memory."""
    return data.read(start, length) if isinstance(data, Spill) else data[start : start + length]


class Input:
    """A command's standard input."""

    def __init__(self, writer: Writer, end_of_file: Callable[[bytes], bytes] | None = None) -> None:
        """For a terminal, which cannot be closed, `end_of_file` gives the bytes that end the input instead."""
        self._writer = writer
        self._end_of_file = end_of_file
        self._last = b"\n"
        self._closed = False
        self._recent: dict[str, int] = {}

    def is_repeat(self, id: str | None, data: bytes | Spill, close: bool) -> bool:
        """Record a write, and say whether it was seen before.

        A client sends a write again when the daemon died before answering it.
        """
        if id is None:
            return False
        content = close, *(hash(_part(data, start, CHUNK)) for start in range(0, len(data), CHUNK))
        if id in self._recent:
            if self._recent[id] != hash(content):
                raise Failure(f"id {id} was used for another write; use a new id", "conflict")
            return True
        self._recent[id] = hash(content)
        if len(self._recent) > REMEMBERED_WRITES:
            del self._recent[next(iter(self._recent))]
        return False

    def write(self, data: bytes | Spill, close: bool, taken: Callback = lambda: None) -> None:
        """Queue bytes and, with `close`, end the input after them. Calls `taken` once they are written."""
        if self._closed:
            taken()
            return
        if data:
            self._last = _part(data, len(data) - 1, 1)
        if close and self._end_of_file:
            self._writer.write(data)
            data = self._end_of_file(self._last)
            self._last = b"\n"
        self._writer.write(data, taken)
        if close and not self._end_of_file:
            self._closed = True
            self._writer.write(b"", self._writer.close)

    def discard(self) -> None:
        """Close the input, and drop what the command has not read."""
        self._writer.close()


class Relay:
    """Copies output into the daemon's pipe, masking secrets. It reads no faster than that pipe empties."""

    def __init__(self, loop: Loop, source: int, sink: int, masks: Masks) -> None:
        os.set_blocking(source, False)
        self._loop = loop
        self._source = source
        self._writer = Writer(loop, sink)
        self._masker = Masker(masks)
        self._open = True
        self._unwritten = 0
        loop.watch(source, self._copy)

    def catch_up(self) -> None:
        """Pass on all that was written so far, an unfinished match included."""
        for _ in range(BACKLOG_CHUNKS):
            if not (self._open and self._copy_chunk()):
                break
        self._write(self._masker.flush())

    def _copy(self) -> None:
        self._copy_chunk()

    def _copy_chunk(self) -> bool:
        """Copy one chunk, and say whether there was one."""
        data = _read(self._source)
        if data:
            self._write(self._masker.feed(data))
        elif data is not None:
            self._open = False
            self._loop.close(self._source)
            self._writer.write(self._masker.flush(), self._writer.close)
        return bool(data)

    def _write(self, data: bytes) -> None:
        """Queue bytes for the daemon, and stop reading until they are written."""
        self._unwritten += 1
        self._writer.write(data, self._written)
        if self._unwritten and self._open:
            self._loop.forget(self._source)

    def _written(self) -> None:
        self._unwritten -= 1
        if self._open and not self._unwritten:
            self._loop.watch(self._source, self._copy)

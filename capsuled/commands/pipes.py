"""The pipes that a command writes to, read as fast as they fill."""

import fcntl
import functools
import os
import sys
import termios
from collections.abc import Callable, Sequence

from ..concurrency import HANGUP, READABLE, Watcher
from ..inside.init.streams import LARGE_PIPE, enlarge, open_pipe
from ..inside.link import close_all
from .output import Output

SMALL_PIPE = 64 * 1024
# Storing more than this at once would keep other commands waiting.
MOST_AT_ONCE = 256 * 1024


def open_pipes() -> list[int]:
    """Reading and writing ends for stdout, then for stderr."""
    first = open_pipe()
    try:
        return [*first, *open_pipe()]
    except OSError:
        close_all(first)
        raise


def _available(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


class Pipes:
    def __init__(self, watcher: Watcher, output: Output, limit: int, changed: Callable[[], None]) -> None:
        self._watcher, self._output, self._limit, self._changed = watcher, output, limit, changed
        self.open: dict[int, int] = {}
        self._enlarged: set[int] = set()
        # Why output is being dropped, if it is.
        self.overflow: str | None = None

    def read_from(self, pipes: Sequence[int]) -> None:
        """Takes over the descriptors."""
        for stream, pipe in enumerate(pipes):
            self.open[stream] = pipe
            self._watcher.watch(pipe, READABLE, functools.partial(self._ready, stream))

    def _ready(self, stream: int, events: int) -> None:
        if (not events & READABLE or self._take(stream)) and events & HANGUP:
            self._close(stream)
            if not self.open:
                self._changed()

    def _take(self, stream: int) -> bool:
        """Says whether the pipe was emptied."""
        pipe = self.open[stream]
        count = _available(pipe)
        if count == 0:
            return True
        if self.overflow:
            return os.splice(pipe, _null(), count, flags=os.SPLICE_F_NONBLOCK) == count
        if count >= SMALL_PIPE and stream not in self._enlarged:
            self._enlarged.add(stream)
            enlarge(pipe)
        before = self._output.size
        self._store(stream, pipe, count)
        return self._output.size - before == count

    def _store(self, stream: int, pipe: int, count: int) -> None:
        room = self._limit - self._output.size
        try:
            if room > 0:
                self._output.take(stream, pipe, min(count, room, MOST_AT_ONCE))
                return
            self.overflow = f"its output passed the limit of {self._limit} bytes (outputLimitBytes)"
        except BlockingIOError:
            return
        except OSError as error:
            self.overflow = f"its output could not be stored: {error.strerror}"
        self._changed()

    def _close(self, stream: int) -> None:
        pipe = self.open.pop(stream)
        self._watcher.forget(pipe)
        os.close(pipe)

    def close(self) -> None:
        """Take what the pipes hold now, and leave the rest to the init."""
        for stream in list(self.open):
            for _ in range(LARGE_PIPE // MOST_AT_ONCE + 1):
                if self._take(stream):
                    break
            self._close(stream)


@functools.cache
def _null() -> int:
    return os.open(os.devnull, os.O_WRONLY)

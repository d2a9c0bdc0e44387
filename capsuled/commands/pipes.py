"""The pipes that a command writes to, read as fast as they fill."""

import contextlib
import fcntl
import functools
import os
import select
import sys
import termios
import time
from collections.abc import Callable, Sequence

import trio

from ..concurrency import HANGUP, READABLE, Pulse, Tasks
from ..inside.init.streams import LARGE_PIPE, enlarge, open_pipe
from .output import Output

SMALL_PIPE = 64 * 1024
# A stream that has this much waiting is a flood, which a thread takes, for a spell at a time.
FLOOD_BYTES = 128 * 1024
SPELL_SECONDS, LULL_MS = 0.02, 2
GIVE_WAY_SECONDS = 0.0002
_THREADS = trio.CapacityLimiter(16)


class Stock:
    """The next command's pipes are made while this one runs."""

    def __init__(self) -> None:
        self._fds: list[int] = []

    def take(self) -> list[int]:
        """Reading and writing ends for stdout, then for stderr."""
        self._fill()
        fds, self._fds = self._fds, []
        return fds

    def refill(self) -> None:
        with contextlib.suppress(OSError):
            self._fill()

    def _fill(self) -> None:
        while len(self._fds) < 4:
            self._fds += open_pipe()


STOCK = Stock()


def _available(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def _splice(pipe: int, file: int, offset: int, count: int) -> int:
    """This leaves each byte either in the pipe or in the file, whenever we are killed."""
    return os.splice(pipe, file, count, offset_dst=offset, flags=os.SPLICE_F_NONBLOCK)


def _take_flood(pipe: int, pipes: list[int], file: int, start: int, limit: int, give_way: bool) -> int:
    """Runs in a thread, until anything but more of the same happens. The event loop then meets that itself."""
    poll, end, until = select.poll(), start, time.monotonic() + SPELL_SECONDS
    for each in pipes:
        poll.register(each, select.POLLIN)
    with contextlib.suppress(OSError):
        while end < limit:
            end += _splice(pipe, file, end, min(FLOOD_BYTES if give_way else LARGE_PIPE, limit - end))
            if give_way:
                # This also holds the writer back, which would otherwise take the other core.
                time.sleep(GIVE_WAY_SECONDS)
            if time.monotonic() > until or poll.poll(LULL_MS) != [(pipe, select.POLLIN)]:
                break
    return end - start


class Pipes:
    def __init__(self, tasks: Tasks, output: Output, limit: int, changed: Callable[[], None]) -> None:
        self._tasks, self._output, self._limit, self._changed = tasks, output, limit, changed
        self.open: dict[int, int] = {}
        self._enlarged: set[int] = set()
        # While a thread has the pipes, what it fires when it is done.
        self._lent: Pulse | None = None
        self._may_lend = True
        # Why output is being dropped, if it is.
        self.overflow: str | None = None

    def read_from(self, pipes: Sequence[int]) -> None:
        """Takes over the descriptors."""
        self.open, self._enlarged, self._may_lend = dict(enumerate(pipes)), set(), True
        self._watch(list(self.open))

    def _watch(self, streams: list[int]) -> None:
        for stream in streams:
            self._tasks.watcher.watch(self.open[stream], READABLE, functools.partial(self._ready, stream))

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
        output = self._output
        try:
            if output.size < self._limit:
                file = output.switch_to(stream)
                if count >= FLOOD_BYTES and self._may_lend:
                    self._lend(stream, file)
                else:
                    output.grew(_splice(pipe, file, output.size, min(count, self._limit - output.size)))
                return
            self.overflow = f"its output passed the limit of {self._limit} bytes (outputLimitBytes)"
        except BlockingIOError:
            return
        except OSError as error:
            self.overflow = f"its output could not be stored: {error.strerror}"
        self._changed()

    def _lend(self, stream: int, file: int) -> None:
        for pipe in self.open.values():
            self._tasks.watcher.forget(pipe)
        self._lent = Pulse()
        self._tasks.start(self._take_in_thread, stream, file, self._lent)

    async def _take_in_thread(self, stream: int, file: int, returned: Pulse) -> None:
        moved = 0
        try:
            arguments = self.open[stream], list(self.open.values()), file, self._output.size, self._limit
            async with self._tasks.bulk.turn() as give_way:
                moved = await trio.to_thread.run_sync(_take_flood, *arguments, give_way, limiter=_THREADS)
            self._output.grew(moved)
        finally:
            self._lent, self._may_lend = None, self._may_lend and moved > 0
            # The other stream has been waiting, so it goes first.
            self._watch(sorted(self.open, key=lambda each: each == stream))
            returned.fire()

    def _close(self, stream: int) -> None:
        pipe = self.open.pop(stream)
        self._tasks.watcher.forget(pipe)
        os.close(pipe)

    async def recall(self) -> None:
        """Call before `close`."""
        self._may_lend = False
        if self._lent:
            await self._lent.wait()

    def close(self) -> None:
        """Take what the pipes hold now, and leave the rest to the init."""
        for stream in list(self.open):
            # The second time finds out whether the limit cut the first short.
            if not self._take(stream):
                self._take(stream)
            self._close(stream)


@functools.cache
def _null() -> int:
    return os.open(os.devnull, os.O_WRONLY)

"""The pipes that a command writes to, read as fast as they fill."""

import fcntl
import functools
import os
import sys
import termios
from collections.abc import Awaitable, Callable, Sequence

import trio

from ...base.concurrency import HANGUP, READABLE, Notifier
from ...linux.descriptors import close_all
from ...linux.pipes import enlarge, open_pipe
from .flood import FLOOD_BYTES, BufferPipe, Stretch, splice
from .output import Output, explain_unstored

SMALL_PIPE = 64 * 1024
_THREADS = trio.CapacityLimiter(16)


def open_pipes() -> list[int]:
    """Open a command's pipes: the reading and the writing end for stdout, and then for stderr."""
    stdout = open_pipe()
    try:
        return [*stdout, *open_pipe()]
    except OSError:
        close_all(stdout)
        raise


def _available(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


class Pipes:
    """Stores what a command writes, up to a limit."""

    def __init__(
        self,
        output: Output,
        limit: int,
        changed: Callable[[], None],
        hold: Callable[[int], Awaitable[None]],
    ) -> None:
        """Prepare to store at most `limit` bytes in `output`.

        `changed` is called when the output ends or overflows. `hold` has the init keep a descriptor.
        """
        self._tasks = output.tasks
        self._output = output
        self._limit = limit
        self._changed = changed
        self._hold = hold
        self._buffer: BufferPipe | None = None
        self.open: dict[int, int] = {}
        self._enlarged: set[int] = set()
        # While a thread has the pipes, what it notifies when it is done.
        self._lent: Notifier | None = None
        self._may_lend = True
        # Why output is being dropped, if it is.
        self.overflow: str | None = None

    def read_from(self, pipes: Sequence[int]) -> None:
        """Start reading the pipes of stdout and stderr, whose descriptors are now ours."""
        self.open = dict(enumerate(pipes))
        self._enlarged = set()
        self._may_lend = True
        self._watch(list(self.open))

    def recover(self, outlet: int) -> None:
        """Store what an earlier daemon left in its buffer pipe. It belongs to the stream that was stored last."""
        try:
            while (count := _available(outlet)) and not self.overflow:
                file = self._output.switch_to(len(self._output.switches) % 2)
                self._output.grew(splice(outlet, file, self._output.size, count))
        except OSError as error:
            self.overflow = explain_unstored(error)

    def _watch(self, streams: list[int]) -> None:
        for stream in streams:
            self._tasks.watcher.watch(self.open[stream], READABLE, functools.partial(self._ready, stream))

    def _ready(self, stream: int, events: int) -> None:
        if (not events & READABLE or self._take(stream)) and events & HANGUP:
            self._close(stream)
            if not self.open:
                self._changed()

    def _take(self, stream: int) -> bool:
        """Store what is in one pipe, and say whether that emptied it."""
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
                    output.grew(splice(pipe, file, output.size, min(count, self._limit - output.size)))
                return
            self.overflow = f"its output passed the limit of {self._limit} bytes (outputLimitBytes)"
        except BlockingIOError:
            return
        except OSError as error:
            self.overflow = explain_unstored(error)
        self._changed()

    def _lend(self, stream: int, file: int) -> None:
        """Hand the pipes to a thread, which stores a flood faster than the event loop could."""
        for pipe in self.open.values():
            self._tasks.watcher.forget(pipe)
        self._lent = Notifier()
        self._tasks.start(self._take_in_thread, stream, file, self._lent)

    async def _take_in_thread(self, stream: int, file: int, returned: Notifier) -> None:
        stretch = Stretch(0, yielded=False)
        try:
            if self._buffer is None:
                self._buffer = BufferPipe()
                await self._hold(self._buffer.outlet)
            arguments = self.open[stream], list(self.open.values()), file, self._output.size, self._limit
            async with self._tasks.bulk.turn() as give_way:
                stretch = await trio.to_thread.run_sync(self._buffer.pass_flood, *arguments, give_way, limiter=_THREADS)
            self._output.grew(stretch.moved)
        finally:
            self._lent = None
            self._may_lend = self._may_lend and stretch.moved > 0
            self._watch(sorted(self.open, key=lambda each: (each == stream) == stretch.yielded))
            returned.notify()
        if stretch.failure:
            self.overflow = explain_unstored(stretch.failure)
            self._changed()

    def _close(self, stream: int) -> None:
        pipe = self.open.pop(stream)
        self._tasks.watcher.forget(pipe)
        os.close(pipe)
        if self._buffer and not self.open:
            self._buffer.close()
            self._buffer = None

    async def recall(self) -> None:
        """Wait until no thread is using the pipes, and lend them to none again. Call it before `close`."""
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

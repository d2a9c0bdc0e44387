"""The pipes that a command writes to, read as fast as they fill."""

import contextlib
import fcntl
import functools
import os
import sys
import termios
from collections.abc import Awaitable, Callable, Sequence

import trio

from ...base.concurrency import HANGUP, READABLE, Pulse, Tasks
from ...linux.pipes import enlarge, open_pipe
from .flood import FLOOD_BYTES, Sluice, Spell, splice
from .output import Output, unstored

SMALL_PIPE = 64 * 1024
_THREADS = trio.CapacityLimiter(16)


class Stock:
    """The next command's pipes are made while this one runs."""

    def __init__(self) -> None:
        self._fds: list[int] = []

    def take(self) -> list[int]:
        """Reading and writing ends for stdout, then for stderr."""
        self._fill()
        fds = self._fds
        self._fds = []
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


class Pipes:
    """`hold` must see to it that a descriptor outlasts the daemon."""

    def __init__(
        self,
        tasks: Tasks,
        output: Output,
        limit: int,
        changed: Callable[[], None],
        hold: Callable[[int], Awaitable[None]],
    ) -> None:
        self._tasks = tasks
        self._output = output
        self._limit = limit
        self._changed = changed
        self._hold = hold
        self._sluice: Sluice | None = None
        self.open: dict[int, int] = {}
        self._enlarged: set[int] = set()
        # While a thread has the pipes, what it fires when it is done.
        self._lent: Pulse | None = None
        self._may_lend = True
        # Why output is being dropped, if it is.
        self.overflow: str | None = None

    def read_from(self, pipes: Sequence[int]) -> None:
        """Takes over the descriptors."""
        self.open = dict(enumerate(pipes))
        self._enlarged = set()
        self._may_lend = True
        self._watch(list(self.open))

    def recover(self, outlet: int) -> None:
        """Store what an earlier daemon left in its sluice. It belongs to the stream that was stored last."""
        try:
            while (count := _available(outlet)) and not self.overflow:
                file = self._output.switch_to(len(self._output.switches) % 2)
                self._output.grew(splice(outlet, file, self._output.size, count))
        except OSError as error:
            self.overflow = unstored(error)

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
                    output.grew(splice(pipe, file, output.size, min(count, self._limit - output.size)))
                return
            self.overflow = f"its output passed the limit of {self._limit} bytes (outputLimitBytes)"
        except BlockingIOError:
            return
        except OSError as error:
            self.overflow = unstored(error)
        self._changed()

    def _lend(self, stream: int, file: int) -> None:
        for pipe in self.open.values():
            self._tasks.watcher.forget(pipe)
        self._lent = Pulse()
        self._tasks.start(self._take_in_thread, stream, file, self._lent)

    async def _take_in_thread(self, stream: int, file: int, returned: Pulse) -> None:
        spell = Spell(0, yielded=False)
        try:
            if self._sluice is None:
                self._sluice = Sluice()
                await self._hold(self._sluice.outlet)
            arguments = self.open[stream], list(self.open.values()), file, self._output.size, self._limit
            async with self._tasks.bulk.turn() as give_way:
                spell = await trio.to_thread.run_sync(self._sluice.pass_flood, *arguments, give_way, limiter=_THREADS)
            self._output.grew(spell.moved)
        finally:
            self._lent = None
            self._may_lend = self._may_lend and spell.moved > 0
            self._watch(sorted(self.open, key=lambda each: (each == stream) == spell.yielded))
            returned.fire()
        if spell.failure:
            self.overflow = unstored(spell.failure)
            self._changed()

    def _close(self, stream: int) -> None:
        pipe = self.open.pop(stream)
        self._tasks.watcher.forget(pipe)
        os.close(pipe)
        if self._sluice and not self.open:
            self._sluice.close()
            self._sluice = None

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

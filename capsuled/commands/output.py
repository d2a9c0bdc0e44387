"""One command's output as it arrives."""

import array
import os
from collections.abc import Iterator

from ..concurrency import Pulse, Tasks
from ..inside.digest import segments
from ..sandbox.launcher import Launcher
from .files import STDOUT, OutputFiles, read_range
from .follower import Follower
from .record import Summary

NOTHING = Summary()


class Output:
    def __init__(self, tasks: Tasks, launcher: Launcher, files: OutputFiles, final: Summary | None = None) -> None:
        self._tasks, self._launcher, self.files = tasks, launcher, files
        self._final = final
        self.size = final.size if final else 0
        self.changed = Pulse()
        self.failure: OSError | None = None
        self._switches = None if final else array.array("Q")
        self._fd: int | None = None
        self._follower: Follower | None = None
        self._split = False

    @property
    def closed(self) -> bool:
        return self._final is not None

    @property
    def summary(self) -> Summary:
        """It trails `size` while a helper is at work."""
        return self._final or (self._follower.summary if self._follower else NOTHING)

    @property
    def switches(self) -> "array.array[int]":
        if self._switches is None:
            self._switches = self.files.load_switches()
        return self._switches

    def recover(self) -> None:
        """Take up what an earlier daemon stored."""
        if os.path.exists(self.files.combined):
            self._switches = self.files.load_switches()
            self.size = os.stat(self.files.combined).st_size
            self._split = os.path.exists(self.files.stream(STDOUT)) or any(self._switches)
            self._follow()

    def _open(self) -> int:
        if self._fd is None:
            self._fd = self.files.open_for_writing(self.files.combined)
        return self._fd

    def _switch_to(self, stream: int) -> int:
        """The change is stored before the bytes are, so a crash between them leaves only an empty run."""
        fd, switches = self._open(), self.switches
        if len(switches) % 2 != stream:
            self.files.add_switch(len(switches), self.size)
            switches.append(self.size)
            self._split = self._split or self.size > 0
        return fd

    def take(self, stream: int, pipe: int, count: int) -> None:
        """`splice` leaves each byte either in the pipe or in the file, whenever we are killed."""
        self.size += os.splice(pipe, self._switch_to(stream), count, offset_dst=self.size, flags=os.SPLICE_F_NONBLOCK)
        self._follow()

    def write(self, stream: int, data: bytes) -> None:
        try:
            self.size += os.pwrite(self._switch_to(stream), data, self.size)
            self._follow()
        except OSError as error:
            self.failure = error

    def expose(self) -> None:
        """Give each stream its own file now: a path that is handed out must stay right."""
        if not (self._split or self.closed):
            self._open()
            self._split = True
            self._follow()
            if not self.size:
                # A long queue of silent commands must not use up our descriptors.
                self._release()

    def _follow(self) -> None:
        if self._follower is None:
            self._follower = Follower(self._tasks, self._launcher, self.files, self.switches, self.changed)
        self._follower.follow(self._open(), self.size, self._split)
        self.changed.fire()

    async def settle(self) -> None:
        """Wait until the summary covers all that has arrived by now."""
        if follower := self._follower:
            size, split = self.size, self._split
            await self.changed.until(lambda: follower.covers(size, split))

    async def close(self) -> Summary:
        if follower := self._follower:
            follower.closing = True
            self.changed.fire()
            await self.changed.until(lambda: not follower.delegated)
            self.failure = self.failure or follower.failure
        self._release()
        self._final, self._follower = self.summary, None
        self.changed.fire()
        return self._final

    def _release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def chunks(self, offset: int, length: int) -> Iterator[tuple[int, int, bytes]]:
        """The (stream, offset, bytes) runs of a range of what has arrived."""
        data = read_range(self.files.combined, offset, min(length, self.size - offset))
        for stream, start, stop in segments(self.switches, offset, offset + len(data)):
            yield stream, start, data[start - offset : stop - offset]

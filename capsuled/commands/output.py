"""One command's output as it arrives."""

import array
import os
from collections.abc import Iterator

import trio

from ..concurrency import Pulse, Tasks
from .digest import Digest
from .files import STDOUT, OutputFiles, read_range, segments
from .record import Summary

# More than this is digested in a thread, a stretch at a time.
INLINE_BYTES = 32 * 1024
STRETCH_BYTES = 16 * 1024 * 1024
NOTHING = Summary()


class Output:
    def __init__(self, tasks: Tasks, files: OutputFiles, final: Summary | None = None) -> None:
        self._tasks, self.files = tasks, files
        # The summary trails `size` while a thread is at work.
        self.summary = final or NOTHING
        self.size = self.summary.size
        self.closed = final is not None
        self.changed = Pulse()
        self.failure: OSError | None = None
        self._switches = None if final else array.array("Q")
        self._fd: int | None = None
        self._digest: Digest | None = None
        self._split = False
        self._following = False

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
            if not (self.size or self._following):
                # A long queue of silent commands must not use up our descriptors.
                self._release()

    def _follow(self) -> None:
        self.changed.fire()
        if self._following:
            return
        digest = self._digest = self._digest or Digest(self.files, self.switches)
        if digest.backlog(self.size, self._split) <= INLINE_BYTES:
            self.summary = digest.advance(self._open(), self.size, self._split)
        else:
            self._following = True
            self._tasks.start(self._follow_in_thread, digest)

    async def _follow_in_thread(self, digest: Digest) -> None:
        try:
            while not self._covers(self.size, self._split):
                end = min(self.size, self.summary.size + STRETCH_BYTES)
                self.summary = await trio.to_thread.run_sync(digest.advance, self._open(), end, self._split)
                self.changed.fire()
        except OSError as error:
            self.failure = error
        finally:
            self._following = False
            self.changed.fire()

    def _covers(self, size: int, split: bool) -> bool:
        return self.summary.size >= size and self.summary.split >= split

    async def settle(self) -> None:
        """Wait until the summary covers all that has arrived by now."""
        size, split = self.size, self._split
        await self.changed.until(lambda: not self._following or self._covers(size, split))

    async def close(self) -> Summary:
        await self.changed.until(lambda: not self._following)
        if self._digest:
            self.failure = self.failure or self._digest.copy_failure
        self._release()
        self.closed, self._digest = True, None
        self.changed.fire()
        return self.summary

    def _release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def chunks(self, offset: int, length: int) -> Iterator[tuple[int, int, bytes]]:
        """The (stream, offset, bytes) runs of a range of what has arrived."""
        data = read_range(self.files.combined, offset, min(length, self.size - offset))
        for stream, start, stop in segments(self.switches, offset, offset + len(data)):
            yield stream, start, data[start - offset : stop - offset]

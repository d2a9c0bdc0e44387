"""One command's output as it arrives."""

import array
import os
from collections.abc import Iterator

from ...base.concurrency import Notifier, Tasks
from ...base.digest import segments
from ...sandbox.launcher import Launcher
from ..record import Summary
from .follower import Follower
from .storage import STDOUT, OutputFiles, read_range

NOTHING = Summary()


def explain_unstored(error: OSError) -> str:
    return f"its output could not be stored: {error.strerror}"


class Output:
    """A command's stored output and its summary. With `final`, it is that of a command that has ended."""

    def __init__(self, tasks: Tasks, launcher: Launcher, files: OutputFiles, final: Summary | None = None) -> None:
        self.tasks = tasks
        self._launcher = launcher
        self.files = files
        self._final = final
        self.size = final.size if final else 0
        self.changed = Notifier()
        self.failure: OSError | None = None
        self._switches = None if final else array.array("Q")
        self._fd: int | None = None
        self._follower: Follower | None = None
        self._split = self._in_use = False

    @property
    def closed(self) -> bool:
        return self._final is not None

    @property
    def summary(self) -> Summary:
        """The counts and the hash so far. They trail `size` while a helper is at work."""
        return self._final or (self._follower.summary if self._follower else NOTHING)

    @property
    def switches(self) -> array.array[int]:
        """The offsets at which the stream changes."""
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

    def switch_to(self, stream: int) -> int:
        """Record that the next bytes are this stream's, and return the file to write them to.

        The change is stored before the bytes, so a crash in between leaves only an empty run.
        """
        fd = self._open()
        switches = self.switches
        self._in_use = True
        if len(switches) % 2 != stream:
            self.files.add_switch(len(switches), self.size)
            switches.append(self.size)
            self._split = self._split or self.size > 0
        return fd

    def grew(self, count: int) -> None:
        """Take note of bytes that were added to the file."""
        self.size += count
        self._follow()

    def write(self, stream: int, data: bytes) -> None:
        try:
            self.grew(os.pwrite(self.switch_to(stream), data, self.size))
        except OSError as error:
            self.failure = error

    def expose(self) -> None:
        """Start writing stdout and stderr to a file each, so that the paths given to a client stay valid."""
        if not (self._split or self.closed):
            self._open()
            self._split = True
            self._follow()
            if not (self.size or self._in_use):
                # A long queue of silent commands must not use up our descriptors.
                self._release()

    def _follow(self) -> None:
        if self._follower is None:
            self._follower = Follower(self.tasks, self._launcher, self.files, self.switches, self.changed)
        self._follower.follow(self._open(), self.size, self._split)
        self.changed.notify()

    async def settle(self) -> None:
        """Wait until the summary covers all that has arrived by now."""
        if follower := self._follower:
            size = self.size
            split = self._split
            await self.changed.until(lambda: follower.covers(size, split))

    @property
    def is_digested(self) -> bool:
        return not (self._follower and self._follower.delegated)

    async def finish(self) -> None:
        """Wait until the summary covers all of it, now that no more will come."""
        if self._follower:
            self._follower.closing = True
            self.changed.notify()
            await self.changed.until(lambda: self.is_digested)

    def close(self) -> Summary:
        """Make the summary final, and return it."""
        if self._follower:
            self.failure = self.failure or self._follower.failure
        self._release()
        self._final = self.summary
        self._follower = None
        self.changed.notify()
        return self._final

    def _release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def chunks(self, offset: int, length: int) -> Iterator[tuple[int, int, bytes]]:
        """Yield a range of what has arrived, as runs of (stream, offset, bytes)."""
        data = read_range(self.files.combined, offset, min(length, self.size - offset))
        for stream, start, stop in segments(self.switches, offset, offset + len(data)):
            yield stream, start, data[start - offset : stop - offset]

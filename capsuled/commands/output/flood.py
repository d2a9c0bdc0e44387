"""Storing a flood of output, in a thread.

A splice into a file locks its pipe until the bytes are written, which holds up the command. So they first
move to a pipe of ours, which copies nothing. The init keeps that one too, for the next daemon.
"""

import contextlib
import os
import select
import time
from collections.abc import Iterator
from typing import NamedTuple

from ...linux.descriptors import close_all
from ...linux.pipes import LARGE_PIPE, enlarge

# A stream that has this much waiting is a flood.
FLOOD_BYTES = 128 * 1024
STRETCH_SECONDS = 0.02
# Longer than a busy scheduler keeps the writer waiting.
LULL_MS = 10
PAUSE_SECONDS = 0.0002
MOSTLY = 0.8


def splice(pipe: int, file: int, offset: int | None, count: int) -> int:
    """Move bytes from a pipe to a file or another pipe. If the daemon is killed, each is in one or the other."""
    return os.splice(pipe, file, count, offset_dst=offset, flags=os.SPLICE_F_NONBLOCK)


@contextlib.contextmanager
def _on_half_of_the_cores() -> Iterator[None]:
    """Keep this thread to half of the cores, or it takes turns with the command, and a flood takes a tenth longer."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[len(cores) // 2 :])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


class Stretch(NamedTuple):
    """The result of one call of `BufferPipe.pass_flood`: how many bytes it stored, and why it stopped."""

    moved: int
    # Whether it ended so that the other stream gets its turn.
    yielded: bool
    failure: OSError | None = None


class BufferPipe:
    """An extra pipe that a flood passes through, on its way from the command's own pipe to the output file.

    It is empty after each `pass_flood` that did not fail.
    """

    def __init__(self) -> None:
        self.outlet, self._inlet = os.pipe()
        enlarge(self.outlet)
        # Counts for the last stretch. If most steps ended in a pause, the command is what limits the flood.
        self._pauses = self._steps = 0

    def close(self) -> None:
        close_all([self.outlet, self._inlet])

    def pass_flood(self, pipe: int, pipes: list[int], file: int, start: int, limit: int, give_way: bool) -> Stretch:
        """Store a flood for a short stretch, or until it pauses or the other stream has something."""
        is_ahead = self._pauses > MOSTLY * self._steps
        self._pauses = 0
        self._steps = 0
        with _on_half_of_the_cores() if is_ahead and not give_way else contextlib.nullcontext():
            return self._pass(pipe, pipes, file, start, limit, give_way)

    def _pass(self, pipe: int, pipes: list[int], file: int, start: int, limit: int, give_way: bool) -> Stretch:
        poll = select.poll()
        end = start
        until = time.monotonic() + STRETCH_SECONDS
        for each in pipes:
            poll.register(each, select.POLLIN)
        ready = poll.poll(0)
        yielded = False
        with contextlib.suppress(BlockingIOError):
            while (pipe, select.POLLIN) in ready or len(ready) > 1:
                # What the flood wrote before the other stream spoke is stored first.
                yielded = len(ready) > 1
                step = FLOOD_BYTES if give_way and not yielded else LARGE_PIPE
                count = splice(pipe, self._inlet, None, min(step, limit - end))
                stop = end + count
                try:
                    while end < stop:
                        end += splice(self.outlet, file, end, stop - end)
                except OSError as error:
                    return Stretch(end - start, yielded, error)
                if yielded or end == limit or time.monotonic() > until:
                    break
                self._steps += 1
                if count < LARGE_PIPE // 2:
                    self._pauses += 1
                    # Large steps cost less, and small ones hold back a writer that would take the other core.
                    time.sleep(PAUSE_SECONDS)
                ready = poll.poll(LULL_MS)
        return Stretch(end - start, yielded)

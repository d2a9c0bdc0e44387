"""Counting and hashing a command's combined output, and copying each stream to a file of its own.

The daemon runs this itself for a little output, and a helper does for a lot. It can always start over from the file, so
neither a restart nor that handover needs any of its state.
"""

import bisect
import codecs
import hashlib
import os
from collections.abc import Iterator, Sequence

import stringzilla

from ..link.helper_messages import Figures
from ..linux.descriptors import copy_file_range

BLOCK = 256 * 1024
NEWLINES = bytes(byte == ord("\n") for byte in range(256))


def segments(switches: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield the stream, start and end of each piece of a range of the combined output.

    The output begins with stdout (0), and changes to the other stream at each offset in `switches`.
    """
    while start < end:
        index = bisect.bisect_right(switches, start)
        stop = min(end, switches[index]) if index < len(switches) else end
        yield index % 2, start, stop
        start = stop


class _Characters:
    """Counts the bytes and the UTF-8 characters of a stream, whose pieces may end within a character."""

    def __init__(self) -> None:
        self.bytes = 0
        self._whole = 0
        self._unfinished = b""

    def add(self, data: bytes | bytearray) -> None:
        self.bytes += len(data)
        if not self._unfinished and data.isascii():
            self._whole += len(data)
            return
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._whole += len(text)
        self._unfinished = bytes(data[used:])

    @property
    def count(self) -> int:
        return self._whole + len(self._unfinished.decode(errors="replace"))


def _blocks(fd: int, start: int, end: int) -> Iterator[tuple[int, bytearray]]:
    """Yield a range of a file in blocks, each with its offset.

    One buffer serves for all, since the allocator would map and clear each new one.
    """
    block = bytearray(max(0, min(BLOCK, end - start)))
    while start < end:
        del block[end - start :]
        if os.preadv(fd, [block], start) < len(block):
            raise OSError("the output file was cut short")
        yield start, block
        start += len(block)


class Digest:
    """The running counts and hash of one command's output."""

    def __init__(self, switches: Sequence[int]) -> None:
        self._switches = switches
        self._hash = hashlib.sha256()
        self._streams = _Characters(), _Characters()
        self._newlines = 0
        self._line_open = False
        self.counted = self.copied = 0
        self._copy_sizes = [0, 0]

    def count(self, fd: int, end: int) -> None:
        """Count and hash the output from where the last call stopped up to `end`."""
        for offset, block in _blocks(fd, self.counted, end):
            self._hash.update(block)
            # This is ten times as fast as `bytes.count`.
            self._newlines += stringzilla.bytesum(stringzilla.translate(block, NEWLINES))
            self._line_open = not block.endswith(b"\n")
            for stream, start, stop in segments(self._switches, offset, offset + len(block)):
                self._streams[stream].add(block[start - offset : stop - offset])
            self.counted += len(block)

    def copy(self, fd: int, end: int, targets: Sequence[int]) -> None:
        """Copy the output up to `end` into two files, one for stdout and one for stderr."""
        for stream, _, stop in segments(self._switches, self.copied, end):
            while self.copied < stop:
                count = copy_file_range(fd, targets[stream], stop - self.copied, self.copied, self._copy_sizes[stream])
                if not count:
                    raise OSError("the output file was cut short")
                self.copied += count
                self._copy_sizes[stream] += count

    def figures(self) -> Figures:
        """Return the totals of all that has been counted."""
        out, error = self._streams
        lines = self._newlines + self._line_open
        return self.counted, lines, self._hash.hexdigest(), (out.bytes, error.bytes), (out.count, error.count)

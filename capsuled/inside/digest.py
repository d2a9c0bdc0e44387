"""Following a command's combined output: counting, hashing, and copying each stream to a file of its own.

The daemon runs this itself for a little output, and a helper does for a lot. It can always start over
from the file, so neither a restart nor that handover needs any of its state.
"""

import bisect
import codecs
import hashlib
import mmap
import os
from collections.abc import Iterator, Sequence

BLOCK = 256 * 1024
SAMPLE = 2048
LONG_LINE = 24

# The size, the lines and the hash; then the bytes and the characters of stdout and stderr.
Figures = tuple[int, int, str, tuple[int, int], tuple[int, int]]


def segments(switches: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The (stream, start, end) runs within a range of the combined output, which begins with stdout."""
    while start < end:
        index = bisect.bisect_right(switches, start)
        stop = min(end, switches[index]) if index < len(switches) else end
        yield index % 2, start, stop
        start = stop


def count_newlines(block: bytes) -> int:
    """`count` looks at every byte, where `replace` leaps from one match to the next."""
    if block.count(b"\n", 0, SAMPLE) * LONG_LINE > SAMPLE:
        return block.count(b"\n")
    return len(block) - len(block.replace(b"\n", b""))


class _Characters:
    def __init__(self) -> None:
        self.bytes = 0
        self._whole = 0
        self._unfinished = b""

    def add(self, data: bytes) -> None:
        self.bytes += len(data)
        if not self._unfinished and data.isascii():
            self._whole += len(data)
            return
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._whole += len(text)
        self._unfinished = data[used:]

    @property
    def count(self) -> int:
        return self._whole + len(self._unfinished.decode(errors="replace"))


def _blocks(fd: int, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    while start < end:
        block = os.pread(fd, min(BLOCK, end - start), start)
        if not block:
            raise OSError("the output file was cut short")
        yield start, block
        start += len(block)


class Digest:
    """Its three steps share nothing, so they may run side by side."""

    def __init__(self, switches: Sequence[int]) -> None:
        self._switches = switches
        self._hash = hashlib.sha256()
        self._streams = _Characters(), _Characters()
        self._newlines = 0
        self._line_open = False
        self._hashed = self.counted = self.copied = 0
        self._copy_sizes = [0, 0]

    def hash_mapped(self, fd: int, end: int) -> None:
        """One call that copies nothing and needs no interpreter lock. A file that shrinks is a SIGBUS."""
        skip = self._hashed % mmap.ALLOCATIONGRANULARITY
        if end > self._hashed:
            flags, start = mmap.MAP_SHARED | mmap.MAP_POPULATE, self._hashed - skip
            with mmap.mmap(fd, end - start, flags, mmap.PROT_READ, offset=start) as mapped, memoryview(mapped) as view:
                self._hash.update(view[skip:])
            self._hashed = end

    def hash(self, fd: int, end: int) -> None:
        for _, block in _blocks(fd, self._hashed, end):
            self._hash.update(block)
            self._hashed += len(block)

    def count(self, fd: int, end: int) -> None:
        for offset, block in _blocks(fd, self.counted, end):
            self._newlines += count_newlines(block)
            self._line_open = not block.endswith(b"\n")
            for stream, start, stop in segments(self._switches, offset, offset + len(block)):
                self._streams[stream].add(block[start - offset : stop - offset])
            self.counted += len(block)

    def copy(self, fd: int, end: int, targets: Sequence[int]) -> None:
        for stream, _, stop in segments(self._switches, self.copied, end):
            while self.copied < stop:
                count = os.copy_file_range(
                    fd, targets[stream], stop - self.copied, self.copied, self._copy_sizes[stream]
                )
                if not count:
                    raise OSError("the output file was cut short")
                self.copied += count
                self._copy_sizes[stream] += count

    def figures(self) -> Figures:
        out, error = self._streams
        lines = self._newlines + self._line_open
        return self.counted, lines, self._hash.hexdigest(), (out.bytes, error.bytes), (out.count, error.count)

"""Following the combined file: counting, hashing, and copying each stream to a file of its own.

It can always start over from the file, so a restart needs none of its state.
"""

import array
import codecs
import contextlib
import hashlib
import os

from ..inside.linux.paths import closing
from .files import STDERR, STDOUT, OutputFiles, segments
from .record import Summary

BLOCK = 256 * 1024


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


class Digest:
    """Not for two threads at once."""

    def __init__(self, files: OutputFiles, switches: "array.array[int]") -> None:
        self._files, self._switches = files, switches
        self._hash = hashlib.sha256()
        self._streams = _Characters(), _Characters()
        self._newlines = 0
        self._line_open = False
        self._counted = 0
        self._copied = 0
        self._copy_sizes = [0, 0]
        self.copy_failure: OSError | None = None

    def backlog(self, end: int, split: bool) -> int:
        return end - (self._copied if split and not self.copy_failure else self._counted)

    def advance(self, fd: int, end: int, split: bool) -> Summary:
        while self._counted < end:
            self._count(os.pread(fd, min(BLOCK, end - self._counted), self._counted))
        if split and not self.copy_failure:
            try:
                self._copy(fd, end)
            except OSError as error:
                self.copy_failure = error
        out, error_ = self._streams
        lines = self._newlines + self._line_open
        return Summary(end, lines, self._hash.hexdigest(), (out.bytes, error_.bytes), (out.count, error_.count), split)

    def _count(self, block: bytes) -> None:
        if not block:
            raise OSError("the output file was cut short")
        self._hash.update(block)
        # Searching is many times quicker than counting.
        self._newlines += block.count(b"\n") if b"\n" in block else 0
        self._line_open = not block.endswith(b"\n")
        for stream, start, stop in segments(self._switches, self._counted, self._counted + len(block)):
            self._streams[stream].add(block[start - self._counted : stop - self._counted])
        self._counted += len(block)

    def _copy(self, fd: int, end: int) -> None:
        with contextlib.ExitStack() as stack:
            paths = map(self._files.stream, (STDOUT, STDERR))
            targets = [stack.enter_context(closing(self._files.open_for_writing(path))) for path in paths]
            for stream, _, stop in segments(self._switches, self._copied, end):
                while self._copied < stop:
                    count = stop - self._copied
                    count = os.copy_file_range(fd, targets[stream], count, self._copied, self._copy_sizes[stream])
                    self._copied += count
                    self._copy_sizes[stream] += count

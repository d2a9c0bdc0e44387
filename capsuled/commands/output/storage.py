"""The files that hold one command's output.

The combined file is the truth. Beside it, a list of the offsets at which the stream changes
says which bytes are whose. No output needs no file, and a lone stream needs no second copy.
"""

import array
import codecs
import contextlib
import os
from typing import NamedTuple

from capsule_client.wire.descriptors import closing
from capsule_client.wire.errors import NotFound

from ..record import Summary

STDOUT = 0
STDERR = 1
SUFFIXES = (".stdout", ".stderr")
LONGEST_CHARACTER = 4


def read_range(path: str, offset: int, length: int) -> bytes:
    if length <= 0:
        return b""
    try:
        with closing(os.open(path, os.O_RDONLY)) as fd:
            return os.pread(fd, length, offset)
    except FileNotFoundError:
        raise NotFound("the command's output has been deleted") from None


class OutputFiles(NamedTuple):
    # Their paths, without the ending.
    base: str
    # A shared file that stands for any empty one.
    empty: str
    mode: int

    @property
    def combined(self) -> str:
        return f"{self.base}.output"

    def stream(self, stream: int) -> str:
        return self.base + SUFFIXES[stream]

    def open_for_writing(self, path: str) -> int:
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT, self.mode)
        except FileNotFoundError:
            # A capsule that writes nothing needs no folder.
            os.mkdir(os.path.dirname(path))
            return self.open_for_writing(path)
        except PermissionError:
            # Without root, the mode that keeps the caller from changing a file stops us too.
            os.chmod(path, 0o600)
            try:
                return os.open(path, os.O_RDWR)
            finally:
                os.chmod(path, self.mode)

    def add_switch(self, index: int, offset: int) -> None:
        entry = array.array("Q", [offset]).tobytes()
        with closing(self.open_for_writing(f"{self.base}.streams")) as fd:
            os.pwrite(fd, entry, index * len(entry))

    def load_switches(self) -> array.array[int]:
        switches = array.array("Q")
        with contextlib.suppress(FileNotFoundError), open(f"{self.base}.streams", "rb") as file:
            switches.frombytes(file.read())
        return switches

    def combined_path(self, summary: Summary) -> str:
        return self.combined if summary.size or summary.split else self.empty

    def stream_path(self, summary: Summary, stream: int) -> str:
        if summary.split:
            return self.stream(stream)
        return self.combined if summary.sizes[stream] else self.empty

    def tail(self, summary: Summary, stream: int, characters: int, *, final: bool) -> str:
        """Return a stream's last characters. Unless `final` is set, an incomplete last character is left out."""
        size = summary.sizes[stream]
        if not (size and characters):
            return ""
        start = max(0, size - LONGEST_CHARACTER * (characters + 2))
        try:
            data = read_range(self.stream_path(summary, stream), start, size - start)
        except NotFound:
            # The capsule is being deleted, or the host lost power before the file was written.
            return ""
        return codecs.utf_8_decode(data, "replace", final)[0][-characters:]

    def remove(self) -> None:
        for suffix in (".output", ".streams", *SUFFIXES):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.base + suffix)

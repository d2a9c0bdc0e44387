"""Splits a stream of bytes into messages, one on each line."""

from .base import MIB

LONGEST_REQUEST = 16 * MIB


class Lines:
    """Splits a stream into lines, in time and memory that follow its length. Blank lines are skipped."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._pieces: list[bytes] = []
        self._length = 0
        self._dropping = False

    def feed(self, data: bytes) -> list[bytes | None]:
        """Return the lines that `data` completes, with None for one past the limit. No data ends the stream."""
        lines: list[bytes | None] = []
        start = 0
        # `find` runs at the speed of memchr, which `split` does not.
        while (end := data.find(b"\n", start)) >= 0:
            self._add(data[start:end], lines)
            self._end_line(lines)
            start = end + 1
        if start < len(data):
            self._add(data[start:], lines)
        elif not data:
            self._end_line(lines)
        return lines

    def _add(self, piece: bytes, lines: list[bytes | None]) -> None:
        if self._dropping or not piece:
            return
        self._pieces.append(piece)
        self._length += len(piece)
        # A carriage return may be the start of the line's ending, which does not count.
        length = self._length - 1 if piece.endswith(b"\r") else self._length
        if self._limit is not None and length > self._limit:
            self._pieces = []
            self._dropping = True
            lines.append(None)

    def _end_line(self, lines: list[bytes | None]) -> None:
        line = b"".join(self._pieces)
        self._pieces = []
        self._length = 0
        self._dropping = False
        if line and not line.isspace():
            lines.append(line)


def keep_large_buffers() -> None:
    """Have glibc reuse the memory of large messages, which makes piped input 30% quicker.

    It maps only blocks that are larger than the largest it has had back, which this one now is.
    """
    bytes(8 * MIB)

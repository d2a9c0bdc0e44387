"""Replacing secrets in a stream, wherever its chunks happen to end."""

MASK = b"***"
SHORTEST = 8


class Masks:
    """The lines to hide in one capsule. They are never taken back: a copy of a secret outlives its mount."""

    def __init__(self) -> None:
        self.lines: set[bytes] = set()

    def add(self, secret: bytes) -> None:
        """Hide each line of a secret from now on, except those so short that they would match by chance."""
        self.lines.update(line for line in map(bytes.strip, secret.splitlines()) if len(line) >= SHORTEST)


def _unfinished(data: bytes, line: bytes) -> int:
    """Return the offset from which the end of `data` is a beginning of `line`, or else the length of `data`."""
    start = max(0, len(data) - len(line) + 1)
    while (start := data.find(line[:1], start)) >= 0:
        if line.startswith(memoryview(data)[start:]):
            return start
        start += 1
    return len(data)


def _spans(data: bytes, lines: set[bytes]) -> list[tuple[int, int]]:
    """Return the start and end of each occurrence of any of the lines, in order."""
    spans = []
    for line in lines:
        start = data.find(line)
        while start >= 0:
            spans.append((start, start + len(line)))
            start = data.find(line, start + 1)
    return sorted(spans)


class Masker:
    """Masks the secrets in one stream. It holds back only what may begin a secret; those that overlap share a mask."""

    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._held = b""
        # How much of what is held lies under a mask that was already written.
        self._covered = 0

    def feed(self, data: bytes) -> bytes:
        """Take the next chunk, and return the masked bytes that are safe to pass on."""
        if not self._masks.lines:
            return data
        data = self._held + data
        return self._release(data, min(_unfinished(data, line) for line in self._masks.lines))

    def flush(self) -> bytes:
        """Return all that was held back."""
        return self._release(self._held, len(self._held))

    def _release(self, data: bytes, end: int) -> bytes:
        """Return `data` up to `end` with its secrets masked, and hold back the rest."""
        pieces = []
        position = self._covered
        for start, stop in _spans(data, self._masks.lines):
            if start >= end:
                break
            if start >= position:
                pieces += [data[position:start], MASK]
            position = max(position, stop)
        pieces.append(data[position:end])
        self._held = data[end:]
        self._covered = max(0, position - end)
        return b"".join(pieces)

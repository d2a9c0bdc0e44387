"""Replacing secrets in a stream, wherever its chunks happen to end."""

MASK = b"***"
SHORTEST = 8


class Masks:
    """The lines to hide in one capsule. They are never taken back: a copy of a secret outlives its mount."""

    def __init__(self) -> None:
        self.lines: set[bytes] = set()

    def add(self, secret: bytes) -> None:
        self.lines.update(line for line in map(bytes.strip, secret.splitlines()) if len(line) >= SHORTEST)


def _unfinished(data: bytes, line: bytes) -> int:
    """Where the end of `data` starts to spell `line` without finishing it; its length if nowhere."""
    start = max(0, len(data) - len(line) + 1)
    while (start := data.find(line[:1], start)) >= 0:
        if line.startswith(memoryview(data)[start:]):
            return start
        start += 1
    return len(data)


def _spans(data: bytes, lines: set[bytes]) -> list[tuple[int, int]]:
    spans = []
    for line in lines:
        start = data.find(line)
        while start >= 0:
            spans.append((start, start + len(line)))
            start = data.find(line, start + 1)
    return sorted(spans)


class Masker:
    """Holds back only what may be the start of a secret. Secrets that overlap share one mask."""

    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._held = b""
        # How much of what is held lies under a mask that was already written.
        self._covered = 0

    def feed(self, data: bytes) -> bytes:
        if not self._masks.lines:
            return data
        data = self._held + data
        return self._release(data, min(_unfinished(data, line) for line in self._masks.lines))

    def flush(self) -> bytes:
        return self._release(self._held, len(self._held))

    def _release(self, data: bytes, end: int) -> bytes:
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

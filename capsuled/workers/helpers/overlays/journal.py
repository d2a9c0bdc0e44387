"""The journal of an apply or a sync: a file beside the overlay that holds the last step that was begun."""

import json
import os
from typing import NamedTuple

from .swapping import Version


class Intent(NamedTuple):
    """One step, and the stage that it has reached."""

    path: tuple[str, ...]
    temporary: str
    # `building` while the new entry is incomplete, then `swapping`, and `undoing` if the swap does not stand.
    stage: str
    old: Version | None
    new: Version | None = None


class Journal:
    """Stores the current step, so that the next helper can finish it if this one is killed."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def write(self, intent: Intent | None) -> None:
        """Record a step, or with None that there is none. Overwriting the first line needs no space on a full disk."""
        os.pwrite(self._fd, json.dumps(intent).encode() + b"\n", 0)

    def read(self) -> Intent | None:
        """Return the unfinished step, if there is one."""
        line = os.pread(self._fd, os.fstat(self._fd).st_size, 0).partition(b"\n")[0]
        try:
            path, temporary, stage, old, new = json.loads(line)
        except ValueError, TypeError:
            return None
        return Intent(tuple(path), temporary, stage, old and Version(*old), new and Version(*new))

    def close(self) -> None:
        os.close(self._fd)

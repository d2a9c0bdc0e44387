"""The journal of an apply: a file beside the overlay that holds the one step that was begun and not finished."""

import json
import os
from typing import NamedTuple

from ..common.baseline import Path
from .swapping import Version

NAME = "applying"


class Intent(NamedTuple):
    """One step of an apply, and the stage that it has reached."""

    path: Path
    temporary: str
    # `building` while the new entry is incomplete, then `swapping`, and `undoing` if the swap does not stand.
    stage: str
    old: Version | None
    new: Version | None = None


class Journal:
    """Stores the current step, so that the next helper can finish it if this one is killed."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(f"{folder}/{NAME}", os.O_RDWR | os.O_CREAT, 0o600)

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

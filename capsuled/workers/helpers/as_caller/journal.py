"""The one step that an apply has begun and not finished, kept beside the overlay for whoever comes next."""

import json
import os
from typing import NamedTuple

from ..common.baseline import Path
from .swapping import Version

NAME = "applying"


class Intent(NamedTuple):
    path: Path
    temporary: str
    # `building` while the new entry is incomplete, then `swapping`, and `undoing` if the swap does not stand.
    stage: str
    old: Version | None
    new: Version | None = None


class Journal:
    def __init__(self, folder: str) -> None:
        self._fd = os.open(f"{folder}/{NAME}", os.O_RDWR | os.O_CREAT, 0o600)

    def write(self, intent: Intent | None) -> None:
        """Overwrite the first line, which needs no new space on a full disk."""
        os.pwrite(self._fd, json.dumps(intent).encode() + b"\n", 0)

    def read(self) -> Intent | None:
        line = os.pread(self._fd, os.fstat(self._fd).st_size, 0).partition(b"\n")[0]
        try:
            path, temporary, stage, old, new = json.loads(line)
        except ValueError, TypeError:
            return None
        return Intent(tuple(path), temporary, stage, old and Version(*old), new and Version(*new))

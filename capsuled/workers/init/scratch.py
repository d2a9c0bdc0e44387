"""Files in memory for one command's use: shell text too long for an argument, and a named shell's state."""

import contextlib
import itertools
import os

from ...linux.mounts import MS_NODEV, MS_NOEXEC, MS_NOSUID, mount
from ..accounts import Account

FOLDER = "/dev/.capsule"


class Scratch:
    """Makes those files, on a tmpfs that is mounted on first use."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def write(self, owner: Account, text: str) -> str:
        """Write text to a new file that belongs to `owner`, and return its path."""
        number = next(self._numbers)
        if not os.path.ismount(FOLDER):
            mount("tmpfs", FOLDER, "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, "mode=711,size=256m")
        path = f"{FOLDER}/{number}"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            os.fchown(file.fileno(), owner.uid, owner.gid)
            file.write(os.fsencode(text))
        return path


def remove(paths: list[str]) -> None:
    """Delete the files that still exist."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)

"""The host folder beneath an overlay, reached with the caller's rights. Runs in a helper."""

import errno
import os

from ....link.failures import Failure, printable
from ....linux.descriptors import closing
from ....linux.paths import openat2
from ..common.baseline import Path
from ..common.rights import Rights

SHOWN_PATHS = 10


def shown(paths: list[Path]) -> str:
    """Name the first few of some paths, for a message."""
    names = [printable("/".join(path)) for path in paths[:SHOWN_PATHS]]
    if len(paths) > SHOWN_PATHS:
        names.append("…")
    return ", ".join(names)


class HostFolder:
    """Opens paths within the host folder. They are relative to it, and may lead through no link or mount."""

    def __init__(self, fd: int, rights: Rights) -> None:
        self._fd = fd
        self.rights = rights

    def open(self, path: Path, flags: int = os.O_RDONLY | os.O_DIRECTORY) -> int:
        with self.rights.assumed():
            return openat2("/".join((".", *path)), flags, root=self._fd, links=False, mounts=False)

    def look(self, path: Path) -> os.stat_result | None:
        """Return an entry's `stat`, or None if it cannot be reached. Raises if a mount is in the way."""
        try:
            with closing(self.open(path, os.O_PATH | os.O_NOFOLLOW)) as fd:
                return os.fstat(fd)
        except OSError as error:
            if error.errno == errno.EXDEV:
                message = f"nothing was written, since the host has something mounted at or above {shown([path])}"
                raise Failure(f"{message}, which the capsule never saw; undo that change", "conflict") from None
            return None

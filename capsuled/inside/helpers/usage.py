"""How much disk some folders take. Runs in a helper, with the launcher's privileges."""

import contextlib
import os
import stat
from collections.abc import Iterator

from capsule_client.wire.tree import DEEPEST

from ..link import Request
from ..linux.paths import FOLDER


def _within(parent: int | None, name: str, depth: int = 0) -> Iterator[os.stat_result]:
    """A capsule is changing these as we go."""
    with contextlib.suppress(OSError):
        fd = os.open(name, FOLDER, dir_fd=parent)
        try:
            for child in os.listdir(fd):
                with contextlib.suppress(FileNotFoundError):
                    yield (found := os.lstat(child, dir_fd=fd))
                    if stat.S_ISDIR(found.st_mode) and depth < DEEPEST:
                        yield from _within(fd, child, depth + 1)
        finally:
            os.close(fd)


def _unlinked(pid: int) -> Iterator[os.stat_result]:
    """Files that take space though no folder has them."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                path = f"/proc/{pid}/fd/{fd}"
                if (found := os.stat(path)).st_nlink == 0 and not os.readlink(path).startswith(("/memfd:", "/dev/")):
                    yield found


def _measure(folders: list[str], pids: list[int], since: int) -> tuple[int, int]:
    total, recent, seen = 0, 0, set()
    for files in (*(_within(None, folder) for folder in folders), *map(_unlinked, pids)):
        for found in files:
            if found.st_nlink != 1:
                if found.st_ino in seen:
                    continue
                seen.add(found.st_ino)
            total += found.st_blocks * 512
            recent += found.st_blocks * 512 * (found.st_ctime_ns >= since)
    return total, recent


def measure(request: Request) -> None:
    """For each group: its bytes, and those in files that have changed since a moment."""
    request.reply([_measure(folders, pids, request["since"]) for folders, pids in request["groups"]])

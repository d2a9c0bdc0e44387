"""Measuring how much disk folders take, and setting OOM scores. Runs in a helper, with the launcher's privileges."""

import collections
import contextlib
import itertools
import os
import stat
import time
from collections.abc import Iterator

from capsule_client.trees.records import DEEPEST

from ....link.helper_messages import Measure, OomScores, Unit
from ....linux.paths import FOLDER, write_setting
from ...serving import Request

FILES_PER_TURN = 256


def _within(parent: int | None, name: str, depth: int = 0) -> Iterator[os.stat_result]:
    """Describe everything beneath a folder, which a capsule may be changing meanwhile."""
    with contextlib.suppress(OSError):
        fd = os.open(name, FOLDER, dir_fd=parent)
        try:
            with os.scandir(fd) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        yield (found := entry.stat(follow_symlinks=False))
                        if stat.S_ISDIR(found.st_mode) and depth < DEEPEST:
                            yield from _within(fd, entry.name, depth + 1)
        finally:
            os.close(fd)


def _unlinked(pid: int) -> Iterator[os.stat_result]:
    """Describe a process's open files that take space though no folder has them."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                path = f"/proc/{pid}/fd/{fd}"
                if (found := os.stat(path)).st_nlink == 0 and not os.readlink(path).startswith(("/memfd:", "/dev/")):
                    yield found


class Tally:
    """Counts the bytes or inodes of some folders and open files, and how many of them have changed since a moment."""

    def __init__(self, folders: list[str], pids: list[int], unit: Unit, since: int) -> None:
        self._files = itertools.chain(*(_within(None, folder) for folder in folders), *map(_unlinked, pids))
        self._unit = unit
        self._since = since
        self._linked: set[int] = set()
        self.total = 0
        self.recent = 0

    def advance(self) -> bool:
        """Count some more files, and say whether any may be left."""
        files = list(itertools.islice(self._files, FILES_PER_TURN))
        for found in files:
            if found.st_nlink != 1:
                if found.st_ino in self._linked:
                    continue
                self._linked.add(found.st_ino)
            size = 1 if self._unit == "inodes" else found.st_blocks * 512
            self.total += size
            if found.st_ctime_ns >= self._since:
                self.recent += size
        return len(files) == FILES_PER_TURN


class Measurer:
    """Measures groups of folders over several requests."""

    def __init__(self) -> None:
        self._unfinished: collections.deque[tuple[int, Tally]] = collections.deque()

    def measure(self, request: Request[Measure, list[tuple[int, int, int]]]) -> None:
        """Add groups to measure, and work on them in turns for a time, so that a large one delays no other's result.

        Replies with the index, total and recent part of each group that was finished.
        """
        for index, (folders, pids) in enumerate(request.fields["groups"]):
            self._unfinished.append((index, Tally(folders, pids, request.fields["unit"], request.fields["since"])))
        finished = []
        until = time.monotonic() + request.fields["seconds"]
        while self._unfinished and time.monotonic() < until:
            index, tally = self._unfinished.popleft()
            if tally.advance():
                self._unfinished.append((index, tally))
            else:
                finished.append((index, tally.total, tally.recent))
        request.reply(finished)


def set_oom_scores(request: Request[OomScores, None]) -> None:
    for pid, score in request.fields["scores"]:
        with contextlib.suppress(OSError):
            write_setting(f"/proc/{pid}/oom_score_adj", str(score))
    request.reply()

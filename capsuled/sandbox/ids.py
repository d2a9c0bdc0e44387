"""Which ids this daemon can give to capsules."""

import os
import pwd
import shutil
from pathlib import Path
from typing import Literal

import trio

from ..link.failures import Failure
from ..linux.account_files import number, parse_rows
from ..linux.idmap import IdMap, write_maps
from ..linux.paths import write_setting

COUNT = 65536


def _subordinate(path: str) -> int | None:
    """The start of a range of this user's that holds every id of a capsule but the one that is the user."""
    try:
        names = {str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name}
        rows = parse_rows(Path(path).read_bytes())
    except OSError, KeyError:
        return None
    fitting = (row for row in rows if len(row) == 3 and row[0] in names and (number(row[2].strip()) or 0) >= COUNT - 1)
    return next((number(row[1]) for row in fitting), None)


class Ids:
    """In a rootless launcher's namespace, id 0 is the daemon's user and its subordinate range follows."""

    def __init__(self, first_id: int) -> None:
        self._first = first_id
        self._ranges = {"newuidmap": _subordinate("/etc/subuid"), "newgidmap": _subordinate("/etc/subgid")}
        self.rootless = os.geteuid() != 0
        ranged = all(start is not None and shutil.which(tool) for tool, start in self._ranges.items())
        self.mode: Literal["root", "range", "single"] = "root" if not self.rootless else "range" if ranged else "single"

    def __str__(self) -> str:
        """Stored files are owned by these ids, so a state folder works only while they stay the same."""
        starts = [self._first] if self.mode == "root" else self._ranges.values() if self.mode == "range" else []
        return " ".join(map(str, [self.mode, *starts]))

    def rows(self, anchor: int) -> list[tuple[int, int, int]]:
        """A capsule's ids among the launcher's. Without root, `anchor` is the id that is the daemon's user."""
        if self.mode == "root":
            return [(0, self._first, COUNT)]
        if self.mode == "single":
            return [(anchor, 0, 1)]
        return IdMap([(0, 1, anchor), (anchor, 0, 1), (anchor + 1, anchor + 1, COUNT - anchor - 1)]).rows

    def is_capsules(self, uid: int) -> bool:
        return self.mode == "root" and 0 <= uid - self._first < COUNT

    async def map_launcher(self, pid: int) -> None:
        own = os.geteuid(), os.getegid()
        if self.mode == "single":
            write_setting(f"/proc/{pid}/setgroups", "deny")
            write_maps(pid, IdMap([(0, own[0], 1)]), IdMap([(0, own[1], 1)]))
        elif self.mode == "range":
            for (tool, start), id in zip(self._ranges.items(), own, strict=True):
                argv = [tool, *map(str, (pid, 0, id, 1, 1, start, COUNT - 1))]
                done = await trio.run_process(argv, capture_stderr=True, check=False)
                if done.returncode:
                    raise Failure(done.stderr.decode(errors="replace").strip())

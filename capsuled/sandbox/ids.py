"""Which user and group ids this daemon can give to capsules, and what it cannot do for lack of them."""

import os
import pwd
import shutil
from pathlib import Path
from typing import Literal

import trio

from capsule_client.wire.errors import Unsupported

from ..base.caller import Caller
from ..link.conventions import MORE_IDS
from ..link.failures import Failure
from ..link.helper_messages import CallerIds
from ..linux.account_files import number, parse_rows
from ..linux.idmap import IdMap, write_maps
from ..linux.paths import write_setting

COUNT = 65536


def _subordinate(path: str) -> int | None:
    """Find the start of a subordinate range of this user's that is large enough for a capsule."""
    try:
        names = {str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name}
        rows = parse_rows(Path(path).read_bytes())
    except OSError, KeyError:
        return None
    fitting = (row for row in rows if len(row) == 3 and row[0] in names and (number(row[2].strip()) or 0) >= COUNT - 1)
    return next((number(row[1]) for row in fitting), None)


class Ids:
    """The daemon's ids: a range that root chose, a user's subordinate range, or a user's single id.

    In a rootless launcher's namespace, id 0 is the daemon's user and its subordinate range follows.
    """

    def __init__(self, first_id: int) -> None:
        self._first = first_id
        self._ranges = {"newuidmap": _subordinate("/etc/subuid"), "newgidmap": _subordinate("/etc/subgid")}
        self.rootless = os.geteuid() != 0
        ranged = all(start is not None and shutil.which(tool) for tool, start in self._ranges.items())
        self.mode: Literal["root", "range", "single"] = "root" if not self.rootless else "range" if ranged else "single"

    def __str__(self) -> str:
        """Describe them for the store. Its files are owned by these ids, so they must stay the same."""
        starts = [self._first] if self.mode == "root" else self._ranges.values() if self.mode == "range" else []
        return " ".join(map(str, [self.mode, *starts]))

    def rows(self, daemon_uid: int) -> list[tuple[int, int, int]]:
        """Map a capsule's ids to the launcher's. Without root, `daemon_uid` is the id that is the daemon's user."""
        if self.mode == "root":
            return [(0, self._first, COUNT)]
        if self.mode == "single":
            return [(daemon_uid, 0, 1)]
        below, above = (0, 1, daemon_uid), (daemon_uid + 1, daemon_uid + 1, COUNT - daemon_uid - 1)
        return IdMap([below, (daemon_uid, 0, 1), above]).rows

    def rows_for_files(self, daemon_uid: int) -> list[tuple[int, int, int]]:
        """Return the id map for the owners of an image's files. `daemon_uid` matters only in the mode `range`."""
        return self.rows(daemon_uid if self.mode == "range" else 0)

    def choose_daemon_uid(self, default_uid: int) -> int:
        """Return the uid in a capsule that a rootless daemon's own user is mapped to, or 0 for a daemon that is root.

        It is the default user's if that is in range, so that this user can write in host folders.
        """
        return default_uid if self.rootless and default_uid < COUNT else 0

    def belongs_to_capsules(self, uid: int) -> bool:
        """Say whether a uid of the host is one of those that capsules use."""
        return self.mode == "root" and 0 <= uid - self._first < COUNT

    def serves(self, uid: int) -> bool:
        return not self.rootless or uid in (os.geteuid(), 0)

    def rights_of(self, caller: Caller) -> CallerIds:
        """Return the uid, gid and groups that a helper switches to for a caller.

        A rootless daemon gives None: its helpers already run as the only user who may call it.
        """
        return None if self.rootless else (caller.uid, caller.gid, caller.groups)

    def socket_owner(self, owner: int) -> int | None:
        """Return the uid to which a capsule's connections are given, if not the daemon's own."""
        return None if self.rootless else owner

    def require_users(self) -> None:
        if self.mode == "single":
            raise Unsupported(f"this daemon has one user id; {MORE_IDS}")

    def require_sudo(self, *, on_host: bool) -> None:
        if self.rootless and on_host:
            raise Unsupported("without root, the host's sudo cannot work in a capsule; use an imported image")

    def require_packages(self, *, on_host: bool) -> None:
        if (self.rootless and on_host) or self.mode == "single":
            raise Unsupported(
                "without root, packages need an imported image and a subordinate id range; or use the system service"
            )

    def require_writing_on_host(self, uid: int, daemon_uid: int) -> None:
        if self.rootless and uid != daemon_uid:
            raise Unsupported(
                "without root, only the image's own default user can write in a host folder;"
                " leave defaultUser out, or use the system service",
                field="defaultUser",
            )

    async def map_launcher(self, pid: int) -> None:
        """Give a rootless launcher's new user namespace its ids."""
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

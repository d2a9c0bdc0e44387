"""A capsule's store: a copy of each version of a file, and a listing of each version of a folder.

Nothing in it changes, so checkpoints share all that is equal. A listing is named
by a hash that starts with `d`, and a copy by a random name. An index says which live file still equals which copy.
Capsules outlive upgrades, so the listings' format is stored data.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import json
import marshal
import os
import signal
import stat
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from ....link.state_paths import capsule_folder
from ....linux.descriptors import closing
from ....linux.libc import libc
from ....linux.paths import FOLDER
from ..as_root.copying import Copier
from ..common.durability import this_boot
from ..common.stacks import Layer, Node

CLOCK_REALTIME_COARSE = 5
WAIT_BEFORE_AND_WRITE = 3
LIVE = Layer(changed=True)


class FolderRecord(NamedTuple):
    """A folder's attributes, and for each of its names a copy or another listing."""

    mode: int
    uid: int
    gid: int
    modified_ns: int
    # The values are in hex.
    attributes: dict[str, str]
    entries: dict[str, str]


def is_listing(id: str) -> bool:
    return id[0] == "d"


def _will_show_writes(node: Node) -> bool:
    """See to it that the next write to a file changes its ctime, and say whether that is certain.

    A write through a mapping does so only if the page is clean. A lease is granted only if no writer has the file.
    """
    with closing(node.open()) as fd:
        try:
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            # A filesystem with no device of its own, such as tmpfs, may never clean a page.
            whole = ctypes.c_int64(0)
            return (
                bool(os.major(node.stat.st_dev)) and libc.sync_file_range(fd, whole, whole, WAIT_BEFORE_AND_WRITE) == 0
            )
    return True


class Store:
    def __init__(self, capsule: str, prefix: str) -> None:
        self._folder = f"{capsule_folder(capsule)}/checkpoints"
        os.makedirs(self._folder, 0o700, exist_ok=True)
        self.fd = os.open(self._folder, FOLDER)
        self.copier = Copier(self.fd, prefix, set())
        self.copied_bytes = 0
        # What an earlier boot wrote may be torn, so neither its index nor its listings' names are used again.
        self._boot = this_boot()
        self._index = Path(self._folder, f"index-{self._boot.decode().strip()}")
        # By a live file's inode and ctime, its copy: as it was at the last pass, and as this one has found.
        self._before: dict[tuple[int, int], str] = {}
        self._now: dict[tuple[int, int], str] = {}
        self._doubtful: set[tuple[int, int]] = set()
        self._latest = 0
        with contextlib.suppress(FileNotFoundError):
            self._before = marshal.loads(self._index.read_bytes())

    def close(self) -> None:
        os.close(self.fd)

    def known(self, found: os.stat_result) -> str | None:
        """Return the copy that a live file equals, if there is one."""
        key = found.st_ino, found.st_ctime_ns
        if id := self._before.get(key):
            self._now[key] = id
            return id
        return self._now.get(key)

    def note(self, found: os.stat_result, id: str) -> None:
        self._now[found.st_ino, found.st_ctime_ns] = id
        self._latest = max(self._latest, found.st_ctime_ns)

    def add_copy(self, node: Node) -> str:
        found, id = node.stat, f"f{os.urandom(8).hex()}"
        has_coarse_times = found.st_ctime_ns % 10**9 == 0
        if has_coarse_times or (stat.S_ISREG(found.st_mode) and not _will_show_writes(node)):
            self._doubtful.add((found.st_ino, found.st_ctime_ns))
        self.copier.copy_as(node, self.fd, id)
        self.copied_bytes += min(found.st_size, found.st_blocks * 512)
        self.note(found, id)
        return id

    def add_listing(self, folder: FolderRecord) -> str:
        text = json.dumps(folder, sort_keys=True).encode()
        id = f"d{hashlib.sha256(self._boot + text).hexdigest()[:32]}"
        if not os.access(id, os.F_OK, dir_fd=self.fd):
            self._write(id, zlib.compress(text, 1))
        return id

    def listing(self, id: str) -> FolderRecord:
        with open(f"{self._folder}/{id}", "rb") as file:
            return FolderRecord(*json.loads(zlib.decompress(file.read())))

    def _write(self, name: str, data: bytes) -> None:
        partial = Path(self._folder, "partial")
        partial.write_bytes(data)
        partial.rename(f"{self._folder}/{name}")

    def save_index(self) -> None:
        """Store what this pass has found."""
        # A write within the same tick of the clock would leave the ctime as it is.
        if 0 <= (ahead := self._latest - time.clock_gettime_ns(CLOCK_REALTIME_COARSE)) < 10**8:
            time.sleep(ahead / 1e9 + time.clock_getres(CLOCK_REALTIME_COARSE))
        self._before = self._now
        for key in self._doubtful:
            del self._before[key]
        self._write(self._index.name, marshal.dumps(self._before))

    def sweep(self, roots: list[str]) -> None:
        """Remove all that neither these trees nor the index need."""
        wanted = {self._index.name, *self._before.values(), *roots}
        waiting = list(roots)
        while waiting:
            # A power cut may have torn one, in a checkpoint that is refused.
            with contextlib.suppress(FileNotFoundError, zlib.error):
                fresh = set(self.listing(waiting.pop()).entries.values()) - wanted
                wanted |= fresh
                waiting += filter(is_listing, fresh)
        for name in set(os.listdir(self.fd)) - wanted:
            os.unlink(name, dir_fd=self.fd)

"""Writing the layers that the daemon generates. Runs in a helper, with the launcher's privileges.

Each is first planned as data, so that equal ones are made once.
"""

import os
import shutil
import stat
from typing import NamedTuple

from ....link.conventions import HOSTNAME, RESOLVER
from ....linux.idmap import IdMap

# What every capsule needs, whatever its image has in these places.
BASE_FOLDERS = ("/dev", "/proc", "/sys")
BASE_FILES = {
    "/etc/hostname": f"{HOSTNAME}\n",
    "/etc/hosts": f"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 {HOSTNAME}\n",
    "/etc/resolv.conf": f"nameserver {RESOLVER}\n",
}


class Item(NamedTuple):
    """One planned file, folder, link or whiteout."""

    mode: int
    owner: int = 0
    # A file's bytes or a link's target.
    content: bytes = b""
    # For a copy of the host's file at the same path, its size and time of change.
    version: tuple[int, ...] = ()
    # If it is not the owner's number.
    group: int | None = None


class Plan:
    """The entries of a layer, by absolute path. Adding one also adds the folders above it."""

    def __init__(self) -> None:
        self.items: dict[str, Item] = {"/": Item(stat.S_IFDIR | 0o755)}

    def _add(self, path: str, item: Item) -> None:
        if os.path.dirname(path) not in self.items:
            self.folder(os.path.dirname(path))
        self.items[path] = item

    def folder(self, path: str, mode: int = 0o755, owner: int = 0, group: int | None = None) -> None:
        self._add(path, Item(stat.S_IFDIR | mode, owner, group=group))

    def file(self, path: str, content: bytes, mode: int = 0o644) -> None:
        self._add(path, Item(stat.S_IFREG | mode, content=content))

    def link(self, path: str, target: str) -> None:
        self._add(path, Item(stat.S_IFLNK, content=os.fsencode(target)))

    def copy(self, path: str, found: os.stat_result) -> None:
        """Add a copy of the host's file at the same path, with no set-id bit, and writable only by its owner."""
        self._add(path, Item(found.st_mode & ~0o7022, version=(found.st_size, found.st_mtime_ns)))

    def whiteout(self, path: str, like: str) -> None:
        """Hide a path of the host folder `like`. The folders above it cover the host's, so they take their modes."""
        self._add(path, Item(stat.S_IFCHR))
        while (path := os.path.dirname(path)) != "/":
            self.folder(path, stat.S_IMODE(os.stat(like + path).st_mode))


def write_plan(plan: Plan, root: str, ids: IdMap) -> None:
    """Create a plan's entries in the new folder `root`."""
    for path, item in sorted(plan.items.items()):
        target = root + path
        # The host may have a link where the plan has a folder's files; nothing is written through one.
        if not stat.S_ISDIR(plan.items[os.path.dirname(path)].mode):
            plan.items[path] = Item(stat.S_IFLNK)
            continue
        _create(path, target, item)
        group = item.owner if item.group is None else item.group
        os.chown(target, ids.outside(item.owner), ids.outside(group), follow_symlinks=False)
        if not stat.S_ISLNK(item.mode):
            os.chmod(target, stat.S_IMODE(item.mode))


def _create(path: str, target: str, item: Item) -> None:
    if stat.S_ISDIR(item.mode):
        os.mkdir(target)
    elif stat.S_ISLNK(item.mode):
        os.symlink(item.content, os.fsencode(target))
    elif stat.S_ISCHR(item.mode):
        os.mknod(target, stat.S_IFCHR, 0)
    elif item.version:
        shutil.copyfile(path, target)
        os.utime(target, ns=(item.version[1], item.version[1]))
    else:
        with open(target, "xb") as file:
            file.write(item.content)

"""Watching the host's system folders, and giving a live capsule new overlays of them.

Runs in a helper, as the host's root. The capsule is frozen meanwhile, and no link within it is followed.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Container, Iterator
from typing import NamedTuple

from ....link.failures import Failure
from ....link.launcher_messages import RootPart
from ....link.state_paths import LAYERS, STAGE, part_folders
from ....link.system_messages import RemountParts, WatchFolders
from ....linux import inotify, mounts, process
from ....linux.descriptors import closing
from ....linux.mountinfo import MountEntry, mount_id, mount_table
from ....linux.paths import FOLDER, openat2
from ...overlay import guard_host_folders, make_upper, mount_overlay
from ...privilege import HOST_ROOT
from ...serving import Request

# What is written into an existing file shows through an overlay anyway.
CHANGES = inotify.IN_CREATE | inotify.IN_DELETE | inotify.IN_MOVED_FROM | inotify.IN_MOVED_TO | inotify.IN_ATTRIB
# An empty folder in each capsule, which no command can rename.
PARKING = "/dev/mqueue"


def watch(request: Request[WatchFolders, None]) -> None:
    """Watch each folder before it is listed, so that none can turn up unnoticed."""
    with open("/proc/sys/fs/inotify/max_user_watches", "rb") as file:
        allowed = int(file.read()) // 2
    pending = list(map(os.fsencode, request.fields["paths"]))
    while pending:
        if (allowed := allowed - 1) < 0:
            raise Failure("its folders would take over half of fs.inotify.max_user_watches")
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            inotify.add_watch(
                request.fds[0], path := pending.pop(), CHANGES | inotify.IN_ONLYDIR | inotify.IN_DONT_FOLLOW
            )
            with os.scandir(path) as entries:
                pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    request.reply()


class Replaced(NamedTuple):
    """One of a capsule's overlays of a system folder."""

    part: RootPart
    entry: MountEntry
    fd: int


def _open_folders(root: int) -> Iterator[tuple[int, int]]:
    """Yield the device of each folder that a capsule's process stands in or has open, and that process's uid."""
    with closing(openat2("/proc", FOLDER, root=root, links=False)) as proc:
        for pid in filter(str.isdigit, os.listdir(proc)):
            with contextlib.suppress(OSError), closing(os.open(f"{pid}/fd", FOLDER, dir_fd=proc)) as fds:
                for name in ("../cwd", *os.listdir(fds)):
                    if stat.S_ISDIR((found := os.stat(name, dir_fd=fds)).st_mode):
                        yield found.st_dev, os.stat(pid, dir_fd=proc).st_uid


class Remount:
    """Replaces those overlays, and moves what is mounted within them. All that can fail is done first."""

    def __init__(self, fields: RemountParts, guarded: Container[str]) -> None:
        self._folder = fields["folder"]
        self._guarded = guarded
        self._root = os.open(f"/proc/{fields['pid']}/root", os.O_PATH)
        self._table = {entry.id: entry for entry in mount_table(fields["pid"])}
        self._old = list(filter(None, map(self._find, fields["parts"])))
        self._new: dict[str, int] = {}

    def _open(self, path: str) -> int:
        return openat2(path, os.O_PATH, root=self._root, links=False)

    def _find(self, part: RootPart) -> Replaced | None:
        """Find a part's overlay, unless the capsule has another mount there."""
        with contextlib.suppress(FileNotFoundError):
            entry = self._table[mount_id(fd := self._open(part["target"]))]
            if any(option.endswith(part["lower"][-1]) for option in entry.options):
                return Replaced(part, entry, fd)
        return None

    def _require_no_writers(self) -> None:
        """Refuse while an old overlay could still change its upper layer, which the new one would not notice."""
        uppers = {os.fstat(each.fd).st_dev: part_folders(self._folder, each.part["name"])[0] for each in self._old}
        for device, uid in _open_folders(self._root):
            # Other users can write only where root has made them a place.
            if (upper := uppers.get(device)) and (uid == os.stat(upper).st_uid or os.listdir(upper)):
                raise Failure("a process that may write there stands in one of its folders, or has one open")

    def _build(self, old: Replaced) -> int:
        upper, work = part_folders(f"../{self._folder}", old.part["name"])
        # Mounting empties the work folder, so it is not the old overlay's.
        if f"workdir={work}" in old.entry.options:
            work += "+"
        make_upper(upper, work, 0, 0)
        guard_host_folders([old.part], self._guarded)
        mount_overlay(f"../{STAGE}/root", old.part["lower"], upper, work, HOST_ROOT)
        return mounts.open_tree(f"../{STAGE}/root")

    def _place_of(self, path: str) -> int | None:
        """Open the place of a mount within the new overlays, if it lies within one."""
        for target in reversed(self._new):
            if path.startswith(f"{target}/"):
                try:
                    return openat2(path.removeprefix(target), os.O_PATH, root=self._new[target], links=False)
                except OSError:
                    raise Failure(f"the host has removed {path}, on which something is mounted") from None
        return None

    def _inner_mounts(self) -> Iterator[tuple[int, int | None]]:
        """Yield each other mount that lies on an old overlay, and its new place."""
        ids = {each.entry.id for each in self._old}
        for entry in self._table.values():
            if entry.parent in ids and entry.id not in ids:
                if mount_id(fd := self._open(entry.point)) != entry.id:
                    raise Failure(f"the mount on {entry.point} is covered")
                yield fd, self._place_of(entry.point)

    def run(self, pidfd: int) -> None:
        self._require_no_writers()
        mounts.unshare_mounts()
        os.chdir(LAYERS)
        places = []
        for old in self._old:
            places.append(self._place_of(old.part["target"]))
            self._new[old.part["target"]] = self._build(old)
        inner = list(self._inner_mounts())
        # A daemon that is killed now must not leave this half done.
        process.prctl(process.PR_SET_PDEATHSIG, 0)
        process.setns(pidfd, process.CLONE_NEWNS)
        parked = 0
        for old, place in zip(self._old, places, strict=True):
            # An old one must not pile up beneath the new, yet must stay attached until its inner mounts have left.
            if place is None and _try_to_move(old.fd, PARKING):
                parked += 1
            mounts.move_mount(self._new[old.part["target"]], place or self._open(old.part["target"]))
        for fd, place in inner:
            if place and not _try_to_move(fd, place):
                mounts.move_mount(mounts.open_tree(fd, recursive=True), place)
        for _ in range(parked):
            mounts.umount(PARKING)


def _try_to_move(mount: int, place: int | str) -> bool:
    """Move a mount, unless it is locked, as those that a capsule began with are."""
    try:
        mounts.move_mount(mount, place)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def remount(request: Request[RemountParts, None], guarded: Container[str]) -> None:
    Remount(request.fields, guarded).run(request.fds[0])
    request.reply()

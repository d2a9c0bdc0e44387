"""Recording a tree in the store, and bringing a tree back to a recorded one."""

import contextlib
import os
import stat

from capsule_client.trees.records import DEEPEST
from capsule_client.trees.removal import remove_tree

from ....link.failures import Failure
from ....linux.descriptors import closing
from ....linux.paths import FOLDER
from ..common.stacks import Node
from .store import LIVE, FolderRecord, Store, is_listing

type Entries = dict[str, os.stat_result]


def _entries(fd: int) -> Entries:
    with os.scandir(fd) as listed:
        return {each.name: each.stat(follow_symlinks=False) for each in listed}


def entries_at(fd: int, paths: list[str]) -> Entries:
    return {path: os.lstat(path, dir_fd=fd) for path in paths if os.access(path, os.F_OK, dir_fd=fd)}


def _attributes(fd: int) -> dict[str, str]:
    return {key: os.getxattr(fd, key).hex() for key in os.listxattr(fd) if key != "security.selinux"}


def record(store: Store, fd: int, entries: Entries, depth: int = 0) -> dict[str, str]:
    """Record these entries of a folder, and return the id of each."""
    if depth > DEEPEST:
        raise Failure(f"a tree is more than {DEEPEST} folders deep", "limitExceeded")
    ids = {}
    for name, found in entries.items():
        if stat.S_ISDIR(found.st_mode):
            with closing(os.open(name, FOLDER, dir_fd=fd)) as inner:
                held = record(store, inner, _entries(inner), depth + 1)
                facts = stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, found.st_mtime_ns
                ids[name] = store.add_listing(FolderRecord(*facts, _attributes(inner), held))
        else:
            ids[name] = store.known(found) or store.add_copy(Node(LIVE, fd, name, found))
    return ids


def _set_attributes(fd: int, wanted: FolderRecord) -> None:
    found, attributes = os.fstat(fd), _attributes(fd)
    facts = stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, found.st_mtime_ns, attributes
    if facts != wanted[:5]:
        os.fchown(fd, wanted.uid, wanted.gid)
        for key in attributes.keys() - wanted.attributes.keys():
            os.removexattr(fd, key)
        for key, value in wanted.attributes.items():
            os.setxattr(fd, key, bytes.fromhex(value))
        os.fchmod(fd, wanted.mode)
        os.utime(fd, ns=(wanted.modified_ns, wanted.modified_ns))


class Restorer:
    """Changes only what differs, so a pass that was cut short is finished by another."""

    def __init__(self, store: Store, top: int, *, links: bool = False, only_removes: bool = False) -> None:
        """With `links`, files are links to the store's copies, and so must never be written to."""
        self._store = store
        self._top = top
        self._links = links
        self._only_removes = only_removes
        # For each copy, the folder, name and inode of the first file that stands for it. Others are links to that.
        self._placed: dict[str, tuple[str, str, int]] = {}

    def restore(self, fd: int, present: Entries, wanted: dict[str, str], path: str = "") -> None:
        """Turn the entries that a folder has into those that are wanted."""
        for name in present.keys() - wanted.keys():
            remove_tree(name, fd)
        for name, id in wanted.items():
            found = present.get(name)
            if found and not self._can_stay(found, id, path, name):
                remove_tree(name, fd)
                found = None
            if self._only_removes and not found:
                continue
            if is_listing(id):
                if not found:
                    os.mkdir(name, 0o700, dir_fd=fd)
                with closing(os.open(name, FOLDER, dir_fd=fd)) as inner:
                    folder = self._store.listing(id)
                    self.restore(inner, _entries(inner), folder.entries, f"{path}{name}/")
                    _set_attributes(inner, folder)
            elif not found:
                self._place(fd, path, name, id)

    def _can_stay(self, found: os.stat_result, id: str, path: str, name: str) -> bool:
        if is_listing(id) or stat.S_ISDIR(found.st_mode):
            return is_listing(id) and stat.S_ISDIR(found.st_mode)
        if self._store.known(found) != id:
            return False
        return self._placed.setdefault(id, (path, name, found.st_ino))[2] == found.st_ino

    def _place(self, fd: int, path: str, name: str, id: str) -> None:
        store = self._store
        # Where a file has too many links, too long a path or another disk, a copy will do.
        with contextlib.suppress(OSError):
            if first := self._placed.get(id):
                os.link(first[0] + first[1], name, src_dir_fd=self._top, dst_dir_fd=fd, follow_symlinks=False)
                store.note(os.lstat(name, dir_fd=fd), id)
                return
            if self._links:
                os.link(id, name, src_dir_fd=store.fd, dst_dir_fd=fd, follow_symlinks=False)
                return
        store.copier.copy_as(Node(LIVE, store.fd, id, os.lstat(id, dir_fd=store.fd)), fd, name)
        store.note(found := os.lstat(name, dir_fd=fd), id)
        self._placed[id] = path, name, found.st_ino

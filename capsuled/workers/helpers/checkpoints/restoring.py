"""Laying a recorded tree out: in the place of a capsule's present one, or apart, to be read."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterable

from capsule_client.trees.removal import remove_tree

from ....linux.descriptors import closing
from ....linux.paths import FOLDER
from .listings import FolderRecord, Mismatch, has_links, is_listing
from .store import Store
from .surveying import read_attributes


def _set_attributes(fd: int, wanted: FolderRecord) -> None:
    found, attributes = os.fstat(fd), read_attributes(fd)
    facts = stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid, found.st_mtime_ns, attributes
    if facts != wanted[:5]:
        os.fchown(fd, wanted.uid, wanted.gid)
        for key in attributes.keys() - wanted.attributes.keys():
            os.removexattr(fd, key)
        for key, value in wanted.attributes.items():
            os.setxattr(fd, key, bytes.fromhex(value))
        os.fchmod(fd, wanted.mode)
        os.utime(fd, ns=(wanted.modified_ns, wanted.modified_ns))


def _build(store: Store, fd: int, differences: Iterable[Mismatch], place: Callable[[str, int, str], None]) -> None:
    """Make the new side of each difference. `place` makes a file, given its id, folder and name."""
    for each in differences:
        if is_listing(each.new):
            with contextlib.suppress(FileExistsError):
                os.mkdir(each.name, 0o700, dir_fd=fd)
            with closing(os.open(each.name, FOLDER, dir_fd=fd)) as inner:
                _build(store, inner, store.listings.differences(each.new, each.earlier), place)
                _set_attributes(inner, store.listings.get(each.new))
        elif each.new:
            place(each.new, fd, each.name)


def expand(store: Store, target: str, new: str, old: str | None, paths: Iterable[str] | None = None) -> None:
    """Lay out what the tree `new` has and `old` does not, or that beneath `paths`.

    The files are links to the store's copies, and so must never be written to.
    """

    def place(id: str, fd: int, name: str) -> None:
        with contextlib.suppress(OSError):
            return os.link(id, name, src_dir_fd=store.fd, dst_dir_fd=fd, follow_symlinks=False)
        # The store lies on another disk. Hard links must still share one file.
        if not has_links(id):
            return store.copy_out(id, fd, name)
        if not os.path.lexists(f"{target}/{id}"):
            store.copy_out(id, top, id)
        return os.link(id, name, src_dir_fd=top, dst_dir_fd=fd, follow_symlinks=False)

    differences = [each for each in store.listings.differences(new, old) if paths is None or each.name in paths]
    for folder in ("", *(os.path.dirname(each.name) for each in differences)):
        os.makedirs(f"{target}/{folder}", exist_ok=True)
    with closing(os.open(target, FOLDER)) as top:
        _build(store, top, differences, place)


class Restorer:
    """Changes only what differs, so a pass that was cut short is finished by another."""

    def __init__(self, store: Store, top: int, wanted: str, note: Callable[[os.stat_result, str], None]) -> None:
        """`note` is told of each file that is made, and of its id."""
        self._store = store
        self._top = top
        self._wanted = wanted
        self._note = note

    def restore(self, present: str, paths: list[str]) -> None:
        """Turn these paths of the tree `present` into those of the wanted one."""
        differences = [each for each in self._store.listings.differences(self._wanted, present) if each.name in paths]
        # All removals come first, since what has filled the disk may be among them.
        self._remove(self._top, differences)
        _build(self._store, self._top, differences, self._place)

    def _remove(self, fd: int, differences: Iterable[Mismatch]) -> None:
        for each in differences:
            if each.is_within:
                with closing(os.open(each.name, FOLDER, dir_fd=fd)) as inner:
                    self._remove(inner, self._store.listings.differences(each.new, each.old))
            elif each.old:
                remove_tree(each.name, fd)

    @functools.cached_property
    def _linked_paths(self) -> dict[str, list[str]]:
        """For each wanted file that has hard links, all of its paths."""
        paths: dict[str, list[str]] = {}
        for path, id in self._store.listings.walk(self._wanted):
            if has_links(id):
                paths.setdefault(id, []).append(path)
        return paths

    def _link(self, id: str, fd: int, name: str) -> bool:
        """Link to another of a file's paths, if one is there already."""
        for path in self._linked_paths[id]:
            # Where a file has too many links, or too long a path, a copy will do.
            with contextlib.suppress(OSError):
                os.link(path, name, src_dir_fd=self._top, dst_dir_fd=fd, follow_symlinks=False)
                return True
        return False

    def _place(self, id: str, fd: int, name: str) -> None:
        if not (has_links(id) and self._link(id, fd, name)):
            self._store.copy_out(id, fd, name)
        self._note(os.lstat(name, dir_fd=fd), id)

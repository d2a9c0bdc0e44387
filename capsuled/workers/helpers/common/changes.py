"""Finding what a capsule has changed, by comparing an overlay with its lower layers.

Runs in a helper, with the launcher's privileges.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from capsule_client.trees.holes import same_content

from ....link.layer_messages import Overlay
from ....link.overlay_messages import ChangeKind
from ....linux.descriptors import closing
from .stacks import Folder, Layer, Node, lower_layer, open_stack


class Change(NamedTuple):
    """An entry that was added, modified or deleted. Its nodes can be used only until the next change is asked for."""

    path: tuple[str, ...]
    old: Node | None
    new: Node | None

    @property
    def kind(self) -> ChangeKind:
        if self.old is None:
            return "added"
        return "deleted" if self.new is None else "modified"


def _same_content(old: Node, new: Node) -> bool:
    with closing(old.open()) as one, closing(new.open()) as other:
        return same_content(one, other)


def _same(old: Node, new: Node) -> bool:
    """Say whether two entries are equal in type, mode, owner and content.

    Being in the upper layer proves no change: a file that was only opened for writing is copied there too.
    """
    a = old.stat
    b = new.stat
    if (a.st_mode, a.st_uid, a.st_gid) != (b.st_mode, b.st_uid, b.st_gid):
        return False
    if stat.S_ISREG(a.st_mode):
        return os.path.samestat(a, b) or (a.st_size == b.st_size and _same_content(old, new))
    return not stat.S_ISLNK(a.st_mode) or old.target() == new.target()


class Walk:
    """Finds changes in the order of their paths, so a folder comes before what it holds."""

    def __init__(self, within: tuple[str, ...], after: tuple[str, ...]) -> None:
        """Look only beneath the path `within`, and past the path `after`."""
        self._within = within
        self._after = after

    def changes(self, new: Folder, old: Folder, path: tuple[str, ...]) -> Iterator[Change]:
        """Yield the differences between two folders, and beneath them. `path` is where they lie."""
        has_same_base = new.continues(old.unchanged())
        names = new.names(changed_only=has_same_base) | old.names(changed_only=has_same_base)
        for name in sorted(names):
            child = (*path, name)
            if child[: len(self._within)] == self._within[: len(child)] and child >= self._after[: len(child)]:
                with contextlib.suppress(FileNotFoundError):
                    yield from self._changes_at(new, old, child)

    def _changes_at(self, new: Folder, old: Folder, path: tuple[str, ...]) -> Iterator[Change]:
        """Yield the change to one entry, if there is one, and then those beneath it."""
        was = old.get(path[-1])
        now = new.get(path[-1])
        differs = not _same(was, now) if was and now else was is not now
        if differs and len(path) >= len(self._within) and path > self._after:
            yield Change(path, was, now)
        if (was and was.is_folder) or (now and now.is_folder):
            with contextlib.ExitStack() as stack:
                yield from self.changes(new.enter(path[-1], stack), old.enter(path[-1], stack), path)


def open_part(part: Overlay, prefix: str, stack: contextlib.ExitStack) -> Folder:
    """Open an overlay: its upper layer over stored layers or a volume."""
    return open_stack([(Layer(changed=True), part["upper"]), *map(lower_layer, part["lower"])], prefix, stack)


def split(path: str) -> tuple[str, ...]:
    """Split a path into its names."""
    return tuple(filter(None, path.split("/")))

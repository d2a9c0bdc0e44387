"""Finding what a capsule has changed, by comparing an overlay with its lower layers.

Runs in a helper, with the launcher's privileges; a host folder is read with the caller's rights.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from capsule_client.trees.holes import same_content

from ....link.failures import Failure
from ....link.helper_messages import HostSource, Overlay
from ....linux.descriptors import closing
from .baseline import Baseline
from .rights import acting_in, open_as, rights_of
from .stacks import Folder, Layer, Node, lower_layer, open_stack

ChangeKind = Literal["added", "modified", "deleted"]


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


def _same(old: Node, new: Node, *, on_host: bool) -> bool:
    """Say whether two entries are equal in type, mode, owner and content.

    Being in the upper layer proves no change: a file that was only opened for writing is copied there too.
    """
    a = old.stat
    b = new.stat
    if on_host:
        # Owners are mapped there, and set-id bits are never applied.
        if (a.st_mode ^ b.st_mode) & ~(stat.S_ISUID | stat.S_ISGID):
            return False
    elif (a.st_mode, a.st_uid, a.st_gid) != (b.st_mode, b.st_uid, b.st_gid):
        return False
    if stat.S_ISREG(a.st_mode):
        return os.path.samestat(a, b) or (a.st_size == b.st_size and _same_content(old, new))
    return not stat.S_ISLNK(a.st_mode) or old.target() == new.target()


class Walk:
    """Finds changes in the order of their paths, so a folder comes before what it holds."""

    def __init__(self, baseline: Baseline | None, within: tuple[str, ...] = (), after: tuple[str, ...] = ()) -> None:
        """Look only beneath the path `within`, and past the path `after`. Only a host folder has a baseline."""
        self._baseline = baseline
        self._within = within
        self._after = after
        # Called for each entry of the upper layer that is equal to the one beneath it.
        self.on_equal: Callable[[tuple[str, ...], Node, Node], None] | None = None

    def changes(self, new: Folder, old: Folder, path: tuple[str, ...]) -> Iterator[Change]:
        """Yield the differences between two folders, and beneath them. `path` is where they lie."""
        names = new.names(changed_only=True) if new.continues(old) else new.names() | old.names()
        for name in sorted(names):
            child = (*path, name)
            if child[: len(self._within)] == self._within[: len(child)] and child >= self._after[: len(child)]:
                with contextlib.suppress(FileNotFoundError):
                    yield from self._changes_at(new, old, child)

    def _is_the_hosts_doing(self, new: Folder, old: Folder, change: Change) -> bool:
        """Say whether an entry differs only because the host has changed it."""
        if not (self._baseline and new.levels and old.levels):
            return False
        if new.lacks(change.path[-1]):
            # The host has added it to a folder of which the capsule has a copy of its own.
            return self._baseline.has(change.path) is False
        return self._baseline.only_the_host_changed(*change)

    def _is_the_hosts_mode(self, change: Change) -> bool:
        """Say whether a folder differs only because the host has changed its mode.

        The capsule has a copy of each folder in which it has changed something, and that copy keeps the old mode.
        """
        path, was, now = change
        is_folder = was and now and was.is_folder and now.is_folder
        return bool(self._baseline and now and is_folder and self._baseline.has_its_mode(path, now.stat))

    def _changes_at(self, new: Folder, old: Folder, path: tuple[str, ...]) -> Iterator[Change]:
        """Yield the change to one entry, if there is one, and then those beneath it."""
        was = old.get(path[-1])
        now = new.get(path[-1])
        within_mount = Change(path[-old.depth - 1 :], was, now)
        if self._is_the_hosts_doing(new, old, within_mount):
            return
        differs = not _same(was, now, on_host=self._baseline is not None) if was and now else was is not now
        if not differs:
            if self.on_equal and was and now and now.layer.changed:
                self.on_equal(path, was, now)
        elif len(path) >= len(self._within) and path > self._after and not self._is_the_hosts_mode(within_mount):
            yield Change(path, was, now)
        if (was and was.is_folder) or (now and now.is_folder):
            with contextlib.ExitStack() as stack:
                yield from self.changes(new.enter(path[-1], stack), old.enter(path[-1], stack), path)


def open_host_folder(host: HostSource) -> tuple[Layer, int]:
    """Open the host folder beneath an overlay, unless another has taken its place since it was mounted."""
    rights = rights_of(host["caller"])
    fd = open_as(rights, host["path"])
    if os.fstat(fd).st_ino != host["inode"]:
        os.close(fd)
        raise Failure(f"{host['path']} is no longer the folder that was mounted", "conflict")
    return Layer(changed=False, rights=acting_in(fd, rights)), fd


def baseline_of(part: Overlay) -> Baseline:
    return Baseline(os.path.dirname(part["upper"]))


def open_part(part: Overlay, prefix: str, stack: contextlib.ExitStack) -> Folder:
    """Open an overlay: its upper layer over stored layers, a volume or a host folder."""
    layers: list[tuple[Layer, str | int]] = [(Layer(changed=True), part["upper"])]
    if part["host"]:
        layers.append(open_host_folder(part["host"]))
    else:
        layers += map(lower_layer, part["lower"])
    return open_stack(layers, prefix, stack)


def split(path: str) -> tuple[str, ...]:
    """Split a path into its names."""
    return tuple(filter(None, path.split("/")))


def renamed(folder: Folder, above: str = "") -> Iterator[str]:
    """Yield the paths of the outermost folders that were renamed, and are not back in their old place."""
    for name in folder.names(changed_only=True):
        if (node := folder.get(name)) and node.is_folder:
            with contextlib.ExitStack() as stack:
                inner = folder.enter(name, stack)
                path = above + name
                yield from renamed(inner, f"{path}/") if inner.source in (None, name, f"/{path}") else [path]

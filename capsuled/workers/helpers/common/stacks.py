"""Reading the layers of an overlay as the kernel would, without mounting them.

Runs in a helper, with the launcher's privileges. A capsule may be changing its upper layer meanwhile, so everything
goes by descriptor and no link is followed.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from capsule_client.trees.records import DEEPEST

from ....link.failures import Failure
from ....linux.paths import FOLDER, openat2


def is_whiteout(found: os.stat_result) -> bool:
    """Say whether an entry is a whiteout: the device 0:0, by which a layer hides a name of those beneath it."""
    return stat.S_ISCHR(found.st_mode) and found.st_rdev == 0


def is_public(mode: int) -> bool:
    """Say whether everyone may read an entry with this mode."""
    if stat.S_ISDIR(mode):
        return mode & 0o005 == 0o005
    return stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and bool(mode & 0o004))


class Layer(NamedTuple):
    """Says how to treat one layer of an overlay."""

    # Whether it holds changes, or what they are compared with.
    changed: bool
    # Whether it is one of the host's system folders, of which only what everyone may read counts.
    system: bool = False
    name: str = ""


def lower_layer(path: str, *, changed: bool = False) -> tuple[Layer, str]:
    """Describe a lower layer by its path. One that leads out of the store is a system folder of the host's."""
    return Layer(changed, system="/../" in path), path


class Node(NamedTuple):
    """One entry of one layer: the open folder that holds it, its name and its `stat`."""

    layer: Layer
    parent: int
    name: str
    stat: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.stat.st_mode)

    def open(self) -> int:
        return os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.parent)

    def target(self) -> str:
        """Read a symbolic link's target."""
        return os.readlink(self.name, dir_fd=self.parent)


def read_attribute(fd: int, name: str) -> bytes | None:
    """Return an extended attribute, or None if the file has none of that name."""
    try:
        return os.getxattr(fd, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise


class Folder:
    """One folder, merged from its counterparts in each layer, top first."""

    def __init__(self, levels: list[tuple[Layer, int]], prefix: str, top: Folder | None = None, depth: int = 0) -> None:
        """`levels` holds an open folder for each layer, and `prefix` begins the names of overlay attributes."""
        self.levels = levels
        self.prefix = prefix
        self.top = top or self
        self.depth = depth
        # Once it has been renamed, its old name or path.
        self.source: str | None = None
        if depth > DEEPEST:
            raise Failure(f"a tree is more than {DEEPEST} folders deep", "limitExceeded")

    def unchanged(self) -> Folder:
        """Return this folder as it is in the layers that hold no changes."""
        levels = [level for level in self.levels if not level[0].changed]
        return Folder(levels, self.prefix, None if self.top is self else self.top.unchanged(), self.depth)

    def continues(self, old: Folder) -> bool:
        """Say whether this folder is `old` with changes on top, rather than a replacement of it."""
        mine = self.unchanged().levels
        same = (os.path.sameopenfile(a[1], b[1]) for a, b in zip(mine, old.levels, strict=True))
        return len(mine) == len(old.levels) and all(same)

    def names(self, *, changed_only: bool = False) -> set[str]:
        """Return the names in all layers, or only in those that hold changes. Whiteouts are among them."""
        return {name for layer, fd in self.levels if layer.changed or not changed_only for name in os.listdir(fd)}

    def nodes(self, name: str) -> Iterator[Node]:
        """Yield each layer's entry of this name, top first."""
        for layer, fd in self.levels:
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(name, dir_fd=fd)
                if not layer.system or is_public(found.st_mode):
                    yield Node(layer, fd, name, found)

    def get(self, name: str) -> Node | None:
        """Return the entry that the overlay shows under a name, if any."""
        node = next(self.nodes(name), None)
        return None if node is None or is_whiteout(node.stat) else node

    def enter(self, name: str, stack: contextlib.ExitStack) -> Folder:
        """Open a subfolder, which is empty if there is none of that name. Its descriptors close with `stack`."""
        child = Folder([], self.prefix, self.top, self.depth + 1)
        for node in self.nodes(name):
            if not node.is_folder:
                break
            try:
                fd = openat2(name, FOLDER, root=node.parent, mounts=False)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                # An overlay does not show what is mounted within a layer.
                continue
            stack.callback(os.close, fd)
            child.levels.append((node.layer, fd))
            if read_attribute(fd, f"{self.prefix}opaque") == b"y":
                break
            # Only an upper layer has these: the folder was renamed, and the rest of it lies under its old name.
            if node.layer.changed and (source := read_attribute(fd, "trusted.overlay.redirect")):
                child.source = os.fsdecode(source)
                child.levels += self._beneath_upper(child.source, stack).levels
                break
        return child

    def _beneath_upper(self, path: str, stack: contextlib.ExitStack) -> Folder:
        """Open a renamed folder's old path in the lower layers."""
        start = self.top if path.startswith("/") else self
        folder = Folder(start.levels[1:], self.prefix)
        for name in filter(None, path.split("/")):
            folder = folder.enter(name, stack)
        return folder


def open_stack(layers: list[tuple[Layer, str]], prefix: str, stack: contextlib.ExitStack) -> Folder:
    """Open layers, given top first, as one folder. A layer that is missing counts as empty."""
    levels = []
    for layer, path in layers:
        with contextlib.suppress(FileNotFoundError):
            fd = os.open(path, FOLDER)
            stack.callback(os.close, fd)
            levels.append((layer, fd))
    return Folder(levels, prefix)

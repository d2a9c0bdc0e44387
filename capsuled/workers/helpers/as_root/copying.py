"""Copying a capsule's changes into a layer, or into a fork's upper layer. Runs with the launcher's privileges.

A layer never holds a redirect, so that layers can be merged: a renamed folder is written out whole. No file is a link
to another layer's, since that would show in its count of links, at which `gzip` balks.
"""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator

from capsule_client.trees.holes import copy_runs

from ....link.layer_messages import CopyOverlay, WriteLayer
from ....link.state_paths import LAYERS, layer_folder, manifest_file, overlay_folders
from ....linux.descriptors import closing
from ....linux.paths import FOLDER
from ...serving import Request
from ..common import durability
from ..common.changes import split
from ..common.stacks import Folder, Layer, Node, lower_layer, open_stack

FICLONE = 0x40049409
ENTRY_BYTES = 4096
Path = tuple[str, ...]


class Copier:
    """Copies entries into the folder `top`, with their owners, times, attributes and hard links."""

    def __init__(self, top: int, dropped_attributes: str | None, omitted: set[Path]) -> None:
        """`dropped_attributes` is a prefix of attributes to leave out. Folders in `omitted` are left out if empty."""
        self._top = top
        self._dropped = dropped_attributes
        self.omitted = omitted
        self._copies: dict[tuple[int, int], str] = {}
        self._reflinks = True
        # About the bytes that it has written.
        self.weight = 0

    def write_changes(self, new: Folder, old: Folder, target: int, path: Path) -> None:
        """Write into `target` the layer that, put on top of `old`, gives `new`."""
        continues = new.continues(old)
        if not continues and old.levels:
            os.setxattr(target, f"{new.prefix}opaque", b"y")
        for name in new.names(changed_only=continues):
            self.write_entry(new, old if continues else Folder([], new.prefix), name, target, path)

    def write_entry(self, new: Folder, old: Folder, name: str, target: int, path: Path) -> None:
        """Do that for one name."""
        node = new.get(name)
        if node is None:
            if old.get(name):
                os.mknod(name, stat.S_IFCHR, 0, dir_fd=target)
        elif not node.is_folder:
            self.copy(node, target, path)
        else:
            with contextlib.ExitStack() as stack:
                inner, was = new.enter(name, stack), old.enter(name, stack)
                # The place where something was mounted is no change.
                if (*path, name) not in self.omitted or was.levels or inner.names():
                    with self.folder(node, target) as fd:
                        self.write_changes(inner, was, fd, (*path, name))

    def copy_verbatim(self, source: int, target: int, path: Path) -> None:
        """Copy all that a folder holds as it is, whiteouts included."""
        for name in os.listdir(source):
            node = Node(Layer(changed=True), source, name, os.lstat(name, dir_fd=source))
            if node.is_folder:
                with self.folder(node, target) as fd, closing(os.open(name, FOLDER, dir_fd=source)) as inner:
                    self.copy_verbatim(inner, fd, (*path, name))
            else:
                self.copy(node, target, path)

    @contextlib.contextmanager
    def folder(self, node: Node, parent: int) -> Iterator[int]:
        """Make a folder for the block to fill, and then give it the attributes of `node`."""
        self.weight += ENTRY_BYTES
        os.mkdir(node.name, 0o700, dir_fd=parent)
        with closing(os.open(node.name, FOLDER, dir_fd=parent)) as fd, closing(node.open()) as source:
            yield fd
            self._copy_attributes(source, fd, node.stat)

    def copy(self, node: Node, parent: int, path: Path) -> None:
        """Copy an entry that is not a folder, or link to the copy of another of its links."""
        found = node.stat
        name = node.name
        self.weight += ENTRY_BYTES + found.st_blocks * 512
        if found.st_nlink > 1 and (first := self._copies.get((found.st_dev, found.st_ino))):
            # Where a file has too many links, or too long a path, a copy will do.
            with contextlib.suppress(OSError):
                os.link(first, name, src_dir_fd=self._top, dst_dir_fd=parent, follow_symlinks=False)
                return
        if found.st_nlink > 1:
            self._copies[found.st_dev, found.st_ino] = "/".join((*path, name))
        self.copy_as(node, parent, name)

    def copy_as(self, node: Node, parent: int, name: str) -> None:
        """Make a new entry that equals one that is not a folder."""
        found = node.stat
        if stat.S_ISREG(found.st_mode):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with closing(node.open()) as source, closing(os.open(name, flags, 0o600, dir_fd=parent)) as fd:
                self._copy_data(source, fd, found)
                self._copy_attributes(source, fd, found)
            return
        if stat.S_ISLNK(found.st_mode):
            os.symlink(node.target(), name, dir_fd=parent)
        else:
            # A FIFO, a socket or a whiteout. No device is ever made.
            os.mknod(name, found.st_mode, 0, dir_fd=parent)
            os.chmod(name, stat.S_IMODE(found.st_mode), dir_fd=parent)
        os.chown(name, found.st_uid, found.st_gid, dir_fd=parent, follow_symlinks=False)
        os.utime(name, ns=(found.st_atime_ns, found.st_mtime_ns), dir_fd=parent, follow_symlinks=False)

    def _copy_data(self, source: int, target: int, found: os.stat_result) -> None:
        """Copy a file's content, by sharing its blocks where the filesystem can."""
        if self._reflinks:
            try:
                fcntl.ioctl(target, FICLONE, source)
                return
            except OSError as error:
                self._reflinks = error.errno == errno.EXDEV
        copy_runs(source, target, found)

    def _copy_attributes(self, source: int, target: int, found: os.stat_result) -> None:
        """Copy owner, mode, attributes and times.

        The owner comes first, since changing it clears set-id bits and capabilities.
        """
        os.fchown(target, found.st_uid, found.st_gid)
        os.fchmod(target, stat.S_IMODE(found.st_mode))
        for key in os.listxattr(source):
            if key != "security.selinux" and not (self._dropped and key.startswith(self._dropped)):
                os.setxattr(target, key, os.getxattr(source, key))
        os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))


def parts_to_write(fields: WriteLayer, prefix: str) -> Iterator[tuple[str, Folder, Copier, int]]:
    """Make a layer, and yield for each overlay of a root: its name and files, a copier, and the folder to fill."""
    scratch = layer_folder(fields["scratch"])
    merged = tuple(f"{layer_folder(name)}/" for name in fields["merged"])
    os.mkdir(scratch)
    for part in fields["parts"]:
        layers = [(Layer(changed=True), part["upper"])]
        layers += [lower_layer(path, changed=path.startswith(merged)) for path in part["lower"]]
        depth = len(split(part["target"]))
        omitted = {split(path)[depth:] for path in fields["omitted"] if path.startswith(part["target"])}
        os.mkdir(target := f"{scratch}/{part['name']}")
        with contextlib.ExitStack() as stack, closing(os.open(target, FOLDER)) as top:
            yield part["name"], open_stack(layers, prefix, stack), Copier(top, prefix, omitted), top
        if os.listdir(target):
            os.utime(target, (0, 0))
        else:
            os.rmdir(target)


def copy_changes(fields: WriteLayer, prefix: str) -> int:
    """Write one layer that stands for a capsule's upper layers and for those in `merged`, and return its weight."""
    weight = 0
    for _, folder, copier, top in parts_to_write(fields, prefix):
        copier.write_changes(folder, folder.unchanged(), top, ())
        weight += copier.weight
    return weight


def write_layer(request: Request[WriteLayer, None], prefix: str) -> None:
    copy_changes(request.fields, prefix)
    request.reply()


def copy_overlay(request: Request[CopyOverlay, None]) -> None:
    """Copy an overlay mount's changes and manifest as they are, for another mount of the same folder."""
    source = request.fields["source"]
    target = request.fields["target"]
    old_upper, _ = overlay_folders(source)
    new_upper, _ = overlay_folders(target)
    os.makedirs(new_upper)
    with closing(os.open(old_upper, FOLDER)) as old, closing(os.open(new_upper, FOLDER)) as new:
        Copier(new, None, set()).copy_verbatim(old, new, ())
        os.fchown(new, os.fstat(old).st_uid, os.fstat(old).st_gid)
        os.fchmod(new, os.fstat(old).st_mode)
    with (
        contextlib.suppress(FileNotFoundError),
        open(manifest_file(source), "rb") as manifest,
        open(manifest_file(target), "wb") as copy,
    ):
        copy_runs(manifest.fileno(), copy.fileno(), os.fstat(manifest.fileno()))
    if request.fields["is_whole"]:
        durability.require_whole(source, if_marked=source.startswith(f"{LAYERS}/"))
        durability.mark_new(target)
        durability.flush_later(target)
    request.reply()

"""Writing a layer with only what has changed since an earlier capture, whose layers it then lies on."""

import contextlib
import os
import stat

from ....link.layer_messages import WriteLayer
from ....link.state_paths import CONTINUES, layer_folder
from ..as_root.copying import Copier, Path, parts_to_write
from ..common.stacks import Folder, Node
from .listings import Listings, Mismatch, has_links, is_listing

SLACK_BYTES = 1024 * 1024


class NeedsAll(Exception):
    """A layer with only the changes would not do."""


def require_worthwhile(listings: Listings, new: str, old: str, weight: int) -> None:
    """Check that the tree `new` can be written as changes to `old`, whose layers have this weight."""
    # They would keep too much that has been deleted.
    if weight > 2 * listings.weight(new) + SLACK_BYTES:
        raise NeedsAll
    # Renaming a folder can have a file written again without its other links.
    written = {id for _, id in listings.walk(new, old) if has_links(id)}
    if written and any(id in written for _, id in listings.walk(old)):
        raise NeedsAll


class DeltaWriter:
    """Writes one overlay's part of such a layer."""

    def __init__(self, listings: Listings, copier: Copier) -> None:
        self._listings = listings
        self._copier = copier

    def write(self, folder: Folder, new: str | None, old: str | None, target: int, path: Path) -> None:
        """Write how `folder` differs from the earlier capture. Listings describe the upper layer, now and then."""
        for each in self._listings.differences(new, old):
            if each.old is None:
                self._copier.write_entry(folder, folder.unchanged(), each.name, target, path)
            else:
                self._replace(folder, each, target, path)

    def _replace(self, folder: Folder, each: Mismatch, target: int, path: Path) -> None:
        """Write an entry that the earlier capture has in another version. A restore can bring back the image's own."""
        node = folder.get(each.name)
        if node is None:
            os.mknod(each.name, stat.S_IFCHR, 0, dir_fd=target)
        elif node.is_folder:
            with contextlib.ExitStack() as stack:
                self._replace_folder(node, folder.enter(each.name, stack), each, target, (*path, each.name))
        elif node.layer.system or (node.stat.st_nlink > 1 and not node.layer.changed):
            # A copy would no longer follow the host, or be one file with its links.
            raise NeedsAll
        else:
            self._copier.copy(node, target, path)

    def _replace_folder(self, node: Node, inner: Folder, each: Mismatch, target: int, path: Path) -> None:
        if each.is_within and path in self._copier.omitted and not self._has_entries(each):
            return
        # A folder of the image that the capsule had only written into, and now has not touched.
        is_back = each.new is None and is_listing(each.old) and not self._listings.get(each.old).marks
        with self._copier.folder(node, target) as fd:
            if each.is_within or is_back:
                self.write(inner, each.new, each.old, fd, path)
            elif inner.unchanged().levels and inner.source is None:
                # A folder of the image that the earlier capture hides.
                raise NeedsAll
            else:
                os.setxattr(fd, f"{inner.prefix}opaque", b"y")
                self._copier.write_changes(inner, Folder([], inner.prefix), fd, path)

    def _has_entries(self, each: Mismatch) -> bool:
        return bool(self._listings.entries(each.new) or self._listings.entries(each.old))


def mark_as_continuing(fields: WriteLayer) -> None:
    os.mknod(path := f"{layer_folder(fields['scratch'])}/{CONTINUES}")
    os.utime(path, (0, 0))


def write_delta(listings: Listings, fields: WriteLayer, prefix: str, new: str, old: str) -> int:
    """Write the layer, and return its weight. The listings have an entry for each part."""
    weight = 0
    for name, folder, copier, top in parts_to_write(fields | {"merged": []}, prefix):
        DeltaWriter(listings, copier).write(
            folder, listings.entries(new).get(name), listings.entries(old).get(name), top, ()
        )
        weight += copier.weight
    mark_as_continuing(fields)
    return weight

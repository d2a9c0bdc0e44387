"""Writing a layer with only what has changed since an earlier capture, whose layers it then lies on."""

import contextlib
import os
import stat

from ....link.layer_messages import WriteLayer
from ..as_root.copying import Copier, Path, parts_to_write
from ..common.stacks import Folder
from .listings import Listings, Mismatch, has_links, is_listing


def would_part_links(listings: Listings, new: str, old: str) -> bool:
    """Say whether a file would be written again without its other links. Renaming a folder can do that."""
    written = {id for _, id in listings.walk(new, old) if has_links(id)}
    return bool(written) and any(id in written for _, id in listings.walk(old))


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
        node, inner_path = folder.get(each.name), (*path, each.name)
        if node is None:
            os.mknod(each.name, stat.S_IFCHR, 0, dir_fd=target)
        elif not node.is_folder:
            self._copier.copy(node, target, path)
        else:
            was_plain = is_listing(each.old) and not self._listings.get(each.old).marks
            with contextlib.ExitStack() as stack:
                inner = folder.enter(each.name, stack)
                if each.is_within and inner_path in self._copier.omitted and not self._has_entries(each):
                    return
                with self._copier.folder(node, target) as fd:
                    if each.is_within or (each.new is None and was_plain):
                        self.write(inner, each.new, each.old, fd, inner_path)
                    else:
                        os.setxattr(fd, f"{folder.prefix}opaque", b"y")
                        self._copier.write_changes(inner, Folder([], folder.prefix), fd, inner_path)

    def _has_entries(self, each: Mismatch) -> bool:
        return bool(self._listings.entries(each.new) or self._listings.entries(each.old))


def write_delta(listings: Listings, fields: WriteLayer, prefix: str, new: str, old: str) -> int:
    """Write the layer, and return its weight. The listings have an entry for each part."""
    weight = 0
    for name, folder, copier, top in parts_to_write(fields | {"merged": []}, prefix):
        DeltaWriter(listings, copier).write(
            folder, listings.entries(new).get(name), listings.entries(old).get(name), top, ()
        )
        weight += copier.weight
    return weight

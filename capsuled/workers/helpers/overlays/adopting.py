"""Migrating an overlay of version 0.1.0, which lay on the host folder itself and had a file `baseline`.

The daemon gives it a stored copy of the folder as that is now. Where the host has changed an entry since the mount,
what both sides last agreed on is not known, and any change of the capsule's there is a conflict.
"""

import contextlib
import json
import os
import stat
from collections.abc import Iterator

from ....link.failures import Failure, printable
from ....link.overlay_messages import Adopt, HostOverlay
from ....link.state_paths import manifest_file, overlay_folders
from ...serving import Request
from ..common.stacks import Folder, Layer, open_stack
from .manifest import COPY, unknown
from .pair import Pair
from .paths import join
from .planning import Transfer


class Baseline:
    """The old record: each folder's inode, names and mode at the mount, and the times of what was applied."""

    def __init__(self, folder: str) -> None:
        self.listings: dict[str, tuple[int, set[str]]] = {}
        self.modes: dict[str, int] = {}
        self.applied_at: dict[str, int | None] = {}
        with contextlib.suppress(FileNotFoundError), open(f"{folder}/baseline", "rb") as lines:
            for line in lines:
                # A full disk or a kill may have cut a line short.
                with contextlib.suppress(ValueError):
                    self._learn(json.loads(line))

    def _learn(self, line: object) -> None:
        match line:
            case [str(path), int(inode), list(names)]:
                self.listings[path] = inode, set(names)
            case [str(path), "mode", int(mode)]:
                self.modes[path] = mode
            case [str(path), int() | None as changed, _]:
                self.applied_at[path] = changed
                parent, _, name = path.rpartition("/")
                if parent in self.listings:
                    (set.discard if changed is None else set.add)(self.listings[parent][1], name)


def _correct_folder(pair: Pair, baseline: Baseline, since: int, folder: str, *, is_moved: bool = False) -> None:
    """Turn the manifest of a folder as it is now into one of what both sides last agreed on."""
    listing = pair.host.listing(folder)
    inode, names = baseline.listings.get(folder, (None, None))
    if listing is None:
        return
    is_moved = inode != listing.folder.st_ino if inode else is_moved or listing.folder.st_ctime_ns > since
    for name in (names or set()) - listing.entries.keys():
        pair.manifest.agree(join(folder, name), unknown())
    for name, entry in list(pair.manifest.folder(folder).items()):
        path = join(folder, name)
        changed = listing.entries[name].st_ctime_ns if name in listing.entries else None
        if names is not None and name not in names:
            pair.manifest.agree(path, None)
        elif stat.S_ISDIR(entry.mode):
            pair.manifest.agree(path, entry._replace(mode=stat.S_IFDIR | baseline.modes.get(path, entry.mode)))
        elif is_moved or changed is None or (changed > since and changed != baseline.applied_at.get(path)):
            pair.manifest.agree(path, unknown())
        if stat.S_ISDIR(entry.mode):
            _correct_folder(pair, baseline, since, path, is_moved=is_moved)


def adopt(request: Request[Adopt, None], prefix: str) -> None:
    """Write the manifest of an old overlay that has just been given a stored copy."""
    overlay = request.fields["overlay"]
    with contextlib.suppress(FileNotFoundError):
        os.unlink(manifest_file(overlay["folder"]))
    with contextlib.ExitStack() as stack:
        pair = Pair(overlay, prefix, stack)
        _correct_folder(pair, Baseline(overlay["folder"]), request.fields["since"], "")
        for repository in list(pair.manifest.repositories):
            # With no value agreed on, a ref moves only forwards.
            pair.manifest.agree_on_refs(repository, {})
        Transfer(pair, COPY).compare()
        pair.manifest.commit()
    request.reply()


def _renamed(folder: Folder, above: str = "") -> Iterator[str]:
    for name in folder.names():
        if (node := folder.get(name)) and node.is_folder:
            with contextlib.ExitStack() as stack:
                inner = folder.enter(name, stack)
                path = join(above, name)
                yield from _renamed(inner, path) if inner.source in (None, name, f"/{path}") else [path]


def refuse_renamed(overlay: HostOverlay, prefix: str) -> None:
    """Refuse to apply a renamed folder that a live capsule still reads from the host, under its old name."""
    with contextlib.ExitStack() as stack:
        upper = open_stack([(Layer(changed=True), overlay_folders(overlay["folder"])[0])], prefix, stack)
        for path in _renamed(upper):
            cause = f"an older capsuled mounted this overlay, and {printable(path)} was renamed in it"
            raise Failure(f"{cause}; stop the capsule or fork it, and apply that", "unsupported")

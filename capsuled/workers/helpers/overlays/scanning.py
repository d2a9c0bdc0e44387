"""Finding what one side of an overlay has changed since both last agreed."""

import os
import re
import stat
from collections.abc import Container
from typing import NamedTuple

from .content import Contents, is_recent, stamp_of
from .hiding import Hiding
from .manifest import COPY, HOST, NO_KEYS, Agreed, Manifest
from .paths import join, parent_of
from .tree import Listing, Tree, is_folder

# What an apply or a sync builds under a name of its own, and what only a running git has.
TEMPORARY = re.compile(r"\.capsuled-[0-9a-f]{12}")
GITS_TEMPORARY = re.compile(r".*\.lock|gc\.pid|tmp_(?:obj|pack|idx|objdir).*|fsmonitor--daemon.*")


class Difference(NamedTuple):
    """An entry as both sides last agreed on it, and as one side has it now. None stands for no entry."""

    path: str
    base: Agreed | None
    found: os.stat_result | None


class Scan:
    """One pass over one side. A folder comes before what it holds."""

    def __init__(
        self, tree: Tree, side: int, manifest: Manifest, contents: Contents, hiding: Hiding, skipped: Container[str]
    ) -> None:
        """`hiding` applies to the host, and `skipped` holds the paths that are not looked at."""
        self._tree = tree
        self._side = side
        self._manifest = manifest
        self._contents = contents
        self._hiding = hiding
        self._skipped = skipped
        self.differences: list[Difference] = []
        # The key of each folder that has differences. It becomes true once they are all carried over.
        self.keys: dict[str, int] = {}
        self._visit("")

    def _key(self, listing: Listing) -> int:
        """Hash the times of a folder and of its entries, with the rules of what is hidden."""
        times = [found.st_ctime_ns + found.st_mtime_ns for found in listing.entries.values()]
        return hash((self._hiding.key if self._side == HOST else 0, stamp_of(listing.folder), *times))

    def _visit(self, path: str) -> None:
        keys = self._manifest.keys.get(path, NO_KEYS)
        if self._side == COPY and keys.stored and (found := self._tree.look(path)) and stamp_of(found) == keys.stored:
            # A change beneath it would have made the kernel copy this folder up.
            return
        listing = self._tree.listing(path)
        if listing is None:
            self._note_all_gone(path)
        elif (key := self._key(listing)) != keys[self._side]:
            latest = max(found.st_ctime_ns for found in (listing.folder, *listing.entries.values()))
            self._compare(path, listing, 0 if is_recent(latest) else key)
        elif keys.subfolders:
            for name in sorted(keys.subfolders.split("/")):
                if (inner := join(path, name)) not in self._skipped:
                    self._visit(inner)

    def _note_all_gone(self, folder: str) -> None:
        for name, base in sorted(self._manifest.folder(folder).items()):
            if (path := join(folder, name)) not in self._skipped:
                self.differences.append(Difference(path, base, None))
                if stat.S_ISDIR(base.mode):
                    self._note_all_gone(path)

    def _is_carried(self, path: str, name: str, found: os.stat_result) -> bool:
        """Say whether an entry is of a kind that is ever carried to the other side."""
        if stat.S_ISCHR(found.st_mode) or stat.S_ISBLK(found.st_mode) or (name[0] == "." and TEMPORARY.fullmatch(name)):
            return False
        return not (self._contents.is_gits(path) and GITS_TEMPORARY.fullmatch(name))

    def _compare(self, folder: str, listing: Listing, key: int) -> None:
        """Compare a folder's entries one by one, and record its key if none differs."""
        agreed = self._manifest.folder(folder)
        is_changed = False
        for name in sorted(listing.entries.keys() | agreed.keys()):
            path = join(folder, name)
            if path in self._skipped:
                key = 0
                continue
            base = agreed.get(name)
            found = listing.entries.get(name)
            if found and not self._is_carried(path, name, found):
                found = None
            if found and self._side == HOST and self._hiding.may_hide(path, is_folder(found)):
                # Whether it is hidden can change while the folder does not, and each scan must name it.
                key = 0
                found = None if self._hiding.hides(path, is_folder(found)) else found
            if not self._is_unchanged(path, base, found):
                is_changed = True
                self.differences.append(Difference(path, base, found))
            if is_folder(found):
                self._visit(path)
            elif base and stat.S_ISDIR(base.mode):
                self._note_all_gone(path)
        if is_changed:
            self.keys[folder] = key
        else:
            self.record_key(folder, key)

    def _is_unchanged(self, path: str, base: Agreed | None, found: os.stat_result | None) -> bool:
        if base is None or found is None:
            return base is None and found is None
        now = self._contents.matching(self._tree, self._side, path, found, base)
        if now and now is not base:
            self._manifest.restamp(path, self._side, now.stamps[self._side])
        return now is not None

    def record_key(self, folder: str, key: int) -> None:
        """Let later scans pass over a folder while it has this key, if all of its stamps can be relied on."""
        entries = self._manifest.folder(folder).values()
        if key and all(entry.stamps[self._side] or stat.S_ISDIR(entry.mode) for entry in entries):
            self._manifest.set_keys(folder, **{"host" if self._side == HOST else "copy": key})

    def record_keys(self, carried: Container[str]) -> None:
        """Record the keys of the folders all of whose differences are among the paths that were carried over."""
        spoiled = {parent_of(each.path) for each in self.differences if each.path not in carried}
        for folder in self.keys.keys() - spoiled:
            self.record_key(folder, self.keys[folder])

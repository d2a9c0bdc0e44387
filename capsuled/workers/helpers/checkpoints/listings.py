"""Trees as listings: each describes one version of a folder, and is named by its content.

So two trees share all that is equal, and comparing them costs as much as they differ. A listing's entries are ids: of
another listing (`d…`), or of one version of a file (`f…`, `h…` if it has hard links, and `w` for any whiteout).
Capsules outlive upgrades, so this format is stored data.
"""

import json
import marshal
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import stringzilla

from ..common.durability import this_boot

WHITEOUT = "w"


class FolderRecord(NamedTuple):
    """A folder's attributes, and the id of each entry."""

    mode: int
    uid: int
    gid: int
    modified_ns: int
    # The values are in hex.
    attributes: dict[str, str]
    entries: dict[str, str]
    # About the bytes of its own files and entries.
    weight: int = 0

    @property
    def marks(self) -> dict[str, str]:
        """The attributes by which an overlay knows which lower folder, if any, this one continues."""
        names = (".overlay.opaque", ".overlay.redirect")
        return {key: value for key, value in self.attributes.items() if key.endswith(names)}


class Mismatch(NamedTuple):
    """A name that has another id, or none, in one of two listings."""

    name: str
    new: str | None
    old: str | None
    # Whether both are folders that continue the same lower one, so that they differ only within.
    is_within: bool

    @property
    def earlier(self) -> str | None:
        """The listing with which to compare the new one."""
        return self.old if self.is_within else None


def is_listing(id: str | None) -> TypeGuard[str]:
    return id is not None and id[0] == "d"


def has_links(id: str) -> bool:
    return id[0] == "h"


class Listings:
    """Reads listings: from memory, or else from the files in `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # What an earlier boot wrote may be torn, so its names are never used again.
        self._boot = this_boot()
        self._parsed: dict[str, FolderRecord] = {}
        self.texts: dict[str, bytes] = {}

    def add(self, listing: FolderRecord) -> str:
        text = json.dumps(listing, sort_keys=True).encode()
        id = f"d{stringzilla.sha256(self._boot + text).hex()[:32]}"
        self.texts[id] = text
        return id

    def add_top(self, entries: dict[str, str]) -> str:
        """Add the top of a tree, whose entries are paths within a capsule's folder."""
        return self.add(FolderRecord(0, 0, 0, 0, {}, entries))

    def get(self, id: str) -> FolderRecord:
        if id not in self._parsed:
            if id not in self.texts:
                with open(f"{self._folder}/{id}", "rb") as file:
                    self.texts[id] = zlib.decompress(file.read())
            self._parsed[id] = FolderRecord(*json.loads(self.texts[id]))
        return self._parsed[id]

    def entries(self, id: str | None) -> dict[str, str]:
        return self.get(id).entries if id else {}

    def differences(self, new: str | None, old: str | None) -> Iterator[Mismatch]:
        """Compare two folders' own entries. None stands for an empty folder."""
        if new == old:
            return
        ours, theirs = self.entries(new), self.entries(old)
        for name in ours | theirs:
            if (one := ours.get(name)) != (other := theirs.get(name)):
                is_within = is_listing(one) and is_listing(other) and self.get(one).marks == self.get(other).marks
                yield Mismatch(name, one, other, is_within)

    def walk(self, new: str, old: str | None = None, path: str = "") -> Iterator[tuple[str, str]]:
        """Yield the path and id of all that is in the tree `new`, and not at the same place in `old`."""
        for each in self.differences(new, old):
            if each.new:
                yield path + each.name, each.new
                if is_listing(each.new):
                    yield from self.walk(each.new, each.earlier, f"{path}{each.name}/")

    def weight(self, id: str) -> int:
        return sum(self.get(each).weight for each in self._of_tree(id))

    def _of_tree(self, id: str) -> dict[str, bytes]:
        inner = filter(is_listing, self.get(id).entries.values())
        return {id: self.texts[id]} | {key: text for each in inner for key, text in self._of_tree(each).items()}

    def save_tree(self, id: str, path: str) -> None:
        """Write all of a tree's listings to one file, which is good for this boot."""
        with open(path, "wb") as file:
            file.write(marshal.dumps((id, self._of_tree(id))))

    def load_tree(self, path: str) -> str:
        with open(path, "rb") as file:
            id, texts = marshal.loads(file.read())
        self.texts |= texts
        return str(id)

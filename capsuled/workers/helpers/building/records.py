"""The stream in which one helper passes files to another: a line of JSON for each entry, and then a file's bytes."""

from typing import NamedTuple

BLOCK = 1024 * 1024
# These are no entries. The first two come before those of one source, and have its name as their path.
TREE, SINGLE, END = "tree", "single", "end"
FOLDER, FILE, SYMLINK, HARD_LINK, FIFO = "folder", "file", "symlink", "link", "fifo"


class CopiedEntry(NamedTuple):
    kind: str
    # Within its source, whose own is empty.
    path: str = ""
    mode: int = 0
    uid: int = 0
    gid: int = 0
    size: int = 0
    # What a link leads to.
    target: str = ""
    # In hex, by name.
    attributes: dict[str, str] = {}
    # Last, since it is no part of a digest.
    modified_ns: int = 0

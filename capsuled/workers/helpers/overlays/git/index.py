"""Reading git's index, in the versions 2 to 4 of gitformat-index(5)."""

import contextlib
import struct
from typing import NamedTuple

STAT_BYTES = 40
EXTENDED = 0x4000
LONGEST_NAME = 0xFFF
# The sizes of SHA-1 and SHA-256. The file does not say which it has.
ID_SIZES = (20, 32)


class Index(NamedTuple):
    paths: list[bytes]
    # For each path, the id of its object.
    ids: list[bytes]
    # Each entry's mode, object, flags and path, without the times and inodes that a refresh rewrites.
    staged: bytes
    # The tree that committing it would make, where git has noted that.
    tree: str | None


def read_offset(data: bytes, at: int) -> tuple[int, int]:
    """Decode a number as packs and indexes write an offset, and return it with the position after it."""
    value = data[at] & 0x7F
    while data[at] & 0x80 and value < 2**56:
        at += 1
        value = (value + 1) << 7 | data[at] & 0x7F
    return value, at + 1


def _extensions(data: bytes, at: int, id_size: int) -> dict[bytes, bytes]:
    found = {}
    while at + 8 <= len(data) - id_size:
        name, size = struct.unpack_from(">4sI", data, at)
        found[name] = data[at + 8 : at + 8 + size]
        at += 8 + size
    return found


def _parse(data: bytes, id_size: int) -> Index:
    version, count = struct.unpack_from(">II", data, 4)
    paths = []
    ids = []
    staged: list[bytes] = []
    path = b""
    at = 12
    for _ in range(count):
        flags_at = at + STAT_BYTES + id_size
        flags = data[flags_at] << 8 | data[flags_at + 1]
        name_at = flags_at + (4 if flags & EXTENDED else 2)
        staged += data[at + 24 : at + 28], data[at + STAT_BYTES : name_at]
        if version == 4:
            dropped, name_at = read_offset(data, name_at)
            end = data.index(0, name_at)
            path = path[: len(path) - dropped] + data[name_at:end]
            at = end + 1
        else:
            end = data.index(0, name_at)
            path = data[name_at:end]
            at += (end - at + 8) & ~7
        if flags & LONGEST_NAME != len(path):
            raise ValueError("an entry's name has another length than its flags say")
        paths.append(path)
        ids.append(data[flags_at - id_size : flags_at])
    extensions = _extensions(data, at, id_size)
    counts, _, rest = extensions.get(b"TREE", b"-").partition(b"\n")
    tree = None if b"-" in counts else rest[:id_size].hex()
    # A split index has most of its entries in the file that this extension names.
    return Index(paths, ids, b"".join([*staged, *paths, extensions.get(b"link", b"")]), tree)


def parse_index(data: bytes) -> Index | None:
    """Parse an index, or return None if the bytes are not one."""
    if data.startswith(b"DIRC"):
        for id_size in ID_SIZES:
            with contextlib.suppress(ValueError, IndexError, struct.error):
                return _parse(data, id_size)
    return None

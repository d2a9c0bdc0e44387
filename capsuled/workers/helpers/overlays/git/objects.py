"""Reading commits from git's loose objects and packs, as gitformat-pack(5) describes them. Every size is bounded."""

import bisect
import contextlib
import heapq
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from capsule_client.trees.records import DEEPEST

from .....linux.descriptors import closing
from ..paths import join
from ..tree import Tree
from .index import read_offset

LARGEST_COMMIT = 1024 * 1024
LONGEST_CHAIN = 100
MOST_WALKED = 20_000
# Commits' dates may be out of order by this many seconds.
CLOCK_SKEW = 86_400
FOLDER_MODE = b"40000"
NAMES_AT = 8 + 256 * 4
OFFSET_DELTA = 6
NAME_DELTA = 7
OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
MALFORMED = (OSError, ValueError, IndexError, struct.error, zlib.error)


class Commit(NamedTuple):
    id: str
    tree: str
    parents: list[str]
    time: int
    subject: str


def _inflate(fd: int, at: int) -> bytes:
    stream = zlib.decompressobj()
    data = b""
    for offset in range(at, at + LARGEST_COMMIT, 4096):
        data += stream.decompress(os.pread(fd, 4096, offset), LARGEST_COMMIT)
        if stream.eof:
            return data
        if len(data) >= LARGEST_COMMIT:
            break
    raise ValueError("an object is too large for a commit")


def _skip_number(data: bytes, at: int) -> int:
    while data[at] & 0x80:
        at += 1
    return at + 1


def _apply_delta(base: bytes, delta: bytes) -> bytes:
    result = bytearray()
    at = _skip_number(delta, _skip_number(delta, 0))
    while at < len(delta) and len(result) < LARGEST_COMMIT:
        command = delta[at]
        at += 1
        if command & 0x80:
            fields = bytearray(7)
            for place in (place for place in range(7) if command >> place & 1):
                fields[place] = delta[at]
                at += 1
            start = int.from_bytes(fields[:4], "little")
            result += base[start : start + (int.from_bytes(fields[4:], "little") or 0x10000)]
        else:
            result += delta[at : at + command]
            at += command
    return bytes(result)


def _find_in_index(index: int, id: bytes) -> int | None:
    """Return where a pack has an object, given its open index."""
    (count,) = struct.unpack(">I", os.pread(index, 4, NAMES_AT - 4))

    def name_at(place: int) -> bytes:
        return os.pread(index, len(id), NAMES_AT + place * len(id))

    place = bisect.bisect_left(range(count), id, key=name_at)
    if place == count or name_at(place) != id:
        return None
    offsets = NAMES_AT + count * (len(id) + 4)
    offset = int.from_bytes(os.pread(index, 4, offsets + place * 4))
    return int.from_bytes(os.pread(index, 8, offsets + count * 4 + (offset - 2**31) * 8)) if offset >> 31 else offset


def _unpack(pack: int, index: int, at: int, id_size: int, depth: int = 0) -> bytes:
    header = os.pread(pack, 64, at)
    kind = header[0] >> 4 & 7
    start = _skip_number(header, 0)
    if kind not in (OFFSET_DELTA, NAME_DELTA):
        return _inflate(pack, at + start)
    base: int | None
    if kind == OFFSET_DELTA:
        distance, start = read_offset(header, start)
        base = at - distance
    else:
        base = _find_in_index(index, header[start : start + id_size])
        start += id_size
    if base is None or depth > LONGEST_CHAIN:
        raise ValueError("a delta has no base")
    return _apply_delta(_unpack(pack, index, base, id_size, depth + 1), _inflate(pack, at + start))


def _parse_commit(id: str, data: bytes) -> Commit | None:
    headers, _, message = data.decode(errors="replace").partition("\n\n")
    if match := re.match(r"tree (\w+)\n((?:parent \w+\n)*)author .*\ncommitter .* ([0-9]{1,18}) \S+", headers):
        return Commit(id, match[1], match[2].split()[1::2], int(match[3]), message.partition("\n")[0])
    return None


class Objects:
    """The objects of one repository, on one side."""

    def __init__(self, tree: Tree, repository: str) -> None:
        self._tree = tree
        self._folder = join(repository, "objects")
        self._packs: list[str] | None = None

    def read(self, id: str) -> bytes:
        """Return an object's content, which is empty if this side does not have it."""
        with contextlib.suppress(*MALFORMED), closing(self._tree.open(f"{self._folder}/{id[:2]}/{id[2:]}")) as fd:
            return _inflate(fd, 0).partition(b"\0")[2]
        if self._packs is None:
            listing = self._tree.listing(f"{self._folder}/pack")
            self._packs = [name[:-4] for name in (listing.entries if listing else ()) if name.endswith(".idx")]
        for name in self._packs:
            path = f"{self._folder}/pack/{name}"
            with contextlib.suppress(*MALFORMED), closing(self._tree.open(f"{path}.idx")) as index:
                if at := _find_in_index(index, bytes.fromhex(id)):
                    with closing(self._tree.open(f"{path}.pack")) as pack:
                        return _unpack(pack, index, at, len(id) // 2)
        return b""

    def commit(self, id: str | None) -> Commit | None:
        """Read a commit, or return None if this side has none of that id."""
        return _parse_commit(id, self.read(id)) if id and OBJECT_ID.fullmatch(id) else None


def history(find: Callable[[str], Commit | None], tip: str) -> Iterator[Commit]:
    """Yield a commit and its ancestors, newest first, up to those that `find` does not give."""
    seen = {tip}
    waiting = [(0, commit)] if (commit := find(tip)) else []
    while waiting and len(seen) < MOST_WALKED:
        _, commit = heapq.heappop(waiting)
        yield commit
        for id in set(commit.parents) - seen:
            seen.add(id)
            if parent := find(id):
                heapq.heappush(waiting, (-parent.time, parent))


def descends(find: Callable[[str], Commit | None], tip: str, ancestor: str) -> bool:
    """Say whether a commit is known to have another among its ancestors."""
    goal = find(ancestor)
    for commit in history(find, tip):
        if ancestor in commit.parents:
            return True
        if goal and commit.time < goal.time - CLOCK_SKEW:
            break
    return False


def deleted_paths(read: Callable[[str], bytes], old: str, new: str | None, depth: int = 0) -> Iterator[str]:
    """Yield the files that the tree `old` has, and `new` does not."""
    if old == new or depth > DEEPEST:
        return
    entry = re.compile(rb"(\d+) ([^\0]+)\0(.{%d})" % (len(old) // 2), re.DOTALL)
    kept = {name: (mode, id) for mode, name, id in entry.findall(read(new) if new else b"")}
    for mode, name, id in entry.findall(read(old)):
        if mode == FOLDER_MODE:
            other = kept[name][1].hex() if name in kept and kept[name][0] == FOLDER_MODE else None
            yield from (f"{os.fsdecode(name)}/{path}" for path in deleted_paths(read, id.hex(), other, depth + 1))
        elif name not in kept:
            yield os.fsdecode(name)

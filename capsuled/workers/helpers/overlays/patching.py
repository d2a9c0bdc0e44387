"""Writing an overlay's changes as a patch that `git apply` takes."""

import base64
import collections
import contextlib
import difflib
import hashlib
import os
import re
import stat
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from ....link.failures import Failure, printable
from ....link.overlay_messages import Select
from ...serving import Request
from .git.checkouts import checkout_at
from .pair import Pair
from .reviewing import plan_apply
from .tree import LARGEST_READ, Tree

CONTEXT = 3
# Matching takes time that grows with the number of pairs of lines. What cannot be split below this is replaced whole.
MOST_PAIRS = 1_000_000
MOST_SPLITS = 32
LINK = b"120000"
BINARY_LINE = 52
LENGTH_CODES = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
NO_NEWLINE = b"\n\\ No newline at end of file\n"


class GitFile(NamedTuple):
    """A file or link as git sees it."""

    mode: bytes
    data: bytes


def _read(tree: Tree, path: str, found: os.stat_result | None) -> GitFile | None:
    """Read an entry, or return None for a kind that git does not keep, such as a folder."""
    if found and stat.S_ISLNK(found.st_mode):
        return GitFile(LINK, os.fsencode(tree.read_link(path)))
    if not (found and stat.S_ISREG(found.st_mode)):
        return None
    if (data := tree.read(path)) is None:
        cause = f"{printable(path)} cannot be read, or has more than {LARGEST_READ >> 20} MiB"
        raise Failure(f"{cause}; ask for a patch of other paths", "limitExceeded")
    return GitFile(b"100755" if found.st_mode & stat.S_IXUSR else b"100644", data)


def _quote(name: bytes) -> bytes:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % ord(match[0]), name)
    return name if escaped == name else b'"%b"' % escaped


def _equal_ends(old: list[bytes], new: list[bytes]) -> tuple[int, int]:
    """Count the lines that are equal at the start, and at the end of what is left."""
    most = min(len(old), len(new))
    start = next((count for count in range(most) if old[count] != new[count]), most)
    return start, next((count for count in range(most - start) if old[-count - 1] != new[-count - 1]), most - start)


class LineMatcher(difflib.SequenceMatcher[bytes]):
    """Groups differences into hunks as its base class does, but finds the equal lines in bounded time."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])
        self._blocks: list[difflib.Match] = []
        for i, k, size in _blocks(old, new, 0, 0):
            last = self._blocks[-1] if self._blocks else None
            if last and (last.a + last.size, last.b + last.size) == (i, k):
                self._blocks[-1] = last._replace(size=last.size + size)
            elif size:
                self._blocks.append(difflib.Match(i, k, size))
        self._blocks.append(difflib.Match(len(old), len(new), 0))

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _blocks(old: list[bytes], new: list[bytes], i: int, k: int, depth: int = 0) -> Iterator[tuple[int, int, int]]:
    """Yield the runs of equal lines in two lists that begin at the lines `i` and `k`.

    Long lists are split at a line that each has once.
    """
    start, end = _equal_ends(old, new)
    yield i, k, start
    a, b = old[start : len(old) - end], new[start : len(new) - end]
    i += start
    k += start
    if len(a) * len(b) <= MOST_PAIRS:
        yield from ((i + x, k + y, size) for x, y, size in difflib.SequenceMatcher(None, a, b).get_matching_blocks())
    elif depth < MOST_SPLITS:
        in_a, in_b = collections.Counter(a), collections.Counter(b)
        if unique := [x for x, line in enumerate(a) if in_a[line] == in_b[line] == 1]:
            x = unique[len(unique) // 2]
            y = b.index(a[x])
            yield from _blocks(a[:x], b[:y], i, k, depth + 1)
            yield from _blocks(a[x:], b[y:], i + x, k + y, depth + 1)
    yield i + len(a), k + len(b), end


def _hunks(old: bytes, new: bytes) -> Iterator[bytes]:
    a, b = (re.findall(rb"[^\n]*\n|[^\n]+", data) for data in (old, new))
    for group in LineMatcher(a, b).get_grouped_opcodes(CONTEXT):
        yield b"@@ -%b +%b @@\n" % (_range(group[0][1], group[-1][2]), _range(group[0][3], group[-1][4]))
        for tag, i, j, k, m in group:
            marked = [(b" ", a[i:j])] if tag == "equal" else [(b"-", a[i:j]), (b"+", b[k:m])]
            yield from (
                mark + line + (b"" if line.endswith(b"\n") else NO_NEWLINE) for mark, lines in marked for line in lines
            )


def _range(start: int, end: int) -> bytes:
    return b"%d" % end if end == start + 1 else b"%d,%d" % (start + (end > start), end - start)


def _binary(data: bytes) -> Iterator[bytes]:
    yield b"GIT binary patch\nliteral %d\n" % len(data)
    packed = zlib.compress(data)
    for offset in range(0, len(packed), BINARY_LINE):
        piece = packed[offset : offset + BINARY_LINE]
        yield b"%c%b\n" % (LENGTH_CODES[len(piece) - 1], base64.b85encode(piece, pad=True))
    yield b"\n"


def _object_id(blob: GitFile | None, algorithm: str) -> bytes:
    digest = hashlib.new(algorithm, b"blob %d\0%b" % (len(blob.data), blob.data) if blob else b"").hexdigest()
    return digest.encode() if blob else b"0" * len(digest)


def file_patch(path: bytes, old: GitFile | None, new: GitFile | None, algorithm: str) -> Iterator[bytes]:
    """Yield the patch for one path, in pieces. `algorithm` is the hash that the repository names objects by."""
    if old == new:
        return
    if old and new and (old.mode == LINK) != (new.mode == LINK):
        yield from file_patch(path, old, None, algorithm)
        yield from file_patch(path, None, new, algorithm)
        return
    before, after = _quote(b"a/" + path), _quote(b"b/" + path)
    yield b"diff --git %b %b\n" % (before, after)
    if old and new and old.mode != new.mode:
        yield b"old mode %b\nnew mode %b\n" % (old.mode, new.mode)
    elif not (old and new):
        yield b"deleted file mode %b\n" % old.mode if old else b"new file mode %b\n" % (new.mode if new else b"")
    old_data, new_data = (blob.data if blob else b"" for blob in (old, new))
    if old_data == new_data:
        return
    if b"\0" in old_data or b"\0" in new_data:
        yield b"index %b..%b\n" % (_object_id(old, algorithm), _object_id(new, algorithm))
        yield from _binary(new_data)
        return
    # A tab says where a name with spaces ends.
    end = b"\t\n" if b" " in path else b"\n"
    yield b"--- " + (before + end if old else b"/dev/null\n")
    yield b"+++ " + (after + end if new else b"/dev/null\n")
    yield from _hunks(old_data, new_data)


def _hash_algorithm(pair: Pair) -> str:
    checkout = checkout_at(pair.read_on_host, pair.host_path)
    config = checkout and pair.read_on_host(f"{checkout.common}/config")
    return "sha256" if re.search(rb"(?i)objectformat\s*=\s*sha256", config or b"") else "sha1"


def write_patch(request: Request[Select, None], prefix: str) -> None:
    """Write the patch of what an apply would write, but for git's own files, to the request's pipe."""
    fields = request.fields
    with contextlib.ExitStack() as stack, open(request.fds[0], "wb") as pipe:
        pair = Pair(fields["overlay"], prefix, stack)
        plan, steps = plan_apply(pair, fields["only"], skip_ignored=fields["skip_ignored"])
        plan.finish()
        algorithm = _hash_algorithm(pair) if steps else ""
        for step in steps:
            if not pair.contents.is_gits(f"{step.path}/"):
                old = _read(pair.host, step.path, step.old)
                new = _read(pair.copy, step.path, step.new)
                pipe.writelines(file_patch(os.fsencode(step.path), old, new, algorithm))
    request.reply()

"""Finding what a `COPY` selects beneath `/`, which is the tree that this helper is shut in."""

import contextlib
import functools
import io
import os
import stat
import tarfile
import time
from collections.abc import Callable, Iterator
from typing import IO

from ....link.build_messages import Selection
from ....link.failures import Failure, printable
from ..as_caller import formats
from . import records
from .patterns import WILDCARDS, Position, compile_part
from .records import CopiedEntry

# An entry and, for a file, what opens its content.
type Selected = tuple[CopiedEntry, Callable[[], IO[bytes]] | None]

KINDS = {
    stat.S_IFDIR: records.FOLDER,
    stat.S_IFREG: records.FILE,
    stat.S_IFLNK: records.SYMLINK,
    stat.S_IFIFO: records.FIFO,
}
CAPABILITIES = "security.capability"


def _open(path: str) -> IO[bytes]:
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0)


def _clean(path: str) -> str:
    """Write a path from the top, with no `..` that could lead above it and no slash before it."""
    return os.path.normpath(f"/{path}").lstrip("/")


def _open_archive(path: str) -> tarfile.TarFile | None:
    """Open a file as a tar, perhaps a compressed one, if that is what it is."""
    file = open(path, "rb")  # noqa: SIM115 - open for as long as the archive is
    with contextlib.suppress(*formats.DAMAGE, OSError):
        archive = tarfile.TarFile(fileobj=formats.decompressed(file))
        if archive.firstmember:  # type: ignore[attr-defined]
            return archive
    file.close()
    return None


def _members(archive: tarfile.TarFile) -> Iterator[Selected]:
    for member in archive:
        tests = {records.FOLDER: member.isdir, records.FILE: member.isreg, records.SYMLINK: member.issym}
        tests |= {records.HARD_LINK: member.islnk, records.FIFO: member.isfifo}
        if kind := next((kind for kind, test in tests.items() if test()), None):
            target = _clean(member.linkname) if member.islnk() else member.linkname
            owner = member.uid, member.gid
            size, modified = member.size * member.isreg(), int(member.mtime * 1e9)
            entry = CopiedEntry(kind, _clean(member.name), member.mode & 0o7777, *owner, size, target, {}, modified)
            yield entry, functools.partial(archive.extractfile, member) if member.isreg() else None  # type: ignore[misc]


class Selector:
    """Selects in one tree."""

    def __init__(self, ignored: list[str], *, is_image: bool, skipped: os.stat_result | None = None) -> None:
        """An image's files keep their owners and hard links. The folder `skipped` is left out."""
        self._ignored = Position.at_top(ignored)
        self._is_image = is_image
        self._skipped = skipped
        self._linked: dict[tuple[int, int], str] = {}

    def _is_there(self, path: str) -> bool:
        """Say whether a path leads to something that is not ignored."""
        if not os.path.exists(f"/{path}"):
            return False
        for position in map(self._ignored.follow, (path, os.path.realpath(f"/{path}"))):
            if position.is_excluded and not (os.path.isdir(f"/{path}") and position.may_hold_exceptions):
                return False
        return True

    def _matches(self, pattern: str, *, crosses_folders: bool) -> list[str]:
        """List the paths that a source stands for. One with no wildcard must be there."""
        path = _clean(pattern)
        if not WILDCARDS.search(path):
            if not self._is_there(path):
                why = "is left out by .dockerignore" if os.path.exists(f"/{path}") else "is not there"
                raise Failure(f"{printable(pattern)} {why}", "notFound")
            return [path]
        found = [""]
        for part in path.split("/"):
            folders = [each for each in found if os.path.isdir(f"/{each}")]
            if part == "**" and crosses_folders:
                found = [_clean(inner) for each in folders for inner, _, _ in os.walk(f"/{each}")]
            else:
                matches = compile_part(part).match
                found = [
                    _clean(f"{each}/{name}") for each in folders for name in os.listdir(f"/{each}") if matches(name)
                ]
        return sorted(filter(self._is_there, set(found)))

    def _entry(self, real: str, path: str, found: os.stat_result) -> Selected:
        kind = KINDS[stat.S_IFMT(found.st_mode)]
        size, target, attributes = 0, os.readlink(real) if kind == records.SYMLINK else "", {}
        if kind == records.FILE:
            first = (
                self._linked.setdefault((found.st_dev, found.st_ino), path)
                if self._is_image and found.st_nlink > 1
                else path
            )
            kind, size, target = (kind, found.st_size, "") if first == path else (records.HARD_LINK, 0, first)
            if self._is_image and CAPABILITIES in os.listxattr(real):
                attributes = {CAPABILITIES: os.getxattr(real, CAPABILITIES).hex()}
        uid, gid = (found.st_uid, found.st_gid) if self._is_image else (0, 0)
        entry = CopiedEntry(
            kind, path, stat.S_IMODE(found.st_mode), uid, gid, size, target, attributes, found.st_mtime_ns
        )
        return entry, functools.partial(_open, real) if kind == records.FILE else None

    def _walk(self, real: str, path: str, ignored: Position, excluded: Position) -> Iterator[Selected]:
        """Yield what a folder holds. An ignored folder comes along only for the sake of an exception within it."""
        for name in sorted(os.listdir(real)):
            inner_real, inner = os.path.join(real, name), os.path.join(path, name)
            positions = ignored.enter(name), excluded.enter(name)
            leaving = [each for each in positions if each.is_excluded]
            if not all(each.may_hold_exceptions for each in leaving):
                continue
            found = os.lstat(inner_real)
            if stat.S_ISDIR(found.st_mode) and not (self._skipped and os.path.samestat(found, self._skipped)):
                within = self._walk(inner_real, inner, *positions)
                first = next(within, None)
                if first or not leaving:
                    yield self._entry(inner_real, inner, found)
                if first:
                    yield first
                    yield from within
            elif not (leaving or stat.S_ISDIR(found.st_mode)) and stat.S_IFMT(found.st_mode) in KINDS:
                yield self._entry(inner_real, inner, found)

    def _source(self, path: str, name: str, selection: Selection) -> Iterator[Selected]:
        real = os.path.realpath(f"/{path}")
        found = os.lstat(real)
        excluded = Position.at_top(selection["excluded"])
        self._linked = {}
        if stat.S_ISDIR(found.st_mode):
            yield CopiedEntry(records.TREE, name if selection["keeps_parents"] else ""), None
            top, _ = self._entry(real, "", found)
            is_kept = (selection["keeps_top"] or selection["keeps_parents"]) and real != "/"
            yield top if is_kept else top._replace(mode=0o755, uid=0, gid=0), None
            yield from self._walk(real, "", self._ignored.follow(real), excluded)
        elif stat.S_IFMT(found.st_mode) not in KINDS or excluded.follow(name).is_excluded:
            return
        elif selection["unpacks"] and stat.S_ISREG(found.st_mode) and (archive := _open_archive(real)):
            yield CopiedEntry(records.TREE), None
            yield from _members(archive)
        else:
            yield CopiedEntry(records.SINGLE, name), None
            yield self._entry(real, "", found)

    def select(self, selection: Selection) -> Iterator[Selected]:
        """Yield all entries of a selection, each source's after a mark of its own."""
        keeps_parents = selection["keeps_parents"]
        for pattern in selection["paths"]:
            # With `--parents`, what comes before a `/./` is not kept.
            pivot = _clean(pattern.partition("/./")[0]) if "/./" in pattern else ""
            for path in self._matches(pattern, crosses_folders=keeps_parents):
                parts = path.split("/")
                first = (len(pivot.split("/")) if pivot else 0) if keeps_parents else len(parts) - 1
                for end in range(first + 1, len(parts)):
                    real = os.path.realpath("/".join(["", *parts[:end]]))
                    yield CopiedEntry(records.TREE, "/".join(parts[first:end])), None
                    yield self._entry(real, "", os.lstat(real))
                yield from self._source(path, "/".join(parts[first:]), selection)
        for name, text in selection["documents"]:
            content = text.encode()
            yield CopiedEntry(records.SINGLE, _clean(name)), None
            entry = CopiedEntry(records.FILE, mode=0o644, size=len(content), modified_ns=time.time_ns())
            yield entry, functools.partial(io.BytesIO, content)
        yield CopiedEntry(records.END), None

"""Writing what a `COPY` selects. Runs in a helper that has entered the step's capsule, as its root."""

import contextlib
import json
import os
import re
from typing import IO

from ....link.build_messages import Placement
from ....link.failures import Failure, printable
from ....linux.descriptors import closing
from ....linux.idmap import NOBODY, IdMap
from ...accounts import Accounts
from ...serving import Request
from . import records
from .records import BLOCK, CopiedEntry

WHOSE = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_CLAUSE = re.compile(r"([ugoa]*)([-+=])(\w*)")


def changed_mode(mode: int, change: str, *, is_folder: bool) -> int:
    """Apply an octal mode, or one like `u+x,go=rX`."""
    if change.isdecimal():
        return int(change, 8)
    for whose, operator, rights in _CLAUSE.findall(change):
        mask = bits = 0
        for letter in whose or "a":
            mask |= WHOSE[letter]
        for letter in rights.replace("X", "x" if is_folder or mode & 0o111 else ""):
            bits |= RIGHTS[letter] & mask
        mode = mode & ~bits if operator == "-" else (mode & ~mask if operator == "=" else mode) | bits
    return mode


def _owner(text: str, ids: IdMap) -> tuple[int, int] | None:
    """Look up `USER[:GROUP]` in the image. A number alone is the group's too."""
    if not text:
        return None
    try:
        account = Accounts().find(f"{text}:{text}" if text.isdecimal() else text)
    except Failure:
        raise Failure(f"the image has no user or group for {text!r}") from None
    if not (ids.single or (account.uid in ids and account.gid in ids)):
        raise Failure(f"{text} cannot own a file: a capsule's ids end at 65535")
    return account.uid, account.gid


class Placer:
    def __init__(self, stream: IO[bytes], placement: Placement, ids: IdMap) -> None:
        self._stream = stream
        self._placement = placement
        self._ids = ids
        self._owner = _owner(placement["owner"], ids)
        self._sources = 0
        self._folders: list[tuple[str, CopiedEntry]] = []

    def place(self) -> None:
        top = destination = self._placement["destination"]
        if self._placement["is_folder"]:
            self._make_folders(destination)
        while (entry := self._next()).kind != records.END:
            if entry.kind in (records.TREE, records.SINGLE):
                top = self._top_of(entry)
                self._make_folders(os.path.dirname(top))
                continue
            path = os.path.join(top, entry.path) if entry.path else top
            try:
                self._create_or_replace(path, entry, top)
            except OSError as error:
                raise Failure(f"cannot write {printable(path)}: {error.strerror}") from None
        # Making a folder's entries changes its time, and its mode may forbid them.
        for path, entry in reversed(self._folders):
            self._set_attributes(path, entry)

    def _top_of(self, mark: CopiedEntry) -> str:
        """Return where a source goes. A file that goes into a folder replaces a link of its name there."""
        destination = self._placement["destination"]
        self._sources += 1
        if mark.kind == records.TREE:
            return os.path.realpath(os.path.join(destination, mark.path))
        if os.path.isdir(destination):
            folder, name = os.path.split(os.path.join(destination, mark.path))
            return os.path.join(os.path.realpath(folder), name)
        if self._sources > 1:
            raise Failure(f"several files would each become {printable(destination)}; end it with a slash")
        return os.path.realpath(destination)

    def _next(self) -> CopiedEntry:
        if not (line := self._stream.readline()):
            raise Failure("the copy was cut short")
        return CopiedEntry(*json.loads(line))

    def _make_folders(self, path: str) -> None:
        path = os.path.realpath(path)
        if not os.path.isdir(path):
            self._make_folders(os.path.dirname(path))
            if os.path.lexists(path):
                raise Failure(f"{printable(path)} is not a folder")
            os.mkdir(path, 0o755)
            if self._owner and not self._ids.single:
                os.chown(path, *self._owner)

    def _create_or_replace(self, path: str, entry: CopiedEntry, top: str) -> None:
        try:
            self._create(path, entry, top)
        except FileNotFoundError:
            self._make_folders(os.path.dirname(path))
            self._create(path, entry, top)
        except FileExistsError:
            if entry.kind != records.FOLDER or not os.path.isdir(path):
                os.unlink(path)
                self._create(path, entry, top)
            elif entry.path and not os.path.islink(path):
                self._folders.append((path, entry))

    def _create(self, path: str, entry: CopiedEntry, top: str) -> None:
        match entry.kind:
            case records.FOLDER:
                os.mkdir(path, 0o755)
                self._folders.append((path, entry))
            case records.HARD_LINK:
                os.link(os.path.join(top, entry.target), path, follow_symlinks=False)
            case records.SYMLINK:
                os.symlink(entry.target, path)
                self._set_attributes(path, entry)
            case records.FIFO:
                os.mkfifo(path)
                self._set_attributes(path, entry)
            case _:
                with closing(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
                    self._write(fd, entry.size)
                    self._set_attributes(fd, entry)

    def _write(self, fd: int, size: int) -> None:
        """Copy a file's content from the stream. A whole block of zeros becomes a hole."""
        for offset in range(0, size, BLOCK):
            block = self._stream.read(min(BLOCK, size - offset))
            if len(block) == BLOCK and block[:1] == b"\0" and block == bytes(BLOCK):
                os.ftruncate(fd, offset + BLOCK)
            elif os.pwrite(fd, block, offset) < min(BLOCK, size - offset):
                raise Failure("the disk is full, or the copy was cut short", "limitExceeded")

    def _set_attributes(self, target: int | str, entry: CopiedEntry) -> None:
        follow = isinstance(target, int)
        uid, gid = self._owner or (id if id in self._ids else NOBODY for id in (entry.uid, entry.gid))
        if not self._ids.single:
            os.chown(target, uid, gid, follow_symlinks=follow)
        if entry.kind != records.SYMLINK:
            os.chmod(target, changed_mode(entry.mode, self._placement["mode"], is_folder=entry.kind == records.FOLDER))
        for name, value in entry.attributes.items():
            with contextlib.suppress(OSError):
                os.setxattr(target, name, bytes.fromhex(value))
        with contextlib.suppress(OverflowError):
            os.utime(target, ns=(entry.modified_ns, entry.modified_ns), follow_symlinks=follow)


def place(request: Request[Placement, None], ids: IdMap) -> None:
    with open(request.fds[0], "rb", BLOCK) as stream:
        Placer(stream, request.fields, ids).place()
    request.reply()

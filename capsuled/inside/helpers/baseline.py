"""What a host folder held when it was mounted as an overlay, and what has been applied to it since.

Times of change show that the host has written a file, but not that it has removed one or swapped a folder.
Runs in a helper; the host is read with the caller's rights.
"""

import contextlib
import fcntl
import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from capsule_client.wire.descriptors import closing

from ..linux.paths import FOLDER, openat2
from ..linux.process import close_all_but
from .rights import Rights

Path = tuple[str, ...]
# Each line is a folder's path, inode and names, or an entry's path and its time of change, null once it is removed.
# An entry whose copy in the capsule was equal to it also has that copy's time of change and size.
NAME = "baseline"
PATIENCE_SECONDS = 0.02
MOST_NAMES = 1_000_000


def _line(path: Path, *facts: object) -> str:
    return json.dumps(["/".join(path), *facts]) + "\n"


def _survey(top: int) -> Iterator[str]:
    waiting: list[Path] = [()]
    count = 0
    for path in waiting:
        line = ""
        with (
            contextlib.suppress(OSError),
            closing(openat2("/".join((".", *path)), FOLDER, root=top, links=False, mounts=False)) as fd,
            os.scandir(fd) as found,
        ):
            entries = list(found)
            waiting += [(*path, entry.name) for entry in entries if entry.is_dir(follow_symlinks=False)]
            count += len(entries)
            line = _line(path, os.fstat(fd).st_ino, [entry.name for entry in entries])
        # Nothing is open here, since a fork may take over.
        yield line
        if count > MOST_NAMES:
            return


def record(top: int, rights: Rights, folder: str) -> None:
    """A large tree is finished by a process of its own, so that the mount does not wait for it."""
    lines, until = _survey(top), time.monotonic() + PATIENCE_SECONDS
    with open(f"{folder}/{NAME}", "w") as file, rights.assumed():
        fcntl.flock(file, fcntl.LOCK_EX)
        if _write(lines, file, lambda: time.monotonic() > until) or os.fork():
            return
        try:
            close_all_but(top, file.fileno())
            _write(lines, file, lambda: os.fstat(file.fileno()).st_nlink == 0)
        finally:
            os._exit(0)


def _write(lines: Iterator[str], file: TextIO, enough: Callable[[], bool]) -> bool:
    """Says whether it wrote them all."""
    for line in lines:
        print(line, end="", file=file, flush=True)
        if enough():
            return False
    return True


@contextlib.contextmanager
def _finished(folder: str) -> Iterator[Iterator[bytes]]:
    with open(f"{folder}/{NAME}", "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        file.seek(0)
        yield file


def copy(source: str, target: str) -> None:
    with _finished(source):
        shutil.copyfile(f"{source}/{NAME}", f"{target}/{NAME}")


class Listing(NamedTuple):
    inode: int
    names: set[str]


class Stamp(NamedTuple):
    changed: int | None
    copy: list[int]


def _version(found: os.stat_result) -> list[int]:
    return [found.st_ctime_ns, found.st_size]


class Baseline:
    """It is read on first use. Paths are relative to the mounted folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    @functools.cached_property
    def _facts(self) -> tuple[dict[str, Listing], dict[str, Stamp]]:
        folders: dict[str, Listing] = {}
        times: dict[str, Stamp] = {}
        with _finished(self._folder) as lines:
            for line in lines:
                # A full disk or a kill may have cut a line short.
                with contextlib.suppress(ValueError):
                    match json.loads(line):
                        case [path, inode, list(names)]:
                            folders[path] = Listing(inode, set(names))
                        case [path, changed, *copy]:
                            times[path] = Stamp(changed, copy)
                            parent, _, name = path.rpartition("/")
                            if listing := folders.get(parent):
                                listing.names.discard(name) if changed is None else listing.names.add(name)
        return folders, times

    def listing(self, path: Path) -> Listing | None:
        return self._facts[0].get("/".join(path))

    def has(self, path: Path) -> bool | None:
        """None if its folder is not known."""
        listing = self.listing(path[:-1])
        return listing and path[-1] in listing.names

    def applied_at(self, path: Path) -> int | None:
        stamp = self._facts[1].get("/".join(path))
        return stamp and stamp.changed

    def only_the_host_changed(self, path: Path, host: os.stat_result | None, copy: os.stat_result | None) -> bool:
        """Since the two were last equal."""
        stamp = self._facts[1].get("/".join(path))
        if stamp is None or stamp.changed == (host and host.st_ctime_ns):
            return False
        return stamp.changed is None if copy is None else stamp.copy == _version(copy) and bool(self.has(path))

    def _append(self, line: str) -> None:
        with open(f"{self._folder}/{NAME}", "a") as file:
            file.write(f"\n{line}")

    def note(self, path: Path, found: os.stat_result | None, copy: os.stat_result | None = None) -> None:
        self._append(_line(path, found and found.st_ctime_ns, *(_version(copy) if copy else ())))

    def note_new_folder(self, path: Path, found: os.stat_result) -> None:
        self._append(_line(path, found.st_ino, []))
        self._facts[0]["/".join(path)] = Listing(found.st_ino, set())

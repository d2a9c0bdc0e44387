"""Reading and writing git's refs, which lie in a file each or together in `packed-refs`."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator

from .....linux.descriptors import closing
from ..journal import Intent
from ..paths import join, name_of, parent_of
from ..target import Target
from ..tree import Tree

NAME = r"refs(?:/[^\0-\x20\x7f/.][^\0-\x20\x7f/]{0,230}(?<!\.lock))+"
ID = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"
PACKED = re.compile(rf"^({ID}) ({NAME})$", re.MULTILINE)
LOOSE = re.compile(rf"({NAME}) ({ID}|ref: {NAME})\s*")


def _loose_files(tree: Tree, folder: str) -> Iterator[str]:
    listing = tree.listing(folder)
    for name, found in listing.entries.items() if listing else ():
        if stat.S_ISDIR(found.st_mode):
            yield from _loose_files(tree, f"{folder}/{name}")
        else:
            yield f"{folder}/{name}"


def read_refs(tree: Tree, repository: str) -> dict[str, str]:
    """Return the value of each ref that is well formed: an object's id, or `ref: ` and a name."""
    loose = {}
    # In this order, a ref that git is packing meanwhile is found in one place or the other.
    for path in _loose_files(tree, join(repository, "refs")):
        name = path.removeprefix(join(repository, ""))
        if match := LOOSE.fullmatch(f"{name} {os.fsdecode(tree.read(path) or b'')}"):
            loose[match[1]] = match[2]
    packed = PACKED.findall(os.fsdecode(tree.read(join(repository, "packed-refs")) or b""))
    return {name: value for value, name in packed} | loose


class RefWriter:
    """Changes the refs of one repository under git's own locks."""

    def __init__(self, target: Target, tree: Tree, repository: str) -> None:
        """`tree` reads what `target` writes."""
        self._target = target
        self._tree = tree
        self._repository = repository
        self._packed: tuple[bytes | None, dict[str, str]] = None, {}

    def _current(self, name: str) -> str | None:
        self._tree.refresh()
        if loose := self._tree.read(join(self._repository, name)):
            return os.fsdecode(loose).strip()
        data = self._tree.read(join(self._repository, "packed-refs"))
        if data != self._packed[0]:
            self._packed = data, {each: value for value, each in PACKED.findall(os.fsdecode(data or b""))}
        return self._packed[1].get(name)

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[tuple[int, int]]:
        """Hold a file's lock during the block. Yields its folder, and the lock file to write its new content to."""
        path = join(self._repository, name)
        lock = f"{name_of(path)}.lock"
        target = self._target
        with closing(target.make_folders(parent_of(path))) as folder:
            with target.rights.assumed():
                fd = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
            try:
                target.journal.write(Intent(tuple(path.split("/")), lock, "building", None))
                target.give_to_owner(fd)
                yield folder, fd
            finally:
                with target.rights.assumed(), contextlib.suppress(FileNotFoundError):
                    # Once it is renamed, a lock of that name is another's.
                    if os.path.samestat(os.fstat(fd), os.lstat(lock, dir_fd=folder)):
                        os.unlink(lock, dir_fd=folder)
                target.journal.write(None)
                os.close(fd)

    def _commit(self, name: str, folder: int, lock: int, content: bytes) -> None:
        with self._target.rights.assumed(), open(lock, "wb", closefd=False) as file:
            file.write(content)
            file.flush()
            os.rename(f"{name_of(name)}.lock", name_of(name), src_dir_fd=folder, dst_dir_fd=folder)

    def _unpack(self, name: str) -> None:
        """Take a ref out of `packed-refs`, with the line that may follow it for a tag."""
        with self._locked("packed-refs") as (folder, lock):
            old = self._tree.read(join(self._repository, "packed-refs")) or b""
            new = re.sub(rb"(?m)^\w+ %b\n(\^\w+\n)?" % re.escape(os.fsencode(name)), b"", old)
            if new != old:
                self._commit("packed-refs", folder, lock, new)

    def move(self, name: str, old: str | None, new: str | None) -> bool:
        """Give a ref a new value, or delete it, if it still has the old one and is not locked. Says whether it did."""
        try:
            with self._locked(name) as (folder, lock):
                if self._current(name) not in (old, new):
                    return False
                with self._target.rights.assumed(), contextlib.suppress(OSError):
                    # Git leaves the folder of a deleted `a/b` behind, where `a` may then be wanted.
                    os.rmdir(name_of(name), dir_fd=folder)
                if new:
                    self._commit(name, folder, lock, os.fsencode(f"{new}\n"))
                else:
                    self._unpack(name)
                    with self._target.rights.assumed(), contextlib.suppress(FileNotFoundError):
                        os.unlink(name_of(name), dir_fd=folder)
        except FileExistsError, NotADirectoryError, IsADirectoryError:
            return False
        return True

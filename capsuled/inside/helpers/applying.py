"""Writing an overlay's changes to its host folder. Runs in a helper; the host is touched with the caller's rights.

Everything is checked before anything is written, and each file takes its place by a rename.
"""

import collections
import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterator

from capsule_client.wire.descriptors import closing

from ..link import Failure, Request, printable
from ..linux.paths import openat2
from .changes import Change, Walk, open_part
from .removal import remove_tree
from .stacks import Node, read_attribute

Path = tuple[str, ...]
SHOWN_CONFLICTS = 10


def _permissions(node: Node) -> int:
    return node.stat.st_mode & 0o1777


class Application:
    def __init__(self, request: Request, stack: contextlib.ExitStack) -> None:
        part = request["part"]
        self._since: int = part["since"]
        self._view = open_part(part, request["rootless"], stack)
        layer, self._host = self._view.levels[-1]
        self._rights = layer.rights
        # The times of change that an earlier application itself left on the host.
        self._ledger_path = f"{os.path.dirname(part['upper'])}/applied"
        self._ledger: dict[str, int] = {}
        with contextlib.suppress(FileNotFoundError), open(self._ledger_path, "rb") as file:
            self._ledger = dict(json.loads(line) for line in file if line.endswith(b"\n"))
        self.walk = Walk(on_host=True)

    def changes(self) -> Iterator[Change]:
        return self.walk.changes(self._view, self._view.unchanged(), ())

    def _open_parent(self, path: Path) -> int:
        with self._rights.assumed():
            return openat2("/".join((".", *path[:-1])), os.O_RDONLY | os.O_DIRECTORY, root=self._host, links=False)

    def _is_newer(self, path: Path, found: os.stat_result) -> bool:
        if stat.S_ISDIR(found.st_mode) and found.st_ctime_ns == found.st_mtime_ns:
            # Only its entries changed, and each of those is judged by itself.
            return False
        return found.st_ctime_ns > self._since and found.st_ctime_ns != self._ledger.get("/".join(path))

    def _was_removed_on_the_host(self, change: Change, parent: os.stat_result) -> bool:
        """The overlay notes on a copy that it had an original."""
        if change.new is None or not stat.S_ISREG(change.new.stat.st_mode) or not change.new.layer.changed:
            return False
        with closing(change.new.open()) as fd:
            copied = read_attribute(fd, f"{self._view.prefix}origin") is not None
        return (
            copied
            and parent.st_mtime_ns > self._since
            and parent.st_ctime_ns != self._ledger.get("/".join(change.path[:-1]))
        )

    def _conflicts(self, change: Change) -> bool:
        try:
            fd = self._open_parent(change.path)
        except OSError:
            # Its folder is itself added or replaced.
            return False
        with closing(fd):
            with self._rights.assumed():
                if not os.access(".", os.W_OK, dir_fd=fd, effective_ids=True):
                    raise Failure(f"no right to write {printable('/'.join(change.path))} on the host", "denied")
            parent = os.fstat(fd)
        if change.old is None:
            return self._was_removed_on_the_host(change, parent)
        moved_here = len(change.path) > 1 and self._is_newer(change.path[:-1], parent)
        return moved_here or self._is_newer(change.path, change.old.stat)

    def check(self) -> None:
        conflicts = ["/".join(change.path) for change in self.changes() if self._conflicts(change)]
        if conflicts:
            shown = ", ".join(map(printable, conflicts[:SHOWN_CONFLICTS])) + ", …" * (len(conflicts) > SHOWN_CONFLICTS)
            raise Failure(
                f"nothing was written, since the host has changed these too: {shown}; merge them by hand", "conflict"
            )

    def apply(self) -> collections.Counter[str]:
        counts: collections.Counter[str] = collections.Counter()
        # What is removed may be the source of a renamed folder, so removals and modes of folders come last.
        removals: list[Path] = []
        folders: list[tuple[Path, int, bool]] = []
        with open(self._ledger_path, "a", buffering=1) as self._notes:
            for change in self.changes():
                counts[change.kind] += 1
                if change.new is None:
                    removals.append(change.path)
                    continue
                self._write(change, change.new, removals)
                if change.new.is_folder:
                    folders.append((change.path, _permissions(change.new), not (change.old and change.old.is_folder)))
            for path in reversed(removals):
                self._remove(path)
            for path, mode, is_new in reversed(folders):
                self._set_mode(path, mode)
                if is_new:
                    self._make_opaque(path)
        return counts

    def _note(self, path: Path, parent: int) -> None:
        noted = {path[:-1]: os.fstat(parent)}
        with contextlib.suppress(FileNotFoundError):
            noted[path] = os.lstat(path[-1], dir_fd=parent)
        self._notes.write(
            "".join(json.dumps(["/".join(key), found.st_ctime_ns]) + "\n" for key, found in noted.items())
        )

    def _write(self, change: Change, node: Node, removals: list[Path]) -> None:
        name, beside = change.path[-1], f".capsuled-{os.urandom(6).hex()}"
        if node.is_folder and change.old and change.old.is_folder:
            return
        with contextlib.ExitStack() as stack:
            parent = stack.enter_context(closing(self._open_parent(change.path)))
            # The upper layer is read with our rights, before we take the caller's.
            source: int | str | None = node.target() if stat.S_ISLNK(node.stat.st_mode) else None
            if stat.S_ISREG(node.stat.st_mode):
                source = stack.enter_context(closing(node.open()))
            with self._rights.assumed():
                if not self._create(node, source, beside, parent, change.old):
                    return
                if change.old and (change.old.is_folder or node.is_folder):
                    os.rename(name, f"{beside}.old", src_dir_fd=parent, dst_dir_fd=parent)
                    removals.append((*change.path[:-1], f"{beside}.old"))
                os.rename(beside, name, src_dir_fd=parent, dst_dir_fd=parent)
            self._note(change.path, parent)

    def _create(self, node: Node, source: int | str | None, name: str, parent: int, old: Node | None) -> bool:
        """Sockets and FIFOs stay in the capsule."""
        if node.is_folder:
            os.mkdir(name, 0o700, dir_fd=parent)
        elif isinstance(source, str):
            os.symlink(source, name, dir_fd=parent)
        elif source is None:
            return False
        else:
            self._copy(source, name, parent, _permissions(node), old)
        return True

    def _copy(self, source: int, name: str, parent: int, mode: int, old: Node | None) -> None:
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            with open(source, "rb", closefd=False) as reading, open(fd, "wb") as writing:
                shutil.copyfileobj(reading, writing)
                if old:
                    with contextlib.suppress(OSError):
                        os.fchown(fd, -1, old.stat.st_gid)
                os.fchmod(fd, mode)
        except OSError:
            os.unlink(name, dir_fd=parent)
            raise

    def _remove(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), closing(self._open_parent(path)) as parent:
            with self._rights.assumed():
                is_folder = stat.S_ISDIR(os.lstat(path[-1], dir_fd=parent).st_mode)
                remove_tree(path[-1], parent) if is_folder else os.unlink(path[-1], dir_fd=parent)
            self._note(path, parent)

    def _make_opaque(self, path: Path) -> None:
        """The overlay knows nothing of the host's new copy, so it would not mark a later deletion in it."""
        with contextlib.suppress(FileNotFoundError):
            fd = openat2("/".join(path), os.O_RDONLY | os.O_DIRECTORY, root=self._view.levels[0][1], links=False)
            with closing(fd):
                os.setxattr(fd, f"{self._view.prefix}opaque", b"y")

    def _set_mode(self, path: Path, mode: int) -> None:
        with closing(self._open_parent((*path, ""))) as fd, closing(self._open_parent(path)) as parent:
            with self._rights.assumed():
                os.fchmod(fd, mode | os.fstat(fd).st_mode & stat.S_ISGID)
            self._note(path, parent)


def check(request: Request) -> None:
    """Replies with the folders that were renamed, whose files still lie in the host folder under their old name."""
    with contextlib.ExitStack() as stack:
        application = Application(request, stack)
        application.check()
        request.reply([os.fsencode("/".join(path)).hex() for path in application.walk.renamed])


def apply(request: Request) -> None:
    with contextlib.ExitStack() as stack:
        application = Application(request, stack)
        application.check()
        request.reply({"added": 0, "modified": 0, "deleted": 0, **application.apply()})

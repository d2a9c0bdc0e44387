"""Writing an overlay's changes to its host folder. Runs in a helper; the host is touched with the caller's rights.

Everything is checked before anything is written, and each file takes its place by a rename.
"""

import collections
import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from capsule_client.wire.descriptors import closing

from ..link import Failure, Request, printable
from ..linux.paths import openat2
from .baseline import PERMISSIONS, Path
from .changes import Change, Walk, baseline_of, open_part
from .copying import copy_runs
from .removal import remove_tree
from .renames import renamed
from .stacks import Node

SHOWN_CONFLICTS = 10


def _permissions(node: Node) -> int:
    return node.stat.st_mode & PERMISSIONS


def _shown(paths: list[Path]) -> str:
    return ", ".join(printable("/".join(path)) for path in paths[:SHOWN_CONFLICTS]) + ", …" * (
        len(paths) > SHOWN_CONFLICTS
    )


def _keep_group_and_attributes(old: Node, fd: int) -> None:
    """As far as the caller may. Among the attributes is the file's ACL."""
    with contextlib.suppress(OSError):
        os.fchown(fd, -1, old.stat.st_gid)
    path = f"/proc/self/fd/{old.parent}/{old.name}"
    with contextlib.suppress(OSError):
        for key in os.listxattr(path, follow_symlinks=False):
            if key.startswith("user.") or key == "system.posix_acl_access":
                os.setxattr(fd, key, os.getxattr(path, key, follow_symlinks=False))


class Application:
    def __init__(self, request: Request, stack: contextlib.ExitStack) -> None:
        part = request["part"]
        self._since: int = part["since"]
        self._view = open_part(part, request["rootless"], stack)
        layer, self._host = self._view.levels[-1]
        self._rights = layer.rights
        self._baseline = baseline_of(part)
        self._walk = Walk(self._baseline)

    def changes(self) -> Iterator[Change]:
        return self._walk.changes(self._view, self._view.unchanged(), ())

    def _open(self, path: Path, flags: int) -> int:
        with self._rights.assumed():
            return openat2("/".join((".", *path)), flags, root=self._host, links=False, mounts=False)

    def _open_parent(self, path: Path) -> int:
        return self._open(path[:-1], os.O_RDONLY | os.O_DIRECTORY)

    def _look(self, path: Path) -> os.stat_result | None:
        try:
            with closing(self._open(path, os.O_PATH | os.O_NOFOLLOW)) as fd:
                return os.fstat(fd)
        except OSError as error:
            if error.errno == errno.EXDEV:
                message = f"nothing was written, since the host has something mounted at or above {_shown([path])}"
                raise Failure(f"{message}, which the capsule never saw; undo that change", "conflict") from None
            return None

    def _is_newer(self, path: Path, found: os.stat_result) -> bool:
        return found.st_ctime_ns > self._since and found.st_ctime_ns != self._baseline.applied_at(path)

    def _was_moved_here(self, path: Path, parent: os.stat_result) -> bool:
        if listing := self._baseline.listing(path[:-1]):
            return listing.inode != parent.st_ino or path[-1] not in listing.names
        above = (path[:length] for length in range(1, len(path)))
        return any((found := self._look(folder)) and self._is_newer(folder, found) for folder in above)

    def _conflicts(self, change: Change) -> bool:
        path, found, parent = change.path, self._look(change.path), self._look(change.path[:-1])
        if parent is None or not stat.S_ISDIR(parent.st_mode):
            # Its folder is itself added or replaced.
            return False
        with closing(self._open(path[:-1], os.O_PATH)) as fd, self._rights.assumed():
            if not os.access(".", os.W_OK, dir_fd=fd, effective_ids=True):
                raise Failure(f"no right to write {_shown([path])} on the host", "denied")
        if found is None:
            return bool(self._baseline.has(path))
        if stat.S_ISDIR(found.st_mode) and self._baseline.has_its_mode(path, found) is False:
            return True
        # Where only a folder's entries have changed, each of those is judged by itself.
        listing = self._baseline.listing(path)
        is_same_folder = listing.inode == found.st_ino if listing else change.new and change.new.is_folder
        only_entries = is_same_folder and stat.S_ISDIR(found.st_mode) and found.st_ctime_ns == found.st_mtime_ns
        return self._was_moved_here(path, parent) or (self._is_newer(path, found) and not only_entries)

    def check(self) -> None:
        for path in renamed(self._view):
            raise Failure(f"nothing was written, since {printable(path)} was renamed meanwhile; try again", "conflict")
        if conflicts := [change.path for change in self.changes() if self._conflicts(change)]:
            message = f"nothing was written, since the host has changed these too: {_shown(conflicts)}"
            raise Failure(f"{message}; make the two copies of each equal, then apply again", "conflict")

    def apply(self) -> collections.Counter[str]:
        counts: collections.Counter[str] = collections.Counter()
        # The walk still reads what is to be removed, so removals and modes of folders come last.
        removals: list[Path] = []
        folders: list[tuple[Path, int, bool]] = []
        self._walk.on_equal = self._baseline.note_equal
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

    def _note(self, path: Path, parent: int, copy: Node | None = None) -> None:
        if path[:-1]:
            self._baseline.note(path[:-1], os.fstat(parent))
        self._baseline.note(path, self._look(path), copy)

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
                self._create(node, source, beside, parent, change.old)
                if change.old and (change.old.is_folder or node.is_folder):
                    os.rename(name, f"{beside}.old", src_dir_fd=parent, dst_dir_fd=parent)
                    removals.append((*change.path[:-1], f"{beside}.old"))
                os.rename(beside, name, src_dir_fd=parent, dst_dir_fd=parent)
            if node.is_folder:
                self._baseline.note_new_folder(change.path, os.lstat(name, dir_fd=parent))
            self._note(change.path, parent, None if node.is_folder else node)

    def _create(self, node: Node, source: int | str | None, name: str, parent: int, old: Node | None) -> None:
        if node.is_folder:
            os.mkdir(name, 0o700, dir_fd=parent)
        elif isinstance(source, str):
            os.symlink(source, name, dir_fd=parent)
        elif source is None:
            os.mknod(name, stat.S_IFSOCK if stat.S_ISSOCK(node.stat.st_mode) else stat.S_IFIFO, dir_fd=parent)
            with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as fd:
                os.chmod(f"/proc/self/fd/{fd}", _permissions(node))
        else:
            self._copy(source, name, parent, node, old)

    def _copy(self, source: int, name: str, parent: int, new: Node, old: Node | None) -> None:
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            with closing(fd):
                copy_runs(source, fd, os.fstat(source))
                if old:
                    _keep_group_and_attributes(old, fd)
                os.fchmod(fd, _permissions(new))
                # Build tools tell by these times what is stale.
                os.utime(fd, ns=(new.stat.st_atime_ns, new.stat.st_mtime_ns))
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
            self._baseline.note_mode(path, os.fstat(fd))
            self._note(path, parent)


def apply(request: Request) -> None:
    with contextlib.ExitStack() as stack:
        application = Application(request, stack)
        application.check()
        request.reply({"added": 0, "modified": 0, "deleted": 0, **application.apply()})

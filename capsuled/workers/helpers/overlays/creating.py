"""Making copies of one side's entries on the other, where nobody sees them yet."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from typing import Any

from ....linux.descriptors import closing
from ....linux.paths import FOLDER
from .content import MODE_BITS, Contents, digest_bytes, reliable_stamp
from .forking import map_in_processes
from .manifest import Agreed
from .paths import join, name_of
from .steps import Step
from .target import Target
from .tree import UNREACHABLE, Tree, is_folder

NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
PERMISSIONS = 0o1777


def copy_attributes(source: int | str, fd: int, *, with_acl: bool = False) -> None:
    """Copy a file's user attributes, as far as allowed. Those by which an overlay marks its layers are not users'."""
    options = {"follow_symlinks": False} if isinstance(source, str) else {}
    with contextlib.suppress(OSError):
        for key in os.listxattr(source, **options):
            is_users = key.startswith("user.") and not key.startswith("user.overlay.")
            if is_users or (with_acl and key == "system.posix_acl_access"):
                os.setxattr(fd, key, os.getxattr(source, key, **options))


def set_mode(fd: int, mode: int) -> None:
    """Give a folder a mode, and keep the set-group-id bit that it has inherited."""
    os.fchmod(fd, mode & PERMISSIONS | os.fstat(fd).st_mode & stat.S_ISGID)


class Creator:
    """Copies entries from one side."""

    def __init__(self, source: Tree, side: int, contents: Contents, target: Target) -> None:
        self._source = source
        self._side = side
        self._contents = contents
        self._target = target
        # The times of modification to give to some files, in place of their own.
        self.times: dict[str, int] = {}
        # May make a file by a link to an equal one instead, and then returns its description.
        self.link: Callable[[Step, int, str], Agreed | None] | None = None
        # Is told how many more entries of a large folder have been made.
        self.on_created: Callable[[int], object] = lambda _: None

    def create(self, step: Step, parent: int, name: str) -> Agreed | None:
        """Copy an entry, and describe it. Returns None if it is gone or cannot be read. A folder is left writable."""
        assert step.new is not None
        mode = step.new.st_mode
        if stat.S_ISREG(mode):
            return (self.link and self.link(step, parent, name)) or self._create_file(step, parent, name)
        entry = Agreed(mode & MODE_BITS, 0, 0, [0, 0])
        if not stat.S_ISDIR(mode):
            entry.stamps[self._side] = reliable_stamp(step.new)
        if stat.S_ISLNK(mode):
            try:
                text = self._source.read_link(step.path)
            except OSError:
                return None
            entry = entry._replace(digest=digest_bytes(os.fsencode(text)))
        with self._target.rights.assumed():
            if stat.S_ISLNK(mode):
                os.symlink(text, name, dir_fd=parent)
                os.utime(name, ns=(step.new.st_atime_ns, step.new.st_mtime_ns), dir_fd=parent, follow_symlinks=False)
            elif stat.S_ISDIR(mode):
                os.mkdir(name, 0o700, dir_fd=parent)
            else:
                os.mknod(name, stat.S_IFMT(mode), dir_fd=parent)
                with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as fd:
                    os.chmod(f"/proc/self/fd/{fd}", mode & PERMISSIONS)
        if self._target.owner:
            os.chown(name, *self._target.owner, dir_fd=parent, follow_symlinks=False)
        return entry

    def _create_file(self, step: Step, parent: int, name: str) -> Agreed | None:
        try:
            source = self._source.open(step.path)
        except OSError as error:
            if error.errno in (*UNREACHABLE, errno.ENXIO):
                return None
            raise
        try:
            found = os.fstat(source)
            if not stat.S_ISREG(found.st_mode):
                return None
            stamp = reliable_stamp(found, source)
            with self._target.rights.assumed():
                fd = os.open(name, NEW_FILE, 0o600, dir_fd=parent)
                try:
                    entry = self.fill(step, source, found, fd, parent)
                finally:
                    os.close(fd)
            entry.stamps[self._side] = stamp
            return entry
        finally:
            os.close(source)

    def fill(self, step: Step, source: int, found: os.stat_result, fd: int, parent: int) -> Agreed:
        """Give an empty file in the folder `parent` the content, mode and times of another."""
        entry = self._contents.describe_file(step.path, source, found, fd)
        if self._target.owner:
            copy_attributes(source, fd)
            self._target.give_to_owner(fd)
        elif step.old:
            with contextlib.suppress(OSError):
                os.fchown(fd, -1, step.old.st_gid)
            copy_attributes(f"/proc/self/fd/{parent}/{name_of(step.path)}", fd, with_acl=True)
        os.fchmod(fd, found.st_mode & PERMISSIONS)
        # Build tools tell by these times what is stale.
        os.utime(fd, ns=(found.st_atime_ns, self.times.get(step.path, found.st_mtime_ns)))
        return entry

    def create_within(self, top: int, steps: list[Step], folder: str) -> list[tuple[str, Agreed]]:
        """Copy all that a folder holds into the empty folder `top`, and return what was made.

        Folders are made first, and get their modes last. Sharing the files between two processes saves a third of the
        time.
        """
        new = Tree(top, self._target.rights)
        start = len(join(folder, ""))

        def create(step: Step) -> tuple[Any, ...] | None:
            try:
                parent, name = new.holder(step.path[start:])
                entry = self.create(step, parent, name)
                if entry and not stat.S_ISDIR(entry.mode):
                    entry.stamps[1 - self._side] = reliable_stamp(os.lstat(name, dir_fd=parent))
            except OSError as error:
                error.filename = step.path
                raise
            return entry and tuple(entry)

        folders = [step for step in steps if is_folder(step.new)]
        others = [step for step in steps if not is_folder(step.new)]
        try:
            results = [create(step) for step in folders]
            self.on_created(len(folders))
            results += map_in_processes(create, others, self.on_created)
            for step in reversed(folders):
                self.finish(step, *new.holder(step.path[start:]))
        finally:
            new.refresh()
        return [(step.path, Agreed(*fields)) for step, fields in zip(folders + others, results, strict=True) if fields]

    def finish(self, step: Step, parent: int, name: str) -> None:
        """Give a folder that has been filled its mode and times."""
        assert step.new is not None
        with self._target.rights.assumed(), closing(os.open(name, FOLDER, dir_fd=parent)) as fd:
            set_mode(fd, step.new.st_mode)
            os.utime(fd, ns=(step.new.st_atime_ns, step.new.st_mtime_ns))

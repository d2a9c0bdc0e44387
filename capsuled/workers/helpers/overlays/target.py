"""The side of an overlay that is being written to."""

import contextlib
import errno
import os
from collections.abc import Iterator

from ....linux.descriptors import closing
from ....linux.paths import FOLDER, openat2
from ..common.rights import Rights
from .journal import Journal
from .paths import name_of, parent_of

# What opening a folder gives once it has been moved or replaced.
MOVED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EXDEV)


class Target:
    """Opens folders for writing. Each is found afresh from the top, through no link or mount."""

    def __init__(self, top: int, rights: Rights, owner: tuple[int, int] | None, journal: Journal) -> None:
        """New entries are given to `owner`, if that is not who `rights` make them for."""
        self._top = top
        self.rights = rights
        self.owner = owner
        self.journal = journal

    def open(self, path: str) -> int:
        with self.rights.assumed():
            return openat2(f"./{path}", FOLDER, root=self._top, links=False, mounts=False)

    @contextlib.contextmanager
    def folder(self, path: str) -> Iterator[int | None]:
        """Open a folder for the block, or yield None if it is gone."""
        try:
            fd = self.open(path)
        except OSError as error:
            if error.errno not in MOVED:
                raise
            yield None
        else:
            with closing(fd):
                yield fd

    def is_still_at(self, fd: int, path: str) -> bool:
        """Say whether an open folder has not been moved from a path."""
        with self.folder(path) as now:
            return now is not None and os.path.sameopenfile(fd, now)

    def give_to_owner(self, fd: int) -> None:
        if self.owner:
            os.fchown(fd, *self.owner)

    def make_folders(self, path: str) -> int:
        """Open a folder, and first make it and those above it if they are missing."""
        with contextlib.suppress(FileNotFoundError):
            return self.open(path)
        with closing(self.make_folders(parent_of(path))) as parent, self.rights.assumed():
            os.mkdir(name_of(path), dir_fd=parent)
        fd = self.open(path)
        self.give_to_owner(fd)
        return fd

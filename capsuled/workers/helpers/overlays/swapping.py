"""Replacing one entry of a folder that others are writing in.

A check followed by a rename would lose what is written in between. So the entry is first moved to a temporary name,
by exchanging it with the new one, and checked there. If it has changed, it goes back.
`settle` works from what it finds under the two names, so it also finishes a swap that was killed.
"""

import errno
import os
import stat
from typing import NamedTuple, Self

from capsule_client.trees.writing import is_being_written

from ....linux.paths import RENAME_EXCHANGE, RENAME_NOREPLACE, renameat2


class Version(NamedTuple):
    """Identifies one state of an entry: writing to the entry changes it, and renaming does not."""

    inode: int
    mode: int
    size: int
    modified: int

    @classmethod
    def of(cls, found: os.stat_result) -> Self:
        if stat.S_ISDIR(found.st_mode):
            # Its entries are judged one by one.
            return cls(found.st_ino, found.st_mode, 0, 0)
        return cls(found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Swap(NamedTuple):
    """Puts `new`, which lies under the temporary name, in the place of `old`. None stands for no entry."""

    parent: int
    name: str
    temporary: str
    old: Version | None
    new: Version | None

    def _look(self, name: str) -> Version | None:
        """Return the version of what has this name now, if anything does."""
        try:
            return Version.of(os.lstat(name, dir_fd=self.parent))
        except FileNotFoundError:
            return None

    def _is_untouched(self, name: str, expected: Version) -> bool:
        """Say whether an entry is in the expected version, and no process has it open for writing."""
        is_busy = stat.S_ISREG(expected.mode) and is_being_written(name, self.parent)
        return not is_busy and self._look(name) == expected

    def _remove(self, name: str, expected: Version) -> bool:
        """Remove an entry unless someone has written to it, and say whether it is gone."""
        if not self._is_untouched(name, expected):
            return False
        try:
            (os.rmdir if expected.is_folder else os.unlink)(name, dir_fd=self.parent)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            return False
        return True

    def _rename(self, one: str, other: str, flags: int) -> bool:
        """Rename, and say whether it worked. It does not if someone has just made or removed one of the two names."""
        try:
            renameat2(one, other, flags, self.parent)
        except FileExistsError, FileNotFoundError:
            return False
        return True

    def begin(self) -> None:
        """Put the new entry in place and the old one under the temporary name, unless the old one has changed."""
        if self.old and not self._is_untouched(self.name, self.old):
            return
        if self.new is None and self.old and self.old.is_folder:
            self._remove(self.name, self.old)
        elif self.new is None:
            self._rename(self.name, self.temporary, 0)
        else:
            try:
                self._rename(self.temporary, self.name, RENAME_EXCHANGE if self.old else RENAME_NOREPLACE)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                # The filesystem, as NFS, has only the plain rename, so the check before it must do.
                if self._remove(self.name, self.old) if self.old else self._look(self.name) is None:
                    self._rename(self.temporary, self.name, 0)

    def is_staged(self) -> bool:
        """Say whether the new entry, if there is one, is still under the temporary name."""
        return self.new is None or self._look(self.temporary) == self.new

    def settle(self) -> bool:
        """Remove the old entry, or put it back if it has changed. Says whether the swap stands.

        If it does not, `discard` must follow.
        """
        aside = self._look(self.temporary)
        if aside is None:
            placed = self._look(self.name)
            return placed not in (None, self.old) if self.new else placed is None
        if self.new and aside.inode == self.new.inode:
            return False
        if self.old and self._remove(self.temporary, self.old):
            return True
        placed = self._look(self.name)
        if placed is None:
            self._rename(self.temporary, self.name, RENAME_NOREPLACE)
        elif placed == self.new:
            self._rename(self.temporary, self.name, RENAME_EXCHANGE)
        return False

    def discard(self) -> str | None:
        """Clear the temporary name. What holds another's writing is kept, under the name that this returns."""
        if self._look(self.temporary) is None or (self.new and self._remove(self.temporary, self.new)):
            return None
        kept = f"{self.name[:48]}.conflict-{os.urandom(3).hex()}"
        self._rename(self.temporary, kept, 0)
        return kept

"""Telling whether the host has changed an entry since both sides last agreed on it.

Runs in a helper; the host is read with the caller's rights.
"""

import os
import stat

from ....link.failures import Failure
from ....linux.descriptors import closing
from ..common.baseline import Baseline, Path
from ..common.changes import Change
from .host_folder import HostFolder, shown


class Conflicts:
    """Judges a capsule's changes against the host folder and its baseline."""

    def __init__(self, host: HostFolder, baseline: Baseline, since: int) -> None:
        """`since` is when the folder was mounted."""
        self._host = host
        self._baseline = baseline
        self._since = since

    def _is_newer(self, path: Path, found: os.stat_result) -> bool:
        """Say whether an entry has changed since the mount, other than by an apply."""
        return found.st_ctime_ns > self._since and found.st_ctime_ns != self._baseline.applied_at(path)

    def _was_moved_here(self, path: Path, parent: os.stat_result) -> bool:
        """Say whether the host has put an entry, or a folder above it, at this path since the mount.

        Renaming a folder leaves the times of what it holds as they were, so `_is_newer` cannot tell.
        """
        if listing := self._baseline.listing(path[:-1]):
            return listing.inode != parent.st_ino or path[-1] not in listing.names
        above = (path[:length] for length in range(1, len(path)))
        return any((found := self._host.look(folder)) and self._is_newer(folder, found) for folder in above)

    def _require_right_to_write(self, path: Path) -> None:
        with closing(self._host.open(path[:-1], os.O_PATH)) as fd, self._host.rights.assumed():
            if not os.access(".", os.W_OK, dir_fd=fd, effective_ids=True):
                raise Failure(f"no right to write {shown([path])} on the host", "denied")

    def has(self, change: Change) -> bool:
        """Say whether writing this change would undo something of the host's."""
        path = change.path
        parent = self._host.look(path[:-1])
        if parent is None or not stat.S_ISDIR(parent.st_mode):
            # Its folder is itself added or replaced.
            return False
        self._require_right_to_write(path)
        if (found := self._host.look(path)) is None:
            return bool(self._baseline.has(path))
        if stat.S_ISDIR(found.st_mode) and self._baseline.has_its_mode(path, found) is False:
            return True
        # Where only a folder's entries have changed, each of those is judged by itself.
        listing = self._baseline.listing(path)
        is_same_folder = listing.inode == found.st_ino if listing else change.new and change.new.is_folder
        only_entries = is_same_folder and stat.S_ISDIR(found.st_mode) and found.st_ctime_ns == found.st_mtime_ns
        return self._was_moved_here(path, parent) or (self._is_newer(path, found) and not only_entries)

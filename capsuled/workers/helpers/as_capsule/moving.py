"""Moving a file or folder to another mount. Runs in a helper that has entered the capsule, as one of its users."""

import contextlib
import errno
import os
import shutil
import stat

from capsule_client.trees.holes import copy_runs
from capsule_client.trees.staging import clear_leftover, parent_of, staged

from ....linux.descriptors import closing
from ....linux.paths import open_regular, openat2

MOVABLE = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


def _refuse_a_mount(path: str) -> None:
    """Raise if something is mounted on a path. Device numbers cannot tell, on an overlay."""
    with closing(os.open(os.path.dirname(path), os.O_PATH)) as parent:
        try:
            os.close(openat2(os.path.basename(path), os.O_PATH | os.O_NOFOLLOW, root=parent, mounts=False))
        except OSError as error:
            if error.errno == errno.EXDEV:
                raise OSError(errno.EBUSY, "Something is mounted there", path) from None
            error.filename = path
            raise


class Mover:
    """Copies a tree, and then removes from the source only what is still as it was copied."""

    def __init__(self, guarded: set[int], staging: os.stat_result) -> None:
        self._guarded = guarded
        self._staging = staging
        self._first_copies: dict[tuple[int, int], str] = {}
        self._copied: dict[str, tuple[int, int, int]] = {}

    def copy(self, path: str, target: str) -> None:
        """Copy with all that a rename would keep: holes, links between files and, as far as the user may, owners."""
        found = os.lstat(path)
        if found.st_dev in self._guarded or stat.S_IFMT(found.st_mode) not in MOVABLE:
            raise PermissionError(errno.EACCES, "A secret, a socket or a device cannot move to another mount", path)
        if os.path.samestat(found, self._staging):
            raise OSError(errno.EINVAL, "A folder cannot move into itself", os.path.dirname(path))
        self._copied[path] = _version(found)
        if stat.S_ISDIR(found.st_mode):
            _refuse_a_mount(path)
            os.mkdir(target, 0o700)
            for name in os.listdir(path):
                self.copy(f"{path}/{name}", f"{target}/{name}")
        elif (first := self._first_copies.setdefault((found.st_dev, found.st_ino), target)) != target:
            os.link(first, target, follow_symlinks=False)
        elif stat.S_ISFIFO(found.st_mode):
            os.mkfifo(target)
        elif stat.S_ISLNK(found.st_mode):
            os.symlink(os.readlink(path), target)
        else:
            with closing(open_regular(path, os.O_RDONLY | os.O_NOFOLLOW)) as source, open(target, "xb") as file:
                copy_runs(source, file.fileno(), os.fstat(source))
        with contextlib.suppress(OSError):
            os.lchown(target, found.st_uid, found.st_gid)
        shutil.copystat(path, target, follow_symlinks=False)

    def has_arrived(self, path: str, target: str) -> bool:
        """Say whether all that is left at a path is at the target too, and count it as copied."""
        if not os.path.lexists(target):
            return False
        found = os.lstat(path)
        self._copied[path] = _version(found)
        if self._copied[path] != _version(os.lstat(target)):
            return False
        names = os.listdir(path) if stat.S_ISDIR(found.st_mode) else []
        return all(self.has_arrived(f"{path}/{name}", f"{target}/{name}") for name in names)

    def remove_source(self, top: str) -> None:
        """Remove each copied entry that has not changed since, and raise if anything is left."""
        for path, version in reversed(self._copied.items()):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISDIR(version[0]):
                    if not os.listdir(path):
                        os.rmdir(path)
                elif _version(os.lstat(path)) == version:
                    os.unlink(path)
        if os.path.lexists(top):
            raise OSError(errno.EBUSY, "It was copied, but what was written meanwhile is still at the source", top)


def _version(found: os.stat_result) -> tuple[int, int, int]:
    """Return what a copy shares with its source, until either is written to."""
    return (found.st_mode, 0, 0) if stat.S_ISDIR(found.st_mode) else (found.st_mode, found.st_size, found.st_mtime_ns)


def move_across_mounts(path: str, destination: str, guarded: set[int]) -> None:
    """Copy, rename the copy into place, and remove the source. Files on the `guarded` devices are refused."""
    with parent_of(os.fsencode(destination)) as (parent, name):
        was_cut_short = clear_leftover(parent, name)
        _refuse_a_mount(path)
        # One folder can be mounted twice.
        if os.path.lexists(destination) and os.path.samestat(os.lstat(path), os.lstat(destination)):
            return
        folder = os.path.dirname(path)
        if not os.access(folder, os.W_OK):
            number = errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES
            raise OSError(number, os.strerror(number), path)
        # This folder stays until the source is gone, so that a repeat knows to finish the removal.
        with staged(parent, name, 0o700, folder=True) as (fd, temporary):
            mover = Mover(guarded, os.fstat(fd))
            if not (was_cut_short and os.path.isdir(path) and mover.has_arrived(path, destination)):
                copy = os.path.join(os.path.dirname(destination), os.fsdecode(temporary), "copy")
                mover.copy(path, copy)
                os.rename(copy, destination)
            mover.remove_source(path)

"""Moving a file or folder to another mount. Runs in a helper that has entered the capsule, as one of its users."""

import contextlib
import errno
import os
import shutil
import stat

from capsule_client.trees.holes import copy_runs
from capsule_client.trees.removal import remove_tree
from capsule_client.trees.staging import clear_leftover, parent_of, staged
from capsule_client.wire.descriptors import closing

from ...linux.paths import open_regular, openat2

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


def _copy(path: str, target: str, guarded: set[int], copies: dict[tuple[int, int], str]) -> None:
    """Copy with all that a rename would keep: holes, links between files and, as far as the user may, owners."""
    found = os.lstat(path)
    if found.st_dev in guarded or stat.S_IFMT(found.st_mode) not in MOVABLE:
        raise PermissionError(errno.EACCES, "A secret, a socket or a device cannot move to another mount", path)
    if stat.S_ISDIR(found.st_mode):
        _refuse_a_mount(path)
        os.mkdir(target, 0o700)
        for name in os.listdir(path):
            _copy(f"{path}/{name}", f"{target}/{name}", guarded, copies)
    elif (first := copies.setdefault((found.st_dev, found.st_ino), target)) != target:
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


def _has_arrived(path: str, target: str) -> bool:
    """Say whether all that is left at a path is at the target too."""
    if not os.path.lexists(target):
        return False
    one = os.lstat(path)
    other = os.lstat(target)
    if stat.S_ISDIR(one.st_mode) and stat.S_ISDIR(other.st_mode):
        return all(_has_arrived(f"{path}/{name}", f"{target}/{name}") for name in os.listdir(path))
    return (one.st_mode, one.st_size, one.st_mtime_ns) == (other.st_mode, other.st_size, other.st_mtime_ns)


def move_across_mounts(path: str, destination: str, guarded: set[int]) -> None:
    """Copy, rename the copy into place, and remove the source. Files on the `guarded` devices are refused."""
    with parent_of(os.fsencode(destination)) as (parent, name):
        was_cut_short = clear_leftover(parent, name)
        _refuse_a_mount(path)
        folder = os.path.dirname(path)
        if not os.access(folder, os.W_OK):
            number = errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES
            raise OSError(number, os.strerror(number), path)
        # This folder stays until the source is gone, so that a repeat knows to finish the removal.
        with staged(parent, name, 0o700, folder=True) as (_, temporary):
            if not (was_cut_short and os.path.isdir(path) and _has_arrived(path, destination)):
                copy = os.path.join(os.path.dirname(destination), os.fsdecode(temporary), "copy")
                _copy(path, copy, guarded, {})
                os.rename(copy, destination)
            remove_tree(path)

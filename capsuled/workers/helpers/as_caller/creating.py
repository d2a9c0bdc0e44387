"""Making a copy of a capsule's entry in a host folder. Runs in a helper, with the caller's rights."""

import contextlib
import os
import stat

from capsule_client.trees.holes import copy_runs

from ....linux.descriptors import closing
from ....linux.paths import FOLDER
from ..common.baseline import PERMISSIONS
from ..common.stacks import Node
from .journal import Intent


def _keep_group_and_attributes(parent: int, name: str, fd: int) -> None:
    """Give a new file the group and attributes, the ACL among them, of the one it replaces, as far as allowed."""
    with contextlib.suppress(OSError):
        os.fchown(fd, -1, os.lstat(name, dir_fd=parent).st_gid)
    path = f"/proc/self/fd/{parent}/{name}"
    with contextlib.suppress(OSError):
        for key in os.listxattr(path, follow_symlinks=False):
            if key.startswith("user.") or key == "system.posix_acl_access":
                os.setxattr(fd, key, os.getxattr(path, key, follow_symlinks=False))


def create_entry(node: Node, source: int | str | None, parent: int, intent: Intent) -> None:
    """Make the capsule's entry under its temporary name. `source` is a file's descriptor or a link's target."""
    name = intent.temporary
    mode = node.stat.st_mode & PERMISSIONS
    if isinstance(source, str):
        os.symlink(source, name, dir_fd=parent)
    elif source is not None:
        with closing(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)) as fd:
            copy_runs(source, fd, os.fstat(source))
            if intent.old:
                _keep_group_and_attributes(parent, intent.path[-1], fd)
            os.fchmod(fd, mode)
            # Build tools tell by these times what is stale.
            os.utime(fd, ns=(node.stat.st_atime_ns, node.stat.st_mtime_ns))
    elif node.is_folder:
        os.mkdir(name, 0o700, dir_fd=parent)
        with closing(os.open(name, FOLDER, dir_fd=parent)) as fd:
            os.fchmod(fd, mode | 0o700 | os.fstat(fd).st_mode & stat.S_ISGID)
    else:
        os.mknod(name, stat.S_IFSOCK if stat.S_ISSOCK(node.stat.st_mode) else stat.S_IFIFO, dir_fd=parent)
        with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as fd:
            os.chmod(f"/proc/self/fd/{fd}", mode)

"""Mount system calls."""

import os
import struct

from .keyed import keyed_syscall
from .libc import check, libc, syscall
from .process import CLONE_NEWNS, unshare

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
MS_SLAVE = 1 << 19
MS_STRICTATIME = 1 << 24
MOUNT_ATTR_RDONLY = 1
MOUNT_ATTR_NOSUID = 2
MOUNT_ATTR_NODEV = 4
MOUNT_ATTR_IDMAP = 1 << 20
AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000
OPEN_TREE_CLONE = 1
MOVE_MOUNT_F_EMPTY_PATH = 0x04
MOVE_MOUNT_T_EMPTY_PATH = 0x40
MNT_DETACH = 2


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    encoded = map(os.fsencode, (source, target, kind))
    keyed_syscall("mount", f"mount {kind or source}", *encoded, flags, os.fsencode(options) or None)


def unshare_mounts() -> None:
    """Take a mount namespace that neither gives nor gets later mounts."""
    unshare(CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)


def umount(target: str) -> None:
    """Detach a mount at once, even if it is in use."""
    keyed_syscall("umount2", target, os.fsencode(target), MNT_DETACH)


def pivot_root(new: str, old: str) -> None:
    check(libc.pivot_root(os.fsencode(new), os.fsencode(old)), "pivot_root")


def open_tree(source: str | int, *, recursive: bool = False) -> int:
    """Make a detached copy of the mount at a path or descriptor, and return its descriptor."""
    flags = OPEN_TREE_CLONE | os.O_CLOEXEC | (AT_RECURSIVE if recursive else 0)
    if isinstance(source, int):
        return syscall(428, "open_tree", source, b"", flags | AT_EMPTY_PATH)
    return syscall(428, source, AT_FDCWD, os.fsencode(source), flags)


def move_mount(tree: int, target: str | int) -> None:
    """Attach a detached mount at a path or descriptor."""
    flags = MOVE_MOUNT_F_EMPTY_PATH
    if isinstance(target, int):
        keyed_syscall("move_mount", "move_mount", tree, b"", target, b"", flags | MOVE_MOUNT_T_EMPTY_PATH)
    else:
        keyed_syscall("move_mount", target, tree, b"", AT_FDCWD, os.fsencode(target), flags)


def mount_setattr(tree: int, attributes: int, user_namespace: int = 0) -> None:
    """Set attributes on a whole tree, and cut it off from later mounts on its source."""
    settings = struct.pack("4Q", attributes, 0, MS_PRIVATE, user_namespace)
    syscall(442, "mount_setattr", tree, b"", AT_EMPTY_PATH | AT_RECURSIVE, settings, len(settings))


def bind_read_only(source: str | int, target: str | int) -> None:
    """Show a file or tree at another place, read-only and with its set-id bits ignored."""
    tree = open_tree(source, recursive=True)
    try:
        mount_setattr(tree, MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID)
        move_mount(tree, target)
    finally:
        os.close(tree)

"""Mounts that the launcher makes once, in its own namespace, for every capsule to copy."""

import os

from ...link.state_paths import STAGE
from ...linux import mounts
from ...linux.descriptors import closing
from ...linux.idmap import IdMap, open_user_namespace
from ...linux.mountinfo import filesystem_of

DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
DEVICE_FOLDERS = ("pts", "shm", "mqueue", ".capsule")
DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def build_stage(host_parts: dict[str, str], ids: IdMap) -> set[str]:
    """Mount a small `/dev` and the host's system folders, and return the parts that got an id mapping.

    The files of the other parts show as nobody's, which grants less.
    """
    os.makedirs(STAGE, exist_ok=True)
    mounts.mount("tmpfs", STAGE, "tmpfs", mounts.MS_NOSUID, "mode=755,size=1m")
    for name in ("root", "dev", "host"):
        os.mkdir(f"{STAGE}/{name}")
    _build_devices(f"{STAGE}/dev")
    if not host_parts:
        return set()
    with closing(open_user_namespace(ids, ids)) as namespace:
        return {
            name for name, path in host_parts.items() if _mount_host_folder(path, f"{STAGE}/host/{name}", namespace)
        }


def _build_devices(folder: str) -> None:
    """Fill the folder that becomes each capsule's `/dev`."""
    for name in DEVICES:
        os.mknod(f"{folder}/{name}")
        mounts.bind_read_only(f"/dev/{name}", f"{folder}/{name}")
    for name in DEVICE_FOLDERS:
        os.mkdir(f"{folder}/{name}")
    for name, target in DEVICE_LINKS.items():
        os.symlink(target, f"{folder}/{name}")


def _mount_host_folder(path: str, target: str, namespace: int) -> bool:
    """Mount a host folder read-only at `target`, and say whether its ids could be mapped."""
    os.mkdir(target)
    with closing(os.open(path, os.O_PATH)) as source, closing(mounts.open_tree(source)) as tree:
        mounts.mount_setattr(tree, mounts.MOUNT_ATTR_RDONLY)
        # Each init covers a mapped folder with two overlays, which is as many as the kernel stacks.
        is_overlay = filesystem_of(source) == "overlay"
        mapped = not is_overlay and _try_mapping(tree, namespace)
        mounts.move_mount(tree, target)
    return mapped


def _try_mapping(tree: int, namespace: int) -> bool:
    try:
        mounts.mount_setattr(tree, mounts.MOUNT_ATTR_IDMAP, namespace)
    except OSError:
        return False
    return True

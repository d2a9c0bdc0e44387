"""Mounts that the launcher makes once, in its own namespace, for every capsule to copy."""

import contextlib
import os

from capsule_client.wire.descriptors import closing

from ..idmap import IdMap, open_user_namespace
from ..linux import mounts

STAGE = "stage"
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
DEVICE_FOLDERS = ("pts", "shm", "mqueue", ".capsule")
DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def build_stage(host_parts: dict[str, str], ids: IdMap) -> None:
    os.makedirs(STAGE, exist_ok=True)
    mounts.mount("tmpfs", STAGE, "tmpfs", mounts.MS_NOSUID, "mode=755,size=1m")
    for name in ("root", "dev", "host"):
        os.mkdir(f"{STAGE}/{name}")
    _build_devices(f"{STAGE}/dev")
    if host_parts:
        with closing(open_user_namespace(ids, ids)) as namespace:
            for name, path in host_parts.items():
                _show_host_folder(path, f"{STAGE}/host/{name}", namespace)


def _build_devices(folder: str) -> None:
    for name in DEVICES:
        os.mknod(f"{folder}/{name}")
        mounts.bind_read_only(f"/dev/{name}", f"{folder}/{name}")
    for name in DEVICE_FOLDERS:
        os.mkdir(f"{folder}/{name}")
    for name, target in DEVICE_LINKS.items():
        os.symlink(target, f"{folder}/{name}")


def _show_host_folder(path: str, target: str, namespace: int) -> None:
    os.mkdir(target)
    with closing(mounts.open_tree(path)) as tree:
        mounts.mount_setattr(tree, mounts.MOUNT_ATTR_RDONLY)
        # On a filesystem with no id-mapped mounts the files show as nobody's, which grants less.
        with contextlib.suppress(OSError):
            mounts.mount_setattr(tree, mounts.MOUNT_ATTR_IDMAP, namespace)
        mounts.move_mount(tree, target)

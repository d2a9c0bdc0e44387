"""Building a mount for an init to attach. Runs in a helper, in a mount namespace of its own."""

import contextlib
import os
import stat
import time

from capsule_client.wire.descriptors import closing

from ...link.conventions import AS_HOST_ROOT
from ...link.failures import Failure
from ...link.state_paths import STAGE
from ...linux import mounts
from ...linux.idmap import NOBODY, IdMap, open_user_namespace
from ...linux.paths import openat2
from ..overlay import make_upper, mount_overlay
from ..serving import Request
from . import baseline
from .rights import Rights, acting_in, open_as, rights_of

INERT = mounts.MOUNT_ATTR_NOSUID | mounts.MOUNT_ATTR_NODEV
PLACE = f"{STAGE}/root"
CLOCK_REALTIME_COARSE = 5
MOST_GROUPS = 200


def _map_ids(tree: int, acting: Rights, account: list[int], ids: IdMap) -> None:
    """Only that one user has a place in the capsule, so nobody else's rights can be had there."""
    uid, gid = account
    # The kernel refuses to change a file whose group has no place.
    groups = {group for group in acting.groups if group < NOBODY and group not in (acting.gid, gid)}
    others = [(group, ids.outside(group), 1) for group in sorted(groups)[:MOST_GROUPS]]
    users = IdMap([(acting.uid, ids.outside(uid), 1)])
    with closing(open_user_namespace(users, IdMap([(acting.gid, ids.outside(gid), 1), *others]))) as namespace:
        mounts.mount_setattr(tree, mounts.MOUNT_ATTR_IDMAP, namespace)


def _clone_host_folder(request: Request, folder: int) -> int:
    path = request["path"]
    mode = request["mode"]
    tree = mounts.open_tree(folder, recursive=mode != "overlay" or request["rootless"])
    if request["rootless"]:
        return tree
    acting = acting_in(folder, rights_of(request["caller"]))
    if acting.uid == 0 and mode == "readWrite" and not request["as_host_root"]:
        raise Failure(f"{path} is root's: {AS_HOST_ROOT}", "denied")
    try:
        _map_ids(tree, acting, request["account"], IdMap(request["ids"]))
    except OSError as error:
        # Unmapped, every file is nobody's: enough for reading what everyone may read.
        if mode != "readOnly":
            message = f"the filesystem of {path} has no id-mapped mounts; mount it readOnly, or upload the files"
            raise Failure(message, "unsupported") from error
    return tree


def _beneath(folder: int, paths: list[str]) -> list[str]:
    top = os.readlink(f"/proc/self/fd/{folder}").rstrip("/") + "/"
    return [path.removeprefix(top) for path in paths if path.startswith(top)]


def _cover(tree: int, hidden: list[str]) -> int:
    mounts.unshare_mounts()
    mounts.move_mount(tree, PLACE)
    for path in hidden:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            point = openat2(path, os.O_PATH, root=tree, links=False)
            mounts.bind_read_only(f"{STAGE}/dev/{'mqueue' if os.path.isdir(point) else 'null'}", point)
    return mounts.open_tree(PLACE, recursive=True)


def _overlay(request: Request, tree: int, mode: int) -> int:
    ids = IdMap(request["ids"])
    folder = request["folder"]
    uid, gid = map(ids.outside, request["account"])
    mounts.unshare_mounts()
    mounts.move_mount(tree, PLACE)
    make_upper(f"{folder}/upper", f"{folder}/work", uid, gid, stat.S_IMODE(mode) | 0o700)
    mount_overlay(PLACE, [PLACE], f"{folder}/upper", f"{folder}/work", rootless=request["rootless"])
    overlay = mounts.open_tree(PLACE)
    mounts.mount_setattr(overlay, INERT)
    return overlay


def _outlast_tick(moment: int) -> None:
    """File times come from a clock that lags. Once it has passed a moment, later changes show as later."""
    while time.clock_gettime_ns(CLOCK_REALTIME_COARSE) <= moment <= time.time_ns():
        time.sleep(0.0005)


def build(request: Request) -> None:
    mode = request["mode"]
    hidden = []
    if request["volume"]:
        folder = os.open(request["volume"], os.O_PATH)
        tree = mounts.open_tree(folder)
    else:
        folder = open_as(rights_of(request["caller"]), request["path"])
        tree = _clone_host_folder(request, folder)
        hidden = _beneath(folder, request["hidden"])
    mounts.mount_setattr(tree, INERT | (0 if mode == "readWrite" else mounts.MOUNT_ATTR_RDONLY))
    if mode == "overlay":
        if _beneath(folder, [os.getcwd()]):
            raise Failure(f"{request['path']} holds the daemon's own folder; choose one beneath it", "denied")
        tree = _overlay(request, tree, os.fstat(folder).st_mode)
        if request["is_new"] and not request["volume"]:
            baseline.record(folder, acting_in(folder, rights_of(request["caller"])), request["folder"])
        _outlast_tick(request["since"])
    found = os.fstat(folder)
    request.reply(found.st_ino, fds=[_cover(tree, hidden) if hidden and mode != "overlay" else tree])


def make_volume(request: Request) -> None:
    os.makedirs(request["volume"], 0o755, exist_ok=True)
    os.chown(request["volume"], *map(IdMap(request["ids"]).outside, request["account"]))
    with closing(os.open("volumes", os.O_RDONLY)) as fd:
        os.fsync(fd)
    request.reply()

"""Building a mount for an init to attach.

Runs in a helper with the launcher's privileges, in a mount namespace of its own. A host folder is opened with the
caller's rights.
"""

import contextlib
import os
import stat
import time

from ....link.conventions import AS_HOST_ROOT
from ....link.failures import Failure
from ....link.helper_messages import BuildMount, MakeVolume
from ....link.state_paths import STAGE, VOLUMES, overlay_folders
from ....linux import mounts
from ....linux.descriptors import closing
from ....linux.idmap import NOBODY, IdMap, open_user_namespace
from ....linux.paths import openat2
from ...overlay import make_upper, mount_overlay
from ...privilege import Privilege
from ...serving import Request
from ..common import baseline
from ..common.rights import Rights, acting_in, open_as, rights_of

INERT = mounts.MOUNT_ATTR_NOSUID | mounts.MOUNT_ATTR_NODEV
PLACE = f"{STAGE}/root"
CLOCK_REALTIME_COARSE = 5
MOST_GROUPS = 200


def _map_ids(tree: int, acting: Rights, account: tuple[int, int], ids: IdMap) -> None:
    """Make one host user's files appear as those of the capsule's default user.

    No other user is mapped, so nobody else's rights can be had through the mount.
    """
    uid, gid = account
    # The kernel refuses to change a file whose group is not mapped.
    groups = {group for group in acting.groups if group < NOBODY and group not in (acting.gid, gid)}
    others = [(group, ids.outside(group), 1) for group in sorted(groups)[:MOST_GROUPS]]
    users = IdMap([(acting.uid, ids.outside(uid), 1)])
    with closing(open_user_namespace(users, IdMap([(acting.gid, ids.outside(gid), 1), *others]))) as namespace:
        mounts.mount_setattr(tree, mounts.MOUNT_ATTR_IDMAP, namespace)


def _clone_host_folder(fields: BuildMount, folder: int, privilege: Privilege) -> int:
    """Return a detached mount of an open host folder, with its ids mapped where the launcher may do that."""
    path = fields["path"]
    mode = fields["mode"]
    tree = mounts.open_tree(folder, recursive=mode != "overlay" or not privilege.can_map_mounts)
    if not privilege.can_map_mounts:
        return tree
    acting = acting_in(folder, rights_of(fields["caller"]))
    if acting.uid == 0 and mode == "readWrite" and not fields["as_host_root"]:
        raise Failure(f"{path} is root's: {AS_HOST_ROOT}", "denied", field="asHostRoot")
    try:
        _map_ids(tree, acting, fields["account"], IdMap(fields["ids"]))
    except OSError as error:
        # Unmapped, every file is nobody's: enough for reading what everyone may read.
        if mode != "readOnly":
            message = f"the filesystem of {path} has no id-mapped mounts; mount it readOnly, or upload the files"
            raise Failure(message, "unsupported") from error
    return tree


def _beneath(folder: int, paths: list[str]) -> list[str]:
    """Return those of the paths that lie beneath an open folder, relative to it."""
    top = os.readlink(f"/proc/self/fd/{folder}").rstrip("/") + "/"
    return [path.removeprefix(top) for path in paths if path.startswith(top)]


def _cover(tree: int, hidden: list[str]) -> int:
    """Return a copy of a mount in which the hidden paths are covered by an empty file or folder."""
    mounts.unshare_mounts()
    mounts.move_mount(tree, PLACE)
    for path in hidden:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            point = openat2(path, os.O_PATH, root=tree, links=False)
            mounts.bind_read_only(f"{STAGE}/dev/{'mqueue' if os.path.isdir(point) else 'null'}", point)
    return mounts.open_tree(PLACE, recursive=True)


def _overlay(fields: BuildMount, tree: int, mode: int, privilege: Privilege) -> int:
    """Return a detached overlay that has `tree` as its lower layer."""
    ids = IdMap(fields["ids"])
    upper, work = overlay_folders(fields["folder"])
    uid, gid = map(ids.outside, fields["account"])
    mounts.unshare_mounts()
    mounts.move_mount(tree, PLACE)
    make_upper(upper, work, uid, gid, stat.S_IMODE(mode) | 0o700)
    mount_overlay(PLACE, [PLACE], upper, work, privilege)
    overlay = mounts.open_tree(PLACE)
    mounts.mount_setattr(overlay, INERT)
    return overlay


def _wait_for_file_clock(moment: int) -> None:
    """Wait until the clock of file times, which lags, has passed a moment. Later changes then show as later."""
    while time.clock_gettime_ns(CLOCK_REALTIME_COARSE) <= moment <= time.time_ns():
        time.sleep(0.0005)


def build(request: Request[BuildMount, int], privilege: Privilege) -> None:
    """Build a detached mount of a volume or a host folder, and reply with it and with that folder's inode."""
    fields = request.fields
    mode = fields["mode"]
    hidden = []
    if fields["volume"]:
        folder = os.open(fields["volume"], os.O_PATH)
        tree = mounts.open_tree(folder)
    else:
        assert fields["path"] is not None
        folder = open_as(rights_of(fields["caller"]), fields["path"])
        tree = _clone_host_folder(fields, folder, privilege)
        hidden = _beneath(folder, fields["hidden"])
    mounts.mount_setattr(tree, INERT | (0 if mode == "readWrite" else mounts.MOUNT_ATTR_RDONLY))
    if mode == "overlay":
        if _beneath(folder, [os.getcwd()]):
            raise Failure(f"{fields['path']} holds the daemon's own folder; choose one beneath it", "denied")
        tree = _overlay(fields, tree, os.fstat(folder).st_mode, privilege)
        if fields["is_new"] and not fields["volume"]:
            baseline.record(folder, acting_in(folder, rights_of(fields["caller"])), fields["folder"])
        _wait_for_file_clock(fields["since"])
    found = os.fstat(folder)
    request.reply(found.st_ino, fds=[_cover(tree, hidden) if hidden and mode != "overlay" else tree])


def make_volume(request: Request[MakeVolume, None]) -> None:
    """Create a volume's folder, owned by the capsule's default user."""
    fields = request.fields
    os.makedirs(fields["volume"], 0o755, exist_ok=True)
    os.chown(fields["volume"], *map(IdMap(fields["ids"]).outside, fields["account"]))
    with closing(os.open(VOLUMES, os.O_RDONLY)) as fd:
        os.fsync(fd)
    request.reply()

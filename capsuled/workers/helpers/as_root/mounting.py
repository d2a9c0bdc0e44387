"""Building a mount for an init to attach.

Runs in a helper with the launcher's privileges, in a mount namespace of its own. A host folder is opened with the
caller's rights.
"""

import contextlib
import os
import stat

from ....link.conventions import AS_HOST_ROOT
from ....link.failures import Failure
from ....link.mount_messages import BuildMount, MakeTmpfs, MakeVolume
from ....link.state_paths import STAGE, VOLUMES, overlay_folders
from ....linux import mounts
from ....linux.descriptors import closing
from ....linux.idmap import NOBODY, IdMap, open_user_namespace
from ....linux.paths import FOLDER, openat2
from ...overlay import make_upper, mount_overlay
from ...privilege import Privilege
from ...serving import Request
from ..common.rights import Rights, acting_in, beneath, open_folder_or_file, rights_of
from ..common.stacks import Folder
from .copying import Copier
from .lookup import locate, open_image

INERT = mounts.MOUNT_ATTR_NOSUID | mounts.MOUNT_ATTR_NODEV
PLACE = f"{STAGE}/root"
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
    """Return a detached mount of an open host folder or file, with its ids mapped where the launcher may do that."""
    path = fields["path"]
    mode = fields["mode"]
    tree = mounts.open_tree(folder, recursive=True)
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
            message = f"the filesystem of {path} has no id-mapped mounts; mount it readOnly or as an overlay"
            raise Failure(message, "unsupported") from error
    return tree


def _cover(tree: int, hidden: list[str]) -> int:
    """Return a copy of a mount in which the hidden paths are covered by an empty file or folder."""
    mounts.unshare_mounts()
    mounts.move_mount(tree, PLACE)
    for path in hidden:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            point = openat2(path, os.O_PATH, root=tree)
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


def build(request: Request[BuildMount, None], privilege: Privilege) -> None:
    """Build a detached mount of something stored or of the host's, and reply with it."""
    fields = request.fields
    mode = fields["mode"]
    hidden = []
    if fields["stored"]:
        source = os.open(fields["stored"], os.O_PATH)
        tree = mounts.open_tree(source)
    else:
        assert fields["path"] is not None
        source = open_folder_or_file(rights_of(fields["caller"]), fields["path"])
        tree = _clone_host_folder(fields, source, privilege)
        hidden = beneath(source, fields["hidden"]) + fields["covers"]
    mounts.mount_setattr(tree, INERT | (0 if mode == "readWrite" else mounts.MOUNT_ATTR_RDONLY))
    if mode == "overlay":
        tree = _overlay(fields, tree, os.fstat(source).st_mode, privilege)
    request.reply(fds=[_cover(tree, hidden) if hidden else tree])


def make_tmpfs(request: Request[MakeTmpfs, None]) -> None:
    fields = request.fields
    root = IdMap(fields["ids"]).outside(0)
    mounts.unshare_mounts()
    size = f",size={fields['size']}" if fields["size"] else ""
    mounts.mount("tmpfs", PLACE, "tmpfs", mounts.MS_NOSUID | mounts.MS_NODEV, f"mode={fields['mode']:o}{size}")
    os.chown(PLACE, root, root)
    request.reply(fds=[mounts.open_tree(PLACE)])


def _populate(volume: str, layers: list[str], path: str, prefix: str) -> None:
    """Copy what an image has at a path into a new volume, with that folder's owner and mode."""
    with contextlib.ExitStack() as stack, closing(os.open(volume, FOLDER)) as fd:
        place = locate(open_image(layers, prefix, stack), path, stack)
        if place.node and place.node.is_folder:
            Copier(fd, prefix, set()).write_changes(place.folder, Folder([], prefix), fd, ())
            os.fchown(fd, place.node.stat.st_uid, place.node.stat.st_gid)
            os.fchmod(fd, stat.S_IMODE(place.node.stat.st_mode))


def make_volume(request: Request[MakeVolume, None], prefix: str) -> None:
    """Create a volume's folder, owned by the capsule's default user unless it is filled from an image."""
    fields = request.fields
    os.makedirs(fields["volume"], 0o755, exist_ok=True)
    os.chown(fields["volume"], *map(IdMap(fields["ids"]).outside, fields["account"]))
    if fields["model"]:
        _populate(fields["volume"], *fields["model"], prefix)
    with closing(os.open(VOLUMES, os.O_RDONLY)) as fd:
        os.fsync(fd)
    request.reply()

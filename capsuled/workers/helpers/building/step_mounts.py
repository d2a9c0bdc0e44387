"""Building the mounts of a `RUN`. Runs in a helper with the launcher's privileges, in a mount namespace of its own."""

import os

from ....link.build_messages import BuildStepMount
from ....link.state_paths import STAGE, layer_folder, mount_folder, overlay_folders
from ....linux import mounts
from ....linux.idmap import IdMap
from ...overlay import make_upper, mount_overlay
from ...privilege import Privilege
from ...serving import Request

PLACE = f"{STAGE}/root"
BOUND = "root/source"


def _give(path: str, fields: BuildStepMount) -> None:
    mode, uid, gid = fields["attributes"]
    os.chown(path, *map(IdMap(fields["ids"]).outside, (uid, gid)))
    os.chmod(path, mode)


def _bound(fields: BuildStepMount, privilege: Privilege) -> str:
    """Return the path of a bind mount's source or, if the step may write there, of what takes its writes."""
    source = f"{layer_folder(fields['layer'] or '')}/{BOUND}"
    found = os.lstat(source)
    if not fields["is_writable"]:
        return source
    upper, work = overlay_folders(mount_folder(fields["capsule"], fields["name"]))
    make_upper(upper, work, found.st_uid, found.st_gid, 0o755)
    mount_overlay(PLACE, [os.path.dirname(source)], upper, work, privilege)
    return f"{PLACE}/{os.path.basename(source)}"


def _source(fields: BuildStepMount, secret: bytes, privilege: Privilege) -> str:
    if fields["kind"] == "bind":
        return _bound(fields, privilege)
    if fields["kind"] == "cache":
        if not os.path.isdir(path := f"{layer_folder(fields['layer'] or '')}/root"):
            os.makedirs(path)
            _give(path, fields)
        return path
    mounts.mount("tmpfs", path := PLACE, "tmpfs", options=f"size={fields['size'] or '50%'}")
    if fields["kind"] == "secret":
        fields["is_writable"] = False
        with open(path := f"{PLACE}/secret", "wb") as file:
            file.write(secret)
    _give(path, fields)
    return path


def build(request: Request[BuildStepMount, None], privilege: Privilege) -> None:
    fields = request.fields
    mounts.unshare_mounts()
    # A link must not be followed from here, where it would lead to the host's files.
    tree = mounts.open_tree(os.open(_source(fields, request.data, privilege), os.O_PATH | os.O_NOFOLLOW))
    inert = mounts.MOUNT_ATTR_NOSUID | mounts.MOUNT_ATTR_NODEV
    mounts.mount_setattr(tree, inert | (0 if fields["is_writable"] else mounts.MOUNT_ATTR_RDONLY))
    request.reply(fds=[tree])

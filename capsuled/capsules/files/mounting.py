"""Putting a volume or a host folder into a sandbox."""

import contextlib
import os
import posixpath
import time
from pathlib import Path

import msgspec

from capsule_client.wire.errors import Denied, InvalidParams, Unsupported
from capsule_client.wire.settings import Mount

from ...base.caller import Caller
from ...link.conventions import AS_HOST_ROOT
from ...link.packets import Json
from ...linux.descriptors import close_all
from ...sandbox.channel import Pending
from ...sandbox.sandbox import Sandbox
from ...services import Services
from ..record import CapsuleRecord, Mounted


def complete(services: Services, record: CapsuleRecord, caller: Caller, asked: Mount) -> Mount:
    """The request with its defaults filled in, or a refusal. The helper checks again what could change."""
    if (asked.volume is None) == (asked.host_path is None):
        raise InvalidParams("give exactly one of `volume` and `hostPath`")
    mode = asked.mode or ("readWrite" if asked.volume else "readOnly")
    target = posixpath.normpath(posixpath.join(record.directory, asked.target or f"/mnt/{asked.mount_name}"))
    if path := asked.host_path:
        if not path.startswith("/"):
            raise InvalidParams(f"`hostPath` must be absolute, and {path!r} is not")
        if Path(os.path.normpath(path)).is_relative_to(services.layout.root):
            raise Denied(f"{path} is in the daemon's own folder")
        if caller.uid == 0 and mode == "readWrite" and not (asked.as_host_root or services.ids.rootless):
            with contextlib.suppress(OSError):
                if os.stat(path).st_uid == 0:
                    raise Denied(f"{path} is root's: {AS_HOST_ROOT}")
    return msgspec.structs.replace(asked, mode=mode, target="/" + target.lstrip("/"))


def new_mount(mount: Mount, caller: Caller, key: str) -> Mounted:
    return Mounted(mount, caller, key, time.time_ns())


def require_rights(caller: Caller, mounted: Mounted) -> None:
    """Root may mount into another's capsule, which must not hand that user root's rights."""
    if caller.uid not in (0, mounted.caller.uid):
        raise Denied(f"the mount {mounted.mount.mount_name!r} was made by another user, who alone can apply or fork it")


def upper_folder(record: CapsuleRecord, mounted: Mounted) -> str:
    """Relative to the state folder."""
    return f"capsules/{record.key}/mounts/{mounted.key}"


async def build(services: Services, record: CapsuleRecord, mounted: Mounted) -> int:
    """A detached mount. It changes nothing in the capsule."""
    mount = mounted.mount
    rootfs = record.rootfs
    if services.ids.rootless and mount.host_path and mount.mode != "readOnly" and record.account[0] != rootfs.anchor:
        raise Unsupported(
            "without root, only the image's own default user can write in a host folder;"
            " leave defaultUser out, or use the system service"
        )
    common: Json = {"ids": services.ids.rows(rootfs.anchor), "account": record.account}
    async with services.launcher.helper() as helper:
        if mount.volume and mounted.volume is None:
            mounted.volume = (await services.volumes.ensure(helper, mounted.caller.uid, mount.volume, **common)).key
        built = await helper.call(
            "mounting.build",
            volume=mounted.volume and f"volumes/{mounted.volume}",
            path=mount.host_path,
            mode=mount.mode,
            as_host_root=mount.as_host_root,
            caller=services.rights_of(mounted.caller),
            rootless=services.ids.rootless,
            hidden=[services.layout.root, services.socket_path],
            folder=upper_folder(record, mounted),
            since=mounted.since,
            is_new=not mounted.inode,
            disks=record.disks if mount.mode == "overlay" else [],
            **common,
        )
    mounted.inode = mounted.inode or built.decode(int)
    return built.fds[0]


def attach(sandbox: Sandbox, mounted: Mounted, tree: int) -> Pending:
    """Takes over the descriptor."""
    try:
        mount = mounted.mount
        return sandbox.channel.request(
            "attach", fds=[tree], name=mount.mount_name, target=mount.target, key=mounted.key, note=mounted
        )
    finally:
        close_all([tree])


async def mount_into(services: Services, record: CapsuleRecord, sandbox: Sandbox, mounted: Mounted) -> None:
    await attach(sandbox, mounted, await build(services, record, mounted)).get()


def overlay_part(services: Services, record: CapsuleRecord, mounted: Mounted) -> Json:
    """An overlay mount, as the helpers that read changes take it."""
    return {
        "target": mounted.mount.target,
        "upper": f"{upper_folder(record, mounted)}/upper",
        "lower": [f"volumes/{mounted.volume}"],
        "path": mounted.mount.host_path,
        "inode": mounted.inode,
        "caller": services.rights_of(mounted.caller),
        "since": mounted.since,
        "name": mounted.mount.mount_name,
        "host": mounted.mount.host_path
        and {
            "path": mounted.mount.host_path,
            "inode": mounted.inode,
            "caller": services.rights_of(mounted.caller),
            "since": mounted.since,
        },
    }

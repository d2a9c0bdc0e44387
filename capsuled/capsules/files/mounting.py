"""Putting a volume or a host folder into a sandbox."""

import contextlib
import os
import posixpath
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from capsule_client.wire.errors import Denied, InvalidParams
from capsule_client.wire.settings import Mount

from ...base.caller import Caller
from ...link import init_messages, mount_messages
from ...link.conventions import AS_HOST_ROOT
from ...link.layer_messages import Overlay
from ...link.state_paths import layer_folder, mount_folder, overlay_folders, stored_files, upper_folder, volume_folder
from ...linux.descriptors import closing
from ...sandbox.factory import Factory
from ...sandbox.launcher import Helper
from ...sandbox.sandbox import Sandbox
from ...store.volumes import Volumes
from ..record import CapsuleRecord, Mounted
from .host_overlays import HostOverlays


def require_rights(caller: Caller, mounted: Mounted) -> None:
    """Refuse a caller who would use another's mount. Root may mount into a user's capsule, with its own rights."""
    if caller.uid not in (0, mounted.caller.uid):
        raise Denied(
            f"the mount {mounted.mount.mount_name!r} was made by another user, who alone can review, fork or resume it"
        )


async def attach(sandbox: Sandbox, mounted: Mounted, tree: int) -> None:
    """Have the init attach a detached mount, and close our descriptor of it."""
    fields: init_messages.AttachMount = {
        "name": mounted.mount.mount_name,
        "target": mounted.target,
        "key": mounted.key,
        "note": mounted,
    }
    with closing(tree):
        async with sandbox.mounting:
            await sandbox.channel.call(init_messages.ATTACH, fields, fds=[tree])


def _check_options(mount: Mount) -> None:
    """Refuse the options that a mount of this kind would not act on."""
    if mount.populate and not mount.volume:
        raise InvalidParams("`populate` is for a volume", field="populate")
    if not (mount.host_path and mount.mode == "overlay"):
        options = {"ownCopy": mount.own_copy, "hideIgnored": mount.hide_ignored, "ignore": mount.ignore}
        for name, value in (options | {"hideGitLogins": mount.hide_git_logins}).items():
            if value:
                raise InvalidParams(f"`{name}` is for an overlay of a host folder", field=name)
        if mount.hide and (mount.volume or any(set(path) & set("*?[!") for path in mount.hide)):
            raise InvalidParams("`hide` is for a host folder, and takes patterns only for an overlay", field="hide")


def _stored_source(record: CapsuleRecord, mounted: Mounted) -> str | None:
    """Return what is mounted, or lies beneath the overlay, if that is in the state folder."""
    if mounted.has_own_copy:
        upper, _ = overlay_folders(mount_folder(record.key, mounted.key))
        return f"{upper}/{posixpath.basename(mounted.mount.host_path or '')}" if mounted.is_file else upper
    return (
        stored_files(layer_folder(mounted.stored))
        if mounted.stored
        else mounted.volume and volume_folder(mounted.volume)
    )


class Mounter(NamedTuple):
    """Builds a capsule's mounts, and describes its overlays to helpers."""

    factory: Factory
    volumes: Volumes
    overlays: HostOverlays
    # The daemon's own, which no mount may show.
    state_folder: str
    socket_path: str

    def new_mount(self, record: CapsuleRecord, caller: Caller, asked: Mount, key: str) -> Mounted:
        """Check a request, and fill in its defaults. The helper checks again what could change."""
        if (asked.volume is None) == (asked.host_path is None):
            raise InvalidParams("give exactly one of `volume` and `hostPath`")
        mode = asked.mode or ("readWrite" if asked.volume else "readOnly")
        target = posixpath.normpath(posixpath.join(record.directory, asked.target or f"/mnt/{asked.mount_name}"))
        mount = msgspec.structs.replace(asked, mode=mode, target="/" + target.lstrip("/"))
        _check_options(mount)
        if mount.host_path:
            self._check_host_path(caller, mount, mount.host_path)
        return Mounted(mount, caller, key, time.time_ns())

    def _check_host_path(self, caller: Caller, mount: Mount, path: str) -> None:
        if not path.startswith("/"):
            raise InvalidParams(f"`hostPath` must be absolute, and {path!r} is not", field="hostPath")
        if Path(os.path.normpath(path)).is_relative_to(self.state_folder):
            raise Denied(f"{path} is in the daemon's own folder")
        acts_as_root = caller.uid == 0 and self.factory.ids.rights_of(caller) is not None
        if acts_as_root and mount.mode == "readWrite" and not mount.as_host_root:
            with contextlib.suppress(OSError):
                if os.stat(path).st_uid == 0:
                    raise Denied(f"{path} is root's: {AS_HOST_ROOT}", field="asHostRoot")

    async def _find_volume(self, helper: Helper, record: CapsuleRecord, mounted: Mounted, name: str) -> str:
        """Return a volume's key. A new volume belongs to the default user of the capsule that first mounts it."""
        ids = self.factory.ids.rows(record.base.daemon_uid)
        model = (list(record.layers), mounted.target) if mounted.mount.populate else None

        async def make(folder: str) -> None:
            fields: mount_messages.MakeVolume = {
                "volume": folder,
                "ids": ids,
                "account": record.account,
                "model": model,
            }
            await helper.call(mount_messages.MAKE_VOLUME, fields)

        return (await self.volumes.ensure(mounted.caller.uid, name, make)).key

    async def _build(self, helper: Helper, record: CapsuleRecord, mounted: Mounted) -> int:
        mount, ids = mounted.mount, self.factory.ids
        fields: mount_messages.BuildMount = {
            "stored": _stored_source(record, mounted),
            "path": mount.host_path,
            "mode": "readWrite" if mounted.has_own_copy else mount.mode or "readOnly",
            "as_host_root": mount.as_host_root,
            "caller": ids.rights_of(mounted.caller),
            "hidden": [self.state_folder, self.socket_path],
            "covers": mount.hide,
            "folder": mount_folder(record.key, mounted.key),
            "disks": record.disks if mounted.is_overlay else [],
            "ids": ids.rows(record.base.daemon_uid),
            "account": record.account,
        }
        return (await helper.call(mount_messages.BUILD_MOUNT, fields)).fds[0]

    async def build(self, record: CapsuleRecord, mounted: Mounted) -> int:
        """Build a detached mount, and return its descriptor. This changes nothing in the capsule."""
        mount = mounted.mount
        if mount.host_path and mount.mode == "readWrite":
            self.factory.ids.require_writing_on_host(record.account[0], record.base.daemon_uid)
        async with self.factory.launcher.helper() as helper:
            if mount.volume and mounted.volume is None:
                mounted.volume = await self._find_volume(helper, record, mounted, mount.volume)
            if mounted.is_host_overlay and not mounted.inode:
                return await self.overlays.create(helper, record, mounted, lambda: self._build(helper, record, mounted))
            mounted.is_direct = False
            return await self._build(helper, record, mounted)

    async def mount_into(self, record: CapsuleRecord, sandbox: Sandbox, mounted: Mounted) -> None:
        await attach(sandbox, mounted, await self.build(record, mounted))

    def describe_volume_overlay(self, record: CapsuleRecord, mounted: Mounted) -> Overlay:
        return {
            "name": mounted.mount.mount_name,
            "target": mounted.target,
            "upper": overlay_folders(mount_folder(record.key, mounted.key))[0],
            "lower": [volume_folder(mounted.volume)] if mounted.volume else [],
        }

    def describe_root(self, record: CapsuleRecord) -> list[Overlay]:
        """Describe the overlays that make up a capsule's root."""
        return [
            {
                "name": part["name"],
                "target": part["target"],
                "upper": upper_folder(record.key, part["name"]),
                "lower": [layer_folder(path) for path in part["lower"]],
            }
            for part in self.factory.parts(record.rootfs)
        ]

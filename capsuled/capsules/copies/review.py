"""Listing a capsule's changes, and applying those of an overlay mount to the host."""

import contextlib
import posixpath
from typing import NamedTuple

import msgspec
import trio

from capsule_client.wire.base import Page
from capsule_client.wire.errors import Conflict, InvalidParams, NotFound, RpcError
from capsule_client.wire.files import Applied, Change

from ...base.caller import Caller
from ...link import helper_messages as messages
from ...link.conventions import SECRETS
from ...link.state_paths import mount_folder
from ...sandbox.launcher import Launcher
from ...store.trash import Trash
from ..capsule import Capsule
from ..files.mounting import Mounter, require_rights
from ..record import Mounted


def _find_overlay(capsule: Capsule, name: str) -> Mounted:
    for mounted in (*capsule.record.mounts, *capsule.record.unmounted):
        if mounted.mount.mount_name == name:
            if not (mounted.is_overlay and mounted.mount.host_path):
                message = f"the mount {name!r} in `mountName` is not an overlay of a host folder"
                raise InvalidParams(message, field="mountName")
            return mounted
    raise NotFound(f"the capsule has no mount {name!r}")


def _set_applying(capsule: Capsule, mounted: Mounted, applying: bool) -> None:
    mounted.applying = applying
    capsule.save(is_required=False)


class Review(NamedTuple):
    launcher: Launcher
    mounter: Mounter
    trash: Trash

    async def diff(self, capsule: Capsule, path: str, mount_name: str | None, after: str, limit: int) -> Page[Change]:
        """List a page of the changes at or beneath a path: in all of the capsule, or in one overlay mount."""
        await capsule.ready()
        capsule.files.require_files()
        record = capsule.record
        if mount_name:
            parts = [self.mounter.describe_overlay(record, _find_overlay(capsule, mount_name))]
            covered = []
        else:
            mounts = [self.mounter.describe_overlay(record, each) for each in record.mounts if each.is_overlay]
            parts = self.mounter.describe_root(record) + mounts
            covered = [SECRETS, *(each.target for each in record.mounts)]
        fields: messages.ListChanges = {
            "parts": parts,
            "covered": covered,
            "within": posixpath.normpath(posixpath.join(record.directory, path)),
            "after": after,
            "limit": limit,
            "disks": record.disks,
        }
        return msgspec.convert((await self.launcher.ask(messages.DIFF, fields)).value, Page[Change])

    async def has_unapplied(self, capsule: Capsule, mounted: Mounted) -> bool:
        """Say whether an overlay has changes. A folder that was only made as a mount point does not count."""
        record = capsule.record
        fields: messages.ListChanges = {
            "parts": [self.mounter.describe_overlay(record, mounted)],
            "covered": [each.target for each in record.mounts] if mounted in record.mounts else [],
            "within": "/",
            "after": "",
            "limit": 1,
            "disks": record.disks,
        }
        return bool((await self.launcher.ask(messages.DIFF, fields)).value["items"])

    async def free_name(self, capsule: Capsule, name: str) -> None:
        """Forget the unmounted overlay of this name, if there is one, or refuse if that would lose changes."""
        for mounted in capsule.record.unmounted:
            if mounted.mount.mount_name == name:
                if await self.has_unapplied(capsule, mounted):
                    raise Conflict(f"the unmounted overlay {name!r} still has changes; apply them, or use another name")
                await self.discard_overlay(capsule, mounted)
                return

    async def discard_overlay(self, capsule: Capsule, mounted: Mounted) -> None:
        """Delete the changes of an overlay that has been unmounted."""
        record = capsule.record
        record.unmounted = [other for other in record.unmounted if other is not mounted]
        capsule.save()
        folder = mount_folder(record.key, mounted.key)
        if record.disks:
            await self.launcher.delete_folders([folder], record.disks)
        else:
            self.trash.discard(folder)

    async def copy_renamed(self, capsule: Capsule, mounted: Mounted) -> None:
        """Give a mounted overlay its own copy of each renamed folder, whose files an apply would move on the host."""
        record = capsule.record
        if mounted.volume:
            return
        upper = self.mounter.describe_overlay(record, mounted)["upper"]
        if names := (await self.launcher.ask(messages.FIND_RENAMED, {"upper": upper, "disks": record.disks})).data:
            uid, gid = record.account
            fields: messages.FileCall = {"user": f"{uid}:{gid}", "deny_root": False, "path": mounted.target}
            await capsule.files.call(messages.COPY_RENAMED, fields, names)

    async def apply(self, capsule: Capsule, caller: Caller, name: str) -> Applied:
        """Write an overlay's changes to its host folder, with the capsule frozen."""
        await capsule.ready()
        capsule.files.require_files()
        mounted = _find_overlay(capsule, name)
        require_rights(caller, mounted)
        async with capsule.copying:
            if mounted in capsule.record.mounts:
                with trio.CancelScope(shield=True):
                    await self.copy_renamed(capsule, mounted)
            applied = await self._write(capsule, mounted)
        if mounted in capsule.record.unmounted:
            with trio.CancelScope(shield=True):
                await self.discard_overlay(capsule, mounted)
        return applied

    def _on_overlay(self, capsule: Capsule, mounted: Mounted) -> messages.OnOverlay:
        return {"part": self.mounter.describe_overlay(capsule.record, mounted), "disks": capsule.record.disks}

    async def _write(self, capsule: Capsule, mounted: Mounted) -> Applied:
        _set_applying(capsule, mounted, True)
        try:
            async with capsule.frozen():
                counts = (await self.launcher.ask(messages.APPLY, self._on_overlay(capsule, mounted))).value
        except BaseException:
            with trio.CancelScope(shield=True):
                await self._finish_step(capsule, mounted)
            raise
        _set_applying(capsule, mounted, False)
        return Applied(**counts)

    async def _finish_step(self, capsule: Capsule, mounted: Mounted) -> None:
        """Leave the host folder tidy after an apply that was cut short. If that fails too, the next apply does it."""
        with contextlib.suppress(RpcError):
            await self.launcher.ask(messages.RECOVER_APPLY, self._on_overlay(capsule, mounted))
            _set_applying(capsule, mounted, False)

    async def finish_interrupted(self, capsule: Capsule) -> None:
        """Tidy up after the applies that an earlier daemon was killed in."""
        async with capsule.copying:
            for mounted in capsule.record.overlays:
                if mounted.applying:
                    await self._finish_step(capsule, mounted)

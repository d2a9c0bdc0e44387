"""Mounting a volume or a host folder in a live capsule, and unmounting it."""

import contextlib

import msgspec
import trio

from capsule_client.wire import operations
from capsule_client.wire.errors import Conflict, NotFound
from capsule_client.wire.settings import Mount

from ...link import init_messages
from ..files.mounting import attach
from ..record import Mounted
from .base import Operation


class MountOperation(Operation[operations.MountVfs]):
    def _new_mount(self) -> Mounted:
        asked = msgspec.convert(self.call, Mount, from_attributes=True)
        return self.parts.mounter.new_mount(self.capsule.record, self.record.caller, asked, self.record.id)

    def check(self) -> None:
        self._new_mount()

    async def act(self) -> None:
        capsule, record = self.capsule, self.capsule.record
        new = self._new_mount()
        for other in record.mounts:
            if self.recovered and self._is_the_same(other, new):
                return
            if other.mount.mount_name == new.mount.mount_name:
                raise Conflict(f"there is already a mount named {new.mount.mount_name!r}")
        mounted = next((other for other in record.unmounted if self._is_the_same(other, new)), new)
        if mounted is new:
            await self.parts.review.free_name(capsule, new.mount.mount_name)
        # An apply of an unmounted overlay discards it.
        async with contextlib.nullcontext() if mounted is new else capsule.copying:
            mounted = mounted if mounted in record.unmounted else new
            if not (attached := await self._find_attached(mounted.key)):
                await self._mount(mounted)
            record.unmounted = [other for other in record.unmounted if other is not mounted]
            record.mounts.append(attached or mounted)
        capsule.save()

    def _is_the_same(self, other: Mounted, new: Mounted) -> bool:
        """Say whether a mount was made for this entry by an earlier daemon, or has changes that are to be kept."""
        is_alike = (other.mount, other.caller.uid) == (new.mount, new.caller.uid)
        return other.key == new.key or (self.call.keep_changes and is_alike)

    async def _find_attached(self, key: str) -> Mounted | None:
        """Find the mount if an earlier daemon attached it. Mounting an overlay's folders again would break it."""
        if not self.recovered:
            return None
        found = await self.capsule.live_sandbox().channel.call(init_messages.FIND_MOUNT, {"key": key})
        return None if found.value is None else msgspec.convert(found.value, Mounted)

    async def _mount(self, mounted: Mounted) -> None:
        capsule, record = self.capsule, self.capsule.record
        sandbox = capsule.live_sandbox()
        is_new = mounted.is_host_overlay and not mounted.inode
        if is_new and self.recovered:
            await self.parts.review.discard_overlay(capsule, mounted)
        try:
            await capsule.files.migrate(mounted)
            tree = await self.parts.mounter.build(record, mounted)
            self.commit()
            if is_new:
                # With this on record, the next daemon keeps the stored copy of a mount that it finds attached.
                record.unmounted.append(mounted)
                capsule.save(is_required=False)
            await attach(sandbox, mounted, tree)
        except BaseException:
            if is_new:
                with trio.CancelScope(shield=True):
                    await self.parts.review.discard_overlay(capsule, mounted)
            raise


class UnmountOperation(Operation[operations.UnmountVfs]):
    async def act(self) -> None:
        self.commit()
        capsule, record = self.capsule, self.capsule.record
        name = self.call.mount_name
        found = [mounted for mounted in record.mounts if mounted.mount.mount_name == name]
        if not (found or self.recovered):
            raise NotFound(f"there is no mount named {name!r}")
        overlays = [mounted for mounted in found if mounted.is_overlay]
        async with (sandbox := capsule.live_sandbox()).mounting:
            await sandbox.channel.call(init_messages.DETACH, {"name": name})
        record.mounts = [mounted for mounted in record.mounts if mounted not in found]
        record.unmounted += overlays
        capsule.save()
        for mounted in overlays:
            if mounted.volume:
                # Only a host folder's changes can still be applied.
                await self.parts.review.discard_overlay(capsule, mounted)

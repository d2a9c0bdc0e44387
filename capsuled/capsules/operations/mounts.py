"""Mounting a volume or a host folder in a live capsule, and unmounting it."""

import msgspec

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
        name = self.call.mount_name
        for other in record.mounts:
            if other.key == self.record.id:
                return
            if other.mount.mount_name == name:
                raise Conflict(f"there is already a mount named {name!r}")
        await self.parts.review.free_name(capsule, name)
        mounted = await self._find_attached() or await self._mount()
        record.mounts.append(mounted)
        capsule.save()

    async def _find_attached(self) -> Mounted | None:
        """Find the mount if an earlier daemon attached it. Mounting an overlay's folders again would break it."""
        if not self.recovered:
            return None
        found = await self.capsule.live_sandbox().channel.call(init_messages.FIND_MOUNT, {"key": self.record.id})
        return None if found.value is None else msgspec.convert(found.value, Mounted)

    async def _mount(self) -> Mounted:
        sandbox, mounted = self.capsule.live_sandbox(), self._new_mount()
        tree = await self.parts.mounter.build(self.capsule.record, mounted)
        self.commit()
        await attach(sandbox, mounted, tree).get()
        return mounted


class UnmountOperation(Operation[operations.UnmountVfs]):
    async def act(self) -> None:
        self.commit()
        capsule, record = self.capsule, self.capsule.record
        name = self.call.mount_name
        found = [mounted for mounted in record.mounts if mounted.mount.mount_name == name]
        if not (found or self.recovered):
            raise NotFound(f"there is no mount named {name!r}")
        overlays = [mounted for mounted in found if mounted.is_overlay]
        for mounted in overlays:
            async with capsule.copying:
                await self.parts.review.copy_renamed(capsule, mounted)
        await capsule.live_sandbox().channel.call(init_messages.DETACH, {"name": name})
        record.mounts = [mounted for mounted in record.mounts if mounted not in found]
        record.unmounted += overlays
        capsule.save()
        for mounted in overlays:
            if mounted.volume:
                # Only a host folder's changes can still be applied.
                await self.parts.review.discard_overlay(capsule, mounted)

"""MountVfs and UnmountVfs."""

import msgspec

from capsule_client.wire import operations
from capsule_client.wire.errors import Conflict, NotFound
from capsule_client.wire.settings import Mount

from ..files import changes, mounting
from ..record import Mounted
from .base import Operation


class MountVfs(Operation[operations.MountVfs]):
    takes = operations.MountVfs

    def _mount(self) -> Mount:
        call = self.call
        asked = Mount(call.mount_name, call.volume, call.host_path, call.mode, call.target, call.as_host_root)
        return mounting.complete(self.capsule.services, self.capsule.record, self.record.caller, asked)

    def check(self) -> None:
        self._mount()

    async def act(self) -> None:
        capsule = self.capsule
        record = self.capsule.record
        name = self.call.mount_name
        for other in record.mounts:
            if other.key == self.record.id:
                return
            if other.mount.mount_name == name:
                raise Conflict(f"there is already a mount named {name!r}")
        await changes.free_name(capsule, name)
        sandbox = capsule.live_sandbox()
        mounted = None
        if self.recovered:
            # Mounting an overlay's folders a second time would break the first mount.
            found = await sandbox.channel.call("attached", key=self.record.id)
            mounted = msgspec.json.decode(found.value, type=Mounted | None)
        if mounted is None:
            mounted = mounting.new_mount(self._mount(), self.record.caller, self.record.id)
            tree = await mounting.build(capsule.services, record, mounted)
            self.commit()
            await mounting.attach(sandbox, mounted, tree).get()
        record.mounts.append(mounted)
        capsule.save()


class UnmountVfs(Operation[operations.UnmountVfs]):
    takes = operations.UnmountVfs

    async def act(self) -> None:
        self.commit()
        record = self.capsule.record
        name = self.call.mount_name
        found = [mounted for mounted in record.mounts if mounted.mount.mount_name == name]
        if not (found or self.recovered):
            raise NotFound(f"there is no mount named {name!r}")
        overlays = [mounted for mounted in found if mounted.mount.mode == "overlay"]
        for mounted in overlays:
            async with self.capsule.copying:
                await changes.copy_renamed(self.capsule, mounted)
        await self.capsule.live_sandbox().channel.call("detach", name=name)
        record.mounts = [mounted for mounted in record.mounts if mounted not in found]
        record.unmounted += overlays
        self.capsule.save()
        for mounted in overlays:
            if mounted.volume:
                # Only a host folder's changes can still be applied.
                await changes.discard_overlay(self.capsule, mounted)

"""What a capsule, or all that a user owns, takes on disk."""

from collections.abc import Awaitable, Sequence
from typing import Protocol

import trio

from capsule_client.wire.daemon import DiskShares

from ...images.catalog import Image, Images
from ...link.helper_messages import Group, Unit
from ...link.state_paths import capsule_folder, layer_folder, volume_folder
from ...sandbox.launcher import Launcher
from ...sandbox.measuring import measure
from ...store.disk_space import Disk
from ...store.volumes import Volumes
from ..capsule import Capsule
from ..registry import Registry
from ..stats import host_pids


def folders_of(capsule: Capsule) -> list[str]:
    """List the folders in the state folder that a capsule can write to."""
    volumes = [volume_folder(mounted.volume) for mounted in capsule.record.mounts if mounted.volume]
    return [capsule_folder(capsule.record.key), capsule.queue.output_folder, *volumes]


class Cache(Protocol):
    """Layers that are kept only for speed."""

    def kept_for(self, owner: int) -> list[str]: ...
    def forget(self, owner: int | None) -> object: ...


class DiskUsage:
    def __init__(
        self,
        launcher: Launcher,
        disk: Disk,
        registry: Registry,
        images: Images,
        volumes: Volumes,
        caches: list[Cache],
    ) -> None:
        self._caches = caches
        self.launcher = launcher
        self.disk = disk
        self._registry = registry
        self._images = images
        self._volumes = volumes
        # New images are measured in turn, so that each counts those before it.
        self._admitting = trio.Lock()

    def _cached(self, owner: int) -> set[str]:
        return {name for cache in self._caches for name in cache.kept_for(owner)}

    def _belongings(self, owner: int, more_layers: Sequence[str]) -> Group:
        capsules = list(self._registry.after(owner, 0))
        images = [*self._images.all(owner), *(capsule.record.base for capsule in capsules)]
        layers = self._cached(owner).union(more_layers, *(each.record.stored_copies for each in capsules))
        folders = {layer_folder(name) for name in layers.union(*(image.layers for image in images))}
        folders |= {volume_folder(volume.key) for volume in self._volumes.all(owner)}
        pids = [pid for capsule in capsules for pid in host_pids(capsule.sandbox)]
        return list(folders.union(*map(folders_of, capsules))), pids

    def make_room(self, owner: int | None = None) -> None:
        """Drop what is kept only for speed, of one user or of all."""
        for cache in self._caches:
            cache.forget(owner)

    async def of_owner(self, owner: int, unit: Unit, more_layers: Sequence[str] = ()) -> int:
        """Measure all of a user's capsules, images and volumes."""
        return await measure(self.launcher, self._belongings(owner, more_layers), unit)

    async def shares(self, owner: int) -> DiskShares:
        """Measure each kind of thing that a user has. A layer counts for the first kind that uses it."""
        capsules = list(self._registry.after(owner, 0))
        named = {name for image in self._images.all(owner) for name in image.layers}
        used = {name for each in capsules for name in (*each.record.base.layers, *each.record.stored_copies)} - named
        cached = self._cached(owner) - named - used
        groups = (
            [*(folder for each in capsules for folder in folders_of(each)[:2]), *map(layer_folder, used)],
            list(map(layer_folder, named)),
            [volume_folder(volume.key) for volume in self._volumes.all(owner)],
            list(map(layer_folder, cached)),
        )
        sizes = [await measure(self.launcher, (folders, []), "bytes") for folders in groups]
        return DiskShares(sizes[0], sizes[1], sizes[2], sizes[3], self.disk.bytes.free())

    async def within_share(self, owner: int, making: Awaitable[Image]) -> Image:
        """Wait for an image to be made and return it, or raise if it takes its owner past the disk cap.

        The disk guard cannot enforce this, since it works by stopping capsules.
        """
        image = await making
        for space in self.disk.spaces:
            if owner and space.used() > space.cap:
                async with self._admitting:
                    total = await self.of_owner(owner, space.unit, image.layers)
                if total > space.cap:
                    raise space.refusal()
        return image

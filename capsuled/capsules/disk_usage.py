"""What a capsule, or all that a user owns, takes on disk."""

import time
from collections.abc import Awaitable, Sequence

from ..images.catalog import Image
from .capsule import Capsule
from .registry import Registry
from .stats import host_pids

# Folders, and processes whose deleted files count too.
Group = tuple[list[str], list[int]]


def folders_of(capsule: Capsule) -> list[str]:
    volumes = [f"volumes/{mounted.volume}" for mounted in capsule.record.mounts if mounted.volume]
    return [capsule.folder, capsule.output_folder, *volumes]


def belongings(registry: Registry, owner: int, more_layers: Sequence[str] = ()) -> Group:
    services, capsules = registry.services, list(registry.after(owner, 0))
    images = [*services.images.all(owner), *(capsule.record.base for capsule in capsules)]
    folders = {f"layers/{name}" for name in {*more_layers}.union(*(image.layers for image in images))}
    folders |= {f"volumes/{volume.key}" for volume in services.volumes.all(owner)}
    pids = [pid for capsule in capsules for pid in host_pids(capsule.sandbox)]
    return list(folders.union(*map(folders_of, capsules))), pids


async def measure(registry: Registry, groups: list[Group], since: int) -> list[tuple[int, int]]:
    """For each group, its bytes, and those of the files that have changed since then."""
    async with registry.services.launcher.helper() as helper:
        found = await helper.call("usage.measure", groups=groups, since=since)
    return found.decode(list[tuple[int, int]])


async def within_share(registry: Registry, owner: int, making: Awaitable[Image]) -> Image:
    """An image grows with no capsule to stop, so one that takes its owner past the cap is refused."""
    image, quotas = await making, registry.services.quotas
    if owner and quotas.used_disk() > quotas.disk_cap:
        async with quotas.admitting_image:
            ((total, _),) = await measure(registry, [belongings(registry, owner, image.layers)], time.time_ns())
        if total > quotas.disk_cap:
            raise quotas.disk_refusal()
    return image

"""What a capsule, or all that a user owns, takes on disk."""

from collections.abc import Awaitable, Sequence

from ...images.catalog import Image
from ...sandbox.measuring import Group, measure
from ..capsule import Capsule
from ..registry import Registry
from ..stats import host_pids


def folders_of(capsule: Capsule) -> list[str]:
    volumes = [f"volumes/{mounted.volume}" for mounted in capsule.record.mounts if mounted.volume]
    return [capsule.folder, capsule.output_folder, *volumes]


def belongings(registry: Registry, owner: int, more_layers: Sequence[str] = ()) -> Group:
    services = registry.services
    capsules = list(registry.after(owner, 0))
    images = [*services.images.all(owner), *(capsule.record.base for capsule in capsules)]
    folders = {f"layers/{name}" for name in {*more_layers}.union(*(image.layers for image in images))}
    folders |= {f"volumes/{volume.key}" for volume in services.volumes.all(owner)}
    pids = [pid for capsule in capsules for pid in host_pids(capsule.sandbox)]
    return list(folders.union(*map(folders_of, capsules))), pids


async def within_share(registry: Registry, owner: int, making: Awaitable[Image]) -> Image:
    """Make an image, and refuse it if it takes its owner past the cap. It grows with no capsule to stop."""
    image = await making
    services = registry.services
    for space in services.disk.spaces:
        if owner and space.used() > space.cap:
            async with services.quotas.admitting_image:
                total = await measure(services.launcher, belongings(registry, owner, image.layers), space.unit)
            if total > space.cap:
                raise space.refusal()
    return image

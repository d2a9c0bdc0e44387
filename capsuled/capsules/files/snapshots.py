"""A capsule's files as an image: for a snapshot, or for forks."""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable

import msgspec

from capsule_client.wire.errors import CapsuleEnded

from ...images.catalog import Image
from ...link.conventions import SECRETS
from ...link.layer_names import layer_name
from ...sandbox.launcher import Helper
from ..capsule import Capsule
from ..pausing import paused
from .changes import root_parts

# A chain this long is merged down to its first layer, which is usually the large one, and one more.
MOST_SNAPSHOT_LAYERS = 16


async def capture(
    capsule: Capsule, helper: Helper, stack: contextlib.ExitStack, also: Callable[[], Awaitable[None]] | None = None
) -> Image:
    """An image whose top layer is a scratch folder. `also` runs during the same pause."""
    await capsule.provisioned()
    record = capsule.record
    services = capsule.services
    base = capsule.record.base
    if record.started is None:
        raise CapsuleEnded(f"capsule {record.id} never started")
    services.disk.check_room(record.owner)
    merged = base.layers[: base.depth - 1] if base.depth >= MOST_SNAPSHOT_LAYERS else []
    scratch = services.layers.scratch(stack)
    async with capsule.copying:
        capsule.files.require_files()
        for name in base.layers:
            services.layers.keep(name, stack)
        async with paused(capsule):
            await helper.call(
                "copying.write_layer",
                scratch=scratch,
                disks=record.disks,
                parts=root_parts(capsule),
                merged=merged,
                omitted=[SECRETS, *(mounted.mount.target for mounted in record.mounts)],
                rootless=services.ids.rootless,
            )
            if also:
                await also()
    return msgspec.structs.replace(
        base,
        layers=[scratch, *base.layers[len(merged) :]],
        depth=base.depth - len(merged) + 1,
        user=record.default_user,
        directory=record.directory,
        users=list(record.users),
        packages=list(record.packages),
    )


async def snapshot(capsule: Capsule, stack: contextlib.ExitStack) -> Image:
    services = capsule.services
    async with services.launcher.helper() as helper:
        image = await capture(capsule, helper, stack)
        scratch, *lower = image.layers
        digest, size = (await helper.call("layers.measure", scratch=scratch)).decode(tuple[str, int])
        name = services.layers.keep(layer_name([digest]), stack)
        await helper.call("layers.publish", names={scratch: name}, sync=False)
    # An overlay refuses the same folder twice, and the upper use makes the lower one needless.
    image.depth -= name in lower
    image.layers = [name, *(other for other in lower if other != name)]
    image.digest = chain_digest(image.digest, digest)
    image.size = image.size + size
    return image


def chain_digest(parent: str, layer: str) -> str:
    return f"sha256:{hashlib.sha256(f'{parent} {layer}'.encode()).hexdigest()}"

"""Making an image of a capsule's files: for a snapshot, or for forks."""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from capsule_client.wire.errors import CapsuleEnded

from ...images.catalog import Image
from ...images.layers import Layers
from ...link import helper_messages as messages
from ...link.conventions import SECRETS
from ...link.layer_names import layer_name
from ...sandbox.launcher import Helper, Launcher
from ...store.disk_space import Disk
from ..capsule import Capsule
from ..files.mounting import Mounter

# A chain this long is merged down to its first layer, which is usually the large one, and one more.
MOST_SNAPSHOT_LAYERS = 16


class Snapshots(NamedTuple):
    launcher: Launcher
    mounter: Mounter
    layers: Layers
    disk: Disk

    async def capture(
        self,
        capsule: Capsule,
        helper: Helper,
        stack: contextlib.ExitStack,
        also: Callable[[], Awaitable[None]] | None = None,
    ) -> Image:
        """Copy a capsule's changes into a scratch layer, and return an image with that on top.

        The capsule is frozen for the copy, and for `also`. The layers last until the stack closes.
        """
        await capsule.provisioned()
        record, base = capsule.record, capsule.record.base
        if record.started is None:
            raise CapsuleEnded(f"capsule {record.id} never started")
        self.disk.check_room(record.owner)
        merged = base.layers[: base.depth - 1] if base.depth >= MOST_SNAPSHOT_LAYERS else []
        scratch = self.layers.scratch(stack)
        async with capsule.copying:
            capsule.files.require_files()
            for name in base.layers:
                self.layers.keep(name, stack)
            fields: messages.WriteLayer = {
                "scratch": scratch,
                "disks": record.disks,
                "parts": self.mounter.describe_root(record),
                "merged": merged,
                "omitted": [SECRETS, *(mounted.target for mounted in record.mounts)],
            }
            async with capsule.frozen():
                await helper.call(messages.WRITE_LAYER, fields)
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

    async def take(self, capsule: Capsule, stack: contextlib.ExitStack) -> Image:
        """Capture a capsule, and publish the new layer under the name of its content."""
        async with self.launcher.helper() as helper:
            image = await self.capture(capsule, helper, stack)
            scratch, *lower = image.layers
            digest, size = (await helper.call(messages.HASH_LAYER, {"scratch": scratch})).value
            name = self.layers.keep(layer_name([digest]), stack)
            await helper.call(messages.PUBLISH, {"names": {scratch: name}, "sync": False})
        # An overlay refuses the same folder twice, and the upper use makes the lower one needless.
        image.depth -= name in lower
        image.layers = [name, *(other for other in lower if other != name)]
        image.digest = f"sha256:{hashlib.sha256(f'{image.digest} {digest}'.encode()).hexdigest()}"
        image.size += size
        return image

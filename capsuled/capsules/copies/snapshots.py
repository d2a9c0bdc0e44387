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
from ...link.checkpoint_messages import EXPAND_TREE, ExpandTree
from ...link.conventions import SECRETS
from ...link.layer_names import layer_name
from ...link.state_paths import capsule_folder, layer_folder
from ...sandbox.launcher import Helper, Launcher
from ...store.disk_space import Disk
from ..capsule import Capsule
from ..files.mounting import Mounter
from .checkpoint_book import Checkpoint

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
        also: Callable[[str], Awaitable[None]] | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> Image:
        """Copy a capsule's changes, or a checkpoint's, into a scratch layer, and return an image with that on top.

        `also` gets the folder that holds those changes, while they stand still. The layers last until the stack closes.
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
            capsule.refuse_if_half_restored()
            for name in base.layers:
                self.layers.keep(name, stack)
            fields: messages.WriteLayer = {
                "scratch": scratch,
                "disks": record.disks,
                "parts": self.mounter.describe_root(record),
                "merged": merged,
                "omitted": [SECRETS, *(mounted.target for mounted in record.mounts)],
            }
            folder = capsule_folder(record.key)
            if checkpoint:
                folder = await self._expand(capsule, checkpoint, helper, stack, fields)
            async with contextlib.nullcontext() if checkpoint else capsule.frozen():
                await helper.call(messages.WRITE_LAYER, fields)
                if also:
                    await also(folder)
        return msgspec.structs.replace(
            base,
            layers=[scratch, *base.layers[len(merged) :]],
            depth=base.depth - len(merged) + 1,
            user=record.default_user,
            directory=record.directory,
            users=list((checkpoint or record).users),
            packages=list((checkpoint or record).packages),
        )

    async def _expand(
        self,
        capsule: Capsule,
        checkpoint: Checkpoint,
        helper: Helper,
        stack: contextlib.ExitStack,
        fields: messages.WriteLayer,
    ) -> str:
        """Lay a checkpoint out as a capsule's folder is, point `fields` there, and return that folder."""
        record, target = capsule.record, layer_folder(self.layers.scratch(stack))
        asked = ExpandTree(capsule=record.key, disks=record.disks, root=checkpoint.root, target=target)
        await helper.call(EXPAND_TREE, asked)
        for part in fields["parts"]:
            part["upper"] = part["upper"].replace(capsule_folder(record.key), target)
        return target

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

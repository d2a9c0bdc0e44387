"""Making an image of a capsule's files: for a snapshot, or for forks."""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from capsule_client.wire.errors import CapsuleEnded

from ...images.catalog import Image
from ...images.layers import Layers
from ...link import layer_messages as messages
from ...link.checkpoint_messages import CAPTURE_TREE, EXPAND_TREE, CaptureTree, ExpandTree
from ...link.conventions import SECRETS
from ...link.layer_names import layer_name
from ...link.state_paths import capsule_folder, layer_folder
from ...sandbox.launcher import Helper, Launcher
from ...sandbox.warm_helper import WarmHelper
from ...store.disk_space import Disk
from ..capsule import Capsule
from ..files.mounting import Mounter
from ..record import CapsuleRecord
from .chains import Chain, ChainLink, Chains, Purpose, to_build_on
from .checkpoint_book import Checkpoint
from .trees import inside, paths_of, store_of, tree_of

# An image with this many is merged down to its first one, which is usually the large one, and the capture's own.
MOST_SNAPSHOT_LAYERS = 16


def _merged(base: Image) -> list[str]:
    """List the layers of a capsule's image that a capture replaces."""
    return base.layers[: base.depth - 1] if base.depth >= MOST_SNAPSHOT_LAYERS else []


def _mount_points(record: CapsuleRecord) -> list[str]:
    return [SECRETS, *(mounted.target for mounted in record.mounts)]


def _image_of(record: CapsuleRecord, chain: Chain, state: Checkpoint | CapsuleRecord) -> Image:
    base = record.base
    changes = [*(link.layer for link in reversed(chain.links)), *base.layers[len(_merged(base)) : base.depth]]
    # An overlay refuses the same folder twice, and the upper use makes the lower one needless.
    changes = list(dict.fromkeys(changes))
    digests = " ".join([base.digest, *(link.digest for link in chain.links)])
    return msgspec.structs.replace(
        base,
        layers=[*changes, *base.layers[base.depth :]],
        depth=len(changes),
        user=record.default_user,
        directory=record.directory,
        users=list(state.users),
        packages=list(state.packages),
        digest=f"sha256:{hashlib.sha256(digests.encode()).hexdigest()}",
        size=base.size + sum(link.size for link in chain.links),
    )


class Snapshots(NamedTuple):
    launcher: Launcher
    warm: WarmHelper
    mounter: Mounter
    layers: Layers
    chains: Chains
    disk: Disk

    async def _begin(self, capsule: Capsule) -> None:
        await capsule.provisioned()
        if capsule.record.started is None:
            raise CapsuleEnded(f"capsule {capsule.record.id} never started")
        self.disk.check_room(capsule.record.owner)

    def _find_chain(self, capsule: Capsule, stack: contextlib.ExitStack, purpose: Purpose) -> Chain:
        """Find the capture to build on, and keep its layers and the image's. The caller must hold `copying`."""
        record = capsule.record
        capsule.files.require_files()
        capsule.refuse_if_half_restored()
        chain = self.chains.find(capsule, (*record.layers, *_mount_points(record)), purpose)
        for name in (*record.base.layers, *chain.layers):
            self.layers.keep(name, stack)
        return chain

    async def _extend(
        self,
        record: CapsuleRecord,
        chain: Chain,
        helper: Helper,
        stack: contextlib.ExitStack,
        folder: str,
        root: str | None = None,
    ) -> Chain:
        """Return a chain that stands for the changes in a capsule's own folder, or in a recorded tree.

        That is laid out in `folder`. Unless nothing has changed, the last link is a new scratch layer.
        """
        kept, scratch, notes = to_build_on(chain.links), self.layers.scratch(stack), self.layers.scratch(stack)
        parts = self.mounter.describe_root(record)
        layer: messages.WriteLayer = {
            "scratch": scratch,
            "disks": record.disks,
            "parts": [part | {"upper": f"{folder}/{inside(record, part['upper'])}"} for part in parts],
            "merged": _merged(record.base),
            "omitted": _mount_points(record),
        }
        fields: CaptureTree = {
            **tree_of(record),
            "layer": layer,
            "root": root,
            "folder": folder,
            "notes": notes,
            "since": kept[-1].notes if kept else None,
            "weight": sum(link.weight for link in kept),
            "unless": chain.links[-1].tree if chain.links else None,
        }
        if (made := (await helper.call(CAPTURE_TREE, fields)).value) is None:
            return chain
        link = ChainLink(scratch, notes, made["tree"], made["weight"])
        return chain._replace(links=[*kept, link] if made["is_delta"] else [link])

    async def capture(
        self,
        capsule: Capsule,
        helper: Helper,
        stack: contextlib.ExitStack,
        also: Callable[[str], Awaitable[None]],
        checkpoint: Checkpoint | None,
    ) -> Image:
        """Return an image for forks, of a capsule as it is or was. Its layers last until the stack closes.

        `also` gets a folder that holds the overlays' changes as the capsule's own does, while they stand still.
        """
        await self._begin(capsule)
        record = capsule.record
        async with capsule.copying:
            chain = self._find_chain(capsule, stack, "fork")
            if checkpoint:
                is_exact = True
                folder = layer_folder(self.layers.scratch(stack))
                chain = await self._extend(record, chain, helper, stack, folder, checkpoint.root)
                paths = paths_of(record, record.overlays)
                await helper.call(
                    EXPAND_TREE, ExpandTree(**store_of(record), root=checkpoint.root, paths=paths, target=folder)
                )
                await also(folder)
            else:
                async with capsule.still() as is_exact:
                    chain = await self._extend(record, chain, helper, stack, capsule_folder(record.key))
                    await also(capsule_folder(record.key))
            if is_exact:
                self.chains.put(capsule, chain, "fork")
        return _image_of(record, chain, checkpoint or record)

    async def take(self, capsule: Capsule, stack: contextlib.ExitStack) -> Image:
        """Capture a capsule, and publish the new layer under the name of its content."""
        await self._begin(capsule)
        record = capsule.record
        async with self.warm.borrow(leaves_traces=bool(record.disks)) as helper:
            async with capsule.copying:
                chain = self._find_chain(capsule, stack, "snapshot")
                async with capsule.still() as is_exact:
                    chain = await self._extend(record, chain, helper, stack, capsule_folder(record.key))
            *lower, top = chain.links
            if not top.digest:
                digest, size = (await helper.call(messages.HASH_LAYER, {"scratch": top.layer})).value
                name = self.layers.keep(layer_name([digest]), stack)
                await helper.call(messages.PUBLISH, {"names": {top.layer: name}, "sync": False})
                chain = chain._replace(links=[*lower, top._replace(layer=name, digest=digest, size=size)])
        # During an upload, the layer may have more than its listings say.
        if is_exact:
            self.chains.put(capsule, chain, "snapshot", "fork")
        return _image_of(record, chain, record)

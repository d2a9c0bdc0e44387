"""Sending an image as an archive that podman and Docker load."""

import contextlib
from collections.abc import Awaitable, Callable

from capsule_client.wire.errors import Unsupported
from capsule_client.wire.times import format_date

from ..link import build_messages as messages
from ..link.layer_messages import WRITE_LAYER, Overlay
from ..link.state_paths import layer_folder
from ..linux.pipes import LARGE_PIPE
from ..linux.platform import ARCHITECTURE
from ..sandbox.factory import ROOT_PART
from ..sandbox.launcher import Helper
from ..sandbox.streaming import stream_from
from .catalog import Image
from .importing import Importer
from .names import is_reference, long_form
from .oci_config import to_oci


async def _merge_snapshots(helper: Helper, image: Image, scratch: str) -> str:
    """Write one layer in the place of all that capsules have added to an image."""
    lower = [f"{layer_folder(name)}/{ROOT_PART}" for name in image.layers]
    part: Overlay = {"name": ROOT_PART, "target": "/", "upper": f"{layer_folder(scratch)}/none", "lower": lower}
    merged = image.layers[: image.depth]
    await helper.call(WRITE_LAYER, {"scratch": scratch, "disks": [], "parts": [part], "merged": merged, "omitted": []})
    return scratch


async def export(importer: Importer, image: Image, send: Callable[[bytes], Awaitable[None]]) -> None:
    """Pass an image's archive to `send`, in pieces."""
    if image.on_host:
        raise Unsupported(f"{image.name} is made of the host's own programs, which cannot be exported")
    settings = image.full_settings
    config = {"created": format_date(image.created), "os": "linux", "architecture": ARCHITECTURE}
    fields: messages.Export = {
        "layers": image.content_layers,
        "ids": importer.ids.rows_for_files(image.daemon_uid),
        "names": [long_form(image.name)] if is_reference(image.name) and "@" not in image.name else [],
        "config": config | {"config": to_oci(settings)} | ({"author": settings.author} if settings.author else {}),
    }
    with contextlib.ExitStack() as stack:
        for layer in image.layers:
            importer.layers.keep(layer, stack)
        async with importer.launcher.helper() as helper:
            if image.depth > 1:
                # A lower snapshot's layer may have a file that was deleted so as not to be passed on.
                merged = await _merge_snapshots(helper, image, importer.layers.scratch(stack))
                fields["layers"][: image.depth] = [merged]
            await stream_from(helper, messages.EXPORT, fields, send, LARGE_PIPE)

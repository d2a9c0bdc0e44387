"""Sending an image as an archive that podman and Docker load."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable

from capsule_client.wire.errors import Unsupported
from capsule_client.wire.times import format_date

from ..link import build_messages as messages
from ..link.layer_messages import WRITE_LAYER, Overlay, WriteLayer
from ..link.state_paths import layer_folder
from ..linux.pipes import LARGE_PIPE
from ..linux.platform import ARCHITECTURE
from ..sandbox.factory import ROOT_PART
from ..sandbox.launcher import Helper
from ..sandbox.streaming import stream_from
from .catalog import Image
from .importing import Importer
from .layers import Layers
from .names import is_reference, long_form
from .oci_config import to_oci


async def _merge_captures(helper: Helper, layers: Layers, names: list[str], stack: contextlib.ExitStack) -> list[str]:
    """Return these layers with one in the place of each capsule's series of captures.

    An earlier capture may have a file that was deleted so as not to be passed on.
    """
    merged: list[str] = []
    while names:
        count = 1 + sum(1 for _ in itertools.takewhile(layers.continues_the_next, names[:-1]))
        merged.append(names[0] if count == 1 else layers.scratch(stack))
        if count > 1:
            lower = [f"{layer_folder(each)}/{ROOT_PART}" for each in names]
            # A folder that does not exist counts as an empty upper layer.
            part = Overlay(name=ROOT_PART, target="/", upper=f"{layer_folder(merged[-1])}/none", lower=lower)
            fields = WriteLayer(scratch=merged[-1], parts=[part], merged=names[:count], omitted=[])
            await helper.call(WRITE_LAYER, fields)
        names = names[count:]
    return merged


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
            fields["layers"] = await _merge_captures(helper, importer.layers, fields["layers"], stack)
            await stream_from(helper, messages.EXPORT, fields, send, LARGE_PIPE)

"""Sending an image as an archive that podman and Docker load."""

import contextlib
from collections.abc import Awaitable, Callable

from capsule_client.wire.errors import Unsupported
from capsule_client.wire.times import format_date

from ..link import build_messages as messages
from ..linux.pipes import LARGE_PIPE
from ..linux.platform import ARCHITECTURE
from ..sandbox.streaming import stream_from
from .catalog import Image
from .importing import Importer
from .names import is_reference, long_form
from .oci_config import to_oci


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
            await stream_from(helper, messages.EXPORT, fields, send, LARGE_PIPE)

"""Sending an image as an archive that podman and Docker load."""

import contextlib
import os
from collections.abc import Awaitable, Callable

import trio

from capsule_client.wire.errors import Unsupported
from capsule_client.wire.times import format_date

from ..link import build_messages as messages
from ..linux.descriptors import closing
from ..linux.pipes import LARGE_PIPE, enlarge
from ..linux.platform import ARCHITECTURE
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
            reading, writing = os.pipe()
            enlarge(reading)
            with closing(writing):
                pending = helper.channel.request(messages.EXPORT, fields, fds=[writing])
            async with trio.lowlevel.FdStream(reading) as pipe:
                while piece := await pipe.receive_some(LARGE_PIPE):
                    await send(piece)
            await pending.get()

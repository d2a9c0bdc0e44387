"""`images.*`, snapshots and forks."""

import contextlib
from collections.abc import Awaitable, Callable

import msgspec

from capsule_client.wire import images as wire
from capsule_client.wire.base import Page
from capsule_client.wire.errors import Conflict, Denied

from ...capsules import views
from ...capsules.files import snapshots
from ...capsules.forks import Forking
from ...capsules.guards.disk_usage import within_share
from ...commands.record import fingerprint
from ...commands.requests import new_id
from ...images.catalog import HOST, Image
from ...images.importing import Import
from ..methods import Context, method
from ..paging import page_by_name


async def _create(
    context: Context, name: str, id: str, essence: str, make: Callable[[], Awaitable[Image]]
) -> wire.ImageInfo:
    owner = context.caller.uid
    images = context.services.images
    image = await images.create(owner, name, id, essence, lambda: within_share(context.registry, owner, make()))
    return image.info()


@method(stops_with_caller=True)
async def import_image(context: Context, call: wire.ImportImage) -> wire.ImageInfo:
    def progress(update: wire.ImportProgress) -> None:
        if call.observe and not context.stream.unsent:
            notification = {"jsonrpc": "2.0", "method": "images.progress", "params": update}
            context.stream.send(msgspec.json.encode(notification) + b"\n")

    services = context.services
    caller = context.caller
    id = new_id(call.id)
    services.disk.check_room(caller.uid)
    essence = fingerprint(msgspec.structs.replace(call, id=id, observe=False))
    with contextlib.ExitStack() as stack:
        job = Import(services, caller, call, stack)
        return await _create(context, call.name, id, essence, lambda: job.run(progress))


@method()
async def list_images(context: Context, call: wire.ListImages) -> Page[wire.ImageInfo]:
    found = context.services.images.all(context.caller.scope)
    return await page_by_name(call, {f"{image.name} {image.owner}": image.info() for image in found})


@method()
async def delete_image(context: Context, call: wire.DeleteImage) -> None:
    if call.name == HOST:
        raise Denied("the built-in image cannot be deleted")
    image = context.services.images.find(context.caller, call.name, call.owner)
    for capsule in context.registry.live.values():
        if (capsule.record.base.id, capsule.record.base.owner) == (image.id, image.owner):
            raise Conflict(f"capsule {capsule.record.id} uses the image {call.name!r}; end it first")
    context.services.spares.forget_users_of(image.layers)
    await context.services.images.delete(image)


@method(stops_with_caller=True)
async def snapshot(context: Context, call: wire.Snapshot) -> wire.ImageInfo:
    capsule = context.capsule(call.capsule_id)
    id = new_id(call.id)
    essence = fingerprint(msgspec.structs.replace(call, capsule_id=capsule.record.id, id=id))
    with contextlib.ExitStack() as stack, capsule.in_use():
        return await _create(context, call.name, id, essence, lambda: snapshots.snapshot(capsule, stack))


@method()
async def fork(context: Context, call: wire.Fork) -> wire.Forks:
    parent = context.capsule(call.capsule_id)
    with parent.in_use():
        forks = await Forking(context.registry, context.caller, parent, call).run()
    return wire.Forks([views.process(capsule) for capsule in forks])

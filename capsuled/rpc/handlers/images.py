"""The `images.*` methods, snapshots and forks."""

import contextlib
from collections.abc import Awaitable, Callable

import msgspec

from capsule_client.wire import images as wire
from capsule_client.wire.base import Page
from capsule_client.wire.errors import Conflict, Denied

from ...base.repeats import fingerprint_of, new_id
from ...images.catalog import HOST, Image
from ...images.exporting import export
from ...images.pulling import pull_call
from ..context import Context
from ..methods import method
from ..paging import page_by_name


async def _create(
    context: Context, name: str, id: str, fingerprint: str, make: Callable[[], Awaitable[Image]]
) -> wire.ImageInfo:
    owner = context.caller.uid
    images = context.parts.images
    image = await images.create(
        owner, name, id, fingerprint, lambda: context.parts.disk_usage.within_share(owner, make())
    )
    return image.info()


def _progress(context: Context, is_observed: bool) -> Callable[[wire.ImportProgress], None]:
    def progress(update: wire.ImportProgress) -> None:
        if is_observed and not context.stream.unsent:
            context.notify("images.progress", update)

    return progress


@method(stops_with_caller=True)
async def import_image(context: Context, call: wire.ImportImage) -> wire.ImageInfo:
    progress = _progress(context, call.observe)
    caller = context.caller
    id = new_id(call.id)
    context.parts.disk.check_room(caller.uid)
    fingerprint = fingerprint_of(call, id=id, observe=False)
    with contextlib.ExitStack() as stack:
        return await _create(
            context, call.name, id, fingerprint, lambda: context.parts.importer.run(caller, call, stack, progress)
        )


@method(stops_with_caller=True)
async def pull_image(context: Context, call: wire.PullImage) -> wire.ImageInfo:
    source = pull_call(call.name, call.auth_file, call.login_variables)
    puller = context.parts.builder.puller
    return (
        await puller.pull(context.caller, source, _progress(context, call.observe), if_missing=call.if_missing)
    ).info()


@method(stops_with_caller=True)
async def build_image(context: Context, call: wire.BuildImage) -> wire.ImageInfo:
    async def tell(event: wire.BuildEvent) -> None:
        if call.observe:
            context.notify("images.buildEvent", event)
            await context.stream.drained()

    parts, owner = context.parts, context.caller.uid
    if HOST in call.names:
        raise Conflict(f"{HOST!r} is the name of the built-in image; choose another", field="names")
    with contextlib.ExitStack() as stack:
        image = await parts.disk_usage.within_share(owner, parts.builder.build(context.caller, call, stack, tell))
        stored = [await parts.images.put(owner, name, image) for name in call.names or [f"built-{image.digest[7:19]}"]]
    return stored[0].info()


@method()
async def prune_build_cache(context: Context, call: wire.PruneBuildCache) -> wire.Pruned:
    return wire.Pruned(context.parts.builder.cache.forget(context.caller.uid))


@method()
async def get_image(context: Context, call: wire.GetImage) -> wire.ImageDetails:
    image = context.parts.images.find(context.caller, call.name)
    return wire.ImageDetails(**msgspec.structs.asdict(image.info()), settings=image.full_settings)


@method()
async def tag_image(context: Context, call: wire.TagImage) -> wire.ImageInfo:
    images = context.parts.images
    return (await images.put(context.caller.uid, call.new_name, images.find(context.caller, call.name))).info()


@method(stops_with_caller=True)
async def export_image(context: Context, call: wire.ExportImage) -> None:
    async def send(data: bytes) -> None:
        context.notify("images.archivePiece", wire.ArchivePiece(data))
        await context.stream.drained()

    await export(context.parts.importer, context.parts.images.find(context.caller, call.name), send)


@method()
async def list_images(context: Context, call: wire.ListImages) -> Page[wire.ImageInfo]:
    found = context.parts.images.all(context.caller.scope)
    return await page_by_name(call, {f"{image.name} {image.owner}": image.info() for image in found})


@method()
async def delete_image(context: Context, call: wire.DeleteImage) -> None:
    if call.name == HOST:
        raise Denied("the built-in image cannot be deleted")
    image = context.parts.images.find(context.caller, call.name, call.owner)
    for capsule in context.parts.registry.live.values():
        if (capsule.record.base.id, capsule.record.base.owner) == (image.id, image.owner):
            raise Conflict(f"capsule {capsule.record.id} uses the image {call.name!r}; end it first")
    context.parts.spares.forget_users_of(image.layers)
    context.parts.snapshots.chains.forget_users_of(image.layers[:1])
    await context.parts.images.delete(image)


@method(stops_with_caller=True)
async def snapshot(context: Context, call: wire.Snapshot) -> wire.ImageInfo:
    capsule = context.capsule(call.capsule_id)
    id = new_id(call.id)
    fingerprint = fingerprint_of(call, capsule_id=capsule.record.id, id=id)
    with contextlib.ExitStack() as stack, capsule.in_use():
        return await _create(context, call.name, id, fingerprint, lambda: context.parts.snapshots.take(capsule, stack))


@method()
async def fork(context: Context, call: wire.Fork) -> wire.Forks:
    parent = context.capsule(call.capsule_id)
    with parent.in_use():
        forks = await context.parts.forker.fork(context.caller, parent, call)
    return wire.Forks([context.show(capsule) for capsule in forks])

"""The `secrets.*` and `volumes.*` methods."""

from capsule_client.wire import storage as wire
from capsule_client.wire.base import Page
from capsule_client.wire.errors import Conflict

from ..context import Context
from ..methods import method
from ..paging import page_by_name


@method()
async def set_secret(context: Context, call: wire.SetSecret) -> None:
    context.parts.secrets.set(context.caller, call.name, call.data)
    await context.parts.networks.services.gateways.refresh(context.caller.uid, call.name)


@method()
async def list_secrets(context: Context, call: wire.ListSecrets) -> Page[str]:
    return await page_by_name(call, {name: name for name in context.parts.secrets.names(context.caller)})


@method()
async def delete_secret(context: Context, call: wire.DeleteSecret) -> None:
    owner = context.parts.secrets.delete(context.caller, call.name, call.owner)
    await context.parts.networks.services.gateways.refresh(owner, call.name)


@method()
async def create_volume(context: Context, call: wire.CreateVolume) -> wire.VolumeInfo:
    return context.parts.volumes.announce(context.caller.uid, call.name, call.labels).info()


@method()
async def list_volumes(context: Context, call: wire.ListVolumes) -> Page[wire.VolumeInfo]:
    found = context.parts.volumes.all(context.caller.scope)
    return await page_by_name(call, {f"{v.name} {v.owner}": v.info() for v in found})


@method()
async def delete_volume(context: Context, call: wire.DeleteVolume) -> None:
    volume = context.parts.volumes.find(context.caller, call.name, call.owner)
    for capsule in context.parts.registry.live.values():
        if any(mounted.volume == volume.key for mounted in capsule.record.mounts):
            raise Conflict(
                f"capsule {capsule.record.id} has the volume {call.name!r} mounted; unmount it or end the capsule"
            )
    context.parts.volumes.delete(volume)

"""The methods about capsules' networks."""

from capsule_client.wire import network as wire
from capsule_client.wire.base import Page
from capsule_client.wire.capsules import CapsuleProcess

from ..context import Context
from ..methods import method
from ..paging import page_by_name


@method()
async def set_network(context: Context, call: wire.SetNetwork) -> CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    context.parts.networks.check_change(capsule.record.network, call.network)
    await capsule.ready()
    await capsule.live_network().apply(call.network)
    capsule.record.network = call.network
    capsule.save()
    return context.show(capsule)


@method()
async def forward_port(context: Context, call: wire.ForwardPort) -> wire.Address:
    capsule = context.capsule(call.capsule_id)
    await capsule.ready()
    address = capsule.live_network().ports.forward(call.port, call.host_port, context.caller.uid)
    await capsule.acknowledged()
    return address


@method()
async def get_problems(context: Context, call: wire.GetConnectionProblems) -> wire.ConnectionProblems:
    network = context.capsule(call.capsule_id).network
    return wire.ConnectionProblems(network.log.problems(call.within_ms / 1000) if network else [])


@method()
async def create_network(context: Context, call: wire.CreateNetwork) -> wire.NetworkInfo:
    return context.parts.networks.services.private.keep(context.caller.uid, call.name, call.labels)


@method()
async def list_networks(context: Context, call: wire.ListNetworks) -> Page[wire.NetworkInfo]:
    found = context.parts.networks.services.private.all(context.caller.scope)
    matching = (each for each in found if call.labels.items() <= each.labels.items())
    return await page_by_name(call, {f"{each.name} {each.owner}": each for each in matching})


@method()
async def delete_network(context: Context, call: wire.DeleteNetwork) -> None:
    context.parts.networks.services.private.delete(context.caller, call.name, call.owner)

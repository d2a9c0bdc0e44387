"""The methods about a live capsule's network."""

from capsule_client.wire import network as wire
from capsule_client.wire.capsules import CapsuleProcess

from ..context import Context
from ..methods import method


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

"""The methods about a live capsule's network."""

from capsule_client.wire import network as wire
from capsule_client.wire.capsules import CapsuleProcess
from capsule_client.wire.errors import Unsupported

from ...capsules import views
from ..methods import Context, method


@method()
async def set_network(context: Context, call: wire.SetNetwork) -> CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    if (call.network.mode == "full") != (capsule.record.network.mode == "full"):
        raise Unsupported("only a start can choose the mode full, or leave it; start or fork another capsule")
    context.services.check_network(call.network)
    await capsule.ready()
    capsule.refuse_if_ending()
    await capsule.wiring.set(call.network)
    capsule.record.network = call.network
    capsule.save()
    return views.process(capsule)


@method()
async def forward_port(context: Context, call: wire.ForwardPort) -> wire.Address:
    capsule = context.capsule(call.capsule_id)
    await capsule.ready()
    capsule.refuse_if_ending()
    address = capsule.wiring.forward(call.port, call.host_port, context.caller.uid)
    await capsule.acknowledged()
    return address

"""capsuled with methods for what no method of the protocol reaches by itself: renewing, freezing and the events."""

import contextlib

from capsule_client.wire.base import OnCapsule
from capsuled.app import main
from capsuled.capsules.renewal import renew
from capsuled.rpc.context import Context
from capsuled.rpc.methods import method

BLOCKS = {}
EVENTS = {}


class Renew(OnCapsule[None]):
    method = "test.renew"


class Freeze(OnCapsule[None]):
    method = "test.freeze"


class Thaw(OnCapsule[None]):
    method = "test.thaw"


class Events(OnCapsule[list[str]]):
    """The first call starts recording those of all capsules."""

    method = "test.events"


async def renew_capsule(context: Context, call: Renew):
    await renew(context.capsule(call.capsule_id), context.parts.starter.bring_up)


async def freeze(context: Context, call: Freeze):
    block = contextlib.AsyncExitStack()
    await block.enter_async_context(context.capsule(call.capsule_id).frozen())
    BLOCKS.setdefault(call.capsule_id, []).append(block)


async def thaw(context: Context, call: Thaw):
    await BLOCKS[call.capsule_id].pop().aclose()


async def events(context: Context, call: Events):
    if not EVENTS:
        context.parts.registry.subscribe(
            lambda capsule, transition: EVENTS.setdefault(capsule.record.name, []).append(transition.after)
        )
    return EVENTS.setdefault(call.capsule_id, [])


if __name__ == "__main__":
    for handler in (renew_capsule, freeze, thaw, events):
        method()(handler)
    main.main()

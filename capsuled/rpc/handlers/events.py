"""The method that follows events."""

import trio

from capsule_client.wire import events as wire

from ...base.concurrency import within
from ..context import Context
from ..methods import method


@method(only_waits=True)
async def follow_events(context: Context, call: wire.FollowEvents) -> wire.Events:
    table = context.parts.events
    if call.after is None:
        return wire.Events([], table.newest())

    def batch(after: int) -> tuple[list[wire.Event], int]:
        events, end = table.after(context.caller.scope, after)
        return [each for each in events if call.with_commands or not each.command_id], end

    patience = within(call.wait_ms)
    items, cursor = batch(call.after)
    while not items and cursor < table.newest():
        await trio.lowlevel.checkpoint()
        items, cursor = batch(cursor)
    with patience:
        while not items:
            await table.written.until(lambda: table.newest() > cursor)  # noqa: B023 - it is used at once
            items, cursor = batch(cursor)
    return wire.Events(items, cursor)

"""The methods about what a capsule has changed."""

from capsule_client.wire import files as wire
from capsule_client.wire.base import Page

from ..context import Context
from ..methods import method
from ..paging import hex_position


@method(stops_with_caller=True)
async def diff(context: Context, call: wire.Diff) -> Page[wire.Change]:
    capsule = context.capsule(call.capsule_id)
    return await context.parts.review.diff(capsule, call.path, call.mount_name, hex_position(call), call.limit)


@method(stops_with_caller=True)
async def apply_changes(context: Context, call: wire.ApplyChanges) -> wire.Applied:
    return await context.parts.review.apply(context.capsule(call.capsule_id), context.caller, call.mount_name)

"""The methods about what a capsule has changed."""

from capsule_client.wire import changes as wire
from capsule_client.wire.base import Page

from ...capsules.copies.syncs import sync
from ..context import Context
from ..methods import method
from ..paging import hex_position


@method(stops_with_caller=True)
async def diff(context: Context, call: wire.Diff) -> Page[wire.Change]:
    if call.since or call.until:
        return await context.parts.checkpoints.diff(context.capsule(call.capsule_id), call, hex_position(call))
    return await context.parts.review.diff(context.capsule(call.capsule_id), context.caller, call, hex_position(call))


@method(stops_with_caller=True)
async def review_changes(context: Context, call: wire.ReviewChanges) -> wire.Review:
    return await context.parts.review.review(context.capsule(call.capsule_id), context.caller, call)


@method(stops_with_caller=True)
async def patch(context: Context, call: wire.Patch) -> None:
    async def send(data: bytes) -> None:
        context.notify("capsuleRuns.patchPiece", wire.PatchPiece(data))
        await context.stream.drained()

    await context.parts.review.patch(context.capsule(call.capsule_id), context.caller, call, send)


@method(stops_with_caller=True)
async def apply_changes(context: Context, call: wire.ApplyChanges) -> wire.Applied:
    return await context.parts.review.apply(context.capsule(call.capsule_id), context.caller, call)


@method()
async def sync_changes(context: Context, call: wire.SyncChanges) -> wire.Synced:
    return await sync(context.parts.review, context.capsule(call.capsule_id), context.caller, call)

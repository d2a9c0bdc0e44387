"""The methods about checkpoints and the interpreter."""

from capsule_client.wire import checkpoints as wire
from capsule_client.wire.base import Page
from capsule_client.wire.capsules import CapsuleProcess

from ...capsules.notebook.cells import run_code
from ..context import Context
from ..methods import method
from ..paging import page_by_name


@method()
async def make_checkpoint(context: Context, call: wire.MakeCheckpoint) -> wire.CheckpointInfo:
    return (await context.parts.checkpoints.make(context.capsule(call.capsule_id), call)).info()


@method()
async def restore(context: Context, call: wire.Restore) -> CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    with capsule.in_use():
        await context.parts.checkpoints.restore(capsule, context.caller, call.name)
    return context.show(capsule)


@method()
async def list_checkpoints(context: Context, call: wire.ListCheckpoints) -> Page[wire.CheckpointInfo]:
    found = context.parts.checkpoints.book.all(context.capsule(call.capsule_id))
    return await page_by_name(call, {f"{each.created:020}": each.info() for each in found})


@method()
async def delete_checkpoint(context: Context, call: wire.DeleteCheckpoint) -> None:
    await context.parts.checkpoints.delete(context.capsule(call.capsule_id), call.name)


@method(stops_with_caller=True)
async def interpret(context: Context, call: wire.RunCode) -> wire.CodeResult:
    capsule = context.capsule(call.capsule_id)
    with capsule.in_use():
        return await run_code(context.parts.admission, capsule, context.caller, call)

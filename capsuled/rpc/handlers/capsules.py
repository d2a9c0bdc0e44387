"""The `capsuleRuns.*` methods about a capsule's life and its queue."""

from capsule_client.wire import capsules as wire
from capsule_client.wire import operations
from capsule_client.wire.base import Page
from capsule_client.wire.results import CapsuleProcessCommand

from ...base.concurrency import within
from ...capsules import service, views
from ...capsules.capsule import Capsule
from ...capsules.operations.table import OPERATIONS
from ...capsules.resuming import resume
from ...capsules.stats import stats
from ...commands.requests import from_queued
from ...commands.views import queue_entry
from ..context import Context
from ..methods import method
from ..paging import page, position


@method()
async def start_capsule(context: Context, call: wire.Start) -> wire.CapsuleProcess:
    return context.show(await context.parts.starter.start(context.caller, call))


@method()
async def get(context: Context, call: wire.Get) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    return context.show(capsule) if call.with_commands else views.without_commands(capsule)


@method()
async def rename(context: Context, call: wire.Rename) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    context.parts.registry.rename(capsule, call.name)
    return context.show(capsule)


def _has_label(capsule: Capsule, key: str, value: str | None) -> bool:
    labels = capsule.record.options.labels
    return key in labels and value in (None, labels[key])


@method(only_waits=True)
async def list_capsules(context: Context, call: wire.ListCapsules) -> Page[wire.CapsuleSummary]:
    def shown(capsule: Capsule) -> wire.CapsuleSummary | None:
        matches = (
            call.status in (None, capsule.record.status)
            and all(_has_label(capsule, key, value) for key, value in call.labels.items())
            and not (call.own and capsule.record.owner != context.caller.uid)
        )
        return views.summary(capsule) if matches else None

    found = context.parts.registry.after(context.caller.scope, position(call))
    return await page(call, ((capsule.number, shown(capsule)) for capsule in found))


@method(only_waits=True)
async def wait(context: Context, call: wire.WaitCapsule) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    with within(call.wait_ms):
        await capsule.settled()
    return context.show(capsule)


@method(stops_with_caller=True)
async def get_stats(context: Context, call: wire.GetStats) -> wire.Stats:
    return await stats(context.capsule(call.capsule_id), context.parts.factory.launcher)


@method()
async def pause(context: Context, call: wire.Pause) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    await capsule.pause()
    return context.show(capsule)


@method()
async def resume_capsule(context: Context, call: wire.Resume) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    await resume(context.parts.starter, capsule, context.caller, call)
    return context.show(capsule)


@method(only_waits=True)
async def wait_for_service(context: Context, call: wire.WaitForService) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    with within(call.wait_ms):
        await service.wait_for_service(capsule, call.until)
    return context.show(capsule)


@method(only_waits=True)
async def start_service(context: Context, call: wire.StartService) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    await service.start_service(capsule)
    return context.show(capsule)


@method()
async def stop_service(context: Context, call: wire.StopService) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    await service.stop_service(capsule, call.grace_ms)
    return context.show(capsule)


@method()
async def kill(context: Context, call: wire.Kill) -> wire.CapsuleProcess:
    capsule = context.capsule(call.capsule_id)
    capsule.end("Killed", "it was killed")
    await capsule.settled()
    return context.show(capsule)


@method()
async def delete(context: Context, call: wire.Delete) -> None:
    await context.parts.closer.delete(context.capsule(call.capsule_id))


@method(only_waits=True, calls=[operations.Exec, *OPERATIONS])
async def queue(context: Context, call: operations.Queued) -> CapsuleProcessCommand:
    capsule = context.capsule(call.capsule_id)
    entry = context.parts.admission.admit(capsule, from_queued(call, context.caller))
    await capsule.acknowledged()
    return queue_entry(entry)


@method(only_waits=True)
async def get_command(context: Context, call: wire.GetCommand) -> CapsuleProcessCommand:
    _, entry = context.parts.registry.find_entry(context.caller, call.command_id, context.capsule(call.capsule_id))
    with within(call.wait_ms):
        await entry.wait()
    return queue_entry(entry)

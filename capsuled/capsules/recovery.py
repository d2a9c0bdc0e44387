"""Taking up the capsules of an earlier daemon, whenever and however it ended."""

import collections
import contextlib
import os

import structlog
import trio

from ..commands.process import Process
from ..commands.record import decode_record
from ..sandbox.cgroups import Cgroup
from ..sandbox.sandbox import Sandbox
from ..services import Services
from ..store.tables import EntryRow
from . import admission, lifetime
from .capsule import Capsule
from .files import changes
from .registry import Registry

log = structlog.get_logger()
GREETING_SECONDS = 20


async def recover(registry: Registry) -> None:
    services = registry.services
    unfinished: dict[int, list[EntryRow]] = collections.defaultdict(list)
    for row in services.entry_table.unfinished():
        unfinished[row.capsule].append(row)
    await _clear_strays(registry)
    capsules = [registry.load(row) for row in services.capsule_table.unsettled()]
    async with trio.open_nursery() as nursery:
        for capsule in capsules:
            nursery.start_soon(_recover_capsule, registry, capsule, unfinished.pop(capsule.number, []))
    # A deletion that was cut short leaves entries with no capsule.
    for number in unfinished:
        await registry.strip_entries(number)
    used = {folder for capsule in registry.live.values() for folder in capsule.record.cgroup.folders.values()}
    async with trio.open_nursery() as nursery:
        for cgroup in services.cgroups.existing():
            if used.isdisjoint(cgroup.folders.values()):
                nursery.start_soon(cgroup.remove_when_empty)
    for number, size in services.entry_table.sizes():
        if number in registry.live:
            registry.live[number].stored_bytes = size
    if capsules:
        log.info("capsules recovered", count=len(registry.live))


async def _reach(services: Services, key: str, cgroup: Cgroup) -> Sandbox | None:
    with contextlib.suppress(OSError, KeyError):
        # The last daemon may have died while the capsule was paused for a copy.
        cgroup.freeze(False)
    sandbox = services.factory.reconnect(key, cgroup)
    if sandbox:
        with trio.move_on_after(GREETING_SECONDS) as waiting:
            await sandbox.greeted.wait()
        if waiting.cancelled_caught:
            sandbox.failure = "its init did not answer the new daemon, and was killed"
            sandbox.destroy()
        if sandbox.channel.closed:
            await sandbox.dead.wait()
    return sandbox


async def _recover_capsule(registry: Registry, capsule: Capsule, rows: list[EntryRow]) -> None:
    record = capsule.record
    services = capsule.services
    sandbox = await _reach(services, record.key, record.cgroup)
    alive = sandbox is not None and not sandbox.dead.is_set()
    if sandbox:
        capsule.attach(sandbox)
    else:
        with contextlib.suppress(OSError):
            record.cgroup.remove()
    _restore_queue(capsule, rows)
    if record.status == "New":
        # Its start was never answered, so the client asks again.
        await registry.delete(capsule)
    elif record.ended:
        for entry in list(capsule.entries.values()):
            if not entry.active:
                entry.stop("capsuleEnded", capsule.why_ended)
        if sandbox:
            sandbox.destroy()
    elif record.ending:
        capsule.end(record.ending.status, record.ending.why)
    elif not alive:
        why = "the host was restarted" if record.boot_id != services.boot_id else "its init was killed"
        capsule.end("Error", (sandbox and sandbox.failure) or why)
    else:
        capsule.wiring.recover_ports()
        if record.network.mode == "allowlist":
            services.tasks.start(capsule.wiring.set, record.network)
        capsule.scheduler.open()
        lifetime.watch(capsule)
    if sandbox:
        sandbox.discard_unclaimed()


def _restore_queue(capsule: Capsule, rows: list[EntryRow]) -> None:
    sandbox = capsule.sandbox if capsule.sandbox and not capsule.sandbox.dead.is_set() else None
    found = sandbox.found if sandbox else {}
    records = {row.number: decode_record(row.record or b"") for row in rows}
    begun = [
        n for n, record in records.items() if record.schedule != "immediate" and (record.id in found or record.started)
    ]
    last_begun = max(begun, default=0)
    for row in rows:
        record = records[row.number]
        entry = admission.KINDS[record.operation](capsule, record, row.number)
        if not (isinstance(entry, Process) and sandbox):
            entry.output.recover()
            record.signal = "SIGKILL" if record.pid else None
        elif not entry.recover(sandbox):
            capsule.services.entry_table.remove(row.number)
            continue
        if (isinstance(entry, Process) and entry.spawned) or (
            record.operation == "Terminate" and capsule.record.ending
        ):
            capsule.keep(entry)
            capsule.scheduler.adopt(entry)
            entry.start()
        else:
            # One that is older than an entry that has begun was only waiting for its shell.
            capsule.enqueue(entry, had_its_turn=row.number < last_begun)


async def _clear_strays(registry: Registry) -> None:
    """Remove what was half made: folders, inits and cgroups that no record has. Count who uses each layer."""
    services = registry.services
    kept = set()
    with_files = set()
    for capsule in registry.after(None, 0):
        kept.add(capsule.record.key)
        if not capsule.record.discarded:
            services.layers.acquire(capsule.record.layers)
            with_files.add(capsule.record.key)
            if any(mounted.applying for mounted in capsule.record.overlays):
                services.tasks.start(changes.finish_interrupted, capsule)
    for key in set(os.listdir(services.layout.path("capsules"))) - with_files:
        if sandbox := services.factory.reconnect(key, Cgroup({})):
            sandbox.destroy()
            await sandbox.dead.wait()
        services.trash.discard(services.layout.path("capsules", key))
    for owner in os.listdir(services.layout.path("output")):
        for key in set(os.listdir(services.layout.path("output", owner))) - kept - {"empty"}:
            services.trash.discard(services.layout.path("output", owner, key))
    for key in os.listdir(services.layout.path("pulls")):
        services.trash.discard(services.layout.path("pulls", key))

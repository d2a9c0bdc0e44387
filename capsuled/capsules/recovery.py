"""Taking up the capsules of an earlier daemon, whenever and however it ended."""

import collections
import contextlib
import os
from typing import NamedTuple

import structlog
import trio

from ..base.concurrency import Tasks
from ..commands.process import Process
from ..commands.record import decode_record
from ..images.layers import Layers
from ..link.state_paths import CAPSULES, PULLS, capsule_folder
from ..sandbox.cgroups import Cgroup
from ..sandbox.factory import Factory, boot_id
from ..sandbox.sandbox import Sandbox
from ..store.layout import Layout
from ..store.tables import CapsuleTable, EntryRow, EntryTable
from ..store.trash import Trash
from .admission import Admission
from .capsule import Capsule
from .checkpoints import Checkpoints
from .copies.review import Review
from .ending import Closer
from .files.stored_copies import StoredCopies, key_of
from .lifecycle import OVER
from .lifetime import Lifetimes
from .record import CapsuleRecord
from .registry import Registry
from .service import Supervisor

log = structlog.get_logger()
GREETING_SECONDS = 20


class Recovery(NamedTuple):
    tasks: Tasks
    layout: Layout
    capsule_table: CapsuleTable
    entry_table: EntryTable
    factory: Factory
    layers: Layers
    trash: Trash
    registry: Registry
    admission: Admission
    closer: Closer
    lifetimes: Lifetimes
    supervisor: Supervisor
    review: Review
    copies: StoredCopies
    checkpoints: Checkpoints

    async def run(self) -> None:
        """Go on with every capsule and entry that had not ended, and remove what nothing has a record of."""
        unfinished: dict[int, list[EntryRow]] = collections.defaultdict(list)
        for row in self.entry_table.unfinished():
            unfinished[row.capsule].append(row)
        keys, unsettled = self._take_stock()
        await self._clear_stray_folders(keys)
        # One that never started may have ended already, if a daemon died just before deleting it.
        capsules = dict.fromkeys([*map(self.registry.load, self.capsule_table.unsettled()), *unsettled])
        async with trio.open_nursery() as nursery:
            for capsule in capsules:
                nursery.start_soon(self._recover, capsule, unfinished.pop(capsule.number, []))
        # A deletion that was cut short leaves entries with no capsule.
        for number in unfinished:
            await self.closer.strip_entries(number)
        await self._clear_stray_cgroups()
        for number, size in self.entry_table.sizes():
            if number in self.registry.live:
                self.registry.live[number].queue.stored_bytes = size
        if capsules:
            log.info("capsules recovered", count=len(self.registry.live))

    def _take_stock(self) -> tuple[dict[str, bool], list[Capsule]]:
        """Count who uses each layer. Returns whether each capsule's key has files, and those that need a look."""
        keys = {}
        unsettled = []
        for capsule in self.registry.after(None, 0):
            record = capsule.record
            keys[record.key] = record.has_files
            if record.started is None or record.is_build_step or (record.has_checkpoints and record.has_files):
                unsettled.append(capsule)
            if record.has_files:
                self.layers.acquire([*record.layers, *record.stored_copies])
                for mounted in record.overlays:
                    if mounted.stored and mounted.boot_id == boot_id():
                        self.copies.remember(key_of(record, mounted), mounted.stored)
                if any(mounted.applying for mounted in record.overlays):
                    self.tasks.start(self.review.finish_interrupted, capsule)
        return keys, unsettled

    async def _clear_stray_folders(self, keys: dict[str, bool]) -> None:
        for key in os.listdir(self.layout.path(CAPSULES)):
            if not keys.get(key):
                if sandbox := self.factory.reconnect(key, Cgroup({})):
                    sandbox.destroy()
                    await sandbox.dead.wait()
                self.trash.discard(capsule_folder(key))
        for folder in self.layout.output_folders():
            if os.path.basename(folder) not in keys:
                self.trash.discard(folder)
        for key in os.listdir(self.layout.path(PULLS)):
            self.trash.discard(f"{PULLS}/{key}")

    async def _clear_stray_cgroups(self) -> None:
        used = {folder for each in self.registry.live.values() for folder in each.record.cgroup.folders.values()}
        async with trio.open_nursery() as nursery:
            for cgroup in self.factory.cgroups.existing():
                if used.isdisjoint(cgroup.folders.values()):
                    nursery.start_soon(cgroup.remove_when_empty)

    async def _reach(self, record: CapsuleRecord) -> Sandbox | None:
        """Connect to a capsule's init, and wait for its greeting or its death."""
        sandbox = self.factory.reconnect(record.key, record.cgroup)
        if sandbox is None:
            with contextlib.suppress(OSError):
                record.cgroup.remove()
            return None
        # The last daemon may have died while the capsule was frozen.
        with contextlib.suppress(FileNotFoundError):
            await (sandbox.freezer.stay_frozen() if record.is_paused else sandbox.freezer.thaw())
        with trio.move_on_after(GREETING_SECONDS) as waiting:
            await sandbox.greeted.wait()
        if waiting.cancelled_caught:
            sandbox.failure = "its init did not answer the new daemon, and was killed"
            sandbox.destroy()
        if sandbox.channel.closed:
            await sandbox.dead.wait()
        return sandbox

    async def _recover(self, capsule: Capsule, rows: list[EntryRow]) -> None:
        sandbox = await self._reach(capsule.record)
        if sandbox:
            capsule.attach(sandbox)
        living = sandbox if sandbox and not sandbox.dead.is_set() else None
        if capsule.record.has_checkpoints:
            self.checkpoints.book.recover(capsule)
        if not capsule.record.is_paused:
            capsule.record.frozen.stop()
        self._restore_queue(capsule, living, rows)
        self._resume(capsule, living)
        if sandbox:
            sandbox.discard_unclaimed()
        await self.checkpoints.finish_interrupted(capsule)
        if capsule.record.started is None or capsule.record.is_build_step:
            # Its start or its build was never answered, so the client asks again.
            await self.closer.delete(capsule)

    def _resume(self, capsule: Capsule, living: Sandbox | None) -> None:
        """Go on from the state in which a capsule was stored."""
        record = capsule.record
        if record.state in OVER:
            for entry in list(capsule.queue.entries.values()):
                if not entry.active:
                    capsule.queue.stop(entry, "capsuleEnded", capsule.why_ended)
            if living:
                living.destroy()
        elif record.state == "ending":
            self.closer.close(capsule)
        elif record.state == "starting":
            capsule.end("Error", "the daemon stopped while it was starting")
        elif record.state == "renewing":
            capsule.end("Error", "the daemon stopped while it was being given a new sandbox")
        elif living is None:
            why = "the host was restarted" if record.boot_id != boot_id() else "its init was killed"
            capsule.end("Error", (capsule.sandbox and capsule.sandbox.failure) or why)
        else:
            if record.state == "frozen" and not record.is_paused:
                capsule.lifecycle.advance("thaw")
            capsule.live_network().recover(record.network, record.secrets)
            capsule.queue.open(living)
            self.lifetimes.watch(capsule)
            self.supervisor.watch(capsule)

    def _restore_queue(self, capsule: Capsule, living: Sandbox | None, rows: list[EntryRow]) -> None:
        found = living.found if living else {}
        records = {row.number: decode_record(row.record or b"") for row in rows}
        in_order = {number: record for number, record in records.items() if record.schedule != "immediate"}
        last_begun = max((number for number, each in in_order.items() if each.id in found or each.started), default=0)
        for number, record in records.items():
            entry = self.admission.entry_for(capsule, record)
            entry.number = number
            if not (isinstance(entry, Process) and living):
                entry.output.recover()
                record.signal = "SIGKILL" if record.pid else None
            elif not entry.recover(living):
                self.entry_table.remove(number)
                continue
            is_ending_it = record.operation == "Terminate" and capsule.record.ending
            if (isinstance(entry, Process) and entry.spawned) or is_ending_it:
                capsule.queue.adopt(entry)
            else:
                # One that is older than an entry that has begun was only waiting for its shell.
                capsule.queue.enqueue(entry, had_its_turn=number < last_begun)

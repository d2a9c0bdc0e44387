"""Carrying out the end of a capsule, and the removal of what it leaves. It acts on the lifecycle's events."""

import sqlite3
import time

import trio

from capsule_client.wire.commands import DEFAULT_GRACE_MS

from ..base.concurrency import Tasks
from ..commands.entry import Entry
from ..commands.process import UNRESPONSIVE_SECONDS
from ..images.layers import Layers
from ..link import init_messages
from ..link.state_paths import capsule_folder
from ..sandbox.channel import Response
from ..store.tables import EntryTable
from ..store.trash import Trash
from .capsule import Capsule
from .lifecycle import WITHOUT_FILES, Transition

KILL_SECONDS = 2
FULL_DISK_SECONDS = 0.5


def stoppable_entries(capsule: Capsule) -> list[Entry]:
    """List the entries that can be stopped. A `terminate` that has begun ends only after the capsule has."""
    entries = capsule.queue.entries.values()
    return [entry for entry in entries if not (entry.active and entry.record.operation == "Terminate")]


async def stop_processes(capsule: Capsule, *, at_once: bool) -> None:
    """Have the init stop every process, so that it can pass on their last output. If it will not, kill it."""
    sandbox = capsule.sandbox
    if sandbox is None:
        return
    graces = [entry.record.options.grace_ms for entry in capsule.queue.entries.values()]
    pending = sandbox.channel.request(init_messages.SHUT_DOWN, {"grace": None if at_once else DEFAULT_GRACE_MS / 1000})
    with trio.move_on_after(
        KILL_SECONDS if at_once else max([DEFAULT_GRACE_MS, *graces]) / 1000 + UNRESPONSIVE_SECONDS
    ):
        await pending.arrived.wait()
    if not isinstance(pending.outcome, Response):
        sandbox.destroy()
        await sandbox.dead.wait()


class Closer:
    """Takes capsules from `ending` to `ended`, and deletes them."""

    def __init__(self, tasks: Tasks, trash: Trash, layers: Layers, entries: EntryTable) -> None:
        self._tasks = tasks
        self._trash = trash
        self._layers = layers
        self._entries = entries

    def on_transition(self, capsule: Capsule, transition: Transition) -> None:
        if transition.trigger == "end":
            self.close(capsule)
        elif transition.trigger == "hurry":
            self._tasks.start(lambda: stop_processes(capsule, at_once=True))
        elif transition.enters(WITHOUT_FILES):
            self._tasks.start(self._discard_files, capsule)

    def close(self, capsule: Capsule) -> None:
        """Stop the entries and processes of a capsule that is ending, and then mark it as ended."""
        capsule.queue.hold()
        entries = stoppable_entries(capsule)
        for entry in entries:
            capsule.queue.stop(entry, "capsuleEnded", capsule.why_ended)
        self._tasks.start(self._close, capsule, entries)

    async def _close(self, capsule: Capsule, entries: list[Entry]) -> None:
        record = capsule.record
        assert record.ending is not None
        async with capsule.setting_up:
            await stop_processes(capsule, at_once=record.ending.status != "Finished")
        for entry in entries:
            await entry.wait()
        if capsule.network:
            capsule.network.close()
        await capsule.files.release()
        if capsule.sandbox:
            record.cpu_ms = capsule.sandbox.cgroup.cpu_ms()
            capsule.sandbox.destroy()
        record.ended = time.time_ns()
        capsule.lifecycle.advance("discard" if record.options.ephemeral else "close")

    async def _discard_files(self, capsule: Capsule) -> None:
        with self._trash.busy():
            await capsule.files.release()
            if capsule.sandbox:
                await capsule.sandbox.dead.wait()
            async with capsule.copying:
                self._trash.discard(capsule_folder(capsule.record.key))
                self._layers.release([*capsule.record.layers, *capsule.record.stored_copies])

    async def delete(self, capsule: Capsule) -> None:
        """Kill a capsule if need be, and remove all of it but its audit entries."""
        capsule.end("Killed", "it was deleted")
        await capsule.settled()
        if not capsule.lifecycle.can("delete"):
            return
        self._trash.discard(capsule.queue.output_folder)
        try:
            capsule.lifecycle.advance("delete")
        except sqlite3.OperationalError:
            await self._delete_on_a_full_disk(capsule)
        await self.strip_entries(capsule.number)

    async def _delete_on_a_full_disk(self, capsule: Capsule) -> None:
        """Remove the files first, which is what lets the store be written."""
        if capsule.lifecycle.can("discard"):
            capsule.lifecycle.advance("discard")
        await trio.sleep(FULL_DISK_SECONDS)
        await self._trash.emptied()
        if capsule.lifecycle.can("delete"):
            capsule.lifecycle.advance("delete")

    async def strip_entries(self, capsule: int) -> None:
        """Drop the records of a deleted capsule's entries, a batch at a time."""
        after: int | None = 0
        while (after := self._entries.strip(capsule, after or 0)) is not None:
            await trio.lowlevel.checkpoint()

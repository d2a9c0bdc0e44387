"""One capsule's queue: it runs each entry in its turn, and stores the result. It knows nothing of the lifecycle."""

import functools
import sqlite3
import time
from collections.abc import Callable
from typing import NamedTuple

import structlog
import trio

from ...base.concurrency import Notifier, Tasks
from ...base.quotas import Quotas
from ...base.totals import Totals
from ...commands import outcome, policy
from ...commands.entry import Entry
from ...commands.output.output import Output
from ...commands.output.storage import OutputFiles
from ...commands.record import EntryRecord, decode_record, encode
from ...commands.views import audit_entry
from ...link.init_messages import StopReason
from ...sandbox.launcher import Launcher
from ...sandbox.sandbox import Sandbox
from ...store.layout import Layout, output_mode
from ...store.tables import EntryTable
from ..record import CapsuleRecord
from .scheduler import Scheduler

log = structlog.get_logger()
STORE_RETRY_SECONDS = 1


class QueueParts(NamedTuple):
    """What all queues share."""

    tasks: Tasks
    launcher: Launcher
    layout: Layout
    table: EntryTable
    quotas: Quotas
    totals: Totals
    # What one capsule's finished entries may take, before the oldest are removed.
    most_stored_bytes: int


class Queue:
    def __init__(
        self,
        parts: QueueParts,
        capsule: CapsuleRecord,
        number: int,
        emptied: Notifier,
        on_essential_failure: Callable[[str], None],
    ) -> None:
        """Make an empty queue, which starts nothing until it is opened.

        `number` is the capsule's row in the store. `on_essential_failure` is called with the reason when an entry that
        the capsule needs has failed.
        """
        self._parts = parts
        self._capsule = capsule
        self._number = number
        self._emptied = emptied
        self._on_essential_failure = on_essential_failure
        self._scheduler = Scheduler(self._start)
        self._sandbox: Sandbox | None = None
        self._outputs = parts.layout.output_root(capsule.owner)
        self._trimming = False
        self.output_folder = f"{self._outputs}/{capsule.key}"
        # The entries whose results are not yet stored, by id and in order.
        self.entries: dict[str, Entry] = {}
        # When the last of them went, on trio's clock.
        self.emptied_at = trio.current_time()
        # The bytes that its finished entries' records and output take.
        self.stored_bytes = 0

    def open(self, sandbox: Sandbox) -> None:
        """Start running entries, in this sandbox."""
        self._sandbox = sandbox
        self._scheduler.open()
        for entry in self.entries.values():
            entry.enqueued(sandbox)

    def hold(self) -> None:
        """Start no more entries until it is opened again."""
        self._scheduler.close()
        self._sandbox = None

    def new_output(self, record: EntryRecord) -> Output:
        final = record.output if record.end_reason else None
        return Output(self._parts.tasks, self._parts.launcher, self._output_files(record.id), final)

    def _output_files(self, id: str) -> OutputFiles:
        return OutputFiles(f"{self.output_folder}/{id}", f"{self._outputs}/empty", output_mode(self._capsule.owner))

    def load(self, number: int, stored: bytes) -> Entry:
        """Return the entry of a stored record: the live one, if it has not finished."""
        record = decode_record(stored)
        if (entry := self.entries.get(record.id)) is None:
            entry = Entry(record, self.new_output(record))
            entry.number = number
        return entry

    def admit(self, entry: Entry) -> None:
        """Store a new entry, then let it take its turn."""
        record = entry.record
        entry.number = self._parts.table.add(self._number, record.id, self._audit(entry), encode(record))
        self.enqueue(entry)

    def enqueue(self, entry: Entry, *, had_its_turn: bool = False) -> None:
        """Let a stored entry take its turn, unless the policy refuses it."""
        record = entry.record
        self._keep(entry)
        if record.operation == "Command" and (rule := policy.broken_rule(self._capsule.policy, record)):
            entry.conclude(*outcome.blocked(record, rule))
            self._launch(entry)
            return
        self._scheduler.submit(entry, had_its_turn=had_its_turn)
        if self._sandbox:
            entry.enqueued(self._sandbox)

    def adopt(self, entry: Entry) -> None:
        """Go on with an entry that an earlier daemon started."""
        self._keep(entry)
        self._scheduler.adopt(entry)
        self.run_now(entry)

    def run_now(self, entry: Entry) -> None:
        """Run an entry at once, bypassing the scheduler, even if the queue is held. It must not need a new process."""
        entry.record.started = entry.record.started or time.time_ns()
        self._launch(entry)

    def stop(self, entry: Entry, reason: StopReason, details: str) -> None:
        """Stop an entry, or end it unstarted if it is still waiting."""
        entry.stop(reason, details)
        if not (entry.active or entry.done):
            entry.conclude(reason, details)
            self._launch(entry)

    def _keep(self, entry: Entry) -> None:
        entry.save = functools.partial(self._save, entry)
        self.entries[entry.record.id] = entry
        self._count(entry, 1)

    def _count(self, entry: Entry, sign: int) -> None:
        self._parts.quotas.add(self._capsule.owner, "queued_commands", sign)
        self._parts.quotas.add(self._capsule.owner, "queued_bytes", sign * entry.weight)

    def _start(self, entry: Entry) -> None:
        assert self._sandbox is not None
        entry.active = True
        entry.record.started = entry.record.started or time.time_ns()
        entry.begin(self._sandbox)
        self._parts.tasks.bulk.make_room()
        self._launch(entry)

    def _launch(self, entry: Entry) -> None:
        entry.active = True
        self._parts.tasks.start(self._see_through, entry)

    async def _see_through(self, entry: Entry) -> None:
        """Take an entry from its start to its stored result. Every entry ends this way."""
        record = entry.record
        try:
            if record.end_reason is None:
                await entry.perform()
        except Exception:
            log.exception("entry failed", command=record.id)
            entry.conclude("spawnFailed", "the daemon failed to carry it out; its log has the cause")
        await entry.finish()
        if (record.essential or self._stops_at(record)) and record.exit_code != 0:
            self._on_essential_failure(record.details or f"{record.line()} failed")
        self._scheduler.finished(entry)
        self._count_finished(entry)
        # The answer leaves within two turns of the loop. Storing the result first makes a round trip 8% slower.
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        # On a full disk the result is still given, and the init keeps its copy until we have ours.
        while not self._save(entry):  # noqa: ASYNC110 - nothing says when the disk has room again
            await trio.sleep(STORE_RETRY_SECONDS)
        self._forget(entry)
        entry.stored()
        log.debug("command ended", command=record.id, reason=record.end_reason, exit_code=record.exit_code)

    def _stops_at(self, record: EntryRecord) -> bool:
        is_step = record.schedule == "sequential" and record.operation != "Terminate"
        return self._capsule.options.stop_on_failure and is_step and self._capsule.state in ("running", "frozen")

    def _audit(self, entry: Entry) -> bytes:
        return encode(audit_entry(entry.record, self._capsule.id, self._capsule.default_user))

    def _save(self, entry: Entry) -> bool:
        """Store an entry as it is now, and say whether that worked."""
        if self._capsule.state == "deleted":
            return True
        size = entry.stored_size if entry.done else 0
        try:
            if entry.record.is_passing and entry.done:
                self._parts.table.remove(entry.number)
                entry.output.files.remove()
            else:
                self._parts.table.update(entry.number, entry.done, size, self._audit(entry), encode(entry.record))
        except sqlite3.OperationalError as error:
            log.error("cannot store a result", command=entry.record.id, error=str(error))
            return False
        return True

    def _count_finished(self, entry: Entry) -> None:
        self._count(entry, -1)
        self._parts.totals.commands[entry.record.end_reason or ""] += 1
        self._parts.totals.output_bytes += entry.record.output.size

    def _forget(self, entry: Entry) -> None:
        """Drop an entry whose result is stored from memory, and count what it leaves on disk."""
        del self.entries[entry.record.id]
        self.stored_bytes += 0 if entry.record.is_passing else entry.stored_size
        if self.stored_bytes > self._parts.most_stored_bytes and not (self._trimming or self._capsule.ending):
            self._trimming = True
            self._parts.tasks.start(self._trim)
        if not self.has_work:
            self.emptied_at = trio.current_time()
            self._emptied.notify()

    @property
    def has_work(self) -> bool:
        """Whether it has any entry but the interpreter, which mostly waits."""
        cell = self._capsule.cell
        return len(self.entries) > bool(cell and cell.interpreter in self.entries)

    async def _trim(self) -> None:
        """Remove the oldest records and their output, down to nine tenths of the limit. The newest always stays."""
        table, target = self._parts.table, self._parts.most_stored_bytes * 0.9
        try:
            while self.stored_bytes > target and (rows := table.oldest_finished(self._number)):
                for number, id, size in rows:
                    if self.stored_bytes > target:
                        table.forget(number)
                        self.stored_bytes -= size
                        await trio.to_thread.run_sync(self._output_files(id).remove)
        finally:
            self._trimming = False

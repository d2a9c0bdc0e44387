"""One capsule: its record, its sandbox and its queue."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator

import structlog
import trio

from capsule_client.wire.capsules import CapsuleStatus
from capsule_client.wire.commands import DEFAULT_GRACE_MS
from capsule_client.wire.errors import CapsuleEnded
from capsule_client.wire.settings import Policy

from ..base.concurrency import Pulse
from ..commands import outcome, policy
from ..commands.entry import Entry
from ..commands.output.storage import OutputFiles
from ..commands.process import UNRESPONSIVE_SECONDS, Process
from ..commands.record import decode_record, encode
from ..commands.views import audit_entry
from ..network.capsule_network import Wiring
from ..sandbox.channel import Response
from ..sandbox.sandbox import Sandbox
from ..services import Services
from ..store.layout import output_mode
from .files.access import FileAccess
from .queue.scheduler import Scheduler
from .record import CapsuleRecord, Ending

log = structlog.get_logger()
KILL_SECONDS = 2


class Capsule:
    def __init__(
        self, services: Services, record: CapsuleRecord, number: int, on_end: Callable[[Capsule], None]
    ) -> None:
        self.services = services
        self.record = record
        self.number = number
        self._on_end = on_end
        self.tasks = services.tasks
        self.launcher = services.launcher
        self.sandbox: Sandbox | None = None
        self.scheduler = Scheduler()
        # Entries whose results are not yet stored, by id and in queue order.
        self.entries: dict[str, Entry] = {}
        self.changed = Pulse()
        self.files = FileAccess(services, record, lambda: self.sandbox)
        # Held while its files are copied out.
        self.copying = trio.Lock()
        self.forking = trio.Lock()
        self._wiring: Wiring | None = None
        self.deleted = False
        self.starting = False
        self.users_of_files = 0
        self.last_use = trio.current_time()
        self.folder = services.layout.path("capsules", record.key)
        self._outputs = services.layout.output_root(record.owner)
        self.output_folder = f"{self._outputs}/{record.key}"
        self._closing = False
        self._trimming = False
        # Of its finished entries' records and output.
        self.stored_bytes = 0

    @property
    def policy(self) -> Policy:
        return self.record.policy

    @property
    def masking(self) -> bool:
        return self.record.masking

    @property
    def is_idle(self) -> bool:
        return not (self.entries or self.users_of_files)

    @property
    def why_ended(self) -> str:
        return f"the capsule ended: {self.record.ending.why if self.record.ending else 'its init is gone'}"

    @property
    def wiring(self) -> Wiring:
        if self._wiring is None:
            assert self.sandbox is not None
            owner = None if self.services.ids.rootless else self.record.owner
            self._wiring = Wiring(self.tasks, self.sandbox, self.record.id, owner, self.in_use)
        return self._wiring

    def is_on_a_read_only_host(self) -> bool:
        return self.services.ids.rootless and self.record.base.on_host

    def save(self) -> None:
        if not self.deleted:
            self._put(self.record.ended, encode(self.record))

    def _put(self, ended: int | None, stored: bytes | None) -> None:
        record = self.record
        self.services.capsule_table.put(self.number, record.owner, record.id, record.name, ended, stored)

    def mark_deleted(self) -> None:
        self._put(time.time_ns(), None)
        self.deleted = True

    async def ready(self) -> None:
        await self.changed.until(lambda: self.record.status != "New")

    async def provisioned(self) -> None:
        """Wait for the users and packages of its start request."""
        await self.ready()
        for entry in [entry for entry in self.entries.values() if entry.record.essential]:
            await entry.wait()

    async def wait(self) -> None:
        await self.changed.until(lambda: self.record.ended)

    async def settled(self) -> None:
        """Wait until it has ended, and then so has the entry that ended it."""
        await self.wait()
        for entry in list(self.entries.values()):
            await entry.wait()

    def refuse_if_ending(self) -> None:
        if self.record.ending:
            raise CapsuleEnded(f"capsule {self.record.name or self.record.id} has ended: {self.record.ending.why}")

    def live_sandbox(self) -> Sandbox:
        self.refuse_if_ending()
        assert self.sandbox is not None
        return self.sandbox

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A file call or a forwarded connection, during which the capsule is not idle."""
        self.users_of_files += 1
        try:
            yield
        finally:
            self.users_of_files -= 1
            self.last_use = trio.current_time()
            self.changed.fire()

    def attach(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.record.cgroup = sandbox.cgroup
        sandbox.on_death = lambda: self._lost(sandbox)

    def _lost(self, sandbox: Sandbox) -> None:
        hint = "; the capsule ran out of memory" if sandbox.oom_kills() else ""
        self.end("Error", sandbox.failure or f"its init was killed{hint}")

    def output_files(self, id: str) -> OutputFiles:
        return OutputFiles(f"{self.output_folder}/{id}", f"{self._outputs}/empty", output_mode(self.record.owner))

    def load_entry(self, number: int, stored: bytes) -> Entry:
        record = decode_record(stored)
        return self.entries.get(record.id) or Entry(self, record, number)

    def admit(self, entry: Entry) -> None:
        """Store a new entry, then let it take its turn."""
        record = entry.record
        entry.number = self.services.entry_table.add(self.number, record.id, self._audit(entry), encode(record))
        self.enqueue(entry)

    def keep(self, entry: Entry) -> None:
        self.entries[entry.record.id] = entry
        self._count(entry, 1)

    def _count(self, entry: Entry, sign: int) -> None:
        self.services.quotas.add(self.record.owner, "queued_commands", sign)
        self.services.quotas.add(self.record.owner, "queued_bytes", sign * entry.weight)

    def enqueue(self, entry: Entry, *, had_its_turn: bool = False) -> None:
        record = entry.record
        self.keep(entry)
        if record.operation == "Command" and (rule := policy.broken_rule(self.policy, record)):
            entry.refuse(*outcome.blocked(record, rule))
            return
        self.scheduler.submit(entry, had_its_turn=had_its_turn)
        if self.sandbox and isinstance(entry, Process):
            entry.secure(self.sandbox)

    async def acknowledged(self) -> None:
        """Wait until what has been admitted would survive the daemon."""
        await self.ready()
        if self.sandbox:
            await self.sandbox.channel.flushed()

    def _audit(self, entry: Entry) -> bytes:
        return encode(audit_entry(entry.record, self.record.id, self.record.default_user))

    def save_entry(self, entry: Entry) -> None:
        if not self.deleted:
            size = entry.stored_size if entry.done else 0
            self.services.entry_table.update(entry.number, entry.done, size, self._audit(entry), encode(entry.record))

    def entry_ended(self, entry: Entry) -> None:
        if entry.record.essential and entry.record.exit_code != 0:
            self.end("Error", entry.record.details or f"{entry.record.line()} failed")
        self.scheduler.finished(entry)

    def entry_stored(self, entry: Entry) -> None:
        del self.entries[entry.record.id]
        self._count(entry, -1)
        self.services.counts.commands[entry.record.end_reason or ""] += 1
        self.services.counts.output_bytes += entry.record.output.size
        self.stored_bytes += entry.stored_size
        if self.stored_bytes > self.services.config.retention.output_bytes and not (
            self._trimming or self.record.ending
        ):
            self._trimming = True
            self.tasks.start(self._trim_output)
        if not self.entries:
            self.last_use = trio.current_time()
            self.changed.fire()

    async def _trim_output(self) -> None:
        """The oldest records go with their files, down to nine tenths of the size. The newest always stays."""
        table = self.services.entry_table
        target = self.services.config.retention.output_bytes * 0.9
        try:
            while self.stored_bytes > target and not self.deleted and (rows := table.oldest_finished(self.number)):
                for number, id, size in rows:
                    if self.stored_bytes > target:
                        table.forget(number)
                        self.stored_bytes -= size
                        await trio.to_thread.run_sync(self.output_files(id).remove)
        finally:
            self._trimming = False

    def end(self, status: CapsuleStatus, why: str) -> None:
        """Begin to end it. The first reason stands, though a kill still cuts a grace short."""
        record = self.record
        if record.ended:
            return
        if record.ending is None or (status == "Killed" and record.ending.status == "Finished"):
            record.ending = Ending(status, why)
            self.save_if_possible()
        if not self._closing:
            self._closing = True
            self.scheduler.close()
            self.changed.fire()
            self.tasks.start(self._close)
        elif status != "Finished":
            self.tasks.start(self._stop_processes, True)

    def save_if_possible(self) -> None:
        """A full disk must not keep a capsule from ending, which is how space is won back."""
        try:
            self.save()
        except sqlite3.OperationalError as error:
            log.error("cannot store a capsule", capsule=self.record.id, error=str(error))

    async def _close(self) -> None:
        record = self.record
        assert record.ending is not None
        # A running Terminate ends only after the capsule has.
        entries = [
            entry for entry in self.entries.values() if not (entry.active and entry.record.operation == "Terminate")
        ]
        for entry in entries:
            entry.stop("capsuleEnded", self.why_ended)
        await self.changed.until(lambda: not self.starting)
        await self._stop_processes(record.ending.status != "Finished")
        for entry in entries:
            await entry.wait()
        if self._wiring:
            self._wiring.close()
        await self.files.release()
        if self.sandbox:
            record.cpu_ms = self.sandbox.cgroup.cpu_ms()
            self.sandbox.destroy()
        record.status = record.ending.status
        record.ended = time.time_ns()
        record.discarded = record.ephemeral
        self.save_if_possible()
        fields = {"capsule": record.id, "status": record.status, "why": record.ending.why}
        self.tasks.in_a_moment(lambda: log.info("capsule ended", **fields))
        self._on_end(self)
        self.changed.fire()
        if record.ephemeral:
            await self.discard_files()

    async def _stop_processes(self, at_once: bool) -> None:
        """The init stops them, so that it can pass on their last output. If it will not, its death does."""
        sandbox = self.sandbox
        if sandbox is None:
            return
        grace = max([DEFAULT_GRACE_MS, *(entry.record.options.grace_ms for entry in self.entries.values())]) / 1000
        pending = sandbox.channel.request("shutdown", grace=None if at_once else DEFAULT_GRACE_MS / 1000)
        if at_once:
            with trio.move_on_after(KILL_SECONDS):
                await pending.arrived.wait()
        else:
            await sandbox.in_time(grace + UNRESPONSIVE_SECONDS, pending.arrived.wait)
        if isinstance(pending.outcome, Response):
            return
        sandbox.destroy()
        await sandbox.dead.wait()

    async def discard_files(self) -> None:
        """Call once, when `record.discarded` is set."""
        with self.services.trash.busy():
            await self.files.release()
            if self.sandbox:
                await self.sandbox.dead.wait()
            async with self.copying:
                self.services.trash.discard(self.folder)
                self.services.layers.release(self.record.layers)

"""One capsule: its record and lifecycle, and the sandbox, queue, files and network that it has."""

import contextlib
import functools
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

import structlog
import trio

from capsule_client.wire.capsules import CapsuleStatus, Copying
from capsule_client.wire.errors import CapsuleEnded, Conflict

from ..base.concurrency import Notifier
from ..commands.record import encode
from ..network.capsule_network import CapsuleNetwork
from ..network.networks import Networks
from ..network.site import Site
from ..sandbox.sandbox import Sandbox
from ..store.tables import CapsuleTable
from .files.access import FileAccess
from .files.host_following import HostFollower
from .files.mounting import Mounter
from .lifecycle import OVER, SETTING_UP, Lifecycle, Transition
from .queue.queue import Queue, QueueParts
from .record import CapsuleRecord, Ending

log = structlog.get_logger()


class CapsuleParts(NamedTuple):
    """What all capsules share."""

    table: CapsuleTable
    queues: QueueParts
    mounter: Mounter
    networks: Networks


class Capsule:
    def __init__(
        self, parts: CapsuleParts, record: CapsuleRecord, number: int, announce: Callable[[Capsule, Transition], None]
    ) -> None:
        self._parts = parts
        self._announce = announce
        self.record = record
        # Its place in the store.
        self.number = number
        self.lifecycle = Lifecycle(record, self._store, self._on_transition)
        self.changed = Notifier()
        self.queue = Queue(parts.queues, record, number, self.changed, functools.partial(self.end, "Error"))
        self.files = FileAccess(parts.queues.tasks, parts.mounter, record, lambda: self.sandbox, self.save)
        self.sandbox: Sandbox | None = None
        self.network: CapsuleNetwork | None = None
        # Held while a sandbox is being set up for it, while its files are copied out, while it is forked or
        # restored, and while its interpreter runs code.
        self.setting_up = trio.Lock()
        self.copying = trio.Lock()
        self.forking = trio.Lock()
        self.interpreting = trio.StrictFIFOLock()
        # Whether its main process has been asked to end, and so must not start again.
        self.is_stopping = False
        self._freezing = trio.Lock()
        self._freezers = 0
        self._users = 0
        self._last_used = trio.current_time()

    def _on_transition(self, transition: Transition) -> None:
        if transition.trigger == "up":
            self._last_used = trio.current_time()
        self._announce(self, transition)
        self.changed.notify()

    def _store(self, is_required: bool) -> None:
        record = self.record
        is_deleted = record.state == "deleted"
        # A deleted capsule's row says when it was deleted, from which its audit entries expire.
        ended = time.time_ns() if is_deleted else record.ended
        try:
            self._parts.table.put(
                self.number, record.owner, record.id, record.name, ended, None if is_deleted else encode(record)
            )
        except sqlite3.OperationalError as error:
            if is_required:
                raise
            log.error("cannot store a capsule", capsule=record.id, error=str(error))

    def save(self, *, is_required: bool = True) -> None:
        """Store the record after a change. Unless that `is_required`, a full disk is only logged."""
        if self.record.state != "deleted":
            self._store(is_required)

    def attach(self, sandbox: Sandbox) -> CapsuleNetwork:
        """Make a sandbox the capsule's own, in the place of any earlier one, and return its network."""
        record = self.record
        self.sandbox = sandbox
        record.cgroup = sandbox.cgroup
        sandbox.masking = record.masking
        sandbox.freezer.time = record.frozen
        sandbox.on_death = functools.partial(self._lose, sandbox)
        factory = self._parts.mounter.factory
        if record.base.on_host and factory.host_parts:
            sandbox.follower = HostFollower(factory, record, sandbox, self.still)
        tasks, ids, services, _ = self._parts.networks
        names = tuple(filter(None, (record.name, record.options.hostname)))
        rows = ids.rows(record.base.daemon_uid)
        owner = record.owner
        site = Site(tasks, sandbox, record.id, self.number, owner, names, ids.socket_owner(owner), rows, self.in_use)
        self.network = CapsuleNetwork(site, services)
        return self.network

    def _lose(self, sandbox: Sandbox) -> None:
        hint = "; the capsule ran out of memory" if sandbox.oom_kills() else ""
        self.end("Error", sandbox.failure or f"its init was killed{hint}")

    def end(self, status: CapsuleStatus, why: str) -> None:
        """Begin to end the capsule, or if it is ending, cut the grace short unless `status` is `Finished`.

        The first status and reason are kept, except that `Killed` replaces `Finished`.
        """
        record = self.record
        if self.lifecycle.can("end"):
            record.ending = Ending(status, why)
            was_paused, record.is_paused = record.is_paused, False
            self.lifecycle.advance("end")
            if was_paused and self.sandbox:
                self._parts.queues.tasks.start(self._thaw, self.sandbox)
        elif self.lifecycle.can("hurry") and status != "Finished":
            if status == "Killed" and record.ending and record.ending.status == "Finished":
                record.ending = Ending(status, why)
            self.lifecycle.advance("hurry")

    @property
    def copy_progress(self) -> Copying | None:
        """How far the copy of a host folder is, if one is being made for it."""
        return self._parts.mounter.overlays.progress.get(self.record.key)

    @property
    def why_ended(self) -> str:
        return f"the capsule ended: {self.record.ending.why if self.record.ending else 'its init is gone'}"

    def refuse_if_ending(self) -> None:
        if self.record.ending:
            raise CapsuleEnded(f"capsule {self.record.name or self.record.id} has ended: {self.record.ending.why}")

    def refuse_if_half_restored(self) -> None:
        if restoring := self.record.restoring:
            raise Conflict(f"a restore of {restoring.name!r} is under way or was cut short; restore a checkpoint first")

    def live_sandbox(self) -> Sandbox:
        """Return its sandbox, or refuse if it is ending. It must be `ready`."""
        self.refuse_if_ending()
        assert self.sandbox is not None
        return self.sandbox

    def live_network(self) -> CapsuleNetwork:
        """Return its network, or raise `CapsuleEnded` if it is ending. It must be `ready`."""
        self.refuse_if_ending()
        assert self.network is not None
        return self.network

    async def ready(self) -> None:
        """Wait until its sandbox is up, or never will be."""
        await self.changed.until(lambda: self.record.state not in SETTING_UP and self.record.status != "New")

    async def provisioned(self) -> None:
        """Wait until it is `ready`, and the entries that add its start request's users and packages have ended."""
        await self.ready()
        for entry in [entry for entry in self.queue.entries.values() if entry.record.essential]:
            await entry.wait()

    async def acknowledged(self) -> None:
        """Wait until what has been admitted to its queue would survive the daemon."""
        await self.ready()
        if self.sandbox:
            await self.sandbox.channel.flushed()

    async def wait(self) -> None:
        """Wait until it has ended."""
        await self.changed.until(lambda: self.record.state in OVER)

    async def settled(self) -> None:
        """Wait until it has ended, and so has the `terminate` that may have ended it."""
        await self.wait()
        for entry in list(self.queue.entries.values()):
            await entry.wait()

    @property
    def idle_since(self) -> float | None:
        """When it was last used, on trio's clock, or None while it has an entry or is in use."""
        return None if self.queue.has_work or self._users else max(self._last_used, self.queue.emptied_at)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep it from counting as idle during the block: a file call, say, or a forwarded connection."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._last_used = trio.current_time()
            self.changed.notify()

    @contextlib.asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        """Hold its commands still during the block. Blocks may overlap, and its init goes on answering."""
        sandbox = self.sandbox
        if sandbox is None or sandbox.channel.closed:
            yield
            return
        self._freezers += 1
        try:
            async with self._freezing:
                if not sandbox.freezer.is_frozen:
                    self.record.frozen.run()
                    if self.lifecycle.can("freeze"):
                        self.lifecycle.advance("freeze")
                    await sandbox.freezer.freeze()
            yield
        finally:
            self._freezers -= 1
            with trio.CancelScope(shield=True):
                await self._thaw(sandbox)

    @contextlib.asynccontextmanager
    async def still(self) -> AsyncIterator[bool]:
        """Hold its commands and its file calls, which a freeze may not reach. Says whether nothing else can write."""
        async with self.files.held() as is_still, self.frozen():
            yield is_still

    async def pause(self) -> None:
        """Hold its commands still until `unpause`, or until it ends."""
        await self.ready()
        async with self.setting_up:
            sandbox = self.live_sandbox()
            # This comes first, so that no new helper joins the cgroup that is about to freeze.
            self.record.is_paused = True
            try:
                await self.files.replace_helper()
                async with self.frozen():
                    await sandbox.freezer.stay_frozen()
                self.refuse_if_ending()
                self.save()
            except Exception:
                self.record.is_paused = False
                await self._thaw(sandbox)
                raise

    async def unpause(self) -> None:
        if self.record.is_paused and self.sandbox:
            self.record.is_paused = False
            self.save()
            await self._thaw(self.sandbox)
            await self.files.replace_helper()

    async def _thaw(self, sandbox: Sandbox) -> None:
        async with self._freezing:
            if not (self._freezers or self.record.is_paused):
                await sandbox.freezer.thaw()
                self.record.frozen.stop()
                if self.lifecycle.can("thaw"):
                    self.lifecycle.advance("thaw")

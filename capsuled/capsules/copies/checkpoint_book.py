"""What the daemon knows of each capsule's checkpoints: their records, and what they keep only in memory."""

import contextlib
import sqlite3

import msgspec
import trio
from msgspec import Struct

from capsule_client.wire.checkpoints import CheckpointInfo
from capsule_client.wire.descriptors import closing
from capsule_client.wire.errors import Conflict, NotFound, RpcError
from capsule_client.wire.times import format_date

from ...base.concurrency import Tasks
from ...commands.record import encode
from ...link.checkpoint_messages import FLUSH_STORE
from ...link.packets import memfd_with, read_memfd
from ...linux.descriptors import close_all
from ...sandbox.factory import boot_id
from ...sandbox.launcher import Launcher
from ...store.database import Database
from ...store.tables import NamedTable
from ..capsule import Capsule
from ..lifecycle import WITHOUT_FILES, Transition
from ..record import Mounted

HELD = "checkpoints"
FLUSH_AFTER_SECONDS = 5


class Checkpoint(Struct):
    name: str
    id: str
    created: int
    # Its tree in the capsule's store, and the bytes that were copied for it.
    root: str
    size: int
    # The keys of the overlay mounts that it covers.
    overlays: list[str]
    users: list[str]
    packages: list[str]
    variable_names: list[str]
    # The boot in which it was made, until it is on the disk.
    unflushed_in: str | None

    def info(self) -> CheckpointInfo:
        return CheckpointInfo(self.name, format_date(self.created), self.size)

    def covers(self, mounted: Mounted) -> bool:
        return mounted.key in self.overlays


class Memory(Struct):
    """What must stay off the disk."""

    variables: dict[str, str]
    shells: bytes


class CheckpointBook:
    def __init__(self, tasks: Tasks, database: Database, launcher: Launcher) -> None:
        self._tasks = tasks
        self._database = database
        self._launcher = launcher
        # By a capsule's key: each encoded `Memory`, with the ids of the checkpoints that have it.
        self._memories: dict[str, dict[str, list[str]]] = {}
        self._unflushed: dict[str, list[Checkpoint]] = {}

    def _table(self, capsule: Capsule) -> NamedTable:
        return NamedTable(self._database, f"checkpoint {capsule.record.key}")

    def get(self, capsule: Capsule, name: str) -> Checkpoint | None:
        return next((msgspec.json.decode(row, type=Checkpoint) for row in self._table(capsule).find(0, name)), None)

    def find(self, capsule: Capsule, name: str) -> Checkpoint:
        """Return a checkpoint that is known to be whole."""
        capsule.files.require_files()
        if (found := self.get(capsule, name)) is None:
            raise NotFound(f"the capsule has no checkpoint {name!r}")
        if found.unflushed_in not in (None, boot_id()):
            raise Conflict(f"the host went down before the checkpoint {name!r} was on the disk, so it may be damaged")
        return found

    def all(self, capsule: Capsule) -> list[Checkpoint]:
        found = (msgspec.json.decode(row, type=Checkpoint) for row in self._table(capsule).all(0))
        return sorted(found, key=lambda each: each.created)

    def put(self, capsule: Capsule, checkpoint: Checkpoint, memory: Memory | None) -> None:
        if memory:
            memories = self._memories.setdefault(capsule.record.key, {})
            memories.setdefault(encode(memory).decode(), []).append(checkpoint.id)
            self._hold(capsule)
        self._table(capsule).put(0, checkpoint.name, encode(checkpoint))
        self._flush_soon(capsule, checkpoint)

    def remove(self, capsule: Capsule, name: str) -> None:
        self._table(capsule).remove(0, name)

    def forget(self, capsule: Capsule, id: str) -> None:
        """Drop the memory of a checkpoint that is gone."""
        pairs = self._memories.get(capsule.record.key, {}).items()
        kept = {text: [each for each in ids if each != id] for text, ids in pairs if ids != [id]}
        self._memories[capsule.record.key] = kept
        self._hold(capsule)

    def memory(self, capsule: Capsule, checkpoint: Checkpoint) -> Memory | None:
        pairs = self._memories.get(capsule.record.key, {}).items()
        return next((msgspec.json.decode(text, type=Memory) for text, ids in pairs if checkpoint.id in ids), None)

    def _hold(self, capsule: Capsule) -> None:
        """Leave a capsule's memories with its init, for the next daemon."""
        if capsule.sandbox and (memories := self._memories.get(capsule.record.key)) is not None:
            with closing(memfd_with(encode(memories))) as fd:
                capsule.sandbox.hold(HELD, fd)

    def recover(self, capsule: Capsule) -> None:
        if capsule.sandbox and (fds := capsule.sandbox.held.pop(HELD, None)):
            with contextlib.suppress(msgspec.DecodeError):
                self._memories[capsule.record.key] = msgspec.json.decode(read_memfd(fds[0]), type=dict[str, list[str]])
            close_all(fds)
        for checkpoint in self.all(capsule):
            if checkpoint.unflushed_in == boot_id():
                self._flush_soon(capsule, checkpoint)

    def on_transition(self, capsule: Capsule, transition: Transition) -> None:
        if transition.trigger == "up":
            self._hold(capsule)
        elif transition.enters(WITHOUT_FILES) and capsule.record.has_checkpoints:
            self._memories.pop(capsule.record.key, None)
            with contextlib.suppress(sqlite3.OperationalError):
                self._table(capsule).clear()

    def _flush_soon(self, capsule: Capsule, checkpoint: Checkpoint) -> None:
        if capsule.record.key not in self._unflushed:
            self._tasks.start(self._flush, capsule)
        self._unflushed.setdefault(capsule.record.key, []).append(checkpoint)

    async def _flush(self, capsule: Capsule) -> None:
        """Have the newest checkpoints written to the disk, and then note that they are."""
        record = capsule.record
        with trio.move_on_after(FLUSH_AFTER_SECONDS):
            await capsule.changed.until(lambda: not record.has_files)
        made = self._unflushed.pop(record.key)
        if record.has_files:
            with contextlib.suppress(RpcError, sqlite3.OperationalError):
                await self._launcher.ask(FLUSH_STORE, {"capsule": record.key, "disks": record.disks})
                for checkpoint in (each for each in made if self.get(capsule, each.name) == each):
                    checkpoint.unflushed_in = None
                    self._table(capsule).put(0, checkpoint.name, encode(checkpoint))
                await self._database.sync()

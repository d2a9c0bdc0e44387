"""The steps that have been built, by a hash of all that each depended on."""

import contextlib
import hashlib
import time
from collections.abc import AsyncIterator

import msgspec
import trio

from ..sandbox.factory import boot_id
from ..store.database import Database
from ..store.layout import new_key
from ..store.tables import NamedTable
from .layers import Layers

# What an entry counts for beside its files.
ENTRY_BYTES = 16 * 1024
_canonical = msgspec.json.Encoder(order="deterministic").encode


class Built(msgspec.Struct):
    """What a step made, or the folder of a cache mount."""

    owner: int
    key: str
    # None if it changed no file.
    layer: str | None
    size: int
    # New each time that the step runs. The keys of later steps depend on it.
    id: str = msgspec.field(default_factory=new_key)
    used: int = 0
    # The boot in which it was made, until it is known to be on the disk.
    unsynced_in: str | None = None


def key_of(*facts: object) -> str:
    return hashlib.sha256(_canonical(facts)).hexdigest()


class BuildCache:
    """Keeps built steps up to a size, and drops those that were used longest ago."""

    def __init__(self, database: Database, layers: Layers, most_bytes: int) -> None:
        self._table = NamedTable(database, "step")
        self._layers = layers
        self._most_bytes = most_bytes
        self._turns: dict[tuple[int, str], trio.Event] = {}
        self._entries: dict[tuple[int, str], Built] = {}
        self._size = 0
        found = map(msgspec.json.Decoder(Built).decode, self._table.all(None))
        for built in sorted(found, key=lambda each: each.used):
            # A power cut may have torn what was not synced.
            if built.unsynced_in in (None, boot_id()) and (built.layer is None or layers.exists(built.layer)):
                self._enter(built)
            else:
                self._table.remove(built.owner, built.key)

    @contextlib.asynccontextmanager
    async def turn(self, owner: int, key: str) -> AsyncIterator[None]:
        """Wait until no other build is at work on this key, and keep others waiting during the block."""
        while (owner, key) in self._turns:
            await self._turns[owner, key].wait()
        self._turns[owner, key] = trio.Event()
        try:
            yield
        finally:
            self._turns.pop((owner, key)).set()

    def _enter(self, built: Built) -> None:
        self._entries[built.owner, built.key] = built
        self._size += built.size + ENTRY_BYTES
        self._layers.acquire(filter(None, [built.layer]))

    def _leave(self, built: Built) -> None:
        del self._entries[built.owner, built.key]
        self._size -= built.size + ENTRY_BYTES
        self._layers.release(filter(None, [built.layer]))

    def _drop(self, built: Built) -> None:
        self._table.remove(built.owner, built.key)
        self._leave(built)

    def _store(self, built: Built) -> None:
        self._table.put(built.owner, built.key, msgspec.json.encode(built))

    def get(self, owner: int, key: str) -> Built | None:
        if built := self._entries.pop((owner, key), None):
            self._entries[owner, key] = built
            built.used = time.time_ns()
            self._store(built)
        return built

    def put(self, built: Built) -> None:
        """Add an entry, or replace one. The caller must keep its layer in use for as long as it needs that."""
        built.used, built.unsynced_in = time.time_ns(), boot_id()
        self._store(built)
        if old := self._entries.get((built.owner, built.key)):
            self._leave(old)
        self._enter(built)
        while self._size > self._most_bytes:
            self._drop(next(iter(self._entries.values())))

    def mark_synced(self, entries: list[Built]) -> None:
        for built in entries:
            if built.unsynced_in and self._entries.get((built.owner, built.key)) is built:
                built.unsynced_in = None
                self._store(built)

    def kept_for(self, owner: int) -> list[str]:
        return [built.layer for built in self._entries.values() if built.owner == owner and built.layer]

    def forget(self, owner: int | None = None) -> int:
        """Drop one user's entries or all, and return their size. Layers that images have stay."""
        dropped = [built for built in self._entries.values() if owner in (None, built.owner)]
        for built in dropped:
            self._drop(built)
        return sum(built.size for built in dropped)

"""Finding capsules and entries for a caller, and forgetting them."""

import re
import sqlite3
import weakref
from collections.abc import Iterator

import trio

from capsule_client.wire.errors import Conflict, NotFound

from ..base.caller import Caller
from ..base.concurrency import Pulse
from ..commands.entry import Entry
from ..services import Services
from ..store.tables import Row
from .capsule import Capsule
from .record import CapsuleRecord, decode_capsule

ID_LENGTH = 36
FULL_DISK_SECONDS = 0.5
ID_PREFIX = re.compile(r"[0-9a-f][0-9a-f-]{3,}")


class Registry:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.live: dict[int, Capsule] = {}
        self.changed = Pulse()
        self.newest_owner = 0
        self._by_key: dict[tuple[int, str], Capsule] = {}
        # An ended capsule is one object for as long as anyone uses it.
        self._known: weakref.WeakValueDictionary[int, Capsule] = weakref.WeakValueDictionary()

    def _keys(self, record: CapsuleRecord) -> list[tuple[int, str]]:
        return [(record.owner, key) for key in (record.id, record.name) if key]

    def add(self, record: CapsuleRecord, number: int) -> Capsule:
        capsule = self._known[number] = Capsule(self.services, record, number, self._ended)
        if not record.ended:
            self.live[number] = capsule
            self.newest_owner = record.owner
            self.services.quotas.add(record.owner, "capsules")
            self.services.tasks.in_a_moment(self.changed.fire)
            self._by_key.update(dict.fromkeys(self._keys(record), capsule))
        return capsule

    def _ended(self, capsule: Capsule) -> None:
        del self.live[capsule.number]
        self.services.quotas.add(capsule.record.owner, "capsules", -1)
        self.services.counts.capsules[capsule.record.status] += 1
        for key in self._keys(capsule.record):
            self._by_key.pop(key, None)

    def load(self, row: Row) -> Capsule:
        return self._known.get(row.number) or self.add(decode_capsule(row.record), row.number)

    def check_name(self, owner: int, name: str | None) -> None:
        if name and (owner, name) in self._by_key:
            raise Conflict(f"a live capsule is already named {name!r}; end it or choose another name")

    def find(self, caller: Caller, key: str) -> Capsule:
        """By id, by name (the live one, else the newest), or by the start of an id."""
        if capsule := self._by_key.get((caller.uid, key)):
            return capsule
        table = self.services.capsule_table
        rows = table.with_id(caller.scope, key.lower()) or table.with_name(caller.uid, key)
        if not rows and ID_PREFIX.fullmatch(key):
            rows = table.with_prefix(caller.scope, key)
            if len(rows) > 1:
                raise Conflict(f"the ids of several capsules start with {key!r}; give more of it")
        if not rows:
            raise NotFound(f"no capsule {key!r}; `capsule ls --all` lists yours")
        return self.load(rows[0])

    def find_entry(self, caller: Caller, id: str, within: Capsule | None = None) -> tuple[Capsule, Entry]:
        partial = len(id) < ID_LENGTH and bool(ID_PREFIX.fullmatch(id))
        found = []
        for row in self.services.entry_table.find(caller.scope, id.lower(), prefix=partial):
            if within in (None, capsule := self._capsule(row.capsule)) and capsule and row.record:
                found.append((capsule, capsule.load_entry(row.number, row.record)))
        if not found:
            raise NotFound(f"no command {id!r}; `capsule history` lists a capsule's")
        if partial and len(found) > 1:
            raise Conflict(f"the ids of several commands start with {id!r}; give more of it")
        # Two callers may have chosen one id. Root means its own first.
        return min(found, key=lambda pair: pair[0].record.owner)

    def _capsule(self, number: int) -> Capsule | None:
        if capsule := self._known.get(number):
            return capsule
        row = self.services.capsule_table.get(number)
        return row and self.load(row)

    def after(self, owner: int | None, number: int) -> Iterator[Capsule]:
        while rows := self.services.capsule_table.after(owner, number):
            yield from map(self.load, rows)
            number = rows[-1].number

    async def delete(self, capsule: Capsule) -> None:
        capsule.end("Killed", "it was deleted")
        await capsule.settled()
        if capsule.deleted:
            return
        # The files go first: on a full disk, that is what lets the store be written.
        self.services.trash.discard(capsule.output_folder)
        if not capsule.record.discarded:
            capsule.record.discarded = True
            self.services.tasks.start(capsule.discard_files)
        try:
            capsule.mark_deleted()
        except sqlite3.OperationalError:
            await trio.sleep(FULL_DISK_SECONDS)
            await self.services.trash.emptied()
            capsule.mark_deleted()
        await self.strip_entries(capsule.number)

    async def strip_entries(self, capsule: int) -> None:
        after: int | None = 0
        while (after := self.services.entry_table.strip(capsule, after or 0)) is not None:
            await trio.lowlevel.checkpoint()

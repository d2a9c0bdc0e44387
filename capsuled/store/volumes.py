"""Volumes: named folders that outlive capsules."""

import os
import time
from collections.abc import Awaitable, Callable

import msgspec
import trio

from capsule_client.wire.errors import LimitExceeded
from capsule_client.wire.storage import VolumeInfo
from capsule_client.wire.times import format_date

from ..base.caller import Caller
from ..link.state_paths import VOLUMES, volume_folder
from .database import Database
from .layout import Layout, new_key
from .tables import NamedTable
from .trash import Trash

MOST_PENDING = 1000


class Volume(msgspec.Struct):
    name: str
    owner: int
    key: str
    created: int
    labels: dict[str, str] = {}
    # Whether its folder is yet to be made, by its first mount.
    is_pending: bool = False

    def info(self) -> VolumeInfo:
        return VolumeInfo(self.name, format_date(self.created), self.owner, self.labels)


_decode = msgspec.json.Decoder(Volume).decode


class Volumes:
    def __init__(self, database: Database, layout: Layout, trash: Trash) -> None:
        self._database = database
        self._trash = trash
        self._table = NamedTable(database, "volume")
        self._making = trio.Lock()
        # A folder that has no record and holds files was made just before a power cut, and is left alone.
        for key in set(os.listdir(layout.path(VOLUMES))) - {volume.key for volume in self.all(None)}:
            if not os.listdir(layout.path(volume_folder(key))):
                trash.discard(layout.path(volume_folder(key)))

    def all(self, owner: int | None) -> list[Volume]:
        return list(map(_decode, self._table.all(owner)))

    def find(self, caller: Caller, name: str, owner: int | None) -> Volume:
        visible = {volume.owner: volume for volume in map(_decode, self._table.find(caller.scope, name))}
        return caller.choose(visible, owner, f"volume {name!r}", "`capsule volume ls` lists yours")

    async def ensure(self, owner: int, name: str, make: Callable[[str], Awaitable[object]]) -> Volume:
        """Return the volume of this name. If there is none, `make` is given the folder to create for it."""
        async with self._making:
            found = next(map(_decode, self._table.find(owner, name)), None)
            if found and not found.is_pending:
                return found
            volume = Volume(name, owner, new_key(), time.time_ns(), found.labels if found else {})
            await make(volume_folder(volume.key))
            self._table.put(owner, name, msgspec.json.encode(volume))
            await self._database.sync()
            return volume

    def announce(self, owner: int, name: str, labels: dict[str, str]) -> Volume:
        """Return the volume of this name. If there is none, store one that has no folder yet."""
        for record in self._table.find(owner, name):
            return _decode(record)
        if sum(volume.is_pending for volume in self.all(owner)) >= MOST_PENDING:
            raise LimitExceeded(f"a user has at most {MOST_PENDING:,} volumes that were never mounted; delete some")
        volume = Volume(name, owner, new_key(), time.time_ns(), labels, is_pending=True)
        self._table.put(owner, name, msgspec.json.encode(volume))
        return volume

    def delete(self, volume: Volume) -> None:
        self._trash.discard(volume_folder(volume.key))
        self._table.remove(volume.owner, volume.name)

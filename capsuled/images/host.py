"""The built-in `host` image, kept in step with the host's packages."""

import contextlib
import sqlite3

import msgspec
import trio
from msgspec import Struct

from capsule_client.wire.errors import RpcError

from ..base.concurrency import Tasks
from ..link import layer_messages
from ..link.conventions import HOST_UID
from ..link.state_paths import layer_folder
from ..sandbox.factory import HOST_FOLDERS, Factory, boot_id, host_folders
from ..store.database import Database
from ..store.layout import new_key
from ..store.tables import NamedTable
from .layers import Layers
from .sources import read_package_sources

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
VARIABLES = {"PATH": PATH, "LANG": "C.UTF-8"}


class BuiltHostLayer(Struct):
    name: str
    package_sources: list[str]
    # All that it depends on, but for the host's files that are no package's.
    conditions: str


class HostLayer:
    """The generated layer that gives the host's programs an `/etc` and a `/var`."""

    def __init__(self, tasks: Tasks, database: Database, factory: Factory, layers: Layers) -> None:
        self._tasks = tasks
        self._table = NamedTable(database, "host layer")
        self._factory = factory
        self._layers = layers
        self._building = trio.Lock()
        self._fixed = repr((boot_id(), factory.host_parts, factory.ids.rows(HOST_UID)))
        self._built: BuiltHostLayer | None = None

    @property
    def package_sources(self) -> list[str]:
        return self._built.package_sources if self._built else []

    def _conditions(self) -> str:
        return f"{self._fixed} {self._factory.system.package_times()}"

    def if_current(self) -> str | None:
        """Return the layer's name, unless the host's packages have changed since it was built."""
        return self._built.name if self._built and self._built.conditions == self._conditions() else None

    async def current(self) -> str:
        """Return the layer's name, building it first if need be."""
        if self._built is None:
            self._take_over()
        if name := self.if_current():
            return name
        async with self._building:
            return self.if_current() or await self._build()

    def _take_over(self) -> None:
        """Use the last daemon's layer until a new one is built, which takes a look at all of `/usr`."""
        for row in self._table.all(0):
            built = msgspec.json.decode(row, type=BuiltHostLayer)
            if built.conditions == self._conditions() and self._layers.exists(built.name):
                self._use(built)
                self._tasks.start(self._build_again)

    async def _build_again(self) -> None:
        with contextlib.suppress(RpcError):
            async with self._building:
                await self._build()

    def _use(self, built: BuiltHostLayer) -> None:
        self._layers.acquire([built.name])
        self._layers.release([self._built.name] if self._built else [])
        self._built = built

    async def _build(self) -> str:
        conditions = self._conditions()
        self._factory.system.watch_all()
        fields: layer_messages.BuildHostLayer = {
            "boot": boot_id(),
            "folders": host_folders(),
            "candidates": HOST_FOLDERS,
            "parts": self._factory.host_parts,
            "ids": self._factory.ids.rows(HOST_UID),
            "scratch": layer_folder(f"new-{new_key()}"),
        }
        with self._layers.held():
            async with self._factory.launcher.helper() as helper:
                name = (await helper.call(layer_messages.BUILD_HOST_LAYER, fields)).value
                built = BuiltHostLayer(name, await read_package_sources(helper, [name]), conditions)
            self._use(built)
        with contextlib.suppress(sqlite3.OperationalError):
            self._table.put(0, "host", msgspec.json.encode(built))
        return name

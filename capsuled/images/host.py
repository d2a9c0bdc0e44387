"""The built-in `host` image, kept in step with the host's packages."""

import trio

from ..link import layer_messages
from ..link.conventions import HOST_UID
from ..link.state_paths import layer_folder
from ..sandbox.factory import HOST_FOLDERS, Factory, boot_id, host_folders
from ..store.layout import new_key
from .layers import Layers
from .sources import read_package_sources

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
VARIABLES = {"PATH": PATH, "LANG": "C.UTF-8"}


class HostLayer:
    """The generated layer that gives the host's programs an `/etc` and a `/var`."""

    def __init__(self, factory: Factory, layers: Layers) -> None:
        self._factory = factory
        self._layers = layers
        self._building = trio.Lock()
        self._built_at: list[int] | None = None
        self.name: str | None = None
        self.package_sources: list[str] = []

    def if_current(self) -> str | None:
        """Return the layer's name, unless the host's packages have changed since it was built."""
        return self.name if self._built_at == self._factory.system.package_times() else None

    async def current(self) -> str:
        """Return the layer's name, building it first if need be."""
        if self.name is None or not self.if_current():
            async with self._building:
                version = self._factory.system.package_times()
                if self.name is None or self._built_at != version:
                    with self._layers.held():
                        name = await self._build()
                        self._layers.acquire([name])
                        self._layers.release([self.name] if self.name else [])
                    self.name = name
                    self._built_at = version
        return self.name

    async def _build(self) -> str:
        self._factory.system.watch_all()
        async with self._factory.launcher.helper() as helper:
            fields: layer_messages.BuildHostLayer = {
                "boot": boot_id(),
                "folders": host_folders(),
                "candidates": HOST_FOLDERS,
                "parts": self._factory.host_parts,
                "ids": self._factory.ids.rows(HOST_UID),
                "scratch": layer_folder(f"new-{new_key()}"),
            }
            name = (await helper.call(layer_messages.BUILD_HOST_LAYER, fields)).value
            self.package_sources = await read_package_sources(helper, [name])
        return name

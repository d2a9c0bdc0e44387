"""Finding an image by name."""

from msgspec import Struct

from capsule_client.wire.errors import NotFound

from ..caller import Caller
from ..inside.helpers.host_layer import UID, USER
from ..sandbox.factory import Factory, Rootfs
from . import host

HOST = "host"


class Image(Struct):
    name: str
    # Top first. On the host, its current layer goes beneath these.
    layers: list[str]
    on_host: bool
    anchor: int
    user: str
    directory: str
    variables: dict[str, str]
    package_sources: list[str] = []


HOST_IMAGE = Image(HOST, [], True, UID, USER, "/workspace", host.VARIABLES)


class Images:
    def __init__(self, factory: Factory) -> None:
        self.host_layer = host.HostLayer(factory)

    def find(self, caller: Caller, name: str) -> Image:
        if name != HOST:
            raise NotFound(f"no image {name!r}")
        return HOST_IMAGE

    async def rootfs(self, image: Image) -> Rootfs:
        base = [await self.host_layer.current()] if image.on_host else []
        return Rootfs((*image.layers, *base), image.on_host, image.anchor)

    def package_sources(self, image: Image) -> list[str]:
        """Never from a snapshot's own files, which a capsule may have written."""
        return self.host_layer.package_sources if image.on_host else image.package_sources

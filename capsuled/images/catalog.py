"""Images by name."""

import time
from collections.abc import Awaitable, Callable

import msgspec
import trio

from capsule_client.wire.errors import Conflict
from capsule_client.wire.images import ImageInfo, ImageSettings
from capsule_client.wire.times import format_date

from ..base.caller import Caller
from ..base.repeats import new_id, require_repeat
from ..link.conventions import HOST_UID, HOST_USER
from ..store.database import Database
from ..store.tables import NamedTable
from . import host
from .layers import Layers
from .names import spellings

HOST = "host"
WORKSPACE = "/workspace"


class Image(msgspec.Struct, omit_defaults=True):
    """What is stored of an image: its layers, and the settings that a capsule starts with."""

    # Top first. On the host, its current layer goes beneath these.
    layers: list[str]
    on_host: bool
    # Without root, the id in a capsule that is the daemon's user.
    daemon_uid: int = msgspec.field(name="anchor")
    user: str
    directory: str
    variables: dict[str, str]
    package_sources: list[str] = []
    # How many of the top layers hold capsules' changes, and so may be merged.
    depth: int = 0
    users: list[str] = []
    packages: list[str] = []
    digest: str = ""
    size: int = 0
    # None for one that version 0.1.0 imported.
    settings: ImageSettings | None = None

    name: str = HOST
    owner: int = 0
    created: int = 0
    # A hash of the request that made it, by which a repeat is recognised.
    id: str = ""
    fingerprint: str = ""

    @property
    def content_layers(self) -> list[str]:
        """Its layers without the one that was added for capsules, which lies just beneath those of snapshots."""
        return [name for index, name in enumerate(self.layers) if index != self.depth]

    @property
    def full_settings(self) -> ImageSettings:
        """Its settings, with the user and the directory of the capsule if it is a snapshot."""
        if self.settings and not self.depth:
            return msgspec.structs.replace(self.settings, variables=self.variables)
        own = {"variables": self.variables, "user": self.user, "directory": self.directory}
        return msgspec.structs.replace(self.settings or ImageSettings(), **own)

    def info(self) -> ImageInfo:
        return ImageInfo(self.name, self.digest, self.size, format_date(self.created), self.owner)


HOST_IMAGE = Image([], True, HOST_UID, HOST_USER, WORKSPACE, host.VARIABLES)
_decode = msgspec.json.Decoder(Image).decode


class Images:
    def __init__(self, database: Database, layers: Layers, host_layer: host.HostLayer) -> None:
        self._database = database
        self._table = NamedTable(database, "image")
        self._layers = layers
        self._making: dict[tuple[int, str], trio.Event] = {}
        self.host_layer = host_layer
        for image in self.all(None):
            layers.acquire(image.layers)

    def all(self, owner: int | None) -> list[Image]:
        return list(map(_decode, self._table.all(owner)))

    def find(self, caller: Caller, name: str, owner: int | None = None) -> Image:
        if name == HOST:
            return HOST_IMAGE
        rows = (row for spelling in reversed(spellings(name)) for row in self._table.find(caller.scope, spelling))
        remedy = "`capsule image ls` lists yours, and `capsule image pull` adds one"
        return caller.choose({image.owner: image for image in map(_decode, rows)}, owner, f"image {name!r}", remedy)

    def own(self, owner: int, name: str) -> Image | None:
        """Return a user's image of this name, however that is written."""
        rows = (row for spelling in spellings(name) for row in self._table.find(owner, spelling))
        return HOST_IMAGE if name == HOST else next(map(_decode, rows), None)

    async def put(self, owner: int, name: str, image: Image) -> Image:
        """Store an image under a name, in the place of any that has it. The caller must keep its layers in use."""
        if name == HOST:
            raise Conflict(f"{HOST!r} is the name of the built-in image; choose another")
        image = msgspec.structs.replace(
            image, name=name, owner=owner, created=image.created or time.time_ns(), id=new_id(None), fingerprint=""
        )
        old = self.own(owner, name)
        if old and (old.digest, old.layers) == (image.digest, image.layers):
            return old
        self._table.put(owner, name, msgspec.json.encode(image))
        self._layers.acquire(image.layers)
        if old and old.name != name:
            self._table.remove(owner, old.name)
        try:
            with trio.CancelScope(shield=True):
                await self._database.sync()
        finally:
            self._layers.release(old.layers if old else ())
        return image

    async def create(
        self, owner: int, name: str, id: str, fingerprint: str, make: Callable[[], Awaitable[Image]]
    ) -> Image:
        """Make and store an image, once for one id. The caller must keep `make`'s layers in use until this returns."""
        while busy := self._making.keys() & {(owner, name), (owner, f" {id}")}:
            await self._making[busy.pop()].wait()
        if original := self._original(owner, name, id, fingerprint):
            return original
        done = self._making[owner, name] = self._making[owner, f" {id}"] = trio.Event()
        try:
            image = msgspec.structs.replace(
                await make(), name=name, owner=owner, created=time.time_ns(), id=id, fingerprint=fingerprint
            )
            # A build or a pull may have taken the name meanwhile.
            self._original(owner, name, id, fingerprint)
            self._table.put(owner, name, msgspec.json.encode(image))
            self._layers.acquire(image.layers)
            await self._database.sync()
            return image
        finally:
            del self._making[owner, name], self._making[owner, f" {id}"]
            done.set()

    def _original(self, owner: int, name: str, id: str, fingerprint: str) -> Image | None:
        """Return the image that this request made before, or refuse the request if its name is taken."""
        for image in map(_decode, self._table.containing(owner, id)):
            if image.id == id:
                require_repeat(id, image.fingerprint, fingerprint)
                return image
        if name == HOST or self._table.find(owner, name):
            raise Conflict(f"there is already an image named {name!r}; delete it or choose another name")
        return None

    async def delete(self, image: Image) -> None:
        self._table.remove(image.owner, image.name)
        # After a power cut, no record may be left whose layers are gone.
        await self._database.sync()
        self._layers.release(image.layers)

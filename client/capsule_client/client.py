"""The connection to a daemon."""

import os
from collections.abc import Callable, Mapping
from typing import Self, Unpack

import msgspec

from ._transport.dial import Dialer
from ._transport.io import Io
from ._transport.paging import collect
from ._transport.requests import absolute_source, new_id, start_call
from ._transport.session import Exchange, Session
from .capsule import AsyncCapsule
from .command import AsyncCommand
from .options import Path, StartOptions
from .wire import daemon, storage
from .wire.base import Call
from .wire.capsules import CapsuleStatus, CapsuleSummary, Delete, ListCapsules
from .wire.images import DeleteImage, ImageInfo, ImportImage, ImportProgress, ListImages

RECONNECT_SECONDS = 60


class AsyncClient:
    """For trio and asyncio. With no address it finds a daemon, or starts one for the user.

    A call waits `reconnect_seconds` for a daemon that is restarting.
    """

    def __init__(
        self,
        address: Path | Dialer | None = None,
        *,
        reconnect_seconds: float = RECONNECT_SECONDS,
        io: Io | None = None,
    ) -> None:
        if io is None:
            from ._transport.anyio_io import AnyioIo  # The blocking client never pays for this import.

            io = AnyioIo()
        self._session = Session(address if isinstance(address, Dialer) else Dialer(address), io, reconnect_seconds)

    @property
    def address(self) -> str:
        """Empty until a daemon has been looked for."""
        return self._session.dialer.address

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Capsules and commands go on."""
        self._session.close()

    async def call[R](self, call: Call[R]) -> R:
        """Any method of the protocol, as its type in `capsule_client.wire`."""
        return await self._session.call(call)

    async def info(self) -> daemon.DaemonInfo:
        return await self.call(daemon.Info())

    async def metrics(self) -> str:
        return (await self.call(daemon.Metrics())).text

    async def start(self, **options: Unpack[StartOptions]) -> AsyncCapsule:
        """Start a capsule."""
        call = start_call(options)

        async def delete(session: Session) -> None:
            await session.remove(Delete((await session.call(call)).id))

        # Over ssh, the process that the daemon sees lives as long as its connection does.
        keep = call.ends_with_client and self._session.dialer.is_remote
        undo = None if "id" in options else lambda: self._session.clean_up(delete, may_be_slow=True)
        return self.capsule((await Exchange(self._session, call, keeps_connection=keep).complete(undo)).id)

    def capsule(self, id: str) -> AsyncCapsule:
        """A handle on a capsule, by its id, its name or the start of its id."""
        return AsyncCapsule(self._session, id)

    def command(self, id: str) -> AsyncCommand:
        return AsyncCommand(self._session, id)

    async def capsules(
        self, status: CapsuleStatus | None = None, labels: Mapping[str, str] | None = None
    ) -> list[CapsuleSummary]:
        return await collect(self._session, ListCapsules(status, dict(labels or {})))

    async def set_secret(self, name: str, value: bytes | str) -> None:
        await self.call(storage.SetSecret(name, value.encode() if isinstance(value, str) else value))

    async def secrets(self) -> list[str]:
        return await collect(self._session, storage.ListSecrets())

    async def delete_secret(self, name: str, *, owner: int | None = None) -> None:
        await self._session.remove(storage.DeleteSecret(name, owner))

    async def volumes(self) -> list[storage.VolumeInfo]:
        return await collect(self._session, storage.ListVolumes())

    async def delete_volume(self, name: str, *, owner: int | None = None) -> None:
        await self._session.remove(storage.DeleteVolume(name, owner))

    async def import_image(
        self,
        name: str,
        source: Path,
        *,
        auth_file: Path | None = None,
        progress: Callable[[ImportProgress], object] | None = None,
    ) -> ImageInfo:
        """From a root folder, a tar of one, or `oci:`, `oci-archive:`, `docker-archive:` or `docker://`."""
        auth = None if auth_file is None else os.path.abspath(auth_file)
        call = ImportImage(name, absolute_source(os.fspath(source)), auth, progress is not None, new_id())
        exchange = Exchange(self._session, call)
        if progress:
            exchange.on_notification = lambda raw: progress(msgspec.json.decode(raw, type=ImportProgress))
        return await exchange.complete()

    async def images(self) -> list[ImageInfo]:
        return await collect(self._session, ListImages())

    async def delete_image(self, name: str, *, owner: int | None = None) -> None:
        await self._session.remove(DeleteImage(name, owner))

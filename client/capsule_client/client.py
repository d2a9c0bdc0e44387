"""The async client, which starts capsules and manages a daemon's secrets, volumes and images."""

from collections.abc import AsyncGenerator, Mapping
from typing import Self, Unpack

from ._image_methods import ImageMethods
from ._transport.dial import Dialer
from ._transport.io import Io
from ._transport.paging import collect
from ._transport.requests import start_call
from ._transport.session import Exchange, Session
from .capsule import AsyncCapsule
from .command import AsyncCommand
from .options import Path, StartOptions
from .wire import daemon, network, storage
from .wire.base import Call
from .wire.capsules import CapsuleStatus, CapsuleSummary, Delete, ListCapsules
from .wire.events import Event, FollowEvents

RECONNECT_SECONDS = 60


class AsyncClient(ImageMethods):
    """Talks to a daemon, under trio or asyncio.

    `address` is a socket's path or `ssh://HOST`. Without one, the client finds a daemon, or starts one for the user. A
    call waits up to `reconnect_seconds` for a daemon that is restarting.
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
        """The daemon's socket or `ssh://` address. If none was given, it is empty until the first call."""
        return self._session.dialer.address

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to the daemon. Capsules and commands keep running."""
        self._session.close()

    async def call[R](self, call: Call[R]) -> R:
        """Send any request of the protocol, given as its type in `capsule_client.wire`, and return the result."""
        return await self._session.call(call)

    async def info(self) -> daemon.DaemonInfo:
        """Return the daemon's version, and which features it has on its host."""
        return await self.call(daemon.Info())

    async def metrics(self) -> str:
        """Return the daemon's metrics, in Prometheus' text format."""
        return (await self.call(daemon.Metrics())).text

    async def start(self, **options: Unpack[StartOptions]) -> AsyncCapsule:
        """Start a capsule, and return a handle on it once its sandbox and mounts are up.

        The options are the parameters of `capsuleRuns.start`, in snake case. If the call is interrupted, the capsule is
        deleted, unless you gave it an `id`.
        """
        call = start_call(options)

        async def delete(session: Session) -> None:
            await session.remove(Delete((await session.call(call)).id))

        # Over ssh, the process that the daemon sees lives as long as its connection does.
        keep = call.ends_with_client and self._session.dialer.is_remote
        undo = None if "id" in options else lambda: self._session.clean_up(delete, may_be_slow=True)
        started = await Exchange(self._session, call, keeps_connection=keep).complete(undo)
        return self.capsule(started.id)

    def capsule(self, id: str) -> AsyncCapsule:
        """Return a handle on a capsule, given its id, the start of its id, or its name. Nothing is sent yet."""
        return AsyncCapsule(self._session, id)

    def command(self, id: str) -> AsyncCommand:
        """Return a handle on a command, given its id or the start of its id. Nothing is sent yet."""
        return AsyncCommand(self._session, id)

    async def capsules(
        self, status: CapsuleStatus | None = None, labels: Mapping[str, str | None] | None = None, *, own: bool = False
    ) -> list[CapsuleSummary]:
        """List capsules, oldest first: all, or those with this status and these labels. None is any value.

        Root sees every user's, unless it asks for its `own`.
        """
        return await collect(self._session, ListCapsules(status, dict(labels or {}), own=own))

    async def events(self, after: int | None = None, *, follow: bool = True) -> AsyncGenerator[Event]:
        """Yield what happens to capsules and commands, after an event's `cursor` or from now on. 0 is the oldest.

        It goes on across a restart of the daemon. Without `follow`, it ends at the present.
        """
        cursor = (await self.call(FollowEvents())).cursor if after is None else after
        while (found := await self.call(FollowEvents(cursor, None if follow else 0))).items:
            cursor = found.cursor
            for event in found.items:
                yield event

    async def disk_usage(self) -> daemon.DiskShares:
        """Measure what your capsules, images, volumes and caches take on the disk."""
        return await self.call(daemon.GetDiskUsage())

    async def set_secret(self, name: str, value: bytes | str) -> None:
        """Store a secret, or replace its value. A capsule keeps the old one, unless it has a placeholder."""
        await self.call(storage.SetSecret(name, value.encode() if isinstance(value, str) else value))

    async def secrets(self) -> list[str]:
        """List the names of the stored secrets."""
        return await collect(self._session, storage.ListSecrets())

    async def delete_secret(self, name: str, *, owner: int | None = None) -> None:
        """Delete a stored secret. Root can delete another user's by giving that user's uid as `owner`."""
        await self._session.remove(storage.DeleteSecret(name, owner))

    async def volumes(self) -> list[storage.VolumeInfo]:
        """List the volumes."""
        return await collect(self._session, storage.ListVolumes())

    async def delete_volume(self, name: str, *, owner: int | None = None) -> None:
        """Delete a volume that no live capsule has mounted. Root can give another user's uid as `owner`."""
        await self._session.remove(storage.DeleteVolume(name, owner))

    async def create_network(self, name: str, labels: Mapping[str, str] | None = None) -> network.NetworkInfo:
        """Make a private network that stays until it is deleted. One that capsules merely join goes with the last."""
        return await self.call(network.CreateNetwork(name, dict(labels or {})))

    async def networks(self, labels: Mapping[str, str] | None = None) -> list[network.NetworkInfo]:
        """List the private networks: all of them, or only those with these labels."""
        return await collect(self._session, network.ListNetworks(dict(labels or {})))

    async def delete_network(self, name: str, *, owner: int | None = None) -> None:
        """Delete a private network that has no members. Root can give another user's uid as `owner`."""
        await self._session.remove(network.DeleteNetwork(name, owner))

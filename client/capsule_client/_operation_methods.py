"""Changing a capsule through its queue."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import msgspec

from ._transport.requests import absolute, listed, new_id, timespan
from ._transport.session import Session
from .exceptions import OperationFailed
from .options import Duration
from .wire import operations as wire
from .wire.capsules import GetCommand
from .wire.commands import Cancel
from .wire.results import CapsuleProcessCommand
from .wire.settings import Mount, SecretMount

FOREVER_MS = 2**53


class QueueOptions(TypedDict, total=False):
    # False returns the entry as it was queued.
    wait: bool
    maximum_duration: Duration | None


class OperationMethods:
    """Each waits for its turn and its end, and raises `OperationFailed` unless it is `Finished`."""

    _session: Session
    id: str

    async def get_command(self, id: str, wait_ms: int | None = None) -> CapsuleProcessCommand:
        """An entry of the queue, once it is final or the wait is over."""
        return await self._session.call(GetCommand(self.id, id, FOREVER_MS if wait_ms is None else wait_ms))

    async def _operate(self, kind: type[wire.Queued], options: QueueOptions, **fields: Any) -> CapsuleProcessCommand:
        id = new_id()
        call = kind(self.id, id=id, maximum_duration=timespan(options.get("maximum_duration")), **fields)
        entry = await self._session.queue(call, id)
        if not options.get("wait", True):
            return entry
        try:
            entry = await self.get_command(id)
        except Exception:
            raise
        except BaseException:
            await self._session.clean_up(lambda session: session.call(Cancel(id)))
            raise
        if entry.status != "Finished":
            raise OperationFailed(entry)
        return entry

    async def add_user(
        self, username: str, sudo_as_users: Sequence[str] = (), **options: Unpack[QueueOptions]
    ) -> CapsuleProcessCommand:
        others = listed("sudo_as_users", sudo_as_users)
        return await self._operate(wire.AddUser, options, username=username, sudo_as_users=others)

    async def remove_user(self, username: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        return await self._operate(wire.RemoveUser, options, username=username)

    async def install_package(self, name: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        return await self._operate(wire.InstallPackage, options, package_name=name)

    async def remove_package(self, name: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        return await self._operate(wire.RemovePackage, options, package_name=name)

    async def mount_secret(self, mount: SecretMount, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        return await self._operate(wire.MountSecret, options, **msgspec.structs.asdict(mount))

    async def unmount_secret(self, mount_name: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        return await self._operate(wire.UnmountSecret, options, mount_name=mount_name)

    async def mount(self, mount: Mount, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        return await self._operate(wire.MountVfs, options, **msgspec.structs.asdict(absolute(mount)))

    async def unmount(self, mount_name: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        return await self._operate(wire.UnmountVfs, options, mount_name=mount_name)

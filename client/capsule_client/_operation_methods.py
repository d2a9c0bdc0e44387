"""The methods of a capsule that change it through its queue: its users, packages and mounts."""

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
    """The keyword arguments that every operation takes."""

    wait: bool
    """Whether to wait for its turn and its end, as is the default. If not, return the entry as it was queued."""
    maximum_duration: Duration | None
    """Stop it this long after it starts; by default, five minutes."""


class OperationMethods:
    """The part of `AsyncCapsule` that queues operations."""

    _session: Session
    id: str

    async def get_command(self, id: str, wait_ms: int | None = None) -> CapsuleProcessCommand:
        """Wait for an entry of the queue to end, or for at most `wait_ms`, and return the entry."""
        return await self._session.call(GetCommand(self.id, id, FOREVER_MS if wait_ms is None else wait_ms))

    async def _operate(self, kind: type[wire.Queued], options: QueueOptions, **fields: Any) -> CapsuleProcessCommand:
        """Queue an operation and, unless told not to, wait for its end. An interruption cancels it."""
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
        """Add a user, or set whom an existing one may act as through sudo.

        To take sudo away, give `sudo_as_users=[username]`. Raises `OperationFailed` if it fails.
        """
        others = listed("sudo_as_users", sudo_as_users)
        return await self._operate(wire.AddUser, options, username=username, sudo_as_users=others)

    async def remove_user(self, username: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        """Remove a user and kill its processes. Its files stay. Raises `OperationFailed` if it fails."""
        return await self._operate(wire.RemoveUser, options, username=username)

    async def install_package(self, name: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        """Install a package with the image's apt, apk or dnf. Raises `OperationFailed` if it fails."""
        return await self._operate(wire.InstallPackage, options, package_name=name)

    async def remove_package(self, name: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        """Remove a package with the image's apt, apk or dnf. Raises `OperationFailed` if it fails."""
        return await self._operate(wire.RemovePackage, options, package_name=name)

    async def mount_secret(self, mount: SecretMount, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        """Mount a stored secret as a file, and perhaps as a variable. Raises `OperationFailed` if it fails."""
        return await self._operate(wire.MountSecret, options, **msgspec.structs.asdict(mount))

    async def unmount_secret(self, mount_name: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        """Remove a secret's file and variable. It stays masked in output. Raises `OperationFailed` if it fails."""
        return await self._operate(wire.UnmountSecret, options, mount_name=mount_name)

    async def mount(
        self, mount: Mount, *, keep_changes: bool = False, **options: Unpack[QueueOptions]
    ) -> CapsuleProcessCommand:
        """Mount a volume, or a folder or file of the host's. Raises `OperationFailed` if it fails.

        With `keep_changes`, the same overlay that was unmounted under this name is mounted again with its changes.
        """
        fields = msgspec.structs.asdict(absolute(mount))
        return await self._operate(wire.MountVfs, options, keep_changes=keep_changes, **fields)

    async def unmount(self, mount_name: str, **options: Unpack[QueueOptions]) -> CapsuleProcessCommand:
        """Unmount a volume or a host folder. Raises `OperationFailed` if it fails.

        An overlay's changes can still be listed and applied afterwards.
        """
        return await self._operate(wire.UnmountVfs, options, mount_name=mount_name)

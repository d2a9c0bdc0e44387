"""Showing a live capsule what the host has changed in `/usr`, before its next command starts."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import structlog
import trio

from capsule_client.wire.errors import Conflict, RpcError

from ...link.state_paths import capsule_folder
from ...link.system_messages import REMOUNT_PARTS, RemountParts
from ...sandbox.factory import Factory
from ...sandbox.sandbox import Sandbox
from ..record import CapsuleRecord

log = structlog.get_logger()


class HostFollower:
    def __init__(
        self,
        factory: Factory,
        record: CapsuleRecord,
        sandbox: Sandbox,
        still: Callable[[], AbstractAsyncContextManager[bool]],
    ) -> None:
        self._factory = factory
        self._record = record
        self._sandbox = sandbox
        self._still = still
        self._told: str | None = None
        self._turns = trio.StrictFIFOLock()

    def is_behind(self) -> bool:
        # Commands that wait for a remount keep their order.
        return self._turns.locked() or self._sandbox.system_version != self._factory.system.version()

    async def catch_up(self) -> None:
        """Give the sandbox new overlays. If that is not possible now, the next command tries again."""
        async with self._turns:
            if (version := self._factory.system.version()) != self._sandbox.system_version:
                try:
                    await self._remount()
                    self._sandbox.system_version = version
                except (RpcError, OSError) as error:
                    if str(error) != self._told and not self._sandbox.channel.closed:
                        self._told = str(error)
                        log.warning("a capsule keeps its old view of /usr", capsule=self._record.id, why=str(error))

    async def _remount(self) -> None:
        record, sandbox = self._record, self._sandbox
        _, *parts = self._factory.parts(record.rootfs)
        fields = RemountParts(folder=capsule_folder(record.key), disks=record.disks, pid=sandbox.pid, parts=parts)
        async with self._factory.launcher.helper() as helper, sandbox.mounting, self._still() as is_still:
            if not is_still:
                raise Conflict("an upload or download is under way")
            with trio.CancelScope(shield=True):
                await helper.call(REMOUNT_PARTS, fields, fds=[sandbox.live_pidfd()])

"""Reaching a capsule's files: through a helper inside it or, once it has ended, inside a sandbox made for looking."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import trio

from capsule_client.wire.errors import CapsuleEnded, RpcError
from capsule_client.wire.settings import Limits

from ...sandbox.channel import CapsuleGone, LinkClosed, Response
from ...sandbox.factory import Shape
from ...sandbox.launcher import Helper
from ...sandbox.sandbox import Sandbox
from ...services import Services
from ..record import CapsuleRecord
from . import mounting

IDLE_SECONDS = 10


class FileAccess:
    """The helper and the sandbox for looking are kept while they are in use, and a little longer."""

    def __init__(self, services: Services, record: CapsuleRecord, own_sandbox: Callable[[], Sandbox | None]) -> None:
        self._services = services
        self._record = record
        self._own_sandbox = own_sandbox
        self._turns = trio.StrictFIFOLock()
        self._helper: Helper | None = None
        self._apart: set[Helper] = set()
        self._view: Sandbox | None = None
        self._idle: trio.CancelScope | None = None

    def require_files(self) -> None:
        if self._record.discarded:
            raise CapsuleEnded(f"the files of capsule {self._record.id} were removed when it ended")

    async def _sandbox(self) -> Sandbox:
        own = self._own_sandbox()
        if own and not own.channel.closed:
            return own
        if own:
            # Two overlays must never share an upper layer.
            await own.dead.wait()
        self.require_files()
        if self._view is None or self._view.channel.closed:
            self._view = await self._open_view()
        return self._view

    async def _open_view(self) -> Sandbox:
        record = self._record
        services = self._services
        if record.started is None:
            raise CapsuleEnded(f"capsule {record.id} never started")
        limits = services.factory.resolve_limits(Limits(disk_bytes=record.limits.disk_bytes), record.owner)
        view = await services.factory.open(record.key, Shape(record.owner, record.rootfs, limits))
        view.channel.request("prepare", user=str(record.account[0]), directory=None, warm=False)
        for mounted in record.mounts:
            # A host folder or a volume may be gone by now.
            with contextlib.suppress(RpcError):
                await mounting.mount_into(services, record, view, mounted)
        return view

    async def _enter(self) -> Helper:
        services = self._services
        sandbox = await self._sandbox()
        helper = await services.launcher.open_helper()
        try:
            if sandbox.channel.closed:
                raise CapsuleGone(f"capsule {self._record.id} ended during the call")
            ids = services.ids.rows(self._record.rootfs.anchor)
            cgroups = sandbox.cgroup.joining_files()
            await helper.call("entering.enter", fds=[sandbox.pidfd], ids=ids, cgroups=cgroups)
        except BaseException:
            await helper.aclose()
            raise
        return helper

    async def call(self, op: str, data: bytes = b"", **fields: Any) -> Response:
        """Calls are carried out in the order made."""
        async with self._turns:
            self._keep()
            if self._helper and self._helper.channel.closed:
                await self._helper.aclose()
                self._helper = None
            self._helper = self._helper or await self._enter()
            try:
                return await self._helper.call(op, data, **fields)
            except LinkClosed:
                if self._record.ending:
                    raise CapsuleGone(f"capsule {self._record.id} ended during the call") from None
                raise

    @contextlib.asynccontextmanager
    async def own_helper(self) -> AsyncIterator[Helper]:
        """For work that takes as long as its client likes."""
        async with self._turns:
            self._keep()
            helper = await self._enter()
            self._apart.add(helper)
        try:
            yield helper
        finally:
            self._apart.discard(helper)
            await helper.aclose()

    def _keep(self) -> None:
        if self._idle is None:
            self._idle = trio.CancelScope()
            self._services.tasks.start(self._release_when_idle, self._idle)
        self._idle.deadline = trio.current_time() + IDLE_SECONDS

    async def _release_when_idle(self, idle: trio.CancelScope) -> None:
        with idle:
            await trio.sleep_forever()
        async with self._turns:
            if self._idle is idle:
                self._idle = None
                if self._apart:
                    self._keep()
                else:
                    await self._release()

    async def release(self) -> None:
        """Let go of the capsule's mounts. Calls that are under way fail."""
        if self._idle is None:
            return
        for helper in filter(None, [self._helper, *self._apart]):
            helper.kill()
        async with self._turns:
            if self._idle:
                self._idle.cancel()
            self._idle = None
            await self._release()

    async def _release(self) -> None:
        helper = self._helper
        view = self._view
        self._helper = None
        self._view = None
        if helper:
            await helper.aclose()
        if view:
            view.destroy()
            await view.dead.wait()

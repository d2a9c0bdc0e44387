"""Reaching a capsule's files: through a helper inside it or, once it has ended, inside a sandbox made for looking."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping

import trio

from capsule_client.wire.errors import CapsuleEnded, RpcError
from capsule_client.wire.settings import Limits

from ...base.concurrency import Tasks
from ...link import file_messages
from ...link.ops import Op
from ...sandbox.channel import CapsuleGone, LinkClosed, Response
from ...sandbox.launcher import Helper
from ...sandbox.sandbox import Sandbox
from ..record import CapsuleRecord, Mounted
from .mounting import Mounter

IDLE_SECONDS = 10


class FileAccess:
    """Runs file calls on one capsule, through a helper process inside it.

    For a capsule that has ended it first starts a view: a sandbox on its files, in which no command runs. The helper
    and the view are kept for a short while after their last use.
    """

    def __init__(
        self,
        tasks: Tasks,
        mounter: Mounter,
        record: CapsuleRecord,
        own_sandbox: Callable[[], Sandbox | None],
        save: Callable[[], None],
    ) -> None:
        self._tasks = tasks
        self._mounter = mounter
        self._factory = mounter.factory
        self._record = record
        self._own_sandbox = own_sandbox
        self._save = save
        self._turns = trio.StrictFIFOLock()
        self._helper: Helper | None = None
        # Those that each serve one upload or download.
        self._lent: set[Helper] = set()
        self._view: Sandbox | None = None
        self._idle: trio.CancelScope | None = None

    def require_files(self) -> None:
        if not self._record.has_files:
            raise CapsuleEnded(f"the files of capsule {self._record.id} were removed when it ended")

    async def migrate(self, mounted: Mounted) -> None:
        """Give an overlay of version 0.1.0 a stored copy. This must come before any use of its changes."""
        if mounted.is_host_overlay and mounted.inode and not (mounted.stored or mounted.has_own_copy):
            async with self._factory.launcher.helper() as helper:
                await self._mounter.overlays.adopt(helper, self._record, mounted)
            self._save()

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
        """Start a sandbox on the files of a capsule that has ended. Nothing runs in it."""
        record = self._record
        if record.started is None:
            raise CapsuleEnded(f"capsule {record.id} never started")
        limits = self._factory.resolve_limits(Limits(disk_bytes=record.limits.disk_bytes), record.owner)
        view = await self._factory.open(record.key, record.sandbox_spec._replace(limits=limits))
        with contextlib.suppress(RpcError):
            await view.prepare(str(record.account[0]), None)
        for mounted in record.mounts:
            if mounted.caller.uid != record.owner and mounted.mount.host_path and not mounted.is_overlay:
                # Its path would be opened again with the other's rights, and the owner may have made that a link.
                continue
            # A host folder or a volume may be gone by now.
            with contextlib.suppress(RpcError):
                await self.migrate(mounted)
                await self._mounter.mount_into(record, view, mounted)
        return view

    async def _enter(self) -> Helper:
        """Start a helper, and move it into the capsule's files."""
        sandbox = await self._sandbox()
        helper = await self._factory.launcher.open_helper()
        try:
            ids = self._factory.ids.rows(self._record.base.daemon_uid)
            # In a paused capsule's cgroup the helper would stand still too.
            cgroups = [] if self._record.is_paused else sandbox.cgroup.joining_files()
            fields: file_messages.Enter = {"ids": ids, "cgroups": cgroups}
            await helper.call(file_messages.ENTER, fields, fds=[sandbox.live_pidfd()])
        except BaseException:
            await helper.aclose()
            raise
        return helper

    async def call[Fields: Mapping[str, object], Result](
        self, op: Op[Fields, Result], fields: Fields, data: bytes = b""
    ) -> Response[Result]:
        """Have the helper serve a request. They are carried out in the order made."""
        async with self._turns:
            self._postpone_release()
            if self._helper and self._helper.channel.closed:
                await self._helper.aclose()
                self._helper = None
            self._helper = self._helper or await self._enter()
            try:
                return await self._helper.call(op, fields, data)
            except LinkClosed:
                if self._record.ending:
                    raise CapsuleGone(f"capsule {self._record.id} ended during the call") from None
                raise

    @contextlib.asynccontextmanager
    async def own_helper(self) -> AsyncIterator[Helper]:
        """Provide another helper inside the capsule, for work that takes as long as its client likes."""
        async with self._turns:
            self._postpone_release()
            helper = await self._enter()
            self._lent.add(helper)
        try:
            yield helper
        finally:
            self._lent.discard(helper)
            await helper.aclose()

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[bool]:
        """Make file calls wait during the block, and say whether all are still. An upload or download is not."""
        async with self._turns:
            yield not self._lent

    async def replace_helper(self) -> None:
        """Have the next call start a new helper."""
        async with self._turns:
            if helper := self._helper:
                self._helper = None
                await helper.aclose()

    def _postpone_release(self) -> None:
        if self._idle is None:
            self._idle = trio.CancelScope()
            self._tasks.start(self._release_when_idle, self._idle)
        self._idle.deadline = trio.current_time() + IDLE_SECONDS

    async def _release_when_idle(self, idle: trio.CancelScope) -> None:
        with idle:
            await trio.sleep_forever()
        async with self._turns:
            if self._idle is not idle:
                return
            self._idle = None
            if self._lent:
                self._postpone_release()
            else:
                await self._close()

    async def release(self) -> None:
        """End the helpers and the view, which hold the capsule's mounts. Calls that are under way fail."""
        if self._idle is not None:
            async with self.suspended():
                pass

    @contextlib.asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """End the helpers and the view, and make new file calls wait until the block is over."""
        for helper in filter(None, [self._helper, *self._lent]):
            helper.kill()
        async with self._turns:
            if self._idle:
                self._idle.cancel()
            self._idle = None
            await self._close()
            yield

    async def _close(self) -> None:
        helper, view = self._helper, self._view
        self._helper = self._view = None
        if helper:
            await helper.aclose()
        if view:
            view.destroy()
            await view.dead.wait()

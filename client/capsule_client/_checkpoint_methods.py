"""The methods of a capsule that record its state and go back to it, and the one that runs Python code."""

import binascii
import contextlib

from ._transport.paging import collect
from ._transport.requests import new_id
from ._transport.session import Session
from .exceptions import CodeDeadlineExceeded
from .wire import checkpoints as wire


class CheckpointMethods:
    """The part of `AsyncCapsule` that works with checkpoints and the interpreter. These calls bypass the queue."""

    _session: Session
    id: str

    async def checkpoint(self, name: str, *, replace: bool = False) -> wire.CheckpointInfo:
        """Record the capsule's files, overlays, users, variables and named shells. Its processes go on."""
        return await self._session.call(wire.MakeCheckpoint(self.id, name, replace, new_id()))

    async def restore(self, name: str) -> None:
        """Stop the capsule's processes, and put back all that a checkpoint holds. An ended capsule starts again."""
        await self._session.call(wire.Restore(self.id, name))

    async def checkpoints(self) -> list[wire.CheckpointInfo]:
        """List the capsule's checkpoints, oldest first."""
        return await collect(self._session, wire.ListCheckpoints(self.id))

    async def delete_checkpoint(self, name: str) -> None:
        """Delete a checkpoint."""
        await self._session.remove(wire.DeleteCheckpoint(self.id, name))

    async def run_code(self, code: str, *, deadline_ms: int = 600_000) -> wire.CodeResult:
        """Run Python code in the capsule's interpreter, which keeps its state. An exception is in the result's `error`.

        A deadline interrupts the code, and raises `DeadlineExceeded`. Whatever interrupts the call interrupts it too.
        """
        result = await self._session.call(wire.RunCode(self.id, code, deadline_ms, new_id()))
        for shown in result.displays:
            for media in shown.keys() & wire.BINARY_MEDIA:
                with contextlib.suppress(ValueError, TypeError):
                    shown[media] = binascii.a2b_base64(shown[media])
        if result.timed_out:
            raise CodeDeadlineExceeded(result)  # type: ignore[arg-type]
        return result

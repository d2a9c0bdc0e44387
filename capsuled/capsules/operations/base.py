"""An entry that changes the capsule. Every operation can be repeated, since a restart may cut one short."""

from typing import ClassVar

import msgspec
import trio

from capsule_client.wire.errors import RpcError
from capsule_client.wire.operations import Queued

from ...commands.entry import Entry
from ...commands.output.storage import STDERR
from ...commands.record import Record
from ...link.failures import explain
from ...sandbox.channel import LinkClosed
from ...sandbox.events import StopReason
from ..capsule import Capsule


class Operation[Q: Queued](Entry):
    takes: ClassVar[type[Queued]]

    def __init__(self, capsule: Capsule, record: Record, number: int = 0) -> None:
        super().__init__(capsule, record, number)
        self.capsule = capsule
        self.call: Q = msgspec.convert(record.params, self.takes)  # type: ignore[assignment]
        # An earlier daemon may have carried it out, in part or whole.
        self.recovered = record.started is not None
        self._scope = trio.CancelScope()

    async def act(self) -> None:
        """Raises `RpcError` to fail. Once it begins to change anything, it calls `commit`."""
        raise NotImplementedError

    def commit(self) -> None:
        """From here on it runs to its end, so that nothing is left half done."""
        self._committed.shield = True

    def stop(self, reason: StopReason, details: str) -> None:
        super().stop(reason, details)
        self._scope.cancel()

    async def perform(self) -> None:
        self.store()
        self._scope.deadline = self.deadline()
        with self._scope, trio.CancelScope() as self._committed:
            try:
                await self.act()
            except (RpcError, OSError) as error:
                self._fail(error)
            else:
                self.record.exit_code = 0
                self.conclude("exited")
        if self.record.end_reason is None:
            self.conclude(*(self.stopping or ("deadline", self.overdue())))

    def _fail(self, error: RpcError | OSError) -> None:
        if isinstance(error, LinkClosed) and self.capsule.record.ending:
            self.conclude("capsuleEnded", self.capsule.why_ended)
            return
        details = f"{self.record.line()} failed: {error if isinstance(error, RpcError) else explain(error)}"
        self.output.write(STDERR, f"{details}\n".encode())
        self.record.exit_code = 1
        self.conclude("exited", details)

"""Ending a capsule through its queue."""

from capsule_client.wire.operations import Terminate

from ...sandbox.sandbox import Sandbox
from .base import Operation

WHY = "it was terminated"


class TerminateOperation(Operation[Terminate]):
    def check(self) -> None:
        self.record.schedule = "sequential" if self.call.drain else "immediate"

    def deadline(self) -> float:
        """Return no deadline unless it was given one, since a drain waits for entries that have their own."""
        return super().deadline() if self.call.maximum_duration else float("inf")

    def begin(self, sandbox: Sandbox) -> None:
        if not self.call.drain:
            self.capsule.end("Finished", WHY)

    async def act(self) -> None:
        if self.call.drain:
            for entry in [entry for entry in self.capsule.queue.entries.values() if entry.number < self.number]:
                if not ((cell := self.capsule.record.cell) and cell.interpreter == entry.record.id):
                    await entry.wait()
        self.commit()
        self.capsule.end("Finished", WHY)
        await self.capsule.wait()

"""The Terminate operation."""

from capsule_client.wire.operations import Terminate

from ...commands.record import Record
from ..capsule import Capsule
from .base import Operation


class Termination(Operation[Terminate]):
    takes = Terminate

    def __init__(self, capsule: Capsule, record: Record, number: int = 0) -> None:
        super().__init__(capsule, record, number)
        record.schedule = "sequential" if self.call.drain else "immediate"

    def deadline(self) -> float:
        """A drain waits for entries that have limits of their own, unless it was given one."""
        return super().deadline() if self.call.maximum_duration else float("inf")

    def begin(self) -> None:
        if not self.call.drain:
            self.capsule.end("Finished", "it was terminated")

    async def act(self) -> None:
        if self.call.drain:
            for entry in [entry for entry in self.capsule.entries.values() if entry.number < self.number]:
                await entry.wait()
        self.commit()
        self.capsule.end("Finished", "it was terminated")
        await self.capsule.wait()

"""An entry that changes the capsule. Every operation can be repeated, since a restart may cut one short."""

import types
import typing
from typing import NamedTuple

import msgspec
import trio

from capsule_client.wire.errors import RpcError
from capsule_client.wire.operations import Queued

from ...commands.entry import Entry
from ...commands.output.output import Output
from ...commands.output.storage import STDERR
from ...commands.record import EntryRecord
from ...images.host import HostLayer
from ...link.failures import explain
from ...link.init_messages import StopReason
from ...network.networks import Networks
from ...sandbox.channel import LinkClosed
from ...sandbox.ids import Ids
from ...store.secrets import Secrets
from ..capsule import Capsule
from ..copies.review import Review
from ..files.mounting import Mounter


class OperationParts(NamedTuple):
    """What operations use of the daemon, beside their capsule."""

    ids: Ids
    mounter: Mounter
    review: Review
    secrets: Secrets
    networks: Networks
    host_layer: HostLayer


class Operation[Request: Queued](Entry):
    """The base of the queue entries that change a capsule, such as adding a user.

    A subclass names its request as `Operation[wire.AddUser]`, finds it in `call`, and implements `act`.
    """

    def __init__(self, record: EntryRecord, output: Output, capsule: Capsule, parts: OperationParts) -> None:
        super().__init__(record, output)
        self.capsule = capsule
        self.parts = parts
        (request,) = typing.get_args(types.get_original_bases(type(self))[0])
        self.call: Request = msgspec.convert(record.params, request)
        # An earlier daemon may have carried it out, in part or whole.
        self.recovered = record.started is not None
        self._scope = trio.CancelScope()

    async def act(self) -> None:
        """Carry it out, or raise `RpcError`. Call `commit` before changing anything."""
        raise NotImplementedError

    def commit(self) -> None:
        """Shield the rest of `act` from cancellation, so that nothing is left half done."""
        self._committed.shield = True

    def stop(self, reason: StopReason, details: str) -> None:
        super().stop(reason, details)
        self._scope.cancel()

    async def perform(self) -> None:
        self.save()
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
            self.conclude(*(self.stopping or ("deadline", self.explain_deadline())))

    def _fail(self, error: RpcError | OSError) -> None:
        if isinstance(error, LinkClosed) and self.capsule.record.ending:
            self.conclude("capsuleEnded", self.capsule.why_ended)
            return
        details = f"{self.record.line()} failed: {error if isinstance(error, RpcError) else explain(error)}"
        self.output.write(STDERR, f"{details}\n".encode())
        self.record.exit_code = 1
        self.conclude("exited", details)

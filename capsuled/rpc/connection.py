"""JSON-RPC 2.0 on one connection.

Requests are admitted in the order sent. The task that reads a request also serves it, and first
starts its successor, which trio runs only once this one waits.
"""

import collections
import re
from typing import Any, Literal

import msgspec
import trio
from msgspec import UNSET, Raw, Struct, UnsetType

from capsule_client.wire import errors
from capsule_client.wire.base import MIB
from capsule_client.wire.framing import LONGEST_REQUEST, Lines

from .context import Context
from .failures import Id, as_rpc_error, failure, invalid, invalid_params, unreadable
from .methods import METHODS, Method

# Past either of these, nothing more is read until the client has caught up.
MOST_UNSENT_BYTES = 64 * MIB
MOST_BULK_BYTES = 8 * MIB
SMALL_ANSWER = 4096
LARGEST_BATCH = 10_000
NO_ROOM = "it was carried out, but a batch's answers hold at most 64 MiB; read its result with a request of its own"
NO_PARAMS = re.compile(rb"null|\[\s*\]")


class RpcRequest(Struct):
    jsonrpc: Literal["2.0"]
    method: str
    params: Raw = Raw(b"{}")
    id: Id | UnsetType = UNSET

    def __post_init__(self) -> None:
        if memoryview(self.params)[0] not in b"{[n":
            raise ValueError("`params` must be an object")


_encode = msgspec.json.Encoder().encode
_decode_request = msgspec.json.Decoder(RpcRequest).decode
_decode_batch = msgspec.json.Decoder(list[Raw]).decode


class Batch:
    def __init__(self, size: int) -> None:
        self.remaining = size
        self.answers: list[bytes] = []
        self.size = 0

    def fit(self, id: Id, answer: bytes) -> bytes:
        """Return an answer, or an error in its place if the batch has no room. All its answers wait in memory."""
        if self.size + len(answer) > MOST_UNSENT_BYTES and len(answer) > SMALL_ANSWER:
            return failure(id, errors.LimitExceeded(NO_ROOM))
        self.size += len(answer)
        return answer


class Connection:
    def __init__(self, context: Context, refusal: errors.RpcError | None) -> None:
        self._context = context
        self._stream = context.stream
        self._refusal = refusal
        self._quotas = context.parts.quotas
        self._uid = context.caller.uid
        self._lines = Lines(LONGEST_REQUEST)
        self._unread: collections.deque[tuple[bytes | Raw | None, Batch | None]] = collections.deque()
        self._at_end = False
        self._bulk_bytes = 0

    async def serve(self) -> None:
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._take_turn)
        await self._stream.drained(0)

    async def _take_turn(self) -> None:
        """Read the next request, start the task that will read the one after it, and serve this one."""
        while not self._unread or self._overloaded():
            if self._overloaded():
                await self._stream.changed.wait()
            elif self._at_end:
                await self._wind_down()
                return
            else:
                await self._read()
        message, batch = self._unread.popleft()
        self._nursery.start_soon(self._take_turn, name="request")
        self._stream.in_flight += 1
        try:
            self._deliver(await self._answer(message, batch), batch)
        finally:
            self._stream.in_flight -= 1
            if self._at_end and not (self._stream.in_flight or self._unread):
                self._nursery.cancel_scope.cancel()

    def _overloaded(self) -> bool:
        stream = self._stream
        return stream.on_loan or stream.unsent > MOST_UNSENT_BYTES or self._bulk_bytes > MOST_BULK_BYTES

    async def _read(self) -> None:
        data = await self._stream.receive()
        self._at_end = not data
        self._unread.extend((line, None) for line in self._lines.feed(data))
        if data and not self._unread:
            await trio.lowlevel.checkpoint()

    async def _wind_down(self) -> None:
        """Wait until the client closes both ways, then cancel its requests.

        One that only stopped sending gets answers.
        """
        if self._stream.in_flight:
            await self._stream.hung_up()
            self._nursery.cancel_scope.cancel()

    def _deliver(self, answer: bytes | None, batch: Batch | None) -> None:
        if batch:
            batch.remaining -= 1
            batch.answers += [answer] if answer else []
            answer = b"[%b]" % b",".join(batch.answers) if batch.answers and not batch.remaining else None
        if answer:
            self._stream.send(answer + b"\n")

    async def _answer(self, message: bytes | Raw | None, batch: Batch | None) -> bytes | None:
        if message is None:
            return failure(None, errors.LimitExceeded("a request holds at most 16 MiB; send large input in parts"))
        try:
            if batch is None and bytes(message).lstrip().startswith(b"["):
                return self._unpack(_decode_batch(message))
            request = _decode_request(message)
        except msgspec.ValidationError as error:
            return invalid(message, error)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            return failure(None, unreadable(error))
        try:
            answer = {"jsonrpc": "2.0", "id": request.id, "result": await self._call(request)}
            if request.id is UNSET:
                return None
            return batch.fit(request.id, _encode(answer)) if batch else _encode(answer)
        except Exception as error:
            problem = as_rpc_error(error, request.method)
            return None if request.id is UNSET else failure(request.id, problem)

    def _unpack(self, messages: list[Raw]) -> bytes | None:
        """Put a batch's requests first in line, or return the error that refuses the batch."""
        if not messages:
            return failure(None, errors.InvalidRequest("a batch must hold at least one request"))
        if len(messages) > LARGEST_BATCH:
            return failure(None, errors.LimitExceeded(f"a batch holds at most {LARGEST_BATCH} requests"))
        batch = Batch(len(messages))
        self._unread.extendleft((message, batch) for message in reversed(messages))
        return None

    def _parse(self, request: RpcRequest) -> tuple[Method, Any]:
        if self._refusal:
            raise self._refusal.with_traceback(None)
        self._quotas.check(self._uid, "requests_in_flight")
        method = METHODS.get(request.method)
        if method is None:
            raise errors.MethodNotFound(f"no method {request.method!r}; rpc.discover lists them")
        try:
            return method, method.decode(b"{}" if NO_PARAMS.match(request.params) else request.params)
        except msgspec.ValidationError as error:
            raise invalid_params(error) from None
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise unreadable(error) from None

    async def _call(self, request: RpcRequest) -> Any:
        method, call = self._parse(request)
        weight = len(request.params) if method.bulk else 0
        self._bulk_bytes += weight
        self._quotas.add(self._uid, "requests_in_flight")
        try:
            if method.only_waits or (method.stops_with_caller and request.id is not UNSET):
                return await method.handler(self._context, call)
            with trio.CancelScope(shield=True):
                return await method.handler(self._context, call)
        finally:
            self._quotas.add(self._uid, "requests_in_flight", -1)
            if weight:
                self._bulk_bytes -= weight
                self._stream.changed.notify()

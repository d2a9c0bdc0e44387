"""One HTTP request and its answer, in the forms that Docker's API has."""

import contextlib
import fcntl
import http
import select
import sys
import termios
import urllib.parse
from collections.abc import AsyncIterator, Mapping
from typing import IO, Any

import anyio
import h11
import msgspec
from anyio.abc import SocketAttribute, SocketStream

from ..wire.errors import CapsuleError

API_VERSION = "1.44"
LARGEST_JSON = 16 * 1024 * 1024
PIECE_BYTES = 256 * 1024
JSON = "application/json"
TAR = "application/x-tar"
GONE = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError)


class ApiError(CapsuleError):
    """A refusal, with the status that Docker gives it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Peer:
    """One client's connection."""

    def __init__(self, stream: SocketStream) -> None:
        self.stream = stream
        self.state = h11.Connection(h11.SERVER)

    async def next_event(self) -> Any:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            try:
                self.state.receive_data(await self.stream.receive(PIECE_BYTES))
            except anyio.EndOfStream:
                self.state.receive_data(b"")
        return event

    async def send(self, *events: h11.Event) -> None:
        await self.stream.send(b"".join(self.state.send(event) or b"" for event in events))


class RawStream:
    """A connection that has left HTTP behind. Iterating over it gives the client's input."""

    def __init__(self, stream: SocketStream, early_input: bytes) -> None:
        self._stream = stream
        self._fd = stream.extra(SocketAttribute.raw_socket).fileno()
        self._early_input = early_input
        self._is_head_read = False

    async def send(self, data: bytes) -> None:
        # docker-py loses what it reads together with the answer's head, so nothing follows until that has been taken.
        pause = 0.0
        while not self._is_head_read and self._unread_bytes():
            await anyio.sleep(pause)
            pause = min(0.1, 2 * pause + 0.0002)
        self._is_head_read = True
        await self._stream.send(data)

    async def wait_closed(self) -> None:
        """Wait until the client has left, which is more than ending its input."""
        with select.epoll() as poller:
            poller.register(self._fd, select.EPOLLHUP)
            await anyio.wait_readable(poller)

    def _unread_bytes(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._early_input
        with contextlib.suppress(*GONE):
            async for data in self._stream:
                yield data


class HttpRequest:
    def __init__(self, peer: Peer, head: h11.Request) -> None:
        self._peer = peer
        self._head = head
        path, _, query = head.target.decode().partition("?")
        self.method, self.path = head.method.decode(), urllib.parse.unquote(path)
        self.values = urllib.parse.parse_qs(query)
        self.is_answered = False

    def text(self, name: str, default: str = "") -> str:
        return self.values.get(name, [default])[0]

    def flag(self, name: str) -> bool:
        return self.text(name).lower() not in ("", "0", "no", "false", "none")

    def filters(self, *known: str) -> dict[str, list[str]]:
        """Read `filters`, and refuse one that is not known."""
        given = msgspec.json.decode(self.text("filters", "{}"), type=dict[str, list[str] | dict[str, bool]])
        for name in given.keys() - known:
            raise ApiError(400, f"invalid filter '{name}'")
        return {name: list(values) for name, values in given.items() if values}

    async def pieces(self) -> AsyncIterator[bytes]:
        """Yield what is left of the body."""
        if self._peer.state.they_are_waiting_for_100_continue:
            await self._peer.send(h11.InformationalResponse(status_code=100, headers=[]))
        while self._peer.state.their_state is h11.SEND_BODY:
            if isinstance(event := await self._peer.next_event(), h11.Data):
                yield bytes(event.data)

    async def json(self) -> dict[str, Any]:
        """Read the body as an object. Go's null counts as absent."""
        body = bytearray()
        async for piece in self.pieces():
            if len(body := body + piece) > LARGEST_JSON:
                raise ApiError(413, "a request holds at most 16 MiB of JSON")
        found = msgspec.json.decode(body or b"null", type=dict[str, Any] | None)
        return {key: value for key, value in (found or {}).items() if value is not None}

    async def save(self, file: IO[bytes]) -> None:
        async for piece in self.pieces():
            file.write(piece)
        file.seek(0)

    def _response(self, status: int, kind: str, more: Mapping[str, str]) -> h11.Response:
        self.is_answered = True
        headers = {"Api-Version": API_VERSION, "Ostype": "linux", "Builder-Version": "1", "Content-Type": kind, **more}
        return h11.Response(status_code=status, headers=list(headers.items()), reason=http.HTTPStatus(status).phrase)

    async def answer(self, status: int, value: object = None, headers: Mapping[str, str] | None = None) -> None:
        """Send a whole answer: text, a value as JSON, or nothing."""
        body = b"" if value is None else value.encode() if isinstance(value, str) else msgspec.json.encode(value)
        length = {} if status in (204, 304) else {"Content-Length": str(len(body))}
        head = self._response(status, "text/plain" if isinstance(value, str) else JSON, {**length, **(headers or {})})
        await self._peer.send(head, h11.Data(b"" if self.method == "HEAD" else body), h11.EndOfMessage())

    @contextlib.asynccontextmanager
    async def streaming(self, kind: str = JSON, headers: Mapping[str, str] | None = None) -> AsyncIterator[None]:
        """Begin an answer that the block writes in pieces. The block is stopped if the client leaves."""
        async for _ in self.pieces():
            pass
        await self._peer.send(self._response(200, kind, headers or {}))

        async def watch() -> None:
            with contextlib.suppress(*GONE):
                self._peer.state.receive_data(await self._peer.stream.receive())
                return
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            yield
            await self._peer.send(h11.EndOfMessage())
            group.cancel_scope.cancel()

    async def write(self, data: bytes) -> None:
        await self._peer.send(h11.Data(data))

    async def write_json(self, value: object) -> None:
        await self.write(msgspec.json.encode(value) + b"\r\n")

    async def send_tar(self, file: IO[bytes], headers: Mapping[str, str] | None = None) -> None:
        file.seek(0)
        async with self.streaming(TAR, headers):
            while piece := file.read(PIECE_BYTES):
                await self.write(piece)

    async def hijack(self, kind: str) -> RawStream:
        """Answer with a head alone, and return the connection."""
        async for _ in self.pieces():
            pass
        self.is_answered = True
        is_upgrade = any(name == b"upgrade" for name, _ in self._head.headers)
        start = "101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp" if is_upgrade else "200 OK"
        stream = self._peer.stream
        await stream.send(f"HTTP/1.1 {start}\r\nContent-Type: {kind}\r\n\r\n".encode())
        return RawStream(stream, self._peer.state.trailing_data[0])

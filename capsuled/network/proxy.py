"""The HTTP proxy through which a capsule reaches its allowlist. It runs in the daemon; its clients are untrusted."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator
from typing import NoReturn

import h11
import structlog
import trio

from .allowlist import Allowlist, Destination, parse_authority
from .relay import CHUNK, relay, serve_connections

log = structlog.get_logger()
CONNECT_SECONDS = 10
MOST_LOOK_UPS = 8
HOP_HEADERS = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"upgrade", b"host"}


class Refusal(Exception):
    """An HTTP error to answer the client with."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


class Peer:
    """One side's HTTP state and its socket."""

    def __init__(self, stream: trio.SocketStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role)

    async def next(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.stream.receive_some(CHUNK))
        return event

    async def send(self, event: h11.Event) -> None:
        for data in self.http.send_with_data_passthrough(event) or ():
            await self.stream.send_all(data)

    async def copy_body_to(self, other: Peer) -> None:
        while isinstance(event := await self.next(), h11.Data):
            await other.send(event)
        await other.send(h11.EndOfMessage())


def _end_to_end(message: h11.Request | h11.Response) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in HOP_HEADERS]


def _parse_target(request: h11.Request) -> tuple[Destination, str, str]:
    """Split a request's target into the destination, its authority as it was written, and the path."""
    target = request.target.decode()
    path = ""
    if request.method != b"CONNECT":
        scheme, _, rest = target.partition("://")
        cut = min(index for index in (rest.find("/"), rest.find("?"), len(rest)) if index >= 0)
        target = rest[:cut] if scheme.lower() == "http" else ""
        path = "/" + rest[cut:].removeprefix("/")
    try:
        host, port = parse_authority(target)
    except ValueError:
        raise Refusal(400, "Bad Request", "this proxy takes CONNECT host:port, or an absolute http:// URL") from None
    return Destination(host, port or (443 if request.method == b"CONNECT" else 80)), target, path


class Proxy:
    def __init__(self, capsule: str, owner: int | None, allowlist: Allowlist) -> None:
        self._capsule = capsule
        self._owner = owner
        self._allowlist = allowlist
        # Slow look-ups must not take the threads that the rest of the daemon shares.
        self._look_ups = trio.CapacityLimiter(MOST_LOOK_UPS)
        self._open: dict[trio.CancelScope, tuple[Destination, str]] = {}

    def allow(self, allowlist: Allowlist) -> None:
        """Replace the list, and cut the connections that it no longer allows."""
        self._allowlist = allowlist
        for scope, (destination, address) in self._open.items():
            if not allowlist.permits(destination, address):
                scope.cancel()

    async def serve(self, listener: trio.socket.SocketType) -> NoReturn:
        await serve_connections(listener, self._serve_client)

    async def _serve_client(self, stream: trio.SocketStream) -> None:
        client = Peer(stream, h11.SERVER)
        with trio.CancelScope() as scope:
            try:
                while isinstance(request := await client.next(), h11.Request):
                    await self._serve_request(client, request, scope)
                    if client.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                        break
                    client.http.start_next_cycle()
            except* Refusal as group:
                await self._refuse(client, group.exceptions[0])
            except* h11.ProtocolError:
                await self._refuse(client, Refusal(502, "Bad Gateway", "the request or its answer was not valid HTTP"))

    async def _refuse(self, client: Peer, refusal: BaseException) -> None:
        if isinstance(refusal, Refusal) and client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = f"capsuled: {refusal}\n".encode()
            headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
            await client.send(h11.Response(status_code=refusal.status, reason=refusal.reason, headers=headers))
            await client.stream.send_all(body)
            await client.stream.send_eof()
            # Closing with a request's body unread would reset the connection, and lose the answer.
            with trio.move_on_after(1):
                while await client.stream.receive_some(CHUNK):
                    pass

    async def _serve_request(self, client: Peer, request: h11.Request, scope: trio.CancelScope) -> None:
        destination, authority, path = _parse_target(request)
        upstream, address = await self._connect(destination)
        with upstream.socket, self._tracked(scope, destination, address):
            if request.method == b"CONNECT":
                await self._tunnel(client, upstream)
                return
            headers = [(b"Host", authority.encode()), *_end_to_end(request), (b"Connection", b"close")]
            server = Peer(upstream, h11.CLIENT)
            await server.send(h11.Request(method=request.method, target=path, headers=headers))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_body, client, server)
                await self._return_response(server, client)
                nursery.cancel_scope.cancel()

    @contextlib.contextmanager
    def _tracked(self, scope: trio.CancelScope, destination: Destination, address: str) -> Iterator[None]:
        """Record an open connection for the block, so that a change of the list can cut it."""
        self._open[scope] = destination, address
        try:
            # The list may have changed while we connected.
            self._check(destination, self._allowlist.permits(destination, address))
            yield
        finally:
            del self._open[scope]

    async def _tunnel(self, client: Peer, upstream: trio.SocketStream) -> None:
        await client.next()
        await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
        await upstream.send_all(client.http.trailing_data[0])
        await relay(client.stream, upstream)

    async def _send_body(self, client: Peer, server: Peer) -> None:
        # A server may answer, and close, without reading it all.
        with contextlib.suppress(trio.BrokenResourceError):
            await client.copy_body_to(server)
            # A server that is never told that its client has left might hold the connection for ever.
            client.http.receive_data(data := await client.stream.receive_some(CHUNK))
            if not data:
                await server.stream.send_eof()

    async def _return_response(self, server: Peer, client: Peer) -> None:
        while isinstance(response := await server.next(), h11.InformationalResponse):
            await client.send(response)
        assert isinstance(response, h11.Response)
        await client.send(
            h11.Response(status_code=response.status_code, reason=response.reason, headers=_end_to_end(response))
        )
        await server.copy_body_to(client)

    def _check(self, destination: Destination, allowed: object) -> None:
        if not allowed:
            log.warning("connection refused", capsule=self._capsule, destination=str(destination))
            raise Refusal(403, "Forbidden", f"{destination} is not on this capsule's allowlist")

    async def _connect(self, destination: Destination) -> tuple[trio.SocketStream, str]:
        """Connect to a destination that is allowed, and return its address too.

        The name is looked up once, so the address that was checked is the address used.
        """
        # A look-up would itself carry data out, so the name is checked first.
        self._check(destination, self._allowlist.names(destination))
        look_up = functools.partial(
            socket.getaddrinfo, destination.host.encode(), destination.port, type=socket.SOCK_STREAM
        )
        try:
            found = await trio.to_thread.run_sync(look_up, abandon_on_cancel=True, limiter=self._look_ups)
        except OSError as error:
            raise Refusal(502, "Bad Gateway", f"cannot look up {destination.host}: {error.strerror}") from None
        permitted = [
            (family, address) for family, *_, address in found if self._allowlist.permits(destination, str(address[0]))
        ]
        self._check(destination, permitted)
        problem = "it timed out"
        for family, address in permitted:
            try:
                with trio.move_on_after(CONNECT_SECONDS):
                    return await self._dial(family, address), str(address[0])
            except OSError as error:
                problem = os.strerror(error.errno or 0)
        raise Refusal(502, "Bad Gateway", f"cannot connect to {destination}: {problem}")

    async def _dial(self, family: int, address: tuple[object, ...]) -> trio.SocketStream:
        with contextlib.ExitStack() as on_failure:
            upstream = on_failure.enter_context(trio.socket.socket(family))
            if self._owner:
                # A local server that asks who connected must hear of the caller, not of root.
                os.fchown(upstream.fileno(), self._owner, -1)
            await upstream.connect(address)
            on_failure.pop_all()
        return trio.SocketStream(upstream)

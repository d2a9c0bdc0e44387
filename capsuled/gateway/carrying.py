"""Carrying one connection: ending the capsule's TLS, verifying the real server, and naming what goes wrong."""

import contextlib
import functools
import os
import socket
import ssl
import struct

import h11
import trio
from wsproto.utilities import ProtocolError as WebSocketError

from ..link.network_messages import Carry
from . import decoding
from .exchanges import Exchanges
from .filling import Filler
from .requests import Unfit

HANDSHAKE_SECONDS = 30
KEY_FILE = "/identity"
BROKEN = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


class ServerSocket(trio.abc.HalfCloseableStream):
    """A connection whose failed sends are ignored, since a server may answer and close before it has read a request."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            await self._stream.send_all(data)

    async def send_eof(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            await self._stream.send_eof()

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._stream.aclose()


@functools.lru_cache(256)
def _server_context(identity: str, host: str) -> ssl.SSLContext:
    """Make the context that speaks for a host, and for no other name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # The library takes a key only from a file.
    with open(KEY_FILE, "wb") as file:
        file.write(identity.encode())
    context.load_cert_chain(KEY_FILE)
    os.unlink(KEY_FILE)
    context.set_alpn_protocols(["http/1.1"])
    context.sni_callback = lambda _, name, __: (
        None if (name or host).lower().removesuffix(".") == host else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
    )
    return context


def client_context(trusted: str) -> ssl.SSLContext:
    """Make the context that verifies real servers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if trusted:
        context.load_verify_locations(cadata=trusted)
    context.set_alpn_protocols(["http/1.1"])
    return context


async def _shake_hands(stream: trio.abc.Stream) -> str | None:
    """Do a stream's TLS handshake if it has one, and return why that failed."""
    try:
        if isinstance(stream, trio.SSLStream):
            with trio.fail_after(HANDSHAKE_SECONDS):
                await stream.do_handshake()
    except trio.TooSlowError:
        return "it took too long"
    except BROKEN as error:
        cause = error.__cause__
        return getattr(cause, "verify_message", None) or (getattr(cause, "reason", None) or "it was closed").lower()
    return None


async def _exchange(exchanges: Exchanges) -> str | None:
    """Serve a connection's requests, and return what went wrong. An error's own text could quote a secret."""
    problem = None
    try:
        await exchanges.serve()
    except* h11.LocalProtocolError:
        problem = "a header would not be valid HTTP; a secret in one cannot have a line break or a NUL"
    except* h11.RemoteProtocolError, WebSocketError:
        problem = "the request or its answer was cut short, or was not HTTP/1"
    except* Unfit:
        problem = "CONNECT and TRACE are not passed on"
    except* (decoding.Unreadable, *decoding.ERRORS):
        problem = "the answer was compressed in a way that cannot be searched for the secret"
    return problem


async def carry(sockets: list[int], fields: Carry, filler: Filler, verifying: ssl.SSLContext) -> str | None:
    """Serve the connection between the capsule's socket and the server's, and return what went wrong."""
    problem = None
    with trio.socket.socket(fileno=sockets[0]) as inner, trio.socket.socket(fileno=sockets[1]) as outer:
        client: trio.abc.Stream = trio.SocketStream(inner)
        server: trio.abc.Stream = ServerSocket(trio.SocketStream(outer))
        if fields["identity"]:
            ours = _server_context(fields["identity"], fields["host"])
            client = trio.SSLStream(client, ours, server_side=True, https_compatible=True)
            server = trio.SSLStream(server, verifying, server_hostname=fields["host"], https_compatible=True)
        if cause := await _shake_hands(client):
            return f"a secret needs TLS under this very name, by a program that trusts the gateway: {cause}"
        exchanges = Exchanges(client, server, fields, filler)
        try:
            cause = await _shake_hands(server)
            if problem := (f"the server could not be verified: {cause}" if cause else await _exchange(exchanges)):
                await exchanges.refuse(problem)
            elif isinstance(client, trio.SSLStream) and not exchanges.is_cut_short:
                # To a client of HTTP/1.0, only this says that the answer is whole.
                with trio.move_on_after(1), contextlib.suppress(*BROKEN):
                    await client.unwrap()
        except* BROKEN:
            pass
        # A reset tells the client that it has only a part.
        inner.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", exchanges.is_cut_short, 0))
    return problem

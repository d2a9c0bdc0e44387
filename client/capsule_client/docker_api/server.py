"""Serving the API on a Unix socket."""

import contextlib
import os
import re
import socket
import struct
import sys
import traceback

import anyio
import h11
import msgspec
from anyio.abc import SocketAttribute, SocketListener, SocketStream

from ..client import AsyncClient
from ..exceptions import ConnectionFailed
from ..wire.errors import CapsuleError, InvalidParams, RpcError
from . import building, execs, pruning, streams, system, usage  # noqa: F401 - importing them fills the table of routes
from .containers import remove_when_ended
from .engine import ROUTES, Engine
from .http import GONE, ApiError, HttpRequest, Peer

STATUSES = {"unsupported": 400, "startFailed": 400, "fileError": 400, "denied": 403}
STATUSES |= {"notFound": 404, "conflict": 409, "capsuleEnded": 409}
# What a request of the wrong shape causes.
MISTAKES = (KeyError, TypeError, ValueError, AttributeError, msgspec.DecodeError, re.PatternError)


async def _dispatch(engine: Engine, request: HttpRequest) -> None:
    for methods, pattern, endpoint in ROUTES:
        if request.method in methods and (found := pattern.fullmatch(request.path)):
            await endpoint(engine, request, *found.groups())
            return
    raise ApiError(501, f"capsuled does not implement {request.method} {request.path}")


def _refusal(error: BaseException) -> tuple[int, str]:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ApiError):
        return error.status, str(error)
    if isinstance(error, RpcError):
        return 400 if isinstance(error, InvalidParams) else STATUSES.get(error.kind or "", 500), str(error)
    if isinstance(error, MISTAKES):
        return 400, f"the request is not valid: {error!r}"
    if not isinstance(error, (CapsuleError, OSError, h11.RemoteProtocolError, *GONE)):
        traceback.print_exception(error, file=sys.stderr)
    return 500, str(error)


async def _serve_request(engine: Engine, request: HttpRequest) -> None:
    try:
        await _dispatch(engine, request)
    except Exception as error:
        status, message = _refusal(error)
        if request.is_answered:
            return
        async for _ in request.pieces():
            pass
        await request.answer(status, {"message": message})
    async for _ in request.pieces():
        pass


async def _serve_peer(engine: Engine, stream: SocketStream) -> None:
    credentials = stream.extra(SocketAttribute.raw_socket).getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    peer = Peer(stream)
    async with stream:
        with contextlib.suppress(h11.ProtocolError, UnicodeDecodeError, *GONE):
            while struct.unpack("3I", credentials)[1] in (0, os.geteuid()):
                if not isinstance(head := await peer.next_event(), h11.Request):
                    return
                await _serve_request(engine, HttpRequest(peer, head))
                # This fails, and so ends the connection, after a stream or an answer that was cut short.
                peer.state.start_next_cycle()


async def _tidy(engine: Engine) -> None:
    while True:
        with contextlib.suppress(ExceptionGroup, ConnectionFailed):
            await remove_when_ended(engine)
        await anyio.sleep(1)


async def serve(client: AsyncClient, listening: socket.socket) -> None:
    """Serve those who connect, if they are this user or root."""
    engine, listener = Engine(client), await SocketListener.from_socket(listening)
    async with listener, anyio.create_task_group() as group:
        group.start_soon(_tidy, engine)
        await listener.serve(lambda stream: _serve_peer(engine, stream), group)

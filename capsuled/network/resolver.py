"""Answering a capsule's name queries. The gateway reads and writes them, and the daemon chooses the addresses."""

import contextlib
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NoReturn

import trio

from capsule_client.wire.errors import RpcError

from ..link import network_messages as messages
from .dialling import Dialler
from .relay import BROKEN
from .resident import Resident

MOST_QUERIES = 64
LONGEST_MESSAGE = 65535
SERVER_SECONDS = 3
IDLE_SECONDS = 30

# A name's addresses, None if there is no such name, or that the host's name servers are to be asked.
type Verdict = list[str] | Literal["outside"] | None


def _name_servers() -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(r"(?m)^nameserver[ \t]+(\S+)", Path("/etc/resolv.conf").read_text("latin-1")) or ["127.0.0.1"]
    return ["127.0.0.1"]


async def _receive_exactly(stream: trio.SocketStream, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := await stream.receive_some(count - len(data))):
            raise trio.BrokenResourceError
        data += more
    return data


async def _receive_message(stream: trio.SocketStream) -> bytes:
    return await _receive_exactly(stream, int.from_bytes(await _receive_exactly(stream, 2)))


async def _send_message(stream: trio.SocketStream, message: bytes) -> None:
    await stream.send_all(len(message).to_bytes(2) + message)


class Resolver:
    """One capsule's name server."""

    def __init__(self, gateway: Resident, dialler: Dialler, judge: Callable[[str], Verdict]) -> None:
        self._gateway = gateway
        self._dialler = dialler
        self._judge = judge

    async def serve_datagrams(self, server: trio.socket.SocketType) -> NoReturn:
        slots = trio.Semaphore(MOST_QUERIES)

        async def serve(query: bytes, sender: object) -> None:
            try:
                with contextlib.suppress(RpcError, OSError):
                    if answer := await self._answer(query, over_tcp=False):
                        await server.sendto(answer, sender)  # type: ignore[call-overload]
            finally:
                slots.release()

        with server:
            async with trio.open_nursery() as nursery:
                while True:
                    await slots.acquire()
                    nursery.start_soon(serve, *await server.recvfrom(LONGEST_MESSAGE))
        raise AssertionError

    async def serve_stream(self, stream: trio.SocketStream) -> None:
        with trio.move_on_after(IDLE_SECONDS):
            while answer := await self._answer(await _receive_message(stream), over_tcp=True):
                await _send_message(stream, answer)

    async def _answer(self, query: bytes, *, over_tcp: bool) -> bytes | None:
        name = (await self._gateway.call(messages.READ_QUESTION, {}, query)).value
        if name is None:
            return None
        verdict = self._judge(name)
        if verdict == "outside":
            return await self._ask_outside(query, over_tcp=over_tcp)
        return (
            await self._gateway.call(messages.WRITE_ANSWER, {"addresses": verdict, "over_tcp": over_tcp}, query)
        ).data

    async def _ask_outside(self, query: bytes, *, over_tcp: bool) -> bytes | None:
        """Pass a query on to the host's name servers, and return the first answer as it is."""
        for address in _name_servers():
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            kind = socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM
            with (
                trio.move_on_after(SERVER_SECONDS),
                contextlib.suppress(*BROKEN),
                await self._dialler.open_socket(family, (address, 53), kind) as server,
            ):
                if not over_tcp:
                    await server.send(query)
                    return await server.recv(LONGEST_MESSAGE)
                await _send_message(stream := trio.SocketStream(server), query)
                return await _receive_message(stream)
        return None

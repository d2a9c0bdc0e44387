"""Carrying a process's input and output over a client's connection."""

import contextlib
import struct
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import NamedTuple

import anyio

from ..command import AsyncCommand
from ..wire.commands import OutputChunk
from ..wire.errors import NotFound
from .http import ApiError, RawStream

NUMBERS = {"stdout": 1, "stderr": 2}
USUAL_DETACH_KEYS = "ctrl-p,ctrl-q"


def stream_type(is_terminal: bool) -> str:
    return f"application/vnd.docker.{'raw' if is_terminal else 'multiplexed'}-stream"


def framed(chunk: OutputChunk, is_terminal: bool) -> bytes:
    return chunk.data if is_terminal else struct.pack(">BxxxI", NUMBERS[chunk.channel], len(chunk.data)) + chunk.data


def parse_keys(names: str | None) -> bytes:
    """Return what a terminal sends for keys such as `ctrl-x,q`."""
    codes = bytearray()
    for name in (names or USUAL_DETACH_KEYS).split(","):
        key = name.removeprefix("ctrl-")
        if len(key) != 1 or not key.isascii() or (key != name and not "@" <= key.upper() <= "_"):
            raise ApiError(400, f"Invalid detach keys ({names}) provided")
        codes.append(ord(key) if key == name else ord(key.upper()) - ord("@"))
    return bytes(codes)


class Input(NamedTuple):
    """Where a client's input goes."""

    command: AsyncCommand
    # Empty where there is no terminal, since any bytes may then be data.
    detach_keys: bytes
    closes: bool

    async def feed(self, source: AsyncIterable[bytes]) -> bool:
        """Write the input to the command until it ends or has the detach keys, and say whether it had them."""
        keys, held = self.detach_keys, b""
        with contextlib.suppress(NotFound):
            async for piece in source:
                data = held + piece
                if keys and keys in data:
                    await self.command.write(data.partition(keys)[0])
                    return True
                # What may be the start of the keys waits for the next piece.
                held = next((keys[:n] for n in range(len(keys) - 1, 0, -1) if data.endswith(keys[:n])), b"")
                await self.command.write(data.removesuffix(held))
            await self.command.write(held, close=self.closes)
        return False


async def converse(connection: RawStream, pass_output: Callable[[], Awaitable[None]], input: Input | None) -> None:
    """Pass on a command's output and any input, until the output has ended or the client detaches or leaves."""

    async def listen() -> None:
        if not (input and await input.feed(connection)):
            await connection.wait_closed()
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(listen)
        await pass_output()
        group.cancel_scope.cancel()

"""Printing the output of a stack's services, each line under its service's name."""

import contextlib
import sys
from collections.abc import Callable, Sequence

import anyio

from ..compose import AsyncStack
from ..compose.together import together
from ..wire.commands import Read
from ..wire.errors import NotFound
from .output import harmless

LONGEST_LINE = 64 * 1024
# How often to look whether a service that has ended is started again.
RESTART_SECONDS = 0.1


class LogPrinter:
    """Prints one service's lines."""

    def __init__(self, stack: AsyncStack, service: str, prefix: str) -> None:
        self._stack = stack
        self._service = service
        self._prefix = prefix.encode()
        self._partial = b""
        # By command, how much of its output has been taken.
        self._offsets: dict[str, int] = {}

    def _print(self, lines: list[bytes]) -> None:
        text = b"".join(b"%b%b\n" % (self._prefix, line) for line in lines)
        if sys.stdout.isatty():
            text = harmless(text.replace(b"\r\n", b"\n").decode(errors="replace"), keep="\t\n").encode()
        sys.stdout.buffer.write(text)
        sys.stdout.flush()

    def _lines(self, data: bytes) -> list[bytes]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > LONGEST_LINE:
            lines, self._partial = [*lines, self._partial], b""
        return lines

    async def _status(self) -> tuple[list[str], bool]:
        found = await (await self._stack.service(self._service)).get()
        return found.service.command_ids if found.service else [], found.status == "Running"

    async def print_so_far(self, tail: int | None) -> None:
        """Print what the service has written, or its last lines."""
        last: list[bytes] = []
        for id in (await self._status())[0]:
            with contextlib.suppress(NotFound):
                end = (await self._stack.client.call(Read(id, length=0))).total_bytes
                for offset in range(0, end, 16 * LONGEST_LINE):
                    last += self._lines(
                        await self._stack.client.command(id).read(
                            "combined", offset, min(16 * LONGEST_LINE, end - offset)
                        )
                    )
                    self._print(last if tail is None else [])
                    last = last[max(0, len(last) - (tail or 0)) :]
                self._offsets[id] = end
        self._print(last)

    async def follow(self) -> None:
        """Print what it writes from now on, also after a restart, until it has ended for good."""
        is_running = True
        with contextlib.suppress(NotFound):
            while is_running:
                ids, is_running = await self._status()
                for id in ids:
                    async with contextlib.aclosing(
                        self._stack.client.command(id).chunks(self._offsets.get(id, 0))
                    ) as chunks:
                        async for chunk in chunks:
                            self._offsets[id] = chunk.offset + len(chunk.data)
                            self._print(self._lines(chunk.data))
                await anyio.sleep(RESTART_SECONDS * is_running)

    def finish(self) -> None:
        self._print([self._partial] * bool(self._partial))
        self._partial = b""


async def print_logs(
    stack: AsyncStack,
    services: Sequence[str],
    *,
    follow: bool,
    tail: int | None = None,
    has_prefix: bool = True,
    on_end: Callable[[str], object] = lambda name: None,
) -> None:
    width = max(map(len, services), default=0)

    async def print_one(name: str) -> None:
        printer = LogPrinter(stack, name, f"{name:{width}} | " * has_prefix)
        try:
            await printer.print_so_far(tail)
            if follow:
                await printer.follow()
        finally:
            printer.finish()
        on_end(name)

    await together(print_one, services)

"""The endpoints that carry the streams of a container's main process: logs, attach and resize."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from collections.abc import Container as Among

from ..command import AsyncCommand
from ..wire.commands import Read
from ..wire.errors import NotFound
from .conversing import NUMBERS, Input, converse, framed, parse_keys, stream_type
from .engine import Container, Engine, route
from .http import ApiError, HttpRequest

type Send = Callable[[bytes], Awaitable[None]]


async def _pass_on(
    command: AsyncCommand, send: Send, channels: Among[str], is_terminal: bool, start: int = 0, end: int | None = None
) -> None:
    """Send a command's output between two offsets, or until it has ended."""
    if end is not None and start >= end:
        return
    async with contextlib.aclosing(command.chunks(start)) as chunks:
        async for chunk in chunks:
            if chunk.channel in channels:
                await send(framed(chunk, is_terminal))
            if end is not None and chunk.offset + len(chunk.data) >= end:
                return


async def _size(engine: Engine, id: str) -> int:
    with contextlib.suppress(NotFound):
        return (await engine.client.call(Read(id, length=0))).total_bytes
    return 0


async def _last_lines(engine: Engine, sizes: dict[str, int], lines: int) -> dict[str, int]:
    """Return for each of a container's runs the offset from which its part of the last lines starts."""
    starts = dict(sizes)
    for id, size in reversed(sizes.items()):
        end = size - 1
        while lines and end > 0:
            start = max(0, end - 65536)
            pieces = (await engine.client.command(id).read("combined", start, end - start)).rsplit(b"\n", lines)
            lines, end = lines - len(pieces) + 1, start
            starts[id] = start + len(pieces[0]) + 1
        if lines and size:
            starts[id], lines = 0, lines - 1
    return starts


@route("GET", "/containers/*/logs")
async def logs(engine: Engine, request: HttpRequest, key: str) -> None:
    container, tail = await engine.find(key), request.text("tail")
    if request.flag("timestamps") or any(float(request.text(name, "0")) for name in ("since", "until")):
        raise ApiError(501, "a log has no times, so `timestamps`, `since` and `until` are not supported")
    channels, is_terminal = list(filter(request.flag, NUMBERS)), bool(container.config.get("Tty"))
    sizes = {id: await _size(engine, id) for id in container.service.command_ids}
    starts = await _last_lines(engine, sizes, int(tail)) if tail.isdecimal() else dict.fromkeys(sizes, 0)
    async with request.streaming(stream_type(is_terminal)):
        for id, size in sizes.items():
            with engine.using(container.id), contextlib.suppress(NotFound):
                end = None if request.flag("follow") else size
                await _pass_on(engine.client.command(id), request.write, channels, is_terminal, starts[id], end)


async def _next_run(engine: Engine, container: Container) -> str | None:
    """Wait until a container that is not running has been started, and return its main process's id."""
    last = None if container.service.held else container.service.command_ids[-1]
    found = await engine.until(
        container.id, lambda each: not each.service.held and each.service.command_ids[-1] != last
    )
    if found:
        await engine.client.capsule(found.id).wait_for_service("started")
    return found.service.command_ids[-1] if found else None


@route("POST", "/containers/*/attach")
async def attach(engine: Engine, request: HttpRequest, key: str) -> None:
    container = await engine.find(key)
    config, id = container.config, container.service.command_ids[-1]
    is_terminal, size = bool(config.get("Tty")), await _size(engine, id)
    start, end = 0 if request.flag("logs") else size, None if request.flag("stream") else size
    keys = parse_keys(request.text("detachKeys")) if is_terminal else b""
    with engine.using(container.id):
        connection = await request.hijack(stream_type(is_terminal))
        if end is None and (container.service.held or not (container.is_running or request.flag("logs"))):
            id, start = await _next_run(engine, container) or id, 0
        command, channels = engine.client.command(id), list(filter(request.flag, NUMBERS))
        output = functools.partial(_pass_on, command, connection.send, channels, is_terminal, start, end)
        input = Input(command, keys, closes=bool(config.get("StdinOnce")) and not is_terminal)
        await converse(connection, output, input if request.flag("stdin") and config.get("OpenStdin") else None)


@route("POST", "/containers/*/resize")
async def resize(engine: Engine, request: HttpRequest, key: str) -> None:
    container = await engine.find_running(key)
    await engine.client.command(container.service.command_ids[-1]).resize(
        int(request.text("h")), int(request.text("w"))
    )
    await request.answer(200)

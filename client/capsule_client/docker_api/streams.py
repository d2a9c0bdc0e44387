"""The endpoints that carry a process's streams: logs, attach and exec."""

import contextlib
import functools
import struct
from collections.abc import Awaitable, Callable
from collections.abc import Container as Among

import anyio
from anyio.abc import SocketStream

from .._exit_status import exit_status_of
from .._transport.requests import new_id
from ..command import AsyncCommand
from ..wire.commands import OutputChunk, Read, Run
from ..wire.errors import NotFound
from .engine import Container, Engine, long_id, route, short_uuid
from .http import GONE, ApiError, HttpRequest

MOST_EXECS = 10_000
NUMBERS = {"stdout": 1, "stderr": 2}

type Send = Callable[[bytes], Awaitable[None]]


def _kind(is_terminal: bool) -> str:
    return f"application/vnd.docker.{'raw' if is_terminal else 'multiplexed'}-stream"


def _framed(chunk: OutputChunk, is_terminal: bool) -> bytes:
    return chunk.data if is_terminal else struct.pack(">BxxxI", NUMBERS[chunk.channel], len(chunk.data)) + chunk.data


async def _pass_on(
    command: AsyncCommand, send: Send, channels: Among[str], is_terminal: bool, start: int = 0, end: int | None = None
) -> None:
    """Send a command's output between two offsets, or until it has ended."""
    if end is not None and start >= end:
        return
    async with contextlib.aclosing(command.chunks(start)) as chunks:
        async for chunk in chunks:
            if chunk.channel in channels:
                await send(_framed(chunk, is_terminal))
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
    async with request.streaming(_kind(is_terminal)):
        for id, size in sizes.items():
            with engine.using(container.id), contextlib.suppress(NotFound):
                end = None if request.flag("follow") else size
                await _pass_on(engine.client.command(id), request.write, channels, is_terminal, starts[id], end)


async def _feed(command: AsyncCommand, stream: SocketStream, first: bytes, closes: bool) -> None:
    with contextlib.suppress(NotFound):
        await command.write(first)
        with contextlib.suppress(*GONE):
            async for data in stream:
                await command.write(data)
        if closes:
            await command.write(close=True)


async def _converse(
    command: AsyncCommand,
    connection: tuple[SocketStream, bytes],
    output: Callable[[AsyncCommand, Send], Awaitable[None]],
    *,
    has_input: bool,
    closes: bool,
) -> None:
    async with anyio.create_task_group() as group:
        if has_input:
            group.start_soon(_feed, command, *connection, closes)
        await output(command, connection[0].send)
        group.cancel_scope.cancel()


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
    with engine.using(container.id):
        connection = await request.hijack(_kind(is_terminal))
        if end is None and (container.service.held or not (container.is_running or request.flag("logs"))):
            id, start = await _next_run(engine, container) or id, 0
        channels = list(filter(request.flag, NUMBERS))
        output = functools.partial(_pass_on, channels=channels, is_terminal=is_terminal, start=start, end=end)
        has_input = request.flag("stdin") and bool(config.get("OpenStdin"))
        closes = bool(config.get("StdinOnce")) and not is_terminal
        await _converse(engine.client.command(id), connection, output, has_input=has_input, closes=closes)


@route("POST", "/containers/*/resize")
async def resize(engine: Engine, request: HttpRequest, key: str) -> None:
    container = await engine.find_running(key)
    await engine.client.command(container.service.command_ids[-1]).resize(
        int(request.text("h")), int(request.text("w"))
    )
    await request.answer(200)


@route("POST", "/containers/*/exec")
async def create_exec(engine: Engine, request: HttpRequest, key: str) -> None:
    config, container = await request.json(), await engine.find_running(key)
    if container.capsule.paused or config.get("Privileged") or not config.get("Cmd"):
        raise ApiError(409 if container.capsule.paused else 400, "an exec needs a command, no pause and no Privileged")
    program, *arguments = config["Cmd"]
    call = Run(container.id, program, arguments, id=new_id(), deadline_ms=0, schedule="immediate", wait_ms=0, retain=0)
    call.variables = {name: value for name, _, value in (each.partition("=") for each in config.get("Env", ()))}
    call.user, call.directory = config.get("User") or None, config.get("WorkingDir") or None
    call.input, call.interactive = bool(config.get("AttachStdin")), bool(config.get("Tty"))
    rows, columns = config.get("ConsoleSize") or (0, 0)
    call.rows, call.columns, call.output_limit_bytes = rows or call.rows, columns or call.columns, 2**53
    engine.execs[id := long_id(call.id or "")] = call, [each for each in NUMBERS if config.get(f"Attach{each.title()}")]
    if len(engine.execs) > MOST_EXECS:
        del engine.execs[next(iter(engine.execs))]
    await request.answer(201, {"Id": id})


@route("POST", "/exec/*/start")
async def start_exec(engine: Engine, request: HttpRequest, id: str) -> None:
    config = await request.json()
    if id not in engine.execs:
        raise ApiError(404, f"No such exec instance: {id}")
    call, channels = engine.execs[id]
    command = engine.client.command((await engine.client.call(call)).command_id)
    engine.execs.pop(id, None)
    if config.get("Detach"):
        await request.answer(200)
        return
    is_raw = bool(config.get("Tty"))
    output = functools.partial(_pass_on, channels=channels, is_terminal=is_raw)
    await _converse(command, await request.hijack(_kind(is_raw)), output, has_input=call.input, closes=True)


@route("POST", "/exec/*/resize")
async def resize_exec(engine: Engine, request: HttpRequest, id: str) -> None:
    rows, columns = int(request.text("h")), int(request.text("w"))
    if id in engine.execs:
        engine.execs[id][0].rows, engine.execs[id][0].columns = rows, columns
    else:
        await engine.client.command(short_uuid(id)).resize(rows, columns)
    await request.answer(200)


@route("GET", "/exec/*/json")
async def inspect_exec(engine: Engine, request: HttpRequest, id: str) -> None:
    state = {"ID": id, "Running": False, "ExitCode": None, "Pid": 0}
    if id not in engine.execs:
        command = engine.client.command(short_uuid(id))
        result = (await command.describe()).result
        is_running = result.status == "running"
        status = None if is_running else (await exit_status_of(command, result)).status
        state |= {"Running": is_running, "ExitCode": status, "Pid": result.pid or 0}
    await request.answer(200, state)

"""The endpoints that run a further command in a container."""

import contextlib

from .._exit_status import CANNOT_RUN, OWN_FAILURE, exit_status_of
from .._transport.requests import new_id
from .._transport.session import Exchange
from ..command import AsyncCommand
from ..wire.commands import Run
from ..wire.errors import NotFound
from ..wire.results import RunResult
from .conversing import NUMBERS, Input, converse, framed, parse_keys, stream_type
from .engine import Engine, Exec, Tree, long_id, route, short_uuid
from .http import ApiError, HttpRequest

MOST_REMEMBERED = 10_000


def _remember[T](table: dict[str, T], id: str, value: T) -> None:
    table[id] = value
    if len(table) > MOST_REMEMBERED:
        del table[next(iter(table))]


def _missing(id: str) -> ApiError:
    return ApiError(404, f"No such exec instance: {id}")


def _command(engine: Engine, id: str) -> AsyncCommand:
    try:
        return engine.client.command(short_uuid(id))
    except ValueError:
        raise _missing(id) from None


def _run_call(capsule_id: str, config: Tree) -> Run:
    program, *arguments = config["Cmd"]
    call = Run(capsule_id, program, arguments, id=new_id(), deadline_ms=0, schedule="immediate", retain=0)
    call.variables = dict(each.split("=", 1) for each in config.get("Env", ()) if "=" in each)
    call.user, call.directory = config.get("User") or None, config.get("WorkingDir") or None
    call.input, call.interactive = bool(config.get("AttachStdin")), bool(config.get("Tty"))
    rows, columns = config.get("ConsoleSize") or (0, 0)
    call.rows, call.columns, call.output_limit_bytes = rows or call.rows, columns or call.columns, 2**53
    return call


@route("POST", "/containers/*/exec")
async def create(engine: Engine, request: HttpRequest, key: str) -> None:
    config, container = await request.json(), await engine.find_running(key)
    if container.capsule.paused:
        raise ApiError(409, f"container {long_id(container.id)} is paused, unpause the container before exec")
    if config.get("Privileged"):
        raise ApiError(400, "capsules cannot honour Privileged")
    if not config.get("Cmd"):
        raise ApiError(400, "No exec command specified")
    call = _run_call(container.id, config)
    channels = [each for each in NUMBERS if config.get(f"Attach{each.title()}")]
    # docker-py starts this name with a small letter, which Docker accepts.
    keys = parse_keys(config.get("DetachKeys") or config.get("detachKeys")) if call.interactive else b""
    _remember(engine.execs, id := long_id(call.id or ""), Exec(call, channels, keys))
    await request.answer(201, {"Id": id})


async def _run_attached(engine: Engine, request: HttpRequest, id: str, is_raw: bool) -> None:
    """Run an exec, and carry its streams. One request to the daemon starts it, and brings its output and result."""
    call, channels, keys = engine.execs[id]
    call.observe = True
    with contextlib.closing(Exchange(engine.client._session, call)) as exchange:
        if not await exchange.admitted():
            await exchange.complete()
        engine.execs.pop(id, None)
        connection = await request.hijack(stream_type(is_raw))

        async def pass_output() -> None:
            while chunk := await exchange.next():
                if chunk.channel in channels:
                    await connection.send(framed(chunk, is_raw))
            _remember(engine.results, id, exchange.answer)

        await converse(connection, pass_output, Input(_command(engine, id), keys, closes=True) if call.input else None)


@route("POST", "/exec/*/start")
async def start(engine: Engine, request: HttpRequest, id: str) -> None:
    config = await request.json()
    if id not in engine.execs:
        raise _missing(id)
    if not config.get("Detach"):
        await _run_attached(engine, request, id, bool(config.get("Tty")))
        return
    call = engine.execs[id].call
    call.wait_ms = 0
    await engine.client.call(call)
    engine.execs.pop(id, None)
    await request.answer(200)


@route("POST", "/exec/*/resize")
async def resize(engine: Engine, request: HttpRequest, id: str) -> None:
    rows, columns = int(request.text("h")), int(request.text("w"))
    if waiting := engine.execs.get(id):
        waiting.call.rows, waiting.call.columns = rows, columns
    else:
        await _command(engine, id).resize(rows, columns)
    await request.answer(200)


async def _exit_code(command: AsyncCommand, result: RunResult) -> int | None:
    if result.status == "running":
        return None
    status = (await exit_status_of(command, result)).status
    return CANNOT_RUN if (result.status, status) == ("spawn_failed", OWN_FAILURE) else status


@route("GET", "/exec/*/json")
async def inspect(engine: Engine, request: HttpRequest, id: str) -> None:
    state = {"ID": id, "Running": False, "ExitCode": None, "Pid": 0}
    if id not in engine.execs:
        command = _command(engine, id)
        try:
            result = engine.results.pop(id, None) or (await command.describe()).result
        except NotFound:
            raise _missing(id) from None
        code = await _exit_code(command, result)
        state |= {"Running": code is None, "ExitCode": code, "Pid": result.pid or 0}
    await request.answer(200, state)

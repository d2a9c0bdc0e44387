"""The endpoints about a container's life."""

import contextlib
import operator
import re
import signal
from collections.abc import Sequence

import anyio

from .._exit_status import NO_SUCH_PROGRAM
from .._transport.requests import new_id
from ..wire.capsules import Rename, StartService
from ..wire.errors import CapsuleEnded, Conflict, NotFound
from ..wire.events import FollowEvents
from . import describing
from .creating import check, host_config, network_id, published_ports, start_options
from .engine import Container, Engine, has_labels, long_id, route
from .http import ApiError, HttpRequest
from .images import check_platform, find_image


async def _require_free(engine: Engine, name: str) -> None:
    if (other := await engine.lookup(name)) and other.capsule.name == name:
        raise ApiError(409, f'Conflict. The container name "/{name}" is already in use by "{long_id(other.id)}"')


@route("POST", "/containers/create")
async def create(engine: Engine, request: HttpRequest) -> None:
    config, id = await request.json(), new_id()
    name = request.text("name").removeprefix("/") or f"container-{id[:8]}"
    check_platform(request)
    warnings = check(config)
    image = await find_image(engine, config.get("Image", ""))
    await _require_free(engine, name)
    try:
        await engine.client.start(**await start_options(engine, id, name, config, image))
    except NotFound as error:
        # Docker's CLI takes any 404 here for a missing image, and pulls it.
        raise ApiError(400, str(error)) from None
    await request.answer(201, {"Id": long_id(id), "Warnings": warnings})


@route("POST", "/containers/*/rename")
async def rename(engine: Engine, request: HttpRequest, key: str) -> None:
    container, name = await engine.find(key), request.text("name").removeprefix("/")
    await _require_free(engine, name)
    await engine.client.call(Rename(container.id, name))
    await request.answer(204)


def _matches(container: Container, filters: dict[str, list[str]]) -> bool:
    capsule, config = container.capsule, container.config
    mounts = capsule.virtual_file_system_mounts
    exact: dict[str, Sequence[object]] = {
        "status": [container.state],
        "health": [(container.is_running and container.service.health) or "none"],
        "exited": [str(container.service.exit_status)],
        "ancestor": [config["Image"], config["ImageID"], capsule.image],
        "network": [key for name in describing.networks_of(container) for key in (name, network_id(name))],
        "volume": [name for each in mounts for name in (each.volume, each.target)],
    }
    return (
        all(any(value in exact[key] for value in filters[key]) for key in filters.keys() & exact.keys())
        and has_labels(config["Labels"], filters.get("label", ()))
        and any(long_id(capsule.id).startswith(each) for each in filters.get("id", [""]))
        and any(re.search(each, f"{slash}{capsule.name}") for each in filters.get("name", [""]) for slash in ("", "/"))
    )


@route("GET", "/containers/json")
async def list_containers(engine: Engine, request: HttpRequest) -> None:
    filters = request.filters(*"status health exited ancestor network volume label id name before since".split())
    limit = max(0, int(request.text("limit", "0")))
    is_all = request.flag("all") or limit or filters.keys() & {"status", "exited"}
    found = [each for each in await engine.containers() if (is_all or each.is_running) and _matches(each, filters)]
    for side, compare in (("before", operator.lt), ("since", operator.gt)):
        for key in filters.get(side, ()):
            date = (await engine.find(key)).capsule.date_created
            found = [each for each in found if compare(each.capsule.date_created, date)]
    networks = await engine.networks()
    await request.answer(200, [describing.in_list(each, networks) for each in found[::-1][: limit or None]])


@route("GET", "/containers/*/json")
async def inspect(engine: Engine, request: HttpRequest, key: str) -> None:
    container = await engine.find(key)
    networks = await engine.networks() if container.capsule.network.join else []
    await request.answer(200, describing.in_full(container, networks))


async def _start(engine: Engine, container: Container) -> None:
    capsule = engine.client.capsule(container.id)
    with engine.using(container.id):
        if container.capsule.date_ended:
            await capsule.resume()
        try:
            for port, host_port in published_ports(container.config):
                await capsule.forward_port(port, host_port)
            await engine.client.call(StartService(container.id))
        except CapsuleEnded:
            pass
        except Conflict as error:
            if not container.service.held:
                await capsule.kill()
            raise ApiError(500, f"port is already allocated: {error}") from None
        if (started := await engine.find(container.id)).capsule.status == "Error":
            # Docker's CLI picks its exit status by these words.
            words = "executable file not found: " if started.service.exit_status == NO_SUCH_PROGRAM else ""
            raise ApiError(400, f"unable to start container process: {words}{started.capsule.failure_details}")


async def _stop(engine: Engine, request: HttpRequest, container: Container) -> None:
    grace = float(text) if (text := request.text("t")) else None
    await engine.client.capsule(container.id).stop_service(grace if grace is None or grace >= 0 else 10**9)


@route("POST", "/containers/*/start")
async def start(engine: Engine, request: HttpRequest, key: str) -> None:
    if not (container := await engine.find(key)).is_running:
        await _start(engine, container)
    await request.answer(304 if container.is_running else 204)


@route("POST", "/containers/*/stop")
async def stop(engine: Engine, request: HttpRequest, key: str) -> None:
    if (container := await engine.find(key)).is_running:
        await _stop(engine, request, container)
    await request.answer(204 if container.is_running else 304)


@route("POST", "/containers/*/restart")
async def restart(engine: Engine, request: HttpRequest, key: str) -> None:
    container = await engine.find(key)
    with engine.using(container.id):
        if container.is_running:
            await _stop(engine, request, container)
        await _start(engine, await engine.find(container.id))
    await request.answer(204)


@route("POST", "/containers/*/kill")
async def kill(engine: Engine, request: HttpRequest, key: str) -> None:
    container, name = await engine.find_running(key), request.text("signal", "KILL")
    name = signal.Signals(int(name)).name if name.isdecimal() else f"SIG{name.upper().removeprefix('SIG')}"
    if name == "SIGKILL":
        await engine.client.capsule(container.id).kill()
    else:
        await engine.client.command(container.service.command_ids[-1]).signal(name)
    await request.answer(204)


@route("POST", "/containers/*/(pause|unpause)")
async def pause(engine: Engine, request: HttpRequest, key: str, action: str) -> None:
    container = await engine.find_running(key)
    if container.capsule.paused == (action == "pause"):
        raise ApiError(409, f"container {long_id(container.id)} is {'already' if action == 'pause' else 'not'} paused")
    capsule = engine.client.capsule(container.id)
    await (capsule.pause() if action == "pause" else capsule.resume())
    await request.answer(204)


def _status_of(exit_code: int | None) -> int:
    """Return an ended container's status. One with no code was ended from outside."""
    return 128 + signal.SIGKILL if exit_code is None else exit_code


@route("POST", "/containers/*/wait")
async def wait(engine: Engine, request: HttpRequest, key: str) -> None:
    cursor = (await engine.client.call(FollowEvents())).cursor
    container, condition = await engine.find(key), request.text("condition", "not-running")
    status = container.service.exit_status or 0
    last = ["deleted"] if condition == "removed" else ["ended", "deleted"]
    async with request.streaming(), contextlib.aclosing(engine.capsule_events(cursor)) as events:
        if container.is_running or condition != "not-running":
            async for event in events:
                if event.capsule_id == container.id:
                    status = _status_of(event.exit_code) if event.kind == "ended" else status
                    if event.kind in last:
                        break
        await request.write_json({"StatusCode": status})


async def remove(engine: Engine, container: Container, *, with_volumes: bool) -> None:
    await engine.client.capsule(container.id).delete()
    for mount in container.capsule.virtual_file_system_mounts * with_volumes:
        # An anonymous volume is named after its container.
        if mount.volume and mount.volume.startswith(container.id):
            with contextlib.suppress(NotFound, Conflict):
                await engine.client.delete_volume(mount.volume)


@route("DELETE", "/containers/*")
async def delete(engine: Engine, request: HttpRequest, key: str) -> None:
    if (container := await engine.find(key)).is_running and not request.flag("force"):
        raise ApiError(409, f"cannot remove container /{container.capsule.name}: it is running; stop it, or use force")
    await remove(engine, container, with_volumes=request.flag("v"))
    await request.answer(204)


async def remove_when_ended(engine: Engine) -> None:
    """Remove each container that has `AutoRemove` once it has ended, and its output has been passed on."""

    async def consider(id: str) -> None:
        while engine.users[id]:  # noqa: ASYNC110 - it lasts only as long as a client takes to read
            await anyio.sleep(0.005)
        found = await engine.lookup(id)
        if found and found.state == "exited" and "AutoRemove" in host_config(found.config) and not engine.users[id]:
            with contextlib.suppress(NotFound):
                await remove(engine, found, with_volumes=True)

    cursor = (await engine.client.call(FollowEvents())).cursor
    async with anyio.create_task_group() as group, contextlib.aclosing(engine.capsule_events(cursor)) as events:
        for container in await engine.containers():
            group.start_soon(consider, container.id)
        async for event in events:
            if event.kind == "ended":
                group.start_soon(consider, event.capsule_id)

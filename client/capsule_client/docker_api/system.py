"""The endpoints about the engine itself, and its events."""

import contextlib
import os
import time
from datetime import datetime

import anyio

from ..wire.events import Event, FollowEvents
from .engine import Container, Engine, Tree, has_labels, long_id, route
from .http import API_VERSION, HttpRequest
from .images import ARCHITECTURE

ACTIONS = {"created": "create", "commandQueued": "start", "paused": "pause", "unpaused": "unpause"}
ACTIONS |= {"ended": "die", "deleted": "destroy"}


@route("GET HEAD", "/_ping")
async def ping(engine: Engine, request: HttpRequest) -> None:
    await request.answer(200, "OK")


@route("GET", "/version")
async def version(engine: Engine, request: HttpRequest) -> None:
    own = {"Platform": {"Name": "capsuled"}, "Version": (await engine.client.info()).version}
    api = {"ApiVersion": API_VERSION, "MinAPIVersion": "1.24"}
    await request.answer(200, own | api | {"Os": "linux", "Arch": ARCHITECTURE, "KernelVersion": os.uname().release})


@route("GET", "/info")
async def info(engine: Engine, request: HttpRequest) -> None:
    daemon, states = await engine.client.info(), [each.state for each in await engine.containers()]
    facts = {
        "Containers": len(states),
        "ContainersRunning": states.count("running"),
        "ContainersPaused": states.count("paused"),
        "ContainersStopped": states.count("exited") + states.count("created"),
        "Images": len(await engine.images()),
        "Driver": "overlay",
        "Name": os.uname().nodename,
        "ServerVersion": daemon.version,
        "OperatingSystem": "capsuled",
        "OSType": "linux",
        "Architecture": os.uname().machine,
        "NCPU": os.cpu_count(),
        "MemTotal": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "MemoryLimit": daemon.features["memoryLimit"],
        "Swarm": {"LocalNodeState": "inactive"},
    }
    await request.answer(200, facts)


@route("GET POST", "/swarm(?:/leave)?")
async def swarm(engine: Engine, request: HttpRequest) -> None:
    await request.answer(503, {"message": "This node is not part of a swarm"})


@route("GET", "/plugins/**/json")
async def plugin(engine: Engine, request: HttpRequest, name: str) -> None:
    """Answer that there is no such plugin. `docker inspect` tries each kind of object until one is found."""
    await request.answer(404, {"message": f'plugin "{name}" not found'})


def _shown(event: Event, container: Container | None, filters: dict[str, list[str]]) -> Tree | None:
    """Return an event in Docker's form, unless it is no container's or the filters leave it out."""
    if container is None or (event.command_id and event.command_id not in container.service.command_ids):
        return None
    action, id, name = ACTIONS[event.kind], long_id(event.capsule_id), event.capsule_name
    attributes = container.config["Labels"] | {"name": name, "image": container.config["Image"]}
    attributes |= {"exitCode": str(event.exit_code or 0)} if action == "die" else {}
    is_chosen = (
        "container" in filters.get("type", ["container"])
        and action in filters.get("event", [action])
        and any(each == name or id.startswith(each) for each in filters.get("container", [""]))
        and has_labels(attributes, filters.get("label", ()))
    )
    moment = datetime.fromisoformat(event.date).timestamp()
    shown = {"Type": "container", "Action": action, "Actor": {"ID": id, "Attributes": attributes}, "scope": "local"}
    return (
        shown | {"status": action, "id": id, "time": int(moment), "timeNano": int(moment * 1e9)} if is_chosen else None
    )


@route("GET", "/events")
async def events(engine: Engine, request: HttpRequest) -> None:
    filters = request.filters("type", "event", "container", "label")
    since, until = float(request.text("since", "0")), float(request.text("until", "inf"))
    present = (await engine.client.call(FollowEvents())).cursor
    known = {each.id: each for each in await engine.containers()}

    async def pass_on(after: int, *, follow: bool) -> None:
        async with contextlib.aclosing(engine.client.events(after, follow=follow)) as stream:
            async for event in stream:
                is_due = since <= datetime.fromisoformat(event.date).timestamp() <= until
                if is_due and event.kind in ACTIONS and (follow or event.cursor <= present):
                    found = await engine.lookup(event.capsule_id) or known.pop(event.capsule_id, None)
                    known.update({found.id: found} if found and event.kind != "deleted" else {})
                    if shown := _shown(event, found, filters):
                        await request.write_json(shown)

    async with request.streaming():
        if since:
            await pass_on(0, follow=False)
        with anyio.move_on_after(until - time.time()):
            await pass_on(present, follow=True)

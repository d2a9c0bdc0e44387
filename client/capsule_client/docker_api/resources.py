"""The endpoints about networks and volumes."""

import re

from .._transport.requests import new_id
from ..wire.network import NetworkInfo
from ..wire.storage import CreateVolume, VolumeInfo
from .creating import INTERNAL_LABEL, find_network, fixed_addresses, network_id, network_of
from .describing import NEVER, networks_of
from .engine import Engine, Tree, has_labels, long_id, route, truths
from .http import ApiError, HttpRequest

ALWAYS_THERE = [NetworkInfo(name, {}, True, [], NEVER, 0) for name in ("bridge", "none")]


def _is_chosen(shown: Tree, filters: dict[str, list[str]]) -> bool:
    is_named = any(re.search(each, shown["Name"]) for each in filters.get("name", [""]))
    has_id = any(shown.get("Id", "").startswith(each) for each in filters.get("id", [""]))
    has_driver = shown["Driver"] in filters.get("driver", [shown["Driver"]])
    return is_named and has_id and has_driver and has_labels(shown["Labels"], filters.get("label", ()))


def _network(network: NetworkInfo) -> Tree:
    return {
        "Name": network.name,
        "Id": network_id(network.name),
        "Created": network.date_created,
        "Scope": "local",
        "Driver": "null" if network.name == "none" else "bridge",
        "Internal": INTERNAL_LABEL in network.labels,
        "IPAM": {"Driver": "default", "Config": []},
        "Options": {},
        "Labels": {key: value for key, value in network.labels.items() if key != INTERNAL_LABEL},
        "Containers": {
            long_id(each.capsule_id): {"Name": each.names[0], "IPv4Address": f"{each.address}/22"}
            for each in network.members
        },
    }


async def _networks(engine: Engine) -> list[NetworkInfo]:
    return [*ALWAYS_THERE, *await engine.networks()]


@route("GET", "/networks/?")
async def list_networks(engine: Engine, request: HttpRequest) -> None:
    filters = request.filters("name", "id", "label", "driver")
    await request.answer(200, [each for each in map(_network, await _networks(engine)) if _is_chosen(each, filters)])


@route("POST", "/networks/create")
async def create_network(engine: Engine, request: HttpRequest) -> None:
    config = await request.json()
    if (
        config.get("Driver") not in (None, "", "bridge")
        or config.get("EnableIPv6")
        or config.get("IPAM", {}).get("Config")
    ):
        raise ApiError(400, "capsules cannot honour a Driver other than bridge, EnableIPv6 or IPAM")
    if config["Name"] in ["host", "default", *(each.name for each in await _networks(engine))]:
        raise ApiError(409, f"network with name {config['Name']} already exists")
    labels = config.get("Labels", {}) | ({INTERNAL_LABEL: ""} if config.get("Internal") else {})
    await engine.client.create_network(config["Name"], labels)
    await request.answer(201, {"Id": network_id(config["Name"]), "Warning": ""})


@route("GET", "/networks/*")
async def inspect_network(engine: Engine, request: HttpRequest, key: str) -> None:
    await request.answer(200, _network(find_network(await _networks(engine), key)))


@route("DELETE", "/networks/*")
async def delete_network(engine: Engine, request: HttpRequest, key: str) -> None:
    network = find_network(await _networks(engine), key)
    if network in ALWAYS_THERE or network.members:
        raise ApiError(403, f"network {network.name} is predefined, or has active endpoints")
    await engine.client.delete_network(network.name)
    await request.answer(204)


@route("POST", "/networks/*/(connect|disconnect)")
async def connect(engine: Engine, request: HttpRequest, key: str, action: str) -> None:
    config, name = await request.json(), find_network(await _networks(engine), key).name
    container = await engine.find(config["Container"])
    if (name in networks_of(container)) == (action == "connect"):
        raise ApiError(403, f"the container is {'already' if action == 'connect' else 'not'} connected to {name}")
    wanted = {each: aliases for each, aliases in networks_of(container).items() if each not in (name, "none")}
    if action == "connect":
        if refused := fixed_addresses(endpoint := config.get("EndpointConfig", {})):
            raise ApiError(400, f"capsules cannot honour {', '.join(refused)}")
        wanted[name] = endpoint.get("Aliases") or []
    await engine.client.capsule(container.id).set_network(await network_of(engine, wanted))
    await request.answer(200)


def _volume(volume: VolumeInfo) -> Tree:
    facts = {"Name": volume.name, "CreatedAt": volume.date_created, "Labels": volume.labels}
    return facts | {"Driver": "local", "Scope": "local", "Mountpoint": "", "Options": {}}


async def volumes_in_use(engine: Engine) -> set[str]:
    """Name the volumes that a capsule has mounted, also one that has ended, since it may be started again."""
    mounts = (mount for each in await engine.capsules() for mount in each.virtual_file_system_mounts)
    return {mount.volume for mount in mounts if mount.volume}


@route("GET", "/volumes")
async def list_volumes(engine: Engine, request: HttpRequest) -> None:
    filters, found = request.filters("name", "label", "driver", "dangling"), list(map(_volume, await engine.volumes()))
    for is_dangling in truths(filters, "dangling"):
        used = await volumes_in_use(engine)
        found = [each for each in found if (each["Name"] not in used) == is_dangling]
    await request.answer(200, {"Volumes": [each for each in found if _is_chosen(each, filters)], "Warnings": []})


@route("POST", "/volumes/create")
async def create_volume(engine: Engine, request: HttpRequest) -> None:
    config = await request.json()
    if config.get("Driver") not in (None, "", "local") or config.get("DriverOpts"):
        raise ApiError(400, "capsules cannot honour a volume's Driver or DriverOpts")
    call = CreateVolume(config.get("Name") or long_id(new_id()), config.get("Labels", {}))
    await request.answer(201, _volume(await engine.client.call(call)))


@route("GET DELETE", "/volumes/*")
async def volume(engine: Engine, request: HttpRequest, name: str) -> None:
    found = next((each for each in await engine.volumes() if each.name == name), None)
    if found is None and not (request.method == "DELETE" and request.flag("force")):
        raise ApiError(404, f"get {name}: no such volume")
    if found and request.method == "GET":
        await request.answer(200, _volume(found))
        return
    if name in await volumes_in_use(engine):
        raise ApiError(409, f"remove {name}: volume is in use")
    if found:
        await engine.client.delete_volume(name)
    await request.answer(204)

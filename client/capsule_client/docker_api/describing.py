"""How a container is shown: in a list, and in full."""

from collections.abc import Sequence
from datetime import datetime

from ..wire.network import NetworkInfo
from ..wire.settings import Mount
from .creating import attachments, network_id
from .engine import Container, Tree, long_id

NEVER = "0001-01-01T00:00:00Z"
# A tool that is itself in a container looks for published ports at the gateway.
LOOPBACK = "127.0.0.1"
OWN_KEYS = ("HostConfig", "NetworkingConfig", "Argv", "ImageID")


def seconds(date: str) -> int:
    return int(datetime.fromisoformat(date).timestamp())


def networks_of(container: Container) -> dict[str, list[str]]:
    """Return the networks that a container is on now, each with its aliases."""
    joined = {each.name: each.aliases for each in container.capsule.network.join}
    asked = attachments(container.config)
    if container.capsule.network.mode != "none" and (not joined or asked.keys() & {"bridge", "default"}):
        return {"bridge": [], **joined}
    return joined or {"none": []}


def _endpoints(container: Container, networks: Sequence[NetworkInfo]) -> Tree:
    addresses = {
        network.name: member.address
        for network in networks
        for member in network.members
        if member.capsule_id == container.id
    }
    return {
        name: {"NetworkID": network_id(name), "Aliases": aliases or None, "IPAddress": addresses.get(name, "")}
        | {"Gateway": LOOPBACK}
        for name, aliases in networks_of(container).items()
    }


def _mount(mount: Mount) -> Tree:
    source = {"Type": "volume", "Name": mount.volume, "Driver": "local"} if mount.volume else {"Type": "bind"}
    source["Propagation"] = "" if mount.volume else "rprivate"
    return source | {"Source": mount.host_path or "", "Destination": mount.target, "RW": mount.mode != "readOnly"}


def _health(container: Container) -> str:
    return (container.is_running and container.service.health) or "none"


def in_list(container: Container, networks: Sequence[NetworkInfo]) -> Tree:
    capsule, config = container.capsule, container.config
    notes = {"paused": " (Paused)", "running": f" ({_health(container)})".replace(" (none)", "")}
    words = {"created": "Created", "exited": f"Exited ({container.service.exit_status or 0})"}
    return {
        "Id": long_id(capsule.id),
        "Names": [f"/{capsule.name}"],
        "Image": config["Image"],
        "ImageID": config["ImageID"],
        "Command": " ".join(config["Argv"]),
        "Created": seconds(capsule.date_created),
        "Ports": [
            {"IP": each.host, "PrivatePort": each.port, "PublicPort": each.host_port, "Type": "tcp"}
            for each in capsule.ports
        ],
        "Labels": config["Labels"],
        "State": container.state,
        "Status": words.get(container.state) or f"Up{notes[container.state]}",
        "HostConfig": {"NetworkMode": config.get("HostConfig", {}).get("NetworkMode") or "default"},
        "NetworkSettings": {"Networks": _endpoints(container, networks)},
        "Mounts": list(map(_mount, capsule.virtual_file_system_mounts)),
    }


def _state(container: Container) -> Tree:
    capsule, service = container.capsule, container.service
    state = {
        "Status": container.state,
        "Running": container.is_running,
        "Paused": capsule.paused,
        **dict.fromkeys(["Restarting", "OOMKilled", "Dead"], False),
        "Pid": 0,
        "ExitCode": service.exit_status or 0,
        "Error": capsule.failure_details or "",
        "StartedAt": NEVER if service.held else capsule.date_started,
        "FinishedAt": capsule.date_ended or NEVER,
    }
    log = [{"ExitCode": 1, "Output": service.health_output}] * bool(service.health_output)
    return state | ({"Health": {"Status": service.health, "Log": log}} if service.health else {})


def in_full(container: Container, networks: Sequence[NetworkInfo]) -> Tree:
    capsule, config = container.capsule, container.config
    ports: Tree = dict.fromkeys(config["ExposedPorts"] if container.is_running else ())
    for each in capsule.ports:
        earlier = ports.get(key := f"{each.port}/tcp") or []
        ports[key] = [*earlier, {"HostIp": each.host, "HostPort": str(each.host_port)}]
    usual = {"Tty": False, "OpenStdin": False, "User": "", "Cmd": None, "Entrypoint": None}
    given_of_host = config.get("HostConfig", {})
    log = {"Type": "json-file", "Config": (given_of_host.get("LogConfig") or {}).get("Config") or {}}
    return {
        "Id": long_id(capsule.id),
        "Name": f"/{capsule.name}",
        "Created": capsule.date_created,
        "Path": config["Argv"][0],
        "Args": config["Argv"][1:],
        "State": _state(container),
        "Image": config["ImageID"],
        "RestartCount": container.service.restarts,
        "Platform": "linux",
        "Mounts": list(map(_mount, capsule.virtual_file_system_mounts)),
        "Config": usual
        | {key: value for key, value in config.items() if key not in OWN_KEYS}
        | {"Hostname": capsule.hostname, "WorkingDir": capsule.directory},
        "HostConfig": {"NetworkMode": "default", "AutoRemove": False} | given_of_host | {"LogConfig": log},
        "NetworkSettings": {"Ports": ports, "IPAddress": "", "Networks": _endpoints(container, networks)},
    }

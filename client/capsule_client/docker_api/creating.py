"""From Docker's request for a container to a capsule, by way of the service that compose would read."""

import hashlib

import msgspec

from ..compose.loading import Project
from ..compose.long_forms import long_service
from ..compose.support import CAPABILITIES, is_special
from ..compose.translating import Translator, make_bound_folders, usual_allowlist
from ..options import StartOptions
from ..wire.errors import NotFound
from ..wire.images import ImageDetails
from ..wire.network import NetworkInfo
from ..wire.settings import Membership, Network
from .engine import CONFIG_LABEL, Engine, Tree, long_id
from .http import ApiError

INTERNAL_LABEL = "docker.internal"
BUILT_IN = ("bridge", "default", "none")
REFUSED = """
    Privileged Devices DeviceRequests DeviceCgroupRules ReadonlyRootfs CapDrop Sysctls VolumesFrom
    GroupAdd Dns DnsSearch DnsOptions CpusetCpus CpusetMems CgroupParent StorageOpt OomKillDisable
""".split()
# Capsules have no SELinux label to turn off.
IDLE_SECURITY = ("label=disable", "label:disable")
NAMESPACES = "NetworkMode PidMode IpcMode UTSMode UsernsMode CgroupnsMode".split()
RENAMED = {"User": "user", "WorkingDir": "working_dir", "Hostname": "hostname", "StopSignal": "stop_signal"}
RENAMED |= {"Tty": "tty", "OpenStdin": "stdin_open", "Env": "environment", "Labels": "labels", "Cmd": "command"}
RENAMED_OF_HOST = {"Memory": "mem_limit", "PidsLimit": "pids_limit", "ShmSize": "shm_size", "ExtraHosts": "extra_hosts"}
HEALTH_TIMES = {"Interval": "interval", "Timeout": "timeout", "StartPeriod": "start_period"}
HEALTH_TIMES |= {"StartInterval": "start_interval"}


def host_config(config: Tree) -> Tree:
    return {key: value for key, value in config.get("HostConfig", {}).items() if value}


def _endpoints(config: Tree) -> dict[str, Tree]:
    given = config.get("NetworkingConfig", {}).get("EndpointsConfig") or {}
    return {name: each or {} for name, each in given.items()}


def fixed_addresses(endpoint: Tree) -> list[str]:
    """Name the addresses that a container asks for on a network, which cannot be honoured."""
    return [key for key, value in (endpoint.get("IPAMConfig") or {}).items() if value]


def check(config: Tree) -> list[str]:
    """Refuse what cannot be honoured, by name, and return warnings of what is dropped."""
    host = host_config(config)
    refused = [key for key in REFUSED if key in host]
    refused += [
        f"{key}={host[key]}" for key in NAMESPACES if host.get(key, "").partition(":")[0] in ("host", "container")
    ]
    refused += [f"SecurityOpt {each}" for each in host.get("SecurityOpt", ()) if each not in IDLE_SECURITY]
    refused += ["Runtime"] * (host.get("Runtime", "runc") not in ("runc", "crun"))
    refused += [f"the port {port}" for port in host.get("PortBindings", ()) if port.endswith(("/udp", "/sctp"))]
    refused += [each for each in host.get("ExtraHosts", ()) if each.endswith("host-gateway")]
    refused += [key for each in _endpoints(config).values() for key in fixed_addresses(each)]
    refused += ["Links"] * ("Links" in host and attachments(config).keys() <= set(BUILT_IN))
    if refused:
        raise ApiError(400, f"capsules cannot honour {', '.join(refused)}")
    dropped = [each for each in host.get("CapAdd", ()) if each.upper().removeprefix("CAP_") not in CAPABILITIES]
    warnings = [f"the capability {each} is never granted, and was dropped" for each in dropped]
    # docker-compose sends these for `links`, which mostly name a service that can be reached anyway.
    if any(each.get("Links") for each in (host, *_endpoints(config).values())):
        warnings.append("Links have no effect; containers on a network find each other by their names and aliases")
    return warnings


def published_ports(config: Tree) -> list[tuple[int, int]]:
    """List the ports to publish, each with the host's, which is 0 for any."""
    host = host_config(config)
    bindings = dict.fromkeys(config.get("ExposedPorts", ()) if "PublishAllPorts" in host else ()) | host.get(
        "PortBindings", {}
    )
    return [
        (int(port.partition("/")[0]), int(str(each.get("HostPort") or 0).partition("-")[0]))
        for port, places in bindings.items()
        for each in places or [{}]
        if not port.endswith("/udp")
    ]


def _volumes(config: Tree, host: Tree) -> list[object]:
    mounts = [
        {"type": each["Type"], "source": each.get("Source") or None, "target": each["Target"]}
        | {"read_only": each.get("ReadOnly"), "volume": {"nocopy": (each.get("VolumeOptions") or {}).get("NoCopy")}}
        | {"tmpfs": {"size": (each.get("TmpfsOptions") or {}).get("SizeBytes")}}
        for each in host.get("Mounts", ())
    ]
    taken = {each["target"] for each in mounts} | {each.split(":")[:2][-1] for each in host.get("Binds", ())}
    anonymous = [path for path in config.get("Volumes", ()) if path.startswith("/") and path not in taken]
    return [*host.get("Binds", ()), *mounts, *({"type": "volume", "target": path} for path in anonymous)]


def _as_service(config: Tree) -> Tree:
    host, health = host_config(config), config.get("Healthcheck", {})
    service = {new: config[old] for old, new in RENAMED.items() if config.get(old)}
    service |= {new: host[old] for old, new in RENAMED_OF_HOST.items() if old in host}
    policy = host.get("RestartPolicy", {})
    service |= {
        "entrypoint": config.get("Entrypoint"),
        "cpus": host.get("NanoCpus", 0) / 1e9 or max(0, host.get("CpuQuota", 0)) / host.get("CpuPeriod", 100_000),
        "restart": f"{policy.get('Name') or 'no'}:{policy.get('MaximumRetryCount') or 0}",
        "stop_grace_period": f"{max(0, config.get('StopTimeout', 10))}s",
        "volumes": _volumes(config, host),
        "tmpfs": [f"{path}:{options}" for path, options in host.get("Tmpfs", {}).items()],
        "ulimits": {each["Name"]: {"soft": each["Soft"], "hard": each["Hard"]} for each in host.get("Ulimits", ())},
        "healthcheck": {new: f"{health[old] / 1e6:f}ms" for old, new in HEALTH_TIMES.items() if health.get(old)}
        | {"test": health.get("Test") or None, "retries": health.get("Retries") or None},
    }
    long = long_service(service, "/")
    for use in long["volumes"]:
        if use["type"] not in ("bind", "volume", "tmpfs") or (use["type"] == "bind" and is_special(use["source"])):
            raise ApiError(400, f"capsules cannot honour the {use['type']} mount of {use.get('source')}")
    return long


def attachments(config: Tree) -> dict[str, list[str]]:
    """Return the networks that a request names, each with its aliases."""
    first = "none" if config.get("NetworkDisabled") else host_config(config).get("NetworkMode", "default")
    named = {name: each.get("Aliases") or [] for name, each in _endpoints(config).items()}
    return named if named and first != "none" else {first: []}


async def network_of(engine: Engine, wanted: dict[str, list[str]]) -> Network:
    """Return the setting for a container on these networks. Unless all are internal, it has a way out."""
    known = await engine.networks() if wanted.keys() - set(BUILT_IN) else []
    join, is_open = [], not wanted.keys().isdisjoint(["bridge", "default"])
    for key in (each for each in wanted if each not in BUILT_IN):
        found = find_network(known, key)
        join.append(Membership(found.name, wanted[key]))
        is_open |= INTERNAL_LABEL not in found.labels
    return Network("allowlist", usual_allowlist(), join) if is_open else Network("none", [], join)


def network_id(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()


def find_network(known: list[NetworkInfo], key: str) -> NetworkInfo:
    matches = [each for each in known if each.name == key] or [
        each for each in known if network_id(each.name).startswith(key)
    ]
    if len(matches) != 1:
        raise NotFound(f"network {key} not found")
    return matches[0]


async def start_options(engine: Engine, id: str, name: str, config: Tree, image: ImageDetails) -> StartOptions:
    """Describe the capsule for a container. Its main process is held until the container is started."""
    service: Tree = _as_service(config) | {"network_mode": "none", "container_name": name}
    service.setdefault("hostname", long_id(id)[:12])
    named = (use["source"] for use in service["volumes"] if use["type"] == "volume" and "source" in use)
    model = {"services": {name: service}, "volumes": {each: {"name": each} for each in named}}
    options = Translator(Project(id, "/", model, set(), {}), id, [], True).options(name, image.name, image.settings)
    main = options["service"]
    assert main is not None
    main.held = True
    exposed = {port: {} for port in image.settings.ports} | config.get("ExposedPorts", {})
    kept = config | {"Argv": main.command, "ImageID": image.digest, "ExposedPorts": exposed}
    entrypoint = service.get("entrypoint", image.settings.entrypoint)
    entrypoint = [] if entrypoint == [""] else entrypoint
    kept |= {"Entrypoint": entrypoint or None, "Cmd": main.command[len(entrypoint) :] or None}
    kept["Labels"] = image.settings.labels | config.get("Labels", {})
    kept["Env"] = [f"{key}={value}" for key, value in (image.settings.variables | dict(options["variables"])).items()]
    options["labels"] = {**options["labels"], CONFIG_LABEL: msgspec.json.encode(kept).decode()}
    options["network"] = await network_of(engine, attachments(config))
    make_bound_folders(service)
    return options | {"id": id, "store_variables": True}

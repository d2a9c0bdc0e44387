"""From a service of a compose file to the options that start its capsule."""

import hashlib
import os
import posixpath
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..options import StartOptions
from ..wire.errors import InvalidParams
from ..wire.images import ImageSettings
from ..wire.quantities import parse_duration
from ..wire.services import Healthcheck, Service, Tmpfs, Ulimit
from ..wire.settings import Limits, Membership, Mount, Network
from .loading import Project
from .long_forms import tmpfs_options
from .reading import Tree

PUBLIC = "*:*"
SHARED_MEMORY = "/dev/shm"
# What `host-gateway` is for a service with no way out, which under Docker cannot reach the host either.
UNREACHABLE = "192.0.2.1"


def short_hash(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def usual_allowlist() -> list[str]:
    """Return what a service with a way out may reach."""
    return [PUBLIC, *os.environ.get("CAPSULE_COMPOSE_ALLOW", "").replace(",", " ").split()]


def make_bound_folders(service: Tree) -> None:
    """Make the host folders that a service's binds name in their short form, as Docker does."""
    for use in service.get("volumes", ()):
        is_made = use["type"] == "bind" and use.get("bind", {"create_host_path": False}).get("create_host_path", True)
        if is_made and not os.path.lexists(use["source"]):
            os.makedirs(use["source"])


def has_way_out(service: Tree, project: Project) -> bool:
    if "network_mode" in service:
        return service["network_mode"] in ("bridge", "default")
    return any(not project.model["networks"][key].get("internal") for key in service["networks"])


def _tmpfs(service: Tree) -> list[Tmpfs]:
    found = [Tmpfs(*tmpfs_options(each)) for each in service.get("tmpfs", ())]
    for each in service.get("volumes", ()):
        if each["type"] == "tmpfs":
            given = each.get("tmpfs", {})
            found.append(Tmpfs(each["target"], int(given.get("size", 0)) or None, int(given.get("mode", 0o1777))))
    return found


def limits_of(service: Tree) -> Limits:
    deployed = service.get("deploy", {}).get("resources", {}).get("limits", {})
    shared = next((each.size_bytes for each in _tmpfs(service) if each.target == SHARED_MEMORY), None)
    return Limits(
        max(0, int(service.get("mem_limit") or deployed.get("memory") or 0)) or None,
        service.get("cpus") or deployed.get("cpus") or None,
        max(0, service.get("pids_limit") or deployed.get("pids") or 0) or None,
        shm_bytes=int(service.get("shm_size", 0)) or shared,
    )


def _healthcheck(given: Tree, image: Healthcheck | None) -> Healthcheck | None:
    """Return a service's check: what it says, and for the rest what its image does."""
    base = image or Healthcheck(["NONE"])
    test = given.get("test") or base.test
    if given.get("disable") or test[0] == "NONE":
        return None
    defaults = base.interval_seconds, base.timeout_seconds, base.start_period_seconds, base.start_interval_seconds
    named = zip(("interval", "timeout", "start_period", "start_interval"), defaults, strict=True)
    interval, timeout, period, early = (parse_duration(given[key]) if key in given else value for key, value in named)
    return Healthcheck(test, interval, timeout, period, early, given.get("retries", base.retries))


def _restart(service: Tree) -> tuple[Literal["no", "onFailure", "always"], int | None]:
    policy = service.get("deploy", {}).get("restart_policy", {})
    kind, _, most = service.get("restart", policy.get("condition", "any") if policy else "no").partition(":")
    most = int(most or policy.get("max_attempts") or 0) or None
    if kind in ("always", "unless-stopped", "any"):
        return "always", most
    return "onFailure" if kind == "on-failure" else "no", most


def _main_process(name: str, service: Tree, image: ImageSettings) -> Service:
    # An entrypoint of the service's own drops the image's command too.
    command = service.get("command", [] if "entrypoint" in service else image.command)
    entrypoint = service.get("entrypoint", image.entrypoint)
    if not (argv := [*([] if entrypoint == [""] else entrypoint), *command]):
        raise InvalidParams(f"neither the service {name} nor its image has a command")
    return Service(
        argv,
        *_restart(service),
        _healthcheck(service.get("healthcheck", {}), image.healthcheck),
        service.get("stop_signal") or image.stop_signal or "SIGTERM",
        round(parse_duration(service.get("stop_grace_period", "10s")) * 1000),
        service.get("stdin_open", False),
        service.get("tty", False),
    )


class Translator(NamedTuple):
    """Names what a stack has in the daemon, and describes its capsules."""

    project: Project
    # The stack's, which is the project's unless it is a copy.
    name: str
    # What a service with a way out may reach.
    allow: Sequence[str]
    as_host_root: bool

    def _name_of(self, section: str, key: str) -> str:
        """Return a network's or a volume's name. A copy has its own of each, but for the external ones."""
        declared = self.project.model[section][key]
        is_as_declared = self.name == self.project.name or declared.get("external")
        return str(declared["name"]) if is_as_declared else f"{self.name}_{key}"

    def volumes(self, *, with_named: bool) -> list[str]:
        """List the stack's anonymous volumes, and perhaps those with a name that are not external."""
        declared = self.project.model.get("volumes", {})
        named = [self._name_of("volumes", key) for key, each in declared.items() if not each.get("external")]
        uses = ((name, each) for name, service in self.project.services.items() for each in service.get("volumes", ()))
        anonymous = [
            self._volume(name, each) for name, each in uses if each["type"] == "volume" and "source" not in each
        ]
        return anonymous + named * with_named

    def _volume(self, service: str, use: Tree) -> str:
        return (
            self._name_of("volumes", use["source"])
            if "source" in use
            else f"{self.name}_{short_hash(service, use['target'])}"
        )

    def network(self, name: str) -> Network:
        service = self.project.services[name]
        links = (link.partition(":") for each in self.project.services.values() for link in each.get("links", ()))
        names = [
            name,
            *(alias for linked, _, alias in links if linked == name and alias),
            *filter(None, [service.get("container_name")]),
        ]
        attached = {} if "network_mode" in service else service["networks"]
        join = [
            Membership(self._name_of("networks", key), [*names, *(each or {}).get("aliases", ())])
            for key, each in attached.items()
        ]
        allow = list(self.allow) if has_way_out(service, self.project) else []
        return Network("allowlist" if allow else "none", allow, join)

    def _mounts(self, name: str) -> list[Mount]:
        service = self.project.services[name]
        mounts = []
        for use in (each for each in service.get("volumes", ()) if each["type"] != "tmpfs"):
            mount = Mount("", mode="readOnly" if use.get("read_only") else "readWrite", target=use["target"])
            if use["type"] == "volume":
                mount.volume, mount.populate = self._volume(name, use), not (use.get("volume") or {}).get("nocopy")
            else:
                mount.host_path = use["source"]
                is_own = f"{os.path.realpath(use['source'])}/".startswith(f"{os.path.realpath(self.project.folder)}/")
                mount.as_host_root = is_own or self.as_host_root
            mounts.append(mount)
        for section in ("secrets", "configs"):
            declared = self.project.model.get(section, {})
            mounts += [
                Mount("", None, declared[use["source"]]["file"], target=use["target"])
                for use in service.get(section, ())
            ]
        for number, mount in enumerate(mounts):
            mount.mount_name = f"{re.sub(r'[^A-Za-z0-9_]', '_', posixpath.basename(mount.target or ''))[:100]}_{number}"
        return mounts

    def options(self, name: str, image: str, settings: ImageSettings) -> StartOptions:
        service = self.project.services[name]
        own_name = service.get("container_name") if self.name == self.project.name else None
        hosts = (each.partition("=") for each in service.get("extra_hosts", ()))
        ulimits = {
            key: each if isinstance(each, dict) else {"soft": each, "hard": each}
            for key, each in service.get("ulimits", {}).items()
        }
        return {
            "name": own_name or f"{self.name}-{name}-1",
            "labels": {key: value or "" for key, value in service.get("labels", {}).items()},
            "image": image,
            "default_user": service.get("user") or None,
            "directory": service.get("working_dir") or settings.directory or "/",
            "variables": {key: value for key, value in service.get("environment", {}).items() if value is not None},
            "network": self.network(name),
            "limits": limits_of(service),
            "mounts": self._mounts(name),
            "hostname": service.get("hostname") or None,
            "extra_hosts": {
                host: address.strip("[]").replace("host-gateway", UNREACHABLE) for host, _, address in hosts
            },
            "tmpfs": [each for each in _tmpfs(service) if each.target != SHARED_MEMORY],
            "ulimits": [Ulimit(key, each["soft"], each["hard"]) for key, each in ulimits.items()],
            "service": _main_process(name, service, settings),
        }

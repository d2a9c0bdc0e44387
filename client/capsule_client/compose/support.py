"""Which keys of a compose file are honoured, which mean nothing here, and which are refused."""

import difflib
import os
import re
import typing
from collections.abc import Iterator, Mapping

from ..wire.errors import Unsupported
from ..wire.services import ResourceName
from .loading import SECTIONS, Project
from .reading import Tree
from .translating import has_way_out

HONOURED = """
    build command configs container_name cpus depends_on deploy entrypoint environment extra_hosts healthcheck hostname
    image labels links mem_limit network_mode networks pids_limit ports profiles pull_policy restart secrets shm_size
    stdin_open stop_grace_period stop_signal tmpfs tty ulimits user volumes working_dir cap_add platform scale runtime
""".split()
IDLE = """
    annotations attach cpu_shares develop expose init logging mem_reservation mem_swappiness memswap_limit oom_score_adj
""".split()
REFUSED = """
    blkio_config cap_drop cgroup cgroup_parent cpu_count cpu_percent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime
    cpuset credential_spec device_cgroup_rules devices dns dns_opt dns_search domainname external_links gpus group_add
    ipc isolation label_file mac_address models oom_kill_disable pid post_start pre_stop privileged provider read_only
    security_opt storage_opt sysctls use_api_socket userns_mode uts volumes_from
""".split()
# The keys that are accepted within others.
INNER = {
    "build": "context dockerfile dockerfile_inline args target no_cache pull secrets network tags cache_from cache_to",
    "deploy": "resources replicas mode labels placement restart_policy update_config rollback_config endpoint_mode",
    "healthcheck": "test interval timeout start_period start_interval retries disable",
    "attachment": "aliases priority gw_priority",
    "networks": "name internal external driver attachable labels enable_ipv4",
    "volumes": "name external driver labels",
    "secrets": "name file environment",
    "configs": "name file",
}
CAPABILITIES = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT
""".split()
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
CONDITIONS = ("service_started", "service_healthy", "service_completed_successfully")


def _strangers(tree: Tree | None, known: str, place: str) -> Iterator[str]:
    """Yield the keys that have a value and are not known. Those that start with `x-` are anyone's."""
    for key, value in (tree or {}).items():
        if value and key not in INNER[known].split() and not key.startswith("x-"):
            yield f"{place}.{key}"


def _refused_values(service: Tree, project: Project) -> dict[str, object]:
    """Map the keys that are honoured only with some values to what is wrong with them, or to something false."""
    deploy, build = service.get("deploy", {}), service.get("build", {})
    machine = os.uname().machine
    platform = service.get("platform", f"linux/{machine}").split("/")
    volumes = service.get("volumes", ())
    return {
        "network_mode": service.get("network_mode") not in (None, "none", "bridge", "default")
        and service["network_mode"],
        "cap_add": [
            each for each in service.get("cap_add", ()) if each.upper().removeprefix("CAP_") not in CAPABILITIES
        ],
        "platform": not {machine, ARCHITECTURES.get(machine)} & {*platform} and service["platform"],
        "runtime": service.get("runtime") not in (None, "runc", "crun") and service["runtime"],
        "scale": service.get("scale", 1) != 1,
        "restart": not re.fullmatch(r"no|false|always|unless-stopped|on-failure(:\d+)?", service.get("restart", "no")),
        "deploy.replicas": deploy.get("replicas", 1) != 1,
        "deploy.resources.reservations.devices": bool(
            deploy.get("resources", {}).get("reservations", {}).get("devices")
        ),
        "build.context": "context" in build and not build["context"].startswith("/") and build["context"],
        "build.network": build.get("network") not in (None, "default", "none") and build["network"],
        "depends_on": [
            each["condition"] for each in service.get("depends_on", {}).values() if each["condition"] not in CONDITIONS
        ],
        "extra_hosts": has_way_out(service, project)
        and [each for each in service.get("extra_hosts", ()) if each.endswith("=host-gateway")],
        "ports": [each["protocol"] for each in service.get("ports", ()) if each["protocol"] != "tcp"][:1],
        "ulimits": [name for name in service.get("ulimits", ()) if name not in typing.get_args(ResourceName)],
        "volumes": [each["type"] for each in volumes if each["type"] not in ("bind", "volume", "tmpfs")]
        + ["subpath" for each in volumes if (each.get("volume") or {}).get("subpath")]
        + [each["source"] for each in volumes if each["type"] == "bind" and is_special(each["source"])],
        "secrets": [
            each["source"]
            for each in service.get("secrets", ())
            if "file" not in project.model["secrets"][each["source"]]
        ],
    }


def is_special(path: str) -> bool:
    """Say whether a path is a device or a socket, such as Docker's own."""
    is_plain = os.path.isdir(path) or os.path.isfile(path) or not os.path.exists(path)
    return not is_plain or path.endswith("docker.sock") or f"{path}/".startswith(("/dev/", "/proc/", "/sys/"))


def _problems(name: str, service: Tree, project: Project) -> Iterator[str]:
    place = f"services.{name}"
    for key, value in service.items():
        if key in REFUSED and value:
            yield f"{place}.{key}"
        elif key not in (*HONOURED, *IDLE, *REFUSED) and not key.startswith("x-"):
            close = difflib.get_close_matches(key, HONOURED, 1)
            yield f"{place}.{key}, which is no key of compose's" + "".join(f" (did you mean {each}?)" for each in close)
    for key, wrong in _refused_values(service, project).items():
        if wrong:
            yield f"{place}.{key}" + (
                "" if wrong is True else f" ({', '.join(wrong) if isinstance(wrong, list) else wrong})"
            )
    for key in ("build", "deploy", "healthcheck"):
        yield from _strangers(service.get(key), key, f"{place}.{key}")
    for network, attachment in service.get("networks", {}).items():
        yield from _strangers(attachment, "attachment", f"{place}.networks.{network}")
    if not (service.get("image") or "build" in service):
        yield f"{place}, which has neither `image` nor `build`"
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,62}(\.[A-Za-z0-9_-]+)*", name):
        yield f"{place}, whose name cannot be a host's"


def check_support(project: Project, names: list[str]) -> None:
    """Refuse a project if these services, or its other sections, ask for what cannot be honoured. All are named."""
    problems = [problem for name in names for problem in _problems(name, project.services[name], project)]
    for section in SECTIONS[1:]:
        for name, each in project.model.get(section, {}).items():
            problems += _strangers(each, section, f"{section}.{name}")
            problems += [f"{section}.{name}.driver"] * (each.get("driver", "local") not in ("local", "bridge"))
    problems += [key for key in project.model if key not in ("name", *SECTIONS) and not key.startswith("x-")]
    if problems:
        raise Unsupported(f"capsules cannot honour {'; '.join(problems)}")


def check_limits(services: Mapping[str, Mapping[str, object]], features: Mapping[str, bool]) -> None:
    """Refuse the limits, given by service and by feature, that this daemon cannot enforce."""
    keys = {"memoryLimit": "mem_limit", "cpuLimit": "cpus", "processLimit": "pids_limit"}
    asked = ((name, feature) for name, limits in services.items() for feature, value in limits.items() if value)
    if problems := [f"services.{name}.{keys[feature]}" for name, feature in asked if not features[feature]]:
        raise Unsupported(f"this daemon cannot enforce {', '.join(problems)}; `capsule doctor` says what it lacks")

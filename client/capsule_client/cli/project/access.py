"""What one call of `capsule here` asks for, and bringing the project's capsule to exactly that."""

import os
import posixpath
import re
from typing import NamedTuple

import msgspec

from ...blocking import Capsule
from ...wire.capsules import CapsuleSummary
from ...wire.settings import Limits, Mount, Network, Policy, SecretMount
from .. import mount_specs, new_capsule
from ..parser import Arguments
from .locating import GIT_MOUNT, PROJECT_MOUNT, TOOL_PREFIX, Project, is_within
from .surroundings import Surroundings

# Hidden if git ignores them.
SECRET_FILES = [".env*"]


class Access(NamedTuple):
    """All that can differ from call to call, and that the calls which run at one time must agree on."""

    hide: list[str]
    # The user's own, beside the project and the tools.
    mounts: list[Mount]
    secrets: list[SecretMount]
    network: Network
    limits: Limits
    policy: Policy


def _pattern(project: Project, given: str) -> str:
    """Turn a path or a pattern of `--hide` or `--show` into a pattern from the project's top.

    A bare name matches in every folder. One with a slash starts where the user stands, and one with a
    leading slash at the top.
    """
    if "/" not in given.rstrip("/") or given.startswith("**/"):
        return given
    if given.startswith("/"):
        return given.removeprefix(project.top) if is_within(given, project.top) else given
    here = re.sub(r"[][*?\\]", r"\\\g<0>", os.getcwd().removeprefix(project.top))
    return os.path.normpath(f"{here}/{given}") + "/" * given.endswith("/")


def _filled_in(project: Project, mount: Mount) -> Mount:
    """Fill in a mount's defaults as the daemon does, so that it can be compared with those that are there."""
    target = posixpath.normpath(posixpath.join(project.top, mount.target or f"/mnt/{mount.mount_name}"))
    return msgspec.structs.replace(
        mount, mode=mount.mode or ("readWrite" if mount.volume else "readOnly"), target=target
    )


def asked_for(project: Project, arguments: Arguments) -> Access:
    options = new_capsule.start_options(arguments)
    hide = [_pattern(project, each) for each in arguments.hide] + [
        f"!{_pattern(project, each)}" for each in arguments.show
    ]
    mounts = mount_specs.distinct(arguments.volume, [PROJECT_MOUNT, GIT_MOUNT], as_host_root=arguments.as_host_root)
    network, limits, policy = options["network"], options["limits"], options["policy"]
    assert network and limits and policy
    network.allow = sorted(set(network.allow))
    return Access(hide, [_filled_in(project, mount) for mount in mounts], arguments.secret, network, limits, policy)


def project_mount(project: Project, access: Access, around: Surroundings) -> Mount:
    return Mount(
        PROJECT_MOUNT,
        host_path=project.top,
        mode="overlay",
        target=project.top,
        own_copy=True,
        hide=access.hide,
        hide_ignored=SECRET_FILES,
        hide_git_logins=True,
        ignore=around.ignore,
    )


def other_mounts(access: Access, around: Surroundings, *, with_tools: bool) -> list[Mount]:
    """List all mounts but the project's. A tool's gives way to one of the user's own at the same place."""
    taken = {mount.target for mount in access.mounts}
    tools = [mount for mount in around.tools if with_tools and mount.target not in taken]
    return [*tools, *filter(None, [around.git]), *access.mounts]


def differences(found: CapsuleSummary, access: Access) -> list[str]:
    """Name the options in which a capsule differs from what is asked, of those that it shows."""
    mounts = found.virtual_file_system_mounts
    hide = next((mount.hide for mount in mounts if mount.mount_name == PROJECT_MOUNT), None)
    users = [each for each in mounts if each.mount_name not in (PROJECT_MOUNT, GIT_MOUNT) and not is_tool(each)]
    is_alike = {
        "--hide or --show": hide == access.hide,
        "--volume": sorted(map(repr, users)) == sorted(map(repr, access.mounts)),
        "--secret": sorted(map(repr, found.secret_mounts)) == sorted(map(repr, access.secrets)),
        "--allow, --join or --network": found.network == access.network,
    }
    return [name for name, alike in is_alike.items() if not alike]


def is_tool(mount: Mount) -> bool:
    return mount.mount_name.startswith(TOOL_PREFIX) and mount.host_path == mount.target


def set_mounts(capsule: Capsule, found: CapsuleSummary, wanted: list[Mount], *, is_alone: bool) -> None:
    """Give a live capsule these mounts beside its project. While other calls run, their tools stay."""
    present = [mount for mount in found.virtual_file_system_mounts if mount.mount_name != PROJECT_MOUNT]
    missing = [mount for mount in wanted if mount not in present]
    covered = tuple(f"{mount.target}/" for mount in missing)
    for mount in sorted(present, key=lambda mount: mount.target or "", reverse=True):
        is_in_the_way = f"{mount.target}/".startswith(covered)
        if is_in_the_way or (is_alone and mount not in wanted):
            capsule.unmount(mount.mount_name)
            missing += [mount] * (mount in wanted)
    with new_capsule.showing_copies(capsule):
        for mount in sorted(missing, key=lambda mount: mount.target or ""):
            capsule.mount(mount, keep_changes=True)


def set_secrets_and_network(capsule: Capsule, found: CapsuleSummary, access: Access) -> None:
    for secret in found.secret_mounts:
        if secret not in access.secrets:
            capsule.unmount_secret(secret.mount_name)
    for secret in access.secrets:
        if secret not in found.secret_mounts:
            capsule.mount_secret(secret)
    if found.network != access.network:
        capsule.set_network(access.network)

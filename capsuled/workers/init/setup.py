"""Turning a fork of the launcher into PID 1 of a capsule, step by step.

It starts with the launcher's privileges, in new PID and mount namespaces, and ends up as the capsule's root. Any
failure ends it.
"""

import contextlib
import os
import resource
import signal
import socket
from typing import NamedTuple, NoReturn

from ...link.conventions import HOSTNAME, INIT_NAME
from ...link.failures import Failure, explain, printable
from ...link.launcher_messages import SandboxPlan
from ...link.state_paths import LAYERS, STAGE, part_folders
from ...linux import mounts, process
from ...linux.descriptors import close_all, closing
from ...linux.idmap import IdMap
from ...linux.mounts import MS_NODEV, MS_NOEXEC, MS_NOSUID, mount
from ...linux.network import raise_loopback
from ...linux.paths import openat2, write_setting
from ...linux.seccomp import load_filter
from ..disks import enter_disk
from ..identity import COMMAND_CAPABILITIES, Identities
from ..overlay import guard_host_folders, make_upper, mount_overlay
from ..privilege import Privilege
from ..sealing import forbid_imports
from ..serving import Link
from . import kernel_files
from .server import Init

# The share of its user's inotify instances and watches that one capsule of a rootless daemon may take.
INOTIFY_SHARE = 0.5
NAMESPACES = process.CLONE_NEWUSER | process.CLONE_NEWNS | process.CLONE_NEWNET | process.CLONE_NEWIPC
# NET_ADMIN, SYS_PTRACE and SYS_ADMIN: to make namespaces, to read their marks and to attach mounts.
INIT_CAPABILITIES = COMMAND_CAPABILITIES | {12, 19, process.CAP_SYS_ADMIN}


class Inheritance(NamedTuple):
    """What the launcher works out once for all inits."""

    privilege: Privilege
    title: process.Title
    filter: list[bytes]
    mapped_parts: set[str]
    masked_paths: dict[str, str]


def run_init(plan: SandboxPlan, inherited: Inheritance, fd: int, listener: int, handshake: tuple[int, int]) -> NoReturn:
    """Set up the sandbox and serve the link on `fd`. A failure is reported there, and ends the process.

    `handshake` is a pipe to ask the launcher for the id maps, and one on which it answers.
    """
    link = Link(fd)
    try:
        process.close_all_but(fd, listener, *handshake)
        init = _enter(plan, inherited, handshake)
        init.serve(link, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, listener))
    except BaseException as error:
        link.send({"op": "failed", "message": printable(explain(error))})
    finally:
        os._exit(1)


def _enter(plan: SandboxPlan, inherited: Inheritance, handshake: tuple[int, int]) -> Init:
    """Build the sandbox around this process, and give up the launcher's privileges."""
    identities = Identities(IdMap(plan["ids"]))
    inherited.title.set(INIT_NAME)
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for tasks in plan["cgroups"]:
        write_setting(tasks, "0")
    # Once the process is not dumpable, it may no longer open this.
    oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
    _mount_root(plan, identities.ids, inherited)
    if not inherited.privilege.shares_user_limits:
        _choose_namespace_owner(identities.ids)
    _unshare(*handshake)
    identities.assume_root()
    if inherited.privilege.shares_user_limits:
        kernel_files.limit_inotify(INOTIFY_SHARE)
    _mount_kernel_filesystems(plan, identities.ids, inherited.masked_paths)
    _set_up_network(identities.ids)
    forbid_imports()
    _pivot()
    _restrict(plan, inherited.filter)
    return Init(identities, oom_score)


def _mount_root(plan: SandboxPlan, ids: IdMap, inherited: Inheritance) -> None:
    """Mount the capsule's root with its `/dev` and `/proc`, which takes the launcher's privileges.

    The next mount namespace locks these mounts in place.
    """
    mount("none", "/", flags=mounts.MS_REC | mounts.MS_PRIVATE)
    if plan["disk_bytes"]:
        enter_disk(plan["folder"], plan["disk_bytes"])
    # Mount options hold one page, so the layers' paths are kept short.
    os.chdir(LAYERS)
    root = f"../{STAGE}/root"
    folder = f"../{plan['folder']}"
    guard_host_folders(plan["parts"], inherited.mapped_parts)
    for part in plan["parts"]:
        upper, work = part_folders(folder, part["name"])
        make_upper(upper, work, ids.outside(0), ids.outside(0))
        with closing(_open_mount_point(root, part["target"])) as point:
            mount_overlay(f"/proc/self/fd/{point}", part["lower"], upper, work, inherited.privilege)
    for source, target in [*plan["binds"], (f"../{STAGE}/dev", "/dev")]:
        with closing(_open_mount_point(root, target)) as point:
            mounts.bind_read_only(source, point)
    if plan["hidden"]:
        _cover(root, plan["hidden"])
    with closing(_open_mount_point(root, "/proc")) as point:
        kernel_files.mount_proc(root, point, inherited.masked_paths)
    os.chdir(f"../{STAGE}")


def _cover(root: str, listing: str) -> None:
    """Hide host files that no whiteout can, since their folder is not an overlay."""
    with open(listing, "rb") as file:
        paths = os.fsdecode(file.read()).split("\0")
    for path in filter(None, paths):
        with contextlib.suppress(FileNotFoundError), closing(_open_mount_point(root, path)) as point:
            mounts.bind_read_only(f"../{STAGE}/dev/mqueue" if os.path.isdir(point) else "/dev/null", point)


def _open_mount_point(root: str, path: str) -> int:
    """Open a path within the capsule's root, without following any link of the image's."""
    with closing(os.open(root, os.O_PATH)) as top:
        return openat2(path, os.O_PATH, root=top, links=False)


def _choose_namespace_owner(ids: IdMap) -> None:
    """Take a random one of the capsules' ids, to own the user namespace that comes next.

    The kernel counts a namespace's inotify instances and watches, and its queued signals, against its owner.
    As root's, every capsule would draw on one allowance, and the host's services on the same.
    """
    process.set_effective_uid(ids.outside(int.from_bytes(os.urandom(2))))


def _unshare(announce: int, await_maps: int) -> None:
    """Take the capsule's own namespaces, and wait until the launcher has mapped its ids."""
    process.unshare(NAMESPACES | process.CLONE_NEWUTS | process.CLONE_NEWCGROUP)
    os.write(announce, b".")
    if not os.read(await_maps, 1):
        raise Failure("the capsule's user ids could not be mapped")
    close_all([announce, await_maps])


def _mount_kernel_filesystems(plan: SandboxPlan, ids: IdMap, masked_paths: dict[str, str]) -> None:
    """Mount `/sys`, `/dev/pts` and `/dev/shm`, which must belong to the capsule's own namespaces."""
    # pivot_root refuses a locked mount, and a copy of one is not locked.
    mount("root", "root", flags=mounts.MS_BIND | mounts.MS_REC)
    with closing(_open_mount_point("root", "/sys")) as point:
        kernel_files.mount_sys("root", point, masked_paths)
    if plan["shown_cgroups"]:
        kernel_files.mount_cgroups("root", plan["shown_cgroups"])
    terminals = "ptmxmode=666,mode=620,max=256" + ("" if ids.single else ",gid=5")
    mount("devpts", "root/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, terminals)
    mount("shm", "root/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, f"mode=1777,size={plan['shm_bytes']}")


def _set_up_network(ids: IdMap) -> None:
    """Set the host name, bring up the loopback, and let every user ping and listen on low ports."""
    socket.sethostname(HOSTNAME)
    raise_loopback()
    write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    first, _, count = ids.rows[0]
    write_setting("/proc/sys/net/ipv4/ping_group_range", f"{first} {first + count - 1}")


def _pivot() -> None:
    """Make the capsule's root this process's root, and detach the host's."""
    os.chdir("root")
    mounts.pivot_root(".", ".")
    mounts.umount(".")
    os.chdir("/")
    # The launcher's standard streams lead to the daemon's log.
    with closing(os.open("/dev/null", os.O_RDWR)) as null:
        for fd in range(3):
            os.dup2(null, fd)


def _restrict(plan: SandboxPlan, filter: list[bytes]) -> None:
    """Set the resource limits, drop capabilities and load the system call filter."""
    if plan["processes"]:
        _, most = resource.getrlimit(resource.RLIMIT_NPROC)
        limit = plan["processes"] if most == resource.RLIM_INFINITY else min(plan["processes"], most)
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
    # A host's core handler runs outside the capsule. A pipe to one ignores every limit but this.
    _, most = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (1 if most else 0, most))
    with open("/proc/sys/kernel/cap_last_cap", "rb", buffering=0) as file:
        last = int(file.read())
    for capability in set(range(last + 1)) - COMMAND_CAPABILITIES:
        process.prctl(process.PR_CAPBSET_DROP, capability)
    process.capset(INIT_CAPABILITIES)
    process.prctl(process.PR_SET_DUMPABLE, 0)
    load_filter(filter)

"""Making sandboxes from a description of their files and limits."""

import contextlib
import functools
import os
import shutil
import socket
import urllib.parse
import weakref
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec import Struct

from capsule_client.unix import short_address
from capsule_client.wire.descriptors import closing
from capsule_client.wire.errors import RpcError, Unsupported
from capsule_client.wire.settings import Limits

from ..base.concurrency import Tasks
from ..link.conventions import TOOLS_PATH
from ..link.failures import explain
from ..link.launcher_messages import START_INIT, RootPart, SandboxPlan
from ..link.state_paths import CAPSULES, LAYERS, STAGE, capsule_folder
from ..linux.mountinfo import mount_table
from ..store.layout import Layout, new_key
from .cgroups import UNIFIED, Cgroup, Cgroups
from .channel import LinkClosed, socket_pair
from .ids import Ids
from .launcher import Launcher, refusal
from .sandbox import Sandbox, link_path, open_makers_namespace, reconnect
from .system_watch import SystemWatch

ROOT_PART = "root"
HOST_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
DEFAULT_PROCESSES = 4096
DISK_REMEDY = "run it as root, on a host with loop devices and the system package e2fsprogs"
CGROUP_REMEDY = "run the daemon as the systemd service, or in a delegated cgroup of its own"


class Rootfs(Struct, frozen=True):
    """A capsule's files before it changes any."""

    # Top first. A layer is a folder with a subfolder for each overlay that it takes part in.
    layers: tuple[str, ...]
    # Whether the host's system folders lie beneath them.
    on_host: bool
    # Without root, the capsule's id that is the daemon's user.
    daemon_uid: int


class SandboxSpec(NamedTuple):
    """All that is fixed once a sandbox is made."""

    owner: int
    rootfs: Rootfs
    limits: Limits


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@functools.cache
def _has_disk_tools() -> bool:
    return os.path.exists("/dev/loop-control") and all(
        shutil.which(name, path=TOOLS_PATH) for name in ("mke2fs", "mount")
    )


def host_folders() -> list[str]:
    return [path for path in HOST_FOLDERS if os.path.isdir(path) and not os.path.islink(path)]


def _host_paths() -> list[str]:
    """List the host's system folders and what is mounted within them, parents first."""
    tops = host_folders()
    inner = {mount.point for mount in mount_table() if any(Path(mount.point).is_relative_to(top) for top in tops)}
    return sorted(path for path in inner | set(tops) if os.path.exists(path))


class Factory:
    """Makes sandboxes, and finds those that an earlier daemon made."""

    def __init__(self, tasks: Tasks, layout: Layout, ids: Ids, cgroups: Cgroups) -> None:
        self._tasks = tasks
        self._layout = layout
        self.ids = ids
        self.cgroups = cgroups
        # A user namespace cannot map the host's ids, so without root those folders are shown as they are.
        paths = host_folders() if ids.rootless else _host_paths()
        overlaid = [] if ids.rootless else list(filter(os.path.isdir, paths))
        self.host_parts = {urllib.parse.quote(path[1:], safe=""): path for path in overlaid}
        self._host_binds = [(path, path) for path in paths if path not in overlaid]
        namespace = open_makers_namespace(layout.path(CAPSULES)) if ids.rootless else None
        self.launcher = Launcher(tasks, ids, layout.root, self.host_parts, namespace)
        self.system = SystemWatch(tasks, self.launcher, host_folders() if self.host_parts else [])
        self._sandboxes: weakref.WeakSet[Sandbox] = weakref.WeakSet()
        self.host_memory: int = psutil.virtual_memory().total

    def clearing(self) -> list[Sandbox]:
        """List the sandboxes that have been destroyed, and whose processes or cgroups are not yet gone."""
        return [sandbox for sandbox in self._sandboxes if sandbox.channel.closed and not sandbox.cleared.is_set()]

    def reconnect(self, key: str, cgroup: Cgroup) -> Sandbox | None:
        if sandbox := reconnect(self._tasks, self._layout.path(capsule_folder(key)), cgroup):
            self._sandboxes.add(sandbox)
        return sandbox

    def can_limit(self) -> dict[str, bool]:
        """Say for each limit whether this daemon can enforce it."""
        controllers = self.cgroups.controllers
        return {
            "memoryBytes": "memory" in controllers,
            # RLIMIT_NPROC counts for each id, which is the whole capsule only when it has one.
            "processes": "pids" in controllers or self.ids.mode == "single",
            "cpus": "cpu" in controllers,
            "diskBytes": not self.ids.rootless and _has_disk_tools(),
        }

    def resolve_limits(self, asked: Limits, owner: int) -> Limits:
        """Fill in the defaults of a capsule's limits, and refuse one that was asked for and cannot be enforced."""
        possible = self.can_limit()
        for name, value in (("memoryBytes", asked.memory_bytes), ("processes", asked.processes), ("cpus", asked.cpus)):
            if value and not possible[name]:
                raise Unsupported(
                    f"limits.{name} needs a cgroup controller that this daemon lacks; {CGROUP_REMEDY}",
                    field=f"limits.{name}",
                )
        if asked.disk_bytes and not possible["diskBytes"]:
            raise Unsupported(f"this daemon cannot enforce limits.diskBytes; {DISK_REMEDY}", field="limits.diskBytes")
        memory = min(asked.memory_bytes or self.host_memory // 2, self.cgroups.most_memory(owner))
        return Limits(
            memory if possible["memoryBytes"] else None,
            asked.cpus,
            asked.processes or (DEFAULT_PROCESSES if possible["processes"] else None),
            asked.disk_bytes,
            asked.shm_bytes,
        )

    def parts(self, rootfs: Rootfs) -> list[RootPart]:
        """List the overlays of a root, with paths that are relative to the layers' folder."""
        parts: list[RootPart] = []
        for name, target in {ROOT_PART: "/", **(self.host_parts if rootfs.on_host else {})}.items():
            lower = [f"{layer}/{name}" for layer in rootfs.layers]
            lower = [path for path in lower if os.path.isdir(self._layout.path(LAYERS, path))]
            lower += [] if name == ROOT_PART else [f"../{STAGE}/host/{name}"]
            parts.append({"name": name, "target": target, "lower": lower})
        return parts

    async def open(self, key: str, spec: SandboxSpec) -> Sandbox:
        """Start a sandbox on the files under `key`, which are made if there are none."""
        try:
            try:
                return await self._open(key, spec)
            except LinkClosed:
                # The launcher had died, and we had not yet seen it.
                return await self._open(key, spec)
        except OSError as error:
            raise refusal(explain(error)) from error
        except RpcError as error:
            raise error if error.kind == "startFailed" else refusal(str(error)) from None

    async def _open(self, key: str, spec: SandboxSpec) -> Sandbox:
        version = self.system.version() if spec.rootfs.on_host else None
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            cgroup = self.cgroups.create(spec.owner, new_key(), spec.limits)
            on_failure.callback(cgroup.remove)
            ours, theirs = socket_pair()
            on_failure.enter_context(ours)
            fds = [always.enter_context(theirs).fileno(), always.enter_context(self._listen(key)).fileno()]
            if UNIFIED in cgroup.folders:
                fds.append(always.enter_context(closing(os.open(cgroup.folders[UNIFIED], os.O_PATH))))
            pid, pidfd = await self.launcher.fork(START_INIT, {"plan": self._plan(key, spec, cgroup)}, fds)
            on_failure.pop_all()
        sandbox = Sandbox(self._tasks, ours, pid, pidfd, cgroup)
        sandbox.system_version = version
        self._sandboxes.add(sandbox)
        try:
            await sandbox.greeted.wait()
        except BaseException:
            sandbox.destroy()
            raise
        if sandbox.channel.closed:
            await sandbox.cleared.wait()
            if sandbox.failure is None:
                raise LinkClosed("the init was killed as it started")
            raise refusal(sandbox.failure)
        return sandbox

    def _listen(self, key: str) -> socket.socket:
        folder = self._layout.path(capsule_folder(key))
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            Path(link_path(folder)).unlink(missing_ok=True)
        with contextlib.ExitStack() as on_failure, short_address(link_path(folder)) as address:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(address)
            on_failure.pop_all()
        return listener

    def _plan(self, key: str, spec: SandboxSpec, cgroup: Cgroup) -> SandboxPlan:
        _, rootfs, limits = spec
        # Runtimes that see no cgroup size themselves for the host, which the default limits allow.
        is_tight = limits.cpus or (limits.memory_bytes or self.host_memory) < self.host_memory // 2
        return {
            "folder": capsule_folder(key),
            "disk_bytes": limits.disk_bytes,
            "ids": self.ids.rows(rootfs.daemon_uid),
            "parts": self.parts(rootfs),
            "binds": self._host_binds if rootfs.on_host else [],
            "hidden": f"{rootfs.layers[-1]}/hidden" if rootfs.on_host and self.ids.rootless else None,
            "cgroups": cgroup.tasks_files(),
            "shown_cgroups": cgroup.limiting() if is_tight else [],
            "processes": None if "pids" in self.cgroups.controllers else (limits.processes or DEFAULT_PROCESSES) + 1,
            # Its pages count against the memory limit, and cannot be reclaimed.
            "shm_bytes": limits.shm_bytes or (limits.memory_bytes or self.host_memory // 2) // 2,
        }

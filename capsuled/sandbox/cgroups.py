"""Cgroups, on v2, on v1 controllers, or on a host that gives us none.

Everything is made in one folder beneath the cgroup that the daemon started in or was delegated.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from capsule_client.wire.settings import Limits

from ..config import StartupError
from ..inside.linux.mountinfo import mount_table
from ..inside.linux.paths import closing, write_setting

CONTROLLERS = ("memory", "pids", "cpu")
UNIFIED = ""
PERIOD_US = 100_000


def _read(path: str) -> str:
    with closing(os.open(path, os.O_RDONLY)) as fd:
        return os.read(fd, 65536).decode()


def _field(path: str, name: str) -> int | None:
    try:
        words = _read(path).split()
        return int(words[words.index(name) + 1])
    except (OSError, ValueError):
        return None


def folder_name(state: str) -> str:
    return f"capsuled-{hashlib.sha256(os.fsencode(state)).hexdigest()[:12]}"


def own_cgroups() -> Iterator[tuple[str, str]]:
    """This process's folder in each hierarchy, by controller."""
    mounts = [mount for mount in mount_table() if mount.kind in ("cgroup", "cgroup2")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        for name in {UNIFIED, *CONTROLLERS} & set(names.split(",")):
            for mount in mounts:
                fits = name in mount.options if name else mount.kind == "cgroup2"
                if fits and Path(path).is_relative_to(mount.root):
                    yield name, str(mount.point / Path(path).relative_to(mount.root))
                    break


class Cgroup(Struct):
    """One capsule's folders: by controller on v1, and under "" on v2."""

    folders: dict[str, str]

    def _path(self, controller: str, legacy: str, unified: str) -> str:
        if controller in self.folders:
            return f"{self.folders[controller]}/{legacy}"
        return f"{self.folders.get(UNIFIED, '/nonexistent')}/{unified}"

    def limit(self, limits: Limits) -> None:
        if limits.memory_bytes:
            write_setting(self._path("memory", "memory.limit_in_bytes", "memory.max"), str(limits.memory_bytes))
            swap = limits.memory_bytes if "memory" in self.folders else 0
            with contextlib.suppress(FileNotFoundError):
                write_setting(self._path("memory", "memory.memsw.limit_in_bytes", "memory.swap.max"), str(swap))
        if limits.processes:
            # The init is not one of the capsule's processes.
            write_setting(self._path("pids", "pids.max", "pids.max"), str(limits.processes + 1))
        if limits.cpus:
            write_setting(self._path("cpu", "cpu.cfs_quota_us", "cpu.max"), str(round(limits.cpus * PERIOD_US)))

    def tasks_files(self) -> list[str]:
        """Where a process writes 0 to join on v1. Moving one thread spares the kernel a global lock."""
        return [f"{folder}/tasks" for name, folder in self.folders.items() if name != UNIFIED]

    def joining_files(self, *, to_outlive_us: bool = False) -> list[str]:
        """Where a helper writes 0 to be charged to the capsule. Joining on v2 is slow, so it needs a reason."""
        needed = UNIFIED in self.folders and (to_outlive_us or "memory" not in self.folders)
        legacy = [f"{self.folders['memory']}/tasks"] if "memory" in self.folders else []
        return legacy + ([f"{self.folders[UNIFIED]}/cgroup.procs"] if needed else [])

    def oom_kills(self) -> int | None:
        return _field(self._path("memory", "memory.oom_control", "memory.events"), "oom_kill")

    def cpu_ms(self) -> int | None:
        used = _field(self._path(UNIFIED, "cpu.stat", "cpu.stat"), "usage_usec")
        return None if used is None else used // 1000

    def memory_bytes(self) -> int | None:
        """Without the file cache that the kernel would give up first."""
        try:
            used = int(_read(self._path("memory", "memory.usage_in_bytes", "memory.current")))
        except OSError:
            return None
        return max(0, used - (_field(self._path("memory", "memory.stat", "memory.stat"), "inactive_file") or 0))

    def freeze(self, frozen: bool) -> None:
        write_setting(f"{self.folders[UNIFIED]}/cgroup.freeze", str(int(frozen)))

    def is_frozen(self) -> bool:
        return _field(f"{self.folders[UNIFIED]}/cgroup.events", "frozen") != 0

    def remove(self) -> None:
        for folder in self.folders.values():
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(folder)


class Cgroups:
    def __init__(self, name: str, delegated: str | None) -> None:
        self.top = Cgroup({})
        self.controllers: set[str] = set()
        parents = dict(own_cgroups()) | ({UNIFIED: delegated} if delegated else {})
        for controller, parent in parents.items():
            try:
                self._claim(controller, parent, f"{parent}/{name}", bool(delegated))
            except OSError as error:
                if delegated and controller == UNIFIED:
                    raise StartupError(f"cannot use the cgroup {delegated}: {error.strerror}") from error

    def _claim(self, controller: str, parent: str, folder: str, delegated: bool) -> None:
        Path(folder).mkdir(exist_ok=True)
        self.top.folders[controller] = folder
        if controller != UNIFIED:
            self.controllers.add(controller)
            return
        wanted = [name for name in CONTROLLERS if name in _read(f"{parent}/cgroup.controllers").split()]
        residents = _read(f"{parent}/cgroup.procs").split()
        # A cgroup that hands controllers down may hold no process itself. We move none that is not ours.
        if wanted and (delegated or residents == [str(os.getpid())]):
            Path(f"{folder}-keeper").mkdir(exist_ok=True)
            for pid in residents:
                write_setting(f"{folder}-keeper/cgroup.procs", pid)
        # Memory goes first: beside resident processes it is refused, where the others would spoil the subtree.
        for name in wanted:
            for path in (parent, folder):
                write_setting(f"{path}/cgroup.subtree_control", f"+{name}")
            self.controllers.add(name)

    def create(self, key: str, limits: Limits) -> Cgroup:
        # A v1 cpu cgroup costs time to make and serves only the limit.
        names = [name for name in self.top.folders if name != "cpu" or limits.cpus]
        cgroup = Cgroup({name: f"{self.top.folders[name]}/{key}" for name in names})
        try:
            for folder in cgroup.folders.values():
                os.mkdir(folder)
            cgroup.limit(limits)
        except OSError:
            cgroup.remove()
            raise
        return cgroup

    def sweep(self, keep: set[str]) -> None:
        """Remove the empty cgroups that no capsule has."""
        for folder in self.top.folders.values():
            for child in Path(folder).iterdir():
                if child.name not in keep and child.is_dir():
                    with contextlib.suppress(OSError):
                        child.rmdir()

    def close(self) -> None:
        for folder in self.top.folders.values():
            with contextlib.suppress(OSError):
                os.rmdir(folder)

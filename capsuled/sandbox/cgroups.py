"""Cgroups, on v2, on v1 controllers, or on a host that gives us none.

Everything is made in one folder beneath the cgroup that the daemon started in or was delegated.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import trio
from msgspec import Struct

from capsule_client.wire.descriptors import closing
from capsule_client.wire.settings import Limits

from ..base.config import StartupError
from ..linux.mountinfo import mount_table
from ..linux.paths import write_setting

CONTROLLERS = ("memory", "pids", "cpu")
UNIFIED = ""
PERIOD_US = 100_000
REMOVAL_TRIES = 100


def _read(path: str) -> str:
    with closing(os.open(path, os.O_RDONLY)) as fd:
        return os.read(fd, 65536).decode()


def _field(path: str, name: str) -> int | None:
    try:
        words = _read(path).split()
        return int(words[words.index(name) + 1])
    except OSError, ValueError:
        return None


def folder_name(state: str) -> str:
    """Name the top folder after the state folder, so that each daemon has its own."""
    return f"capsuled-{hashlib.sha256(os.fsencode(state)).hexdigest()[:12]}"


def own_cgroups() -> Iterator[tuple[str, str]]:
    """Yield each controller with this process's folder in its hierarchy."""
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

    def limit_memory(self, limit: int) -> None:
        swap = self._path("memory", "memory.memsw.limit_in_bytes", "memory.swap.max")
        legacy = "memory" in self.folders
        has_swap = os.path.exists(swap)
        if legacy and has_swap:
            # On v1 this limit counts memory too, and may never be below the other.
            write_setting(swap, "-1")
        write_setting(self._path("memory", "memory.limit_in_bytes", "memory.max"), str(limit))
        if has_swap:
            write_setting(swap, str(limit if legacy else 0))

    def limit_processes(self, limit: int) -> None:
        # The init is not one of the capsule's processes.
        write_setting(self._path("pids", "pids.max", "pids.max"), str(limit + 1))

    def limit_cpus(self, limit: float) -> None:
        write_setting(self._path("cpu", "cpu.cfs_quota_us", "cpu.max"), str(round(limit * PERIOD_US)))

    def pids(self) -> list[int] | None:
        if not self.folders:
            return None
        return list(map(int, Path(next(iter(self.folders.values())), "cgroup.procs").read_bytes().split()))

    def tasks_files(self) -> list[str]:
        """List the files to which a process writes 0 to join on v1. Moving one thread needs no global lock."""
        return [f"{folder}/tasks" for name, folder in self.folders.items() if name != UNIFIED]

    def limiting(self) -> list[str]:
        """List the hierarchies that hold the limits."""
        return [name for name in self.folders if name != UNIFIED] or list(self.folders)

    def joining_files(self, *, to_outlive_us: bool = False) -> list[str]:
        """List the files to which a helper writes 0, so that its memory is charged to the capsule.

        Joining on v2 is slow, so that is left out unless it holds the memory limit, or the helper must outlive us.
        """
        needed = UNIFIED in self.folders and (to_outlive_us or "memory" not in self.folders)
        legacy = [f"{self.folders['memory']}/tasks"] if "memory" in self.folders else []
        return legacy + ([f"{self.folders[UNIFIED]}/cgroup.procs"] if needed else [])

    def open_memory_events(self) -> int | None:
        try:
            return os.open(self._path("memory", "memory.oom_control", "memory.events"), os.O_RDONLY)
        except OSError:
            return None

    def cpu_ms(self) -> int | None:
        used = _field(self._path(UNIFIED, "cpu.stat", "cpu.stat"), "usage_usec")
        return None if used is None else used // 1000

    def _used_bytes(self) -> int | None:
        try:
            return int(_read(self._path("memory", "memory.usage_in_bytes", "memory.current")))
        except OSError:
            return None

    def memory_bytes(self) -> int | None:
        """Return the memory in use, without the file cache that the kernel would give up first."""
        if (used := self._used_bytes()) is None:
            return None
        return max(0, used - (_field(self._path("memory", "memory.stat", "memory.stat"), "inactive_file") or 0))

    def held_bytes(self) -> int:
        """Return the memory that only the end of a process, or the removal of a file in memory, would free."""
        # The kernel's statistics can be seconds old, and only the total never is.
        path = self._path("memory", "memory.stat", "memory.stat")
        names = ("total_cache", "total_shmem") if "memory" in self.folders else ("file", "shmem")
        cached, shared = (_field(path, name) or 0 for name in names)
        return max(0, (self._used_bytes() or 0) - cached + shared)

    def freeze(self, frozen: bool) -> None:
        write_setting(f"{self.folders[UNIFIED]}/cgroup.freeze", str(int(frozen)))

    @property
    def can_freeze(self) -> bool:
        return UNIFIED in self.folders

    @property
    def _beside(self) -> str:
        """The cgroup in which the init waits while its capsule's is frozen."""
        return f"{self.folders[UNIFIED]}-init"

    def move_out(self, pid: int) -> None:
        """Move the init to a cgroup beside this one, which thaws it. This can block for tens of milliseconds."""
        os.makedirs(self._beside, exist_ok=True)
        write_setting(f"{self._beside}/cgroup.procs", str(pid))

    def is_init_out(self) -> bool:
        return self.can_freeze and os.path.isdir(self._beside)

    def move_back(self, pid: int) -> None:
        write_setting(f"{self.folders[UNIFIED]}/cgroup.procs", str(pid))
        os.rmdir(self._beside)

    def is_frozen(self) -> bool:
        return _field(f"{self.folders[UNIFIED]}/cgroup.events", "frozen") != 0

    async def remove_when_empty(self) -> None:
        """Remove the folders, and keep trying for a while, since a killed process takes a moment to leave."""
        for attempt in range(REMOVAL_TRIES):
            with contextlib.suppress(OSError):
                self.remove()
                return
            await trio.sleep(0.002 * attempt)

    def remove(self) -> None:
        for folder in [*self.folders.values(), self._beside] if self.can_freeze else self.folders.values():
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(folder)


class Cgroups:
    """The daemon's tree of cgroups: a top that limits all capsules, one for each owner, and one for each capsule."""

    def __init__(self, name: str, delegated: str | None, total_memory: int, user_memory: int) -> None:
        self.top = Cgroup({})
        self.controllers: set[str] = set()
        self._total_memory = total_memory
        self._user_memory = user_memory
        self._owners: dict[int, Cgroup] = {}
        for controller, own in own_cgroups():
            parent = os.path.normpath(os.path.join(own, delegated or ""))
            try:
                self._claim(controller, parent, f"{parent}/{name}", bool(delegated))
            except OSError as error:
                if delegated and controller == UNIFIED:
                    raise StartupError(f"cannot use the cgroup {parent}: {error.strerror}") from error
        self._limit_memory(self.top, total_memory)

    def _claim(self, controller: str, parent: str, folder: str, delegated: bool) -> None:
        """Make the top folder in one hierarchy and, on v2, hand the controllers down to it."""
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
        elif residents and os.path.exists(f"{parent}/cgroup.type"):
            return
        for name in wanted:
            for path in (parent, folder):
                write_setting(f"{path}/cgroup.subtree_control", f"+{name}")
            self.controllers.add(name)

    def most_memory(self, owner: int) -> int:
        """Return the highest memory limit that one of this owner's capsules can have."""
        return min(self._total_memory, self._user_memory) if owner else self._total_memory

    def memory_pools(self, owners: set[int]) -> dict[int | None, tuple[Cgroup, int]]:
        """List the cgroups in which capsules share a memory limit, with that limit: by owner, and under None all."""
        pools: dict[int | None, tuple[Cgroup, int]] = {None: (self.top, self._total_memory)}
        return pools | {owner: (self._of_owner(owner), self._user_memory) for owner in owners - {0}}

    def _limit_memory(self, cgroup: Cgroup, limit: int) -> None:
        if "memory" in self.controllers:
            # Capsules that are already there may be using more, and v1 then refuses.
            with contextlib.suppress(OSError):
                cgroup.limit_memory(limit)

    def _of_owner(self, owner: int) -> Cgroup:
        if owner not in self._owners:
            cgroup = Cgroup({name: f"{folder}/{owner}" for name, folder in self.top.folders.items()})
            for folder in cgroup.folders.values():
                os.makedirs(folder, exist_ok=True)
            for name in self.controllers - cgroup.folders.keys():
                write_setting(f"{cgroup.folders[UNIFIED]}/cgroup.subtree_control", f"+{name}")
            if owner:
                self._limit_memory(cgroup, self._user_memory)
            self._owners[owner] = cgroup
        return self._owners[owner]

    def create(self, owner: int, key: str, limits: Limits) -> Cgroup:
        cgroup = Cgroup({name: f"{folder}/{key}" for name, folder in self._of_owner(owner).folders.items()})
        try:
            for folder in cgroup.folders.values():
                os.mkdir(folder)
            if limits.memory_bytes:
                cgroup.limit_memory(limits.memory_bytes)
            if limits.processes and "pids" in self.controllers:
                cgroup.limit_processes(limits.processes)
            if limits.cpus:
                cgroup.limit_cpus(limits.cpus)
        except OSError:
            cgroup.remove()
            raise
        return cgroup

    def existing(self) -> list[Cgroup]:
        """List every folder that was made for a capsule, each as a `Cgroup` of its own."""
        tops = self.top.folders.items()
        return [Cgroup({name: str(path)}) for name, top in tops for path in Path(top).glob("*/*/")]

    def close(self) -> None:
        """Remove all that are empty. A start that failed may have left one, if its init was still dying."""
        for top in self.top.folders.values():
            for folder in (*Path(top).glob("*/*/"), *Path(top).glob("*/"), Path(top)):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

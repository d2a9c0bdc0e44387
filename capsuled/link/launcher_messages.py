"""What the daemon asks of the launcher. Both are always of one version."""

from collections.abc import Sequence
from typing import TypedDict

from .ops import IdRows, NoFields, Op


class Unshare(TypedDict):
    """Asks for a mount namespace and, if `new_user`, a user namespace."""

    new_user: bool


class Restart(TypedDict):
    """The command line with which the launcher replaces itself."""

    argv: list[str]


class LauncherSettings(TypedDict):
    """The settings of the launcher, which its inits and helpers inherit."""

    state: str
    # The host's system folders that capsules get as overlays, by the name of each part.
    host_parts: dict[str, str]
    ids: IdRows
    rootless: bool


class RootPart(TypedDict):
    """One overlay of a capsule's root."""

    name: str
    target: str
    # Top first, relative to the folder of the layers.
    lower: list[str]


class SandboxPlan(TypedDict):
    """All that an init needs to set itself up."""

    # The capsule's own, in the state folder.
    folder: str
    disk_bytes: int | None
    ids: IdRows
    parts: list[RootPart]
    # Pairs of a path on the host and its place inside, to mount read-only.
    binds: Sequence[Sequence[str]]
    # A file that lists the paths to cover, relative to the folder of the layers.
    hidden: str | None
    # Files to which the init writes 0 to join its cgroups of v1.
    cgroups: list[str]
    # The hierarchies to show under `/sys/fs/cgroup`, by controller; "" is v2.
    shown_cgroups: list[str]
    # RLIMIT_NPROC, where no cgroup limits the processes.
    processes: int | None
    shm_bytes: int


class StartInit(TypedDict):
    """Asks for a new sandbox."""

    plan: SandboxPlan


# The launcher's first three steps, in this order. A descriptor beside the first is a user namespace to join.
UNSHARE = Op[Unshare, None]("unshare")
RESTART = Op[Restart, None]("restart")
PREPARE = Op[LauncherSettings, None]("prepare")
# Each takes the new process's end of its link, and replies with its pid and a pidfd.
# An init also takes the socket that it listens on and, on v2, the folder of its cgroup.
START_INIT = Op[StartInit, int]("init")
START_HELPER = Op[NoFields, int]("helper")

"""What is stored of a capsule. Its variables are not, unless it asks for that: its init keeps them.

A new field needs a default. Any other change needs a migration, in `store/migrations.py`.
"""

import msgspec
from msgspec import Struct

from capsule_client.wire.capsules import CapsuleStatus, Start
from capsule_client.wire.services import ServiceStatus
from capsule_client.wire.settings import Limits, Mount, Network, Policy, SecretMount

from ..base.caller import Caller
from ..images.catalog import Image
from ..link.helper_messages import Disks
from ..link.state_paths import capsule_folder
from ..sandbox.cgroups import Cgroup
from ..sandbox.factory import Rootfs, SandboxSpec
from ..sandbox.freezer import FrozenTime
from .lifecycle import OVER, WITHOUT_FILES, State

# The start options that `CapsuleRecord.options` leaves out. Any other is stored as it was given, and forks inherit it.
NOT_KEPT = (
    # These must stay off the disk.
    *("variables", "commands"),
    # These belong to one capsule, or are acted on once.
    *("id", "name", "users", "packages", "auto_terminate"),
    # These have a field of their own, with their defaults filled in and later changes made.
    *("default_user", "directory", "limits", "policy", "network", "virtual_file_system_mounts", "secret_mounts"),
)


def options_to_keep(call: Start) -> Start:
    return Start(**{name: value for name, value in msgspec.structs.asdict(call).items() if name not in NOT_KEPT})


class Ending(Struct):
    """The status that a capsule ends with, and the reason in words."""

    status: CapsuleStatus
    why: str


class ClientProcess(Struct):
    """The process that a capsule ends with. Its start time tells it from a later one with the same pid."""

    pid: int
    started: int


class Restoring(Struct):
    """A restore that has begun: its checkpoint's name, and the secrets that the capsule had."""

    name: str
    secrets: list[SecretMount]


class Cell(Struct):
    """The newest request for a capsule's interpreter, which a repeat must not run again."""

    # The id of the interpreter's command.
    interpreter: str
    id: str
    # Where the request's output starts and ends in that command's.
    start: int
    end: int | None = None


class Mounted(Struct):
    """A volume or a host folder in a capsule."""

    mount: Mount
    # The host's files are always used with the rights of whoever mounted them.
    caller: Caller
    # Names the folder of an overlay's changes.
    key: str
    # When it was mounted, in nanoseconds since the epoch.
    since: int
    # The volume's key.
    volume: str | None = None
    # For an overlay of a host folder, what that was when it was mounted. The inode shows when the host replaces it.
    inode: int = 0
    is_file: bool = False
    is_git_folder: bool = False
    # The layer that is its stored copy, unless it has a copy of its own, and the boot in which that was chosen.
    stored: str | None = None
    boot_id: str = ""
    # Whether it is still mounted as version 0.1.0 did it, on the host folder itself.
    is_direct: bool = False
    # Whether an apply is under way, or was cut short.
    applying: bool = False

    @property
    def is_overlay(self) -> bool:
        return self.mount.mode == "overlay"

    @property
    def is_host_overlay(self) -> bool:
        return self.is_overlay and self.mount.host_path is not None

    @property
    def has_own_copy(self) -> bool:
        return self.mount.own_copy or self.is_file

    @property
    def target(self) -> str:
        return self.mount.target or ""


class CapsuleRecord(Struct, omit_defaults=True):
    id: str
    owner: int
    # Names its folders, since an id is unique only for one owner and may be used again.
    key: str
    # A hash of the request that started it, by which a repeat is recognised.
    fingerprint: str
    # Times are nanoseconds since the epoch.
    created: int
    options: Start
    # Its image, as that was at the start.
    base: Image
    default_user: str
    directory: str
    limits: Limits
    policy: Policy
    network: Network
    name: str | None = None
    client: ClientProcess | None = None

    # Only `Lifecycle` writes this.
    state: State = "starting"
    host_layer: str | None = None
    cgroup: Cgroup = msgspec.field(default_factory=lambda: Cgroup({}))
    boot_id: str = ""
    # The default user's uid and gid.
    account: tuple[int, int] = (0, 0)
    started: int | None = None
    # Set as soon as the end is decided, so that a later daemon completes it.
    ending: Ending | None = None
    ended: int | None = None
    mounts: list[Mounted] = []
    # Overlays whose changes can still be applied.
    unmounted: list[Mounted] = []
    secrets: list[SecretMount] = []
    # Whether its init masks secrets in the output.
    masking: bool = False
    # What it had used when it ended.
    cpu_ms: int | None = None
    users: list[str] = []
    packages: list[str] = []
    # Whether it is one step of a build, which is of no use once the daemon has gone.
    is_build_step: bool = False
    service: ServiceStatus | None = None
    is_paused: bool = False
    frozen: FrozenTime = msgspec.field(default_factory=FrozenTime)
    # The variables that its image does not give it. Their values are here only with `storeVariables`.
    variable_names: list[str] = []
    stored_variables: dict[str, str] = {}
    has_checkpoints: bool = False
    restoring: Restoring | None = None
    cell: Cell | None = None

    @property
    def status(self) -> CapsuleStatus:
        """Its state, as the protocol shows it."""
        if self.state in OVER and self.ending:
            return self.ending.status
        return "Running" if self.started else "New"

    @property
    def has_files(self) -> bool:
        return self.state not in WITHOUT_FILES

    @property
    def layers(self) -> tuple[str, ...]:
        return (*self.base.layers, self.host_layer) if self.host_layer else tuple(self.base.layers)

    @property
    def overlays(self) -> list[Mounted]:
        """The mounts that keep changes apart, also those that were unmounted."""
        return [mounted for mounted in (*self.mounts, *self.unmounted) if mounted.is_overlay]

    @property
    def stored_copies(self) -> list[str]:
        """The layers beneath its overlays of host folders."""
        return [mounted.stored for mounted in self.overlays if mounted.stored]

    @property
    def disks(self) -> Disks:
        """What a helper must mount to see its files."""
        return [(capsule_folder(self.key), self.limits.disk_bytes)] if self.limits.disk_bytes else []

    @property
    def rootfs(self) -> Rootfs:
        return Rootfs(self.layers, self.base.on_host, self.base.daemon_uid)

    @property
    def sandbox_spec(self) -> SandboxSpec:
        return SandboxSpec(self.owner, self.rootfs, self.limits)


decode_capsule = msgspec.json.Decoder(CapsuleRecord).decode

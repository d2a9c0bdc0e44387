"""What is stored of a capsule. Its variables are not: its init keeps them."""

import msgspec
from msgspec import Struct

from capsule_client.wire.capsules import CapsuleStatus
from capsule_client.wire.settings import Limits, Mount, Network, Policy, SecretMount

from ..base.caller import Caller
from ..images.catalog import Image
from ..sandbox.cgroups import Cgroup
from ..sandbox.factory import Rootfs


class Ending(Struct):
    status: CapsuleStatus
    why: str


class Client(Struct):
    """A process, told from a later one with its pid by when it started."""

    pid: int
    started: int


class Mounted(Struct):
    mount: Mount
    # The host's files are always used with the rights of whoever mounted them.
    caller: Caller
    key: str
    since: int
    volume: str | None = None
    inode: int = 0
    # Whether an apply is under way, or was cut short.
    applying: bool = False


class CapsuleRecord(Struct, omit_defaults=True):
    id: str
    owner: int
    # Names its folders, since an id is unique only for one owner and may be used again.
    key: str
    fingerprint: str
    created: int
    image: str
    base: Image
    default_user: str
    directory: str
    limits: Limits
    policy: Policy
    network: Network
    name: str | None = None
    labels: dict[str, str] = {}
    ephemeral: bool = False
    # In ticks.
    maximum_duration: int | None = None
    idle_timeout: int | None = None
    client: Client | None = None

    status: CapsuleStatus = "New"
    host_layer: str | None = None
    # Whether its files have been removed.
    discarded: bool = False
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
    masking: bool = False
    # What it had used when it ended.
    cpu_ms: int | None = None
    users: list[str] = []
    packages: list[str] = []

    @property
    def layers(self) -> tuple[str, ...]:
        return (*self.base.layers, self.host_layer) if self.host_layer else tuple(self.base.layers)

    @property
    def overlays(self) -> list[Mounted]:
        """The mounts that keep changes apart, also those that were unmounted."""
        return [mounted for mounted in (*self.mounts, *self.unmounted) if mounted.mount.mode == "overlay"]

    @property
    def disks(self) -> list[tuple[str, int]]:
        """What a helper must mount to see its files."""
        return [(f"capsules/{self.key}", self.limits.disk_bytes)] if self.limits.disk_bytes else []

    @property
    def rootfs(self) -> Rootfs:
        return Rootfs(self.layers, self.base.on_host, self.base.anchor)


decode_capsule = msgspec.json.Decoder(CapsuleRecord).decode

"""The methods that start, inspect and end capsules."""

from typing import Literal

from .base import Answer, Call, Count, Listing, Name, OnCapsule, Text, Uuid, Variables, Word
from .commands import Milliseconds
from .results import CapsuleProcessCommand
from .settings import CapsuleProcessCommandInput, Limits, Mount, Network, PackageName, Policy, SecretMount, User
from .times import Timespan

CapsuleStatus = Literal["New", "Running", "Finished", "Error", "Killed"]


class CapsuleSummary(Answer):
    """A capsule, without its queue."""

    id: str
    name: str | None
    labels: dict[str, str]
    image: str
    status: CapsuleStatus
    failure_details: str | None
    default_user: str
    directory: str
    hostname: str
    date_created: str
    date_started: str | None
    date_ended: str | None
    network: Network
    limits: Limits
    virtual_file_system_mounts: list[Mount]
    # Those whose changes can still be listed and applied.
    unmounted_overlays: list[Mount]
    secret_mounts: list[SecretMount]
    created_users: list[str]
    installed_packages: list[str]
    owner: int


class CapsuleProcess(CapsuleSummary):
    """A capsule and the newest 100 entries of its queue."""

    commands: list[CapsuleProcessCommand]


class Start(Call[CapsuleProcess]):
    """Start a capsule, and answer once its sandbox is up."""

    method = "capsuleRuns.start"
    id: Uuid | None = None
    name: Name | None = None
    labels: dict[Word, Text] = {}
    image: Word = "host"
    default_user: Word | Count | None = None
    directory: Word | None = None
    variables: Variables = {}
    network: Network | None = None
    limits: Limits | None = None
    policy: Policy | None = None
    virtual_file_system_mounts: list[Mount] = []
    secret_mounts: list[SecretMount] = []
    users: list[User] = []
    packages: list[PackageName] = []
    commands: list[CapsuleProcessCommandInput] = []
    auto_terminate: bool = False
    maximum_duration: Timespan | None = None
    idle_timeout: Timespan | None = None
    ends_with_client: bool = False
    ephemeral: bool = False


class Get(OnCapsule[CapsuleProcess]):
    """Answer a capsule as it is now."""

    method = "capsuleRuns.get"


class ListCapsules(Listing[CapsuleSummary]):
    """List the caller's capsules, oldest first."""

    method = "capsuleRuns.list"
    status: CapsuleStatus | None = None
    labels: dict[Word, Text] = {}


class WaitCapsule(OnCapsule[CapsuleProcess]):
    """Answer once the capsule has ended or the wait is over."""

    method = "capsuleRuns.wait"
    wait_ms: Milliseconds | None = None


class Kill(OnCapsule[CapsuleProcess]):
    """End a capsule with no grace."""

    method = "capsuleRuns.kill"


class Delete(OnCapsule[None]):
    """Kill a capsule if need be, then forget its records, output and files."""

    method = "capsuleRuns.delete"


class GetCommand(OnCapsule[CapsuleProcessCommand]):
    """Answer an entry of the queue once it is final or the wait is over."""

    method = "capsuleRuns.getCommand"
    command_id: Word
    wait_ms: Milliseconds = 0


class ProcessStats(Answer):
    pid: int
    command: str
    cpu_ms: int
    memory_bytes: int


class Stats(Answer):
    cpu_ms: int | None
    memory_bytes: int
    process_count: int
    disk_bytes: int
    processes: list[ProcessStats]


class GetStats(OnCapsule[Stats]):
    """Answer what a capsule is using, and its processes."""

    method = "capsuleRuns.stats"

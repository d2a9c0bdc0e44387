"""The methods that start, inspect and end capsules."""

from typing import Literal

from .base import Answer, Call, CapsuleVariables, Count, Listing, Name, OnCapsule, Text, Uuid, Word
from .commands import Milliseconds, WaitMs
from .results import CapsuleProcessCommand
from .services import Service, ServiceStatus, Tmpfs, Ulimit
from .settings import (
    CapsuleProcessCommandInput,
    HostName,
    Limits,
    Mount,
    Network,
    OwnHostName,
    PackageName,
    Policy,
    SecretMount,
    User,
)
from .times import Timespan

CapsuleStatus = Literal["New", "Running", "Finished", "Error", "Killed"]


class Copying(Answer):
    """The progress of the first copy of a host folder."""

    host_path: str
    done: int
    """How many of its files and folders have been copied."""
    total: int


class ForwardedPort(Answer):
    """A port of the host that leads into a capsule."""

    host: str
    host_port: int
    port: int


class CapsuleSummary(Answer, kw_only=True):
    """A capsule, without its queue."""

    id: str
    name: str | None
    labels: dict[str, str]
    image: str
    """The image that it was started from."""
    status: CapsuleStatus
    failure_details: str | None
    """Why it ended, if its status is `Error`."""
    default_user: str
    """The user that commands run as unless they name another."""
    directory: str
    """The working directory of commands, where relative paths start."""
    hostname: str
    date_created: str
    date_started: str | None
    date_ended: str | None
    network: Network
    limits: Limits
    """The limits in force. One that is null is not enforced."""
    virtual_file_system_mounts: list[Mount]
    """The volumes and host folders that are mounted."""
    unmounted_overlays: list[Mount]
    """Overlays that were unmounted, and whose changes can still be listed and applied."""
    secret_mounts: list[SecretMount]
    created_users: list[str]
    """The users that were added to it, or to the capsule that its image was made from."""
    installed_packages: list[str]
    """The packages that were installed in it, or in the capsule that its image was made from."""
    owner: int
    """The uid of the user who started it."""
    copying: Copying | None = None
    """How far the copy of a host folder is, while an overlay of one is being mounted."""
    service: ServiceStatus | None = None
    """How its main process is doing, if it has one."""
    paused: bool = False
    """Whether its processes are held still until `capsuleRuns.resume`."""
    ports: list[ForwardedPort] = []


class CapsuleProcess(CapsuleSummary, kw_only=True):
    """A capsule and the newest 100 entries of its queue."""

    commands: list[CapsuleProcessCommand]
    """The newest 100 entries of its queue."""


class Start(Call[CapsuleProcess]):
    """Start a capsule, and answer once its sandbox is up."""

    method = "capsuleRuns.start"
    id: Uuid | None = None
    """A UUID for the new capsule, which makes the request safe to repeat. By default the daemon picks one."""
    name: Name | None = None
    """A name to use instead of the id. None of the caller's other live capsules may have it."""
    labels: dict[Word, Text] = {}
    """Keys and values to find it by in `capsuleRuns.list`."""
    image: Word = "host"
    """An imported image, a snapshot, or `host` for the host's own programs."""
    default_user: Word | Count | None = None
    """The name or uid that commands run as unless they name another; by default, the image's user."""
    directory: Word | None = None
    """The working directory, which is made if missing; by default the image's, else `/workspace`."""
    variables: CapsuleVariables = {}
    """Environment variables for every command."""
    network: Network | None = None
    """What it may reach; by default, only its own loopback."""
    limits: Limits | None = None
    """How much memory, CPU and disk, and how many processes, it may use."""
    policy: Policy | None = None
    """What it refuses to run. The stricter of this and the daemon's own policy wins."""
    virtual_file_system_mounts: list[Mount] = []
    """Volumes and host folders to mount before anything runs."""
    secret_mounts: list[SecretMount] = []
    """Stored secrets to mount before anything runs."""
    users: list[User] = []
    """Users to add first. If one cannot be added, the capsule ends in `Error`."""
    packages: list[PackageName] = []
    """Packages to install after the users. If one cannot be installed, the capsule ends in `Error`."""
    commands: list[CapsuleProcessCommandInput] = []
    """Shell commands to queue after the users and packages."""
    auto_terminate: bool = False
    """Terminate it once the users, packages and commands of this request are done."""
    maximum_duration: Timespan | None = None
    """Terminate it this long after it started."""
    idle_timeout: Timespan | None = None
    """Terminate it after this long with no command, file call or open forwarded connection."""
    ends_with_client: bool = False
    """Terminate it when the calling process exits. Closing the connection does not count."""
    ephemeral: bool = False
    """Remove its files as soon as it ends."""
    hostname: OwnHostName | None = None
    """What it calls itself; by default, `capsule`. Its neighbours on a private network can call it that too."""
    extra_hosts: dict[HostName, Word] = {}
    """Names to add to its `/etc/hosts`, each with its address."""
    tmpfs: list[Tmpfs] = []
    """Folders in memory to mount."""
    ulimits: list[Ulimit] = []
    """Limits on each of its processes."""
    service: Service | None = None
    """A main process to run, after the users and packages."""
    home: Word | None = None
    """A folder to give to the default user, and to set `HOME` to. It is made if missing."""
    store_variables: bool = False
    """Keep its variables on the disk, for the daemon alone to read, so that a resume needs none."""
    stop_on_failure: bool = False
    """End it in `Error` when a sequential entry of its queue fails, so that no later one runs."""


class Pause(OnCapsule[CapsuleProcess]):
    """Hold a capsule's processes still. New commands wait, and no deadline comes nearer."""

    method = "capsuleRuns.pause"


class Resume(OnCapsule[CapsuleProcess]):
    """Let a paused capsule go on, or start an ended one again on its files, with its id, name and history."""

    method = "capsuleRuns.resume"
    variables: CapsuleVariables = {}
    """Environment variables for every command. An ended capsule needs all that it had, unless they were stored."""
    network: Network | None = None
    """What it may reach; by default, what it could."""
    limits: Limits | None = None
    """Its new limits, of which `diskBytes` must stay as it was; by default, those that it had."""
    policy: Policy | None = None
    """Its new policy; by default, the one that it had."""
    keep_mounts: list[Name] | None = None
    """The names of the mounts and mounted secrets to keep; by default, all. The others are unmounted."""
    forget_variables: bool = False
    """Give it only `variables`, whatever it had."""


class Get(OnCapsule[CapsuleProcess]):
    """Answer a capsule as it is now."""

    method = "capsuleRuns.get"
    with_commands: bool = True
    """Whether to fill `commands`, which takes most of the time once the queue is long."""


class Rename(OnCapsule[CapsuleProcess]):
    """Give a capsule another name. On a private network it answers to the old one until it is resumed."""

    method = "capsuleRuns.rename"
    name: Name
    """The new name. None of its owner's other live capsules may have it."""


class ListCapsules(Listing[CapsuleSummary]):
    """List the caller's capsules, oldest first."""

    method = "capsuleRuns.list"
    status: CapsuleStatus | None = None
    """List only capsules with this status."""
    labels: dict[Word, Text | None] = {}
    """List only capsules that have all of these labels. Null matches any value."""
    own: bool = False
    """For root, who sees every user's: only its own."""


class WaitCapsule(OnCapsule[CapsuleProcess]):
    """Answer once the capsule has ended or the wait is over."""

    method = "capsuleRuns.wait"
    wait_ms: WaitMs | None = None


class Kill(OnCapsule[CapsuleProcess]):
    """End a capsule at once, with SIGKILL and no SIGTERM before it."""

    method = "capsuleRuns.kill"


class Delete(OnCapsule[None]):
    """Kill a capsule if it is live, then remove its records, output and files."""

    method = "capsuleRuns.delete"


class GetCommand(OnCapsule[CapsuleProcessCommand]):
    """Answer an entry of the queue once it is final or the wait is over."""

    method = "capsuleRuns.getCommand"
    command_id: Word
    """The entry's id, or the start of it."""
    wait_ms: Milliseconds = 0
    """How long to wait for the entry to end, in milliseconds. 0 answers at once."""


class ProcessStats(Answer):
    """What one process is using."""

    pid: int
    """Its pid inside the capsule."""
    command: str
    """Its command line, cut to 1,000 characters."""
    cpu_ms: int
    """Its CPU time, with that of the children it has waited for."""
    memory_bytes: int
    """Its resident memory."""


class Stats(Answer):
    """What a capsule is using."""

    cpu_ms: int | None
    """The CPU time used since it started, or null if that is not known."""
    memory_bytes: int
    process_count: int
    disk_bytes: int
    """The size of what it has written to its own files and overlays."""
    processes: list[ProcessStats]


class GetStats(OnCapsule[Stats]):
    """Answer what a capsule is using, and its processes."""

    method = "capsuleRuns.stats"


class WaitForService(OnCapsule[CapsuleProcess]):
    """Answer once a capsule's main process has come this far, or the capsule has ended."""

    method = "capsuleRuns.waitForService"
    until: Literal["started", "healthy", "ended"] = "healthy"
    """`healthy` is also over when it is unhealthy and, if it has no health check, when it has started."""
    wait_ms: WaitMs | None = None


class StartService(OnCapsule[CapsuleProcess]):
    """Start a main process that is `held`, and answer once it has started or failed to."""

    method = "capsuleRuns.startService"


class StopService(OnCapsule[CapsuleProcess]):
    """Send a capsule's main process its stop signal, and end the capsule once that has ended or its grace is over."""

    method = "capsuleRuns.stopService"
    grace_ms: Count | None = None
    """How long it has; by default, its `stopGraceMs`."""

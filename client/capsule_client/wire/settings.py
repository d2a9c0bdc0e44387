"""The parts of a start request."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .base import END, MIB, Identifier, Name, Params, Text, Word
from .errors import InvalidParams
from .times import Timespan

UserName = Annotated[str, Meta(pattern=rf"^[A-Za-z_][A-Za-z0-9_.-]*{END}", max_length=32)]
# With a version, architecture or release, as the package managers write them. Never an option
# or a path, and never with a last "-", which apt reads as "remove".
PackageName = Annotated[str, Meta(pattern=rf"^[A-Za-z0-9_][A-Za-z0-9_.+:=~@/^-]*(?<!-){END}", max_length=256)]
HOST_NAME = rf"^[A-Za-z0-9_][A-Za-z0-9_-]{{0,62}}(\.[A-Za-z0-9_-]{{1,63}})*{END}"
HostName = Annotated[str, Meta(pattern=HOST_NAME, max_length=253)]
# The kernel takes no longer one.
OwnHostName = Annotated[str, Meta(pattern=HOST_NAME, max_length=64)]
SecretHosts = Annotated[list[Word], Meta(max_length=64)]
NetworkMode = Literal["none", "allowlist", "full"]
MountMode = Literal["readOnly", "readWrite", "overlay"]
Patterns = Annotated[list[Word], Meta(max_length=1000)]
Ignored = Any
"""Ignored. It is accepted so that an entry of a queue can be sent back as it is."""


class Limits(Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    """How much a capsule may use. Giving a limit that the host cannot enforce is an error."""

    memory_bytes: Annotated[int, Meta(ge=8 * MIB, le=2**53)] | None = None
    """The most memory for all of its processes together; by default, half the host's."""
    cpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None
    """How many cores' worth of CPU time it may use, such as 0.5."""
    processes: Annotated[int, Meta(ge=1, le=4_000_000)] | None = None
    """The most processes and threads at one time; by default, 4,096."""
    disk_bytes: Annotated[int, Meta(ge=4 * MIB, le=2**43)] | None = None
    """The room for what it writes to its own files and overlays. Its image and volumes do not count."""
    shm_bytes: Annotated[int, Meta(ge=4096, le=2**53)] | None = None
    """The size of its `/dev/shm`; by default, half of its memory."""

    def __post_init__(self) -> None:
        # JSON would carry it as null, which is no limit.
        if isinstance(self.cpus, float) and not math.isfinite(self.cpus):
            raise InvalidParams(f"`cpus` must be a number of cores, not {self.cpus}")


class Policy(Params):
    """What a capsule refuses to do."""

    deny: list[Word] = []
    """Glob patterns. A command whose whole line matches one is blocked."""
    allow_elevated: bool = True
    """Whether commands and file calls may act as the capsule's root, and users be given sudo to it."""
    allow_package_network: bool = True
    """Whether installing a package may reach the image's package sources, in any network mode."""


class Membership(Params):
    """A place on a private network. The network is made for its first member."""

    name: Name
    """The network's name. Each user has networks of their own."""
    aliases: Annotated[list[HostName], Meta(max_length=64)] = []
    """What the other members can call the capsule, beside its name and its host name."""


class Network(Params):
    """What a capsule may reach."""

    mode: NetworkMode
    """`none` is only its own loopback. `allowlist` adds the hosts in `allow`, over TCP. `full` is everything but the
    host's loopback and link-local addresses.
    """
    allow: list[Word] = []
    """For `allowlist`: each a `host`, `*.domain` or `*`, on ports 80 and 443 unless `:port` or `:*` follows. A wildcard
    reaches only public addresses. `localhost` is the host's.
    """
    join: Annotated[list[Membership], Meta(max_length=32)] = []
    """The private networks that it is on, in any mode. They add no way out."""


class Mount(Params):
    """A volume, or a folder or file of the host's, to mount in a capsule."""

    mount_name: Name
    """A name for the mount, unique within the capsule."""
    volume: Name | None = None
    """The name of a volume, which is made on first use. Give either this or `hostPath`."""
    host_path: Word | None = None
    """The absolute path of a folder or a regular file on the daemon's host. Give either this or `volume`."""
    mode: MountMode | None = None
    """By default `readWrite` for a volume and `readOnly` for a host folder. With `overlay`, writes stay in the capsule.
    """
    target: Word | None = None
    """Where it appears in the capsule; by default, `/mnt/<mountName>`."""
    as_host_root: bool = False
    """Allow `readWrite` on a folder that the host's root owns, where the capsule then writes as root."""
    own_copy: bool = False
    """For an overlay of a host folder: give the capsule a whole copy, instead of a layer on one that capsules share.
    It takes more space, and is as fast as a plain folder. Its folders can be renamed without root too.
    """
    hide: Patterns = []
    """What the capsule does not get of a host folder. For an overlay these are patterns as in `.gitignore`, where `!`
    shows a path again. Otherwise they are paths within the folder, which then appear empty.
    """
    hide_ignored: Patterns = []
    """For an overlay: patterns of files to hide if git ignores them, or if they are in no repository."""
    hide_git_logins: bool = False
    """For an overlay: leave the passwords in addresses, and `extraHeader` lines, out of each repository's config."""
    ignore: Patterns = []
    """For an overlay: patterns that git is taken to ignore too, such as those of the caller's own ignore file."""
    populate: bool = False
    """For a volume: if it is new, fill it with what the image has at `target`, as Docker does."""


class SecretMount(Params):
    """A stored secret to mount in a capsule."""

    mount_name: Name
    """A name for the mount. The secret appears as the file `/mnt/secrets/<mountName>`."""
    secret_name: Name
    """The name that it was stored under with `secrets.set`."""
    user: Word | None = None
    """The user who may read it; by default, the capsule's default user."""
    variable: Identifier | None = None
    """Also set it as this environment variable, for that user's commands."""
    redact: bool = True
    """Show each of its lines of eight bytes or more as `***` in all later output."""
    hosts: SecretHosts = []
    """If given, the capsule gets only a placeholder, and may reach these hosts. Each is a `host`, on port 443 unless
    `:port` follows. The value takes the placeholder's place in the headers of HTTPS requests to them.
    """


class User(Params):
    """A user to add to a capsule."""

    username: UserName
    """The user's name."""
    sudo_as_users: list[UserName] = []
    """Whom it may act as through sudo, which the image must have. To take sudo away, give only its own `username`."""


class CapsuleProcessCommandInput(Params):
    """Shell text to queue at the start. Only the first four fields are read."""

    command: Text
    """Shell text for `bash -c`, or for `sh -c` where there is no bash."""
    arguments: list[Text] | None = None
    """Words that are quoted and added to the end of the text."""
    run_as_user: Word | None = None
    """The user to run as; by default, the capsule's default user."""
    maximum_duration: Timespan | None = None
    """Stop it this long after it starts; by default, five minutes."""
    id: Ignored = None
    operation_type: Ignored = None
    status: Ignored = None
    output_standard: Ignored = None
    output_error: Ignored = None
    exit_code: Ignored = None
    failure_details: Ignored = None
    is_async: Ignored = None
    date_queued: Ignored = None
    date_started: Ignored = None
    date_ended: Ignored = None
    output_standard_full_length: Ignored = None
    output_error_full_length: Ignored = None
    timed_out: Ignored = None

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
NetworkMode = Literal["none", "allowlist", "full"]
MountMode = Literal["readOnly", "readWrite", "overlay"]


class Limits(Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    memory_bytes: Annotated[int, Meta(ge=8 * MIB, le=2**53)] | None = None
    cpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None
    processes: Annotated[int, Meta(ge=1, le=4_000_000)] | None = None
    disk_bytes: Annotated[int, Meta(ge=4 * MIB, le=2**43)] | None = None

    def __post_init__(self) -> None:
        # JSON would carry it as null, which is no limit.
        if isinstance(self.cpus, float) and not math.isfinite(self.cpus):
            raise InvalidParams(f"`cpus` must be a number of cores, not {self.cpus}")


class Policy(Params):
    deny: list[Word] = []
    allow_elevated: bool = True
    allow_package_network: bool = True


class Network(Params):
    mode: NetworkMode
    allow: list[Word] = []


class Mount(Params):
    """A volume or a host folder."""

    mount_name: Name
    volume: Name | None = None
    host_path: Word | None = None
    mode: MountMode | None = None
    target: Word | None = None
    as_host_root: bool = False


class SecretMount(Params):
    mount_name: Name
    secret_name: Name
    user: Word | None = None
    variable: Identifier | None = None
    redact: bool = True


class User(Params):
    username: UserName
    sudo_as_users: list[UserName] = []


class CapsuleProcessCommandInput(Params):
    """Shell text to queue at the start. Only the first four fields are read."""

    command: Text
    arguments: list[Text] | None = None
    run_as_user: Word | None = None
    maximum_duration: Timespan | None = None
    id: Any = None
    operation_type: Any = None
    status: Any = None
    output_standard: Any = None
    output_error: Any = None
    exit_code: Any = None
    failure_details: Any = None
    is_async: Any = None
    date_queued: Any = None
    date_started: Any = None
    date_ended: Any = None
    output_standard_full_length: Any = None
    output_error_full_length: Any = None
    timed_out: Any = None

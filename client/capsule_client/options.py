"""The keyword arguments of `start`, `run` and `spawn`: the protocol's parameters, in snake case."""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import IO, Any, TypedDict

import msgspec

from .abort import AbortSignal
from .terminal import Terminal
from .wire.capsules import Start
from .wire.commands import Channel, Run, Schedule
from .wire.errors import InvalidParams
from .wire.images import LOCAL_KINDS
from .wire.settings import CapsuleProcessCommandInput, Limits, Mount, Network, Policy, SecretMount, User
from .wire.times import TICKS_PER_SECOND, format_timespan

Path = str | os.PathLike[str]
CommandLine = str | Sequence[Path]
# Seconds, or the protocol's `[d.]hh:mm:ss`.
Duration = float | timedelta | str
Source = IO[bytes] | IO[str] | Iterable[bytes | str] | AsyncIterable[bytes | str] | bytes | str


class StartOptions(TypedDict, total=False):
    id: str
    name: str | None
    labels: Mapping[str, str]
    image: str
    default_user: str | int | None
    directory: Path | None
    variables: Mapping[str, str]
    network: Network | None
    limits: Limits | None
    policy: Policy | None
    mounts: Sequence[Mount]
    secret_mounts: Sequence[SecretMount]
    users: Sequence[User]
    packages: Sequence[str]
    commands: Sequence[str | CapsuleProcessCommandInput]
    auto_terminate: bool
    maximum_duration: Duration | None
    idle_timeout: Duration | None
    ends_with_client: bool
    ephemeral: bool


class CommandOptions(TypedDict, total=False):
    id: str
    directory: Path | None
    variables: Mapping[str, str]
    user: str | int | None
    elevated: bool
    deadline_ms: int
    grace_ms: int
    retain: int
    interactive: bool
    rows: int
    columns: int
    schedule: Schedule | None
    shell: str | None
    kill_leftovers: bool
    output_limit_bytes: int
    policy_context: Mapping[str, Any]
    snapshot_binding: Mapping[str, Any]


class SpawnOptions(CommandOptions, total=False):
    stdin: str | None
    input: bool


class RunOptions(CommandOptions, total=False):
    stdin: str | bytes | None
    input: Source | None
    terminal: Terminal | None
    observe: Callable[[Channel, str], object] | None
    signal: AbortSignal | None
    check: bool


def new_id() -> str:
    """Every call that makes something carries one, so that it can be repeated. `uuid` is slow to import."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


def timespan(duration: Duration | None) -> str | None:
    if duration is None or isinstance(duration, str):
        return duration
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not 0 <= seconds < 10**11:
        raise InvalidParams(f"{duration!r} is not a duration")
    return format_timespan(round(seconds * TICKS_PER_SECOND))


def listed[T](name: str, items: Iterable[T]) -> list[T]:
    if isinstance(items, str):
        raise InvalidParams(f"`{name}` takes a list, such as [{items[:100]!r}]")
    return [*items]


def absolute(mount: Mount) -> Mount:
    """The daemon does not share our working directory."""
    if not isinstance(mount, Mount) or mount.host_path is None:
        return mount
    return msgspec.structs.replace(mount, host_path=os.path.abspath(mount.host_path))


def absolute_source(source: str) -> str:
    kind, _, path = source.partition(":")
    if kind in LOCAL_KINDS:
        return f"{kind}:{os.path.join(os.getcwd(), os.path.expanduser(path))}"
    return source if source.startswith("docker://") else os.path.abspath(source)


def start_call(options: StartOptions) -> Start:
    fields: dict[str, Any] = {"id": new_id(), **options}
    fields["virtual_file_system_mounts"] = [absolute(mount) for mount in listed("mounts", fields.pop("mounts", []))]
    commands = listed("commands", fields.get("commands", []))
    fields["commands"] = [CapsuleProcessCommandInput(item) if isinstance(item, str) else item for item in commands]
    for name in ("maximum_duration", "idle_timeout"):
        fields[name] = timespan(fields.get(name))
    return Start(**fields)


def run_call(capsule_id: str, command: CommandLine, fields: dict[str, Any]) -> Run:
    fields["id"] = fields.get("id") or new_id()
    if isinstance(command, str):
        return Run(capsule_id, command=command, **fields)
    if not command:
        raise InvalidParams("the command is an empty list")
    program, *arguments = (os.fspath(word) for word in command)
    return Run(capsule_id, program, arguments, **fields)

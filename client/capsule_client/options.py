"""The keyword arguments of `start`, `run` and `spawn`.

They repeat the fields of `wire.capsules.Start` and `wire.commands.Run`, which describe them, with the looser types that
callers may pass. A unit test fails if one is missing.
"""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import IO, Any, TypedDict

from .abort import AbortSignal
from .terminal import Terminal
from .wire.commands import Channel, Schedule
from .wire.services import Service, Tmpfs, Ulimit
from .wire.settings import CapsuleProcessCommandInput, Limits, Mount, Network, Policy, SecretMount, User

Path = str | os.PathLike[str]
CommandLine = str | Sequence[Path]
# Seconds, or the protocol's `[d.]hh:mm:ss`.
Duration = float | timedelta | str
Source = IO[bytes] | IO[str] | Iterable[bytes | str] | AsyncIterable[bytes | str] | bytes | str


class StartOptions(TypedDict, total=False):
    """The keyword arguments of `start`. `mounts` is the protocol's `virtualFileSystemMounts`."""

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
    home: Path | None
    hostname: str | None
    extra_hosts: Mapping[str, str]
    tmpfs: Sequence[Tmpfs]
    ulimits: Sequence[Ulimit]
    service: Service | None
    store_variables: bool
    stop_on_failure: bool


class CommandOptions(TypedDict, total=False):
    """The keyword arguments that `run` and `spawn` share."""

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
    """The keyword arguments of `spawn`."""

    stdin: str | None
    input: bool
    """Keep the command's input open for `write`."""


class RunOptions(CommandOptions, total=False):
    """The keyword arguments of `run`."""

    stdin: str | bytes | None
    """Text or bytes for the command's input, of any size."""
    input: Source | None
    """A file or an iterator to send after `stdin`, as fast as the command reads."""
    terminal: Terminal | None
    """Streams to connect to the command."""
    observe: Callable[[Channel, str], object] | None
    """A function to call with each piece of output, as `(channel, text)`."""
    signal: AbortSignal | None
    """A signal whose `abort` cancels the command."""
    check: bool
    """Raise `CommandFailed` unless the command exits with 0."""

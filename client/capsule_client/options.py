"""The keyword arguments of `start`, `run` and `spawn`: the protocol's parameters, in snake case."""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import IO, Any, TypedDict

from .abort import AbortSignal
from .terminal import Terminal
from .wire.commands import Channel, Schedule
from .wire.settings import CapsuleProcessCommandInput, Limits, Mount, Network, Policy, SecretMount, User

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

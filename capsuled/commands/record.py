"""What is stored of an entry. Never the values of its variables or its input."""

import hashlib
import shlex
from typing import Any

import msgspec
from msgspec import Struct

from capsule_client.wire.commands import DEFAULT_GRACE_MS, DEFAULT_OUTPUT_LIMIT, DEFAULT_RETAIN, Schedule
from capsule_client.wire.results import EndReason, FailedStep, OperationType, ProcessCleanup

from ..base.caller import Caller


class Summary(Struct, frozen=True, omit_defaults=True):
    """A command's output, up to some offset. Pairs are for stdout and stderr."""

    size: int = 0
    lines: int = 0
    sha256: str = hashlib.sha256().hexdigest()
    sizes: tuple[int, int] = (0, 0)
    characters: tuple[int, int] = (0, 0)
    # Whether each stream has a file of its own beside the combined one.
    split: bool = False


class Options(Struct, omit_defaults=True):
    """How a command is to be run."""

    is_text: bool = True
    directory: str | None = None
    grace_ms: int = DEFAULT_GRACE_MS
    terminal: tuple[int, int] | None = None
    stdin: bool = False
    input: bool = False
    shell: str | None = None
    kill_leftovers: bool = False
    output_limit: int = DEFAULT_OUTPUT_LIMIT


class Unstored(Struct):
    """The part of a request that must stay off the disk."""

    variables: dict[str, str] = {}
    stdin: str = ""


class EntryRecord(Struct, omit_defaults=True):
    """An entry of a queue: first what was asked, and then how it went."""

    id: str
    fingerprint: str
    caller: Caller
    # Times are nanoseconds since the epoch; the deadline is in ticks from the start.
    queued: int
    deadline: int
    command: str
    arguments: list[str] = []
    operation: OperationType = "Command"
    schedule: Schedule = "sequential"
    user: str | None = None
    retain: int = DEFAULT_RETAIN
    variable_names: list[str] = []
    options: Options = msgspec.field(default_factory=Options)
    # An operation's own parameters.
    params: dict[str, Any] = {}
    # Whether its failure ends the capsule, as for the users and packages of a start request.
    essential: bool = False
    # Whether it is to leave no trace once it has ended, as a health check is.
    is_passing: bool = False
    policy_context: dict[str, Any] | None = None
    snapshot_binding: dict[str, Any] | None = None

    started: int | None = None
    pid: int | None = None
    ended: int | None = None
    end_reason: EndReason | None = None
    exit_code: int | None = None
    signal: str | None = None
    details: str | None = None
    rule: str | None = None
    failed_step: FailedStep | None = None
    errno: str | None = None
    oom_killed: bool | None = None
    cpu_ms: int | None = None
    peak_bytes: int | None = None
    cleanup: ProcessCleanup | None = None
    # Stored early, when there is something to store, so that a later daemon judges it the same.
    oom_kills_before: int = 0
    # How long its capsule had been frozen when it started, in nanoseconds.
    frozen_before: int = 0
    overflow: str | None = None
    output: Summary = Summary()

    @property
    def has_unstored(self) -> bool:
        return self.options.stdin or bool(self.variable_names)

    def line(self) -> str:
        """Return the command as a shell would take it or, for an operation, its type and name."""
        if self.operation != "Command":
            return f"{self.operation} {self.command}".rstrip()
        if not self.options.is_text:
            return shlex.join([self.command, *self.arguments])
        return f"{self.command.rstrip()} {shlex.join(self.arguments)}" if self.arguments else self.command


encode = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(EntryRecord).decode

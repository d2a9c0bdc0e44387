"""What the daemon reports of a command: its result, its queue entry and its audit entry."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .base import Answer
from .times import Timespan

Natural = Annotated[int, Meta(ge=0)]
RunStatus = Literal["completed", "running", "timed_out", "killed", "blocked", "spawn_failed"]
QueueStatus = Literal["Pending", "Running", "Finished", "Error", "AbortedOnTermination"]
EndReason = Literal[
    "exited", "signaled", "deadline", "cancelled", "outputLimit", "outOfMemory",
    "capsuleEnded", "blocked", "spawnFailed",
]  # fmt: skip
FailedStep = Literal["program", "directory", "user"]
OperationType = Literal[
    "Command", "AddUser", "RemoveUser", "InstallPackage", "RemovePackage",
    "MountSecret", "UnmountSecret", "MountVfs", "UnmountVfs", "Terminate",
]  # fmt: skip


class Isolation(Struct, forbid_unknown_fields=True):
    """How a command was kept apart from the host."""

    kind: str
    """The mechanism, which is `namespaces`."""
    enforced: bool
    """Always true, since no command runs outside its sandbox."""


class CleanedChild(Struct, forbid_unknown_fields=True):
    """A descendant that was found when a command was stopped."""

    pid: int
    parent_pid: int | None
    depth: Annotated[int, Meta(ge=1)]
    """How far beneath the command it was: 1 for a child."""
    command_name: str | None
    signals: list[str]
    """The signals that it was sent."""
    alive_after_cleanup: bool | None


class ProcessCleanup(Struct, forbid_unknown_fields=True):
    """The processes that were found and stopped beneath a command."""

    root_pid: int | None
    """The command's own pid."""
    attempted_signals: list[str]
    observed_child_count: Natural
    reaped_child_count: Natural
    survivor_count: Natural
    observed_children: list[CleanedChild]
    """Every descendant that was found."""
    reaped_children: list[CleanedChild]
    """Those that are gone."""
    surviving_children: list[CleanedChild]
    """Those that were still alive afterwards."""


class RunResult(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A command's outcome, or its progress while `status` is `running`."""

    command_id: str
    status: RunStatus
    """`completed` means that it exited, with any code, or that a signal from elsewhere ended it. `timed_out` and
    `killed` mean that the daemon stopped it, `blocked` that the policy refused it, and `spawn_failed` that it could not
    start.
    """
    pid: int | None
    """Its pid inside the capsule, or null if it has not started."""
    process_group_id: int | None
    handle_id: str | None
    """The same as `command_id`."""
    started_at: Annotated[datetime, Meta(tz=True)]
    """When it started, or when it was queued if it has not started."""
    ended_at: Annotated[datetime, Meta(tz=True)] | None
    duration_ms: Natural
    exit_code: int | None
    """Its exit code, or null if it has not exited by itself."""
    signal: str | None
    """The name of the signal that ended it."""
    timed_out: bool
    """Whether it was stopped for its deadline."""
    stdout: str
    """The last `retain` characters of its standard output."""
    stderr: str
    """The last `retain` characters of its standard error."""
    output_path: str
    """A file on the daemon's host with both streams, in order of arrival."""
    stdout_path: str
    """A file on the daemon's host with all of its standard output."""
    stderr_path: str
    """A file on the daemon's host with all of its standard error."""
    line_count: Natural
    """The number of lines in both streams together."""
    byte_count: Natural
    """The number of bytes in both streams together."""
    output_sha256: str
    """`sha256:` and the hash of the combined output, in hex."""
    sandbox: Isolation
    audit_id: str
    """What to pass to `audit.get`."""

    # On the wire the rest are absent, never null.
    policy_context: dict[str, Any] | None = None
    """The request's `policyContext`, if it had one."""
    process_cleanup: ProcessCleanup | None = None
    """The descendants that were stopped, if the daemon had to stop any process."""
    snapshot_binding: dict[str, Any] | None = None
    """The request's `snapshotBinding`, if it had one."""
    command: str | None = None
    """The command line, as text."""
    command_or_op_descriptor: str | None = None
    """The same as `command`."""


class CapsuleProcessCommand(Answer):
    """An entry of a capsule's queue: a command or an operation."""

    id: str
    operation_type: OperationType
    command: str
    """A command's text or program, or the name of what an operation acts on."""
    arguments: list[str]
    """A command's arguments, or an operation's other parameters as `name=value`."""
    run_as_user: str | None
    """The user that the request named, or null for the default."""
    maximum_duration: Timespan
    """Its time limit, as `[d.]hh:mm:ss[.fffffff]`."""
    status: QueueStatus
    """`Finished` means success. A non-zero exit, or any other failure, is `Error`."""
    output_standard: str | None
    """The last 65,536 characters of its standard output, or null until it has ended."""
    output_error: str | None
    """The last 65,536 characters of its standard error, or null until it has ended."""
    exit_code: int | None
    failure_details: str | None
    """Why it failed, in words."""
    is_async: bool
    """Whether later entries may start before it has ended."""
    date_queued: str
    date_started: str | None
    date_ended: str | None
    output_standard_full_length: int | None
    """The number of characters in its standard output, if `outputStandard` was cut."""
    output_error_full_length: int | None
    """The number of characters in its standard error, if `outputError` was cut."""
    timed_out: bool | None
    """True if it was stopped for its time limit, and otherwise null."""


class Description(Answer):
    """A command's result and its queue entry, with why it ended and what it used."""

    result: RunResult
    command: CapsuleProcessCommand
    end_reason: EndReason | None
    """Why it ended, or null until it has."""
    failed_step: FailedStep | None
    """If it could not start, which of its settings was at fault."""
    errno: str | None
    """If it could not start, the name of the system's error, such as `ENOENT`."""
    oom_killed: bool | None
    """Whether the kernel killed one of its processes for memory, or null if that cannot be told."""
    cpu_ms: int | None
    peak_memory_bytes: int | None
    """The peak resident memory of its largest process, or null if that could not be measured."""


class Connections(Answer):
    """A capsule's connections to one destination that had the same outcome."""

    host: str
    """The name or address that was dialled. After 10,000 entries, `*` stands for all others."""
    port: int
    is_allowed: bool
    problem: str | None
    """Why they were refused, or failed."""
    count: int
    date_last: str


class AuditEntry(Answer):
    """A record of who asked for a command or operation and what became of it, or of connections."""

    audit_id: str
    command_id: str
    capsule_id: str
    caller_uid: int
    """The uid on the host of the process that asked."""
    caller_pid: int
    """The pid on the host of the process that asked."""
    date: str
    """When it was queued."""
    descriptor: str
    """The command line or operation, as text."""
    user: str
    """The capsule's user that it ran as."""
    variable_names: list[str]
    """The names of the variables that the request set. Their values are not recorded."""
    decision: Literal["allowed", "blocked"]
    """Whether the policy let it run."""
    rule: str | None
    """The rule of the policy that blocked it."""
    end_reason: EndReason | None
    connections: Connections | None = None
    """Set if the entry counts connections. It then has no command, pid or user."""

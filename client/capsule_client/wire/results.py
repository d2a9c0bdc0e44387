"""A command's two shapes, and its audit entry."""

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
    kind: str
    enforced: bool


class CleanedChild(Struct, forbid_unknown_fields=True):
    pid: int
    parent_pid: int | None
    depth: Annotated[int, Meta(ge=1)]
    command_name: str | None
    signals: list[str]
    alive_after_cleanup: bool | None


class ProcessCleanup(Struct, forbid_unknown_fields=True):
    """What was found, and stopped, beneath a command."""

    root_pid: int | None
    attempted_signals: list[str]
    observed_child_count: Natural
    reaped_child_count: Natural
    survivor_count: Natural
    observed_children: list[CleanedChild]
    reaped_children: list[CleanedChild]
    surviving_children: list[CleanedChild]


class RunResult(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A command's outcome, or its progress while `status` is `running`."""

    command_id: str
    status: RunStatus
    pid: int | None
    process_group_id: int | None
    handle_id: str | None
    started_at: Annotated[datetime, Meta(tz=True)]
    ended_at: Annotated[datetime, Meta(tz=True)] | None
    duration_ms: Natural
    exit_code: int | None
    signal: str | None
    timed_out: bool
    stdout: str
    stderr: str
    output_path: str
    stdout_path: str
    stderr_path: str
    line_count: Natural
    byte_count: Natural
    output_sha256: str
    sandbox: Isolation
    audit_id: str
    # On the wire these are absent, never null.
    policy_context: dict[str, Any] | None = None
    process_cleanup: ProcessCleanup | None = None
    snapshot_binding: dict[str, Any] | None = None
    command: str | None = None
    command_or_op_descriptor: str | None = None


class CapsuleProcessCommand(Answer):
    """An entry of a capsule's queue: a command or an operation."""

    id: str
    operation_type: OperationType
    command: str
    arguments: list[str]
    run_as_user: str | None
    maximum_duration: Timespan
    status: QueueStatus
    output_standard: str | None
    output_error: str | None
    exit_code: int | None
    failure_details: str | None
    is_async: bool
    date_queued: str
    date_started: str | None
    date_ended: str | None
    output_standard_full_length: int | None
    output_error_full_length: int | None
    timed_out: bool | None


class Description(Answer):
    """Both shapes of a command, and what neither has room for."""

    result: RunResult
    command: CapsuleProcessCommand
    end_reason: EndReason | None
    failed_step: FailedStep | None
    errno: str | None
    oom_killed: bool | None
    cpu_ms: int | None
    peak_memory_bytes: int | None


class AuditEntry(Answer):
    audit_id: str
    command_id: str
    capsule_id: str
    caller_uid: int
    caller_pid: int
    date: str
    descriptor: str
    user: str
    variable_names: list[str]
    decision: Literal["allowed", "blocked"]
    rule: str | None
    end_reason: EndReason | None

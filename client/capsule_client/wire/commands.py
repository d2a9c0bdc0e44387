"""The `commands.*` and `audit.*` methods."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from .base import LARGEST_READ, MIB, Answer, Call, Count, Listing, OnCapsule, ReadLength, Text, Uuid, Variables, Word
from .results import AuditEntry, CapsuleProcessCommand, Description, RunResult

Schedule = Literal["sequential", "async", "immediate"]
Channel = Literal["stdout", "stderr"]
Extent = Annotated[int, Meta(ge=1, le=65535)]
Milliseconds = Annotated[int, Meta(ge=0, le=2**63 - 1)]
DEFAULT_RETAIN = 65_536
DEFAULT_GRACE_MS = 1000
DEFAULT_OUTPUT_LIMIT = 1024 * MIB


class Run(OnCapsule[RunResult]):
    """Run a program or shell text, and answer its result."""

    method = "commands.run"
    executable: Word | None = None
    arguments: list[Text] = []
    command: Text | None = None
    id: Uuid | None = None
    stdin: str | None = None
    input: bool = False
    directory: Word | None = None
    variables: Variables = {}
    user: Word | Count | None = None
    elevated: bool = False
    deadline_ms: Milliseconds = 600_000
    grace_ms: Count = DEFAULT_GRACE_MS
    retain: Annotated[int, Meta(ge=0, le=2_000_000)] = DEFAULT_RETAIN
    interactive: bool = False
    rows: Extent = 24
    columns: Extent = 80
    observe: bool = False
    schedule: Schedule | None = None
    wait_ms: Milliseconds | None = None
    shell: Word | None = None
    kill_leftovers: bool = False
    output_limit_bytes: Count = DEFAULT_OUTPUT_LIMIT
    policy_context: dict[str, Any] | None = None
    snapshot_binding: dict[str, Any] | None = None


class OnCommand[R](Call[R]):
    command_id: Word


class Wait(OnCommand[RunResult]):
    """Answer once the command has ended or the wait is over. It never stops the command."""

    method = "commands.wait"
    wait_ms: Milliseconds | None = None


class Attach(OnCommand[RunResult]):
    """Send `commands.output` notifications from an offset of the combined output, then the final result."""

    method = "commands.attach"
    offset: Count = 0


class Cancel(OnCommand[RunResult]):
    """Stop the command and all of its descendants, and answer its final result."""

    method = "commands.cancel"


class Write(OnCommand[None]):
    """Write to the command's input. A write that is repeated with its `id` is taken once."""

    method = "commands.write"
    data: bytes = b""
    close: bool = False
    id: Uuid | None = None


class Resize(OnCommand[None]):
    """Set the size of the command's terminal."""

    method = "commands.resize"
    rows: Extent
    columns: Extent


class Signal(OnCommand[None]):
    """Send a signal to the command's process group."""

    method = "commands.signal"
    signal: Word = "SIGINT"

    def is_repeatable(self) -> bool:
        return False


class OutputSlice(Answer):
    data: bytes
    total_bytes: int
    ended: bool


class Read(OnCommand[OutputSlice]):
    """Read exact bytes of the command's output."""

    method = "commands.read"
    channel: Literal["combined", "stdout", "stderr"] = "combined"
    offset: Count = 0
    length: ReadLength = LARGEST_READ


class Describe(OnCommand[Description]):
    """Answer both shapes of a command, why it ended and what it used."""

    method = "commands.describe"


class ListCommands(Listing[CapsuleProcessCommand]):
    """List a capsule's queue, in order."""

    method = "commands.list"
    capsule_id: Word


class OutputChunk(Answer):
    """The parameters of a `commands.output` notification."""

    command_id: str
    channel: Channel
    offset: int
    data: bytes


class GetAudit(Call[AuditEntry]):
    """Answer the audit entry behind an `audit_id`."""

    method = "audit.get"
    audit_id: Word


class ListAudit(Listing[AuditEntry]):
    """List a capsule's audit entries, also after it has been deleted."""

    method = "audit.list"
    capsule_id: Word

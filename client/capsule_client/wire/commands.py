"""The `commands.*` and `audit.*` methods."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from .base import (
    LARGEST_READ,
    MIB,
    Answer,
    Call,
    CapsuleId,
    Count,
    Listing,
    OnCapsule,
    ReadLength,
    Text,
    Uuid,
    Variables,
    Word,
)
from .results import AuditEntry, CapsuleProcessCommand, Description, RunResult

Schedule = Literal["sequential", "async", "immediate"]
Channel = Literal["stdout", "stderr"]
Extent = Annotated[int, Meta(ge=1, le=65535)]
Milliseconds = Annotated[int, Meta(ge=0, le=2**63 - 1)]
WaitMs = Milliseconds
"""Answer after this many milliseconds even if it has not ended. By default, wait for the end."""

DEFAULT_RETAIN = 65_536
DEFAULT_GRACE_MS = 1000
DEFAULT_OUTPUT_LIMIT = 1024 * MIB


class Run(OnCapsule[RunResult]):
    """Run a program or shell text, and answer its result."""

    method = "commands.run"
    executable: Word | None = None
    """A program to run with no shell, as a path or a name in `PATH`. Give either this or `command`."""
    arguments: list[Text] = []
    """The program's arguments. With `command`, they are quoted and added to the end of the text."""
    command: Text | None = None
    """Shell text for `bash -c`, or for `sh -c` where there is no bash. Give either this or `executable`."""
    id: Uuid | None = None
    """A UUID for the command, which makes the request safe to repeat. By default the daemon picks one."""
    stdin: str | None = None
    """Text for its standard input, which is then closed unless `input` or `interactive` is set."""
    input: bool = False
    """Keep its standard input open for `commands.write`."""
    directory: Word | None = None
    """Its working directory; by default the capsule's, or that of its `shell`."""
    variables: Variables = {}
    """Environment variables to set on top of the capsule's."""
    user: Word | Count | None = None
    """The name or uid to run as; by default, the capsule's default user."""
    elevated: bool = False
    """Run as the capsule's root, as `user: "root"` does."""
    deadline_ms: Milliseconds = 600_000
    """Stop it this many milliseconds after it starts. 0 means never."""
    grace_ms: Count = DEFAULT_GRACE_MS
    """The milliseconds between SIGTERM and SIGKILL when it is stopped."""
    retain: Annotated[int, Meta(ge=0, le=2_000_000)] = DEFAULT_RETAIN
    """How many characters from the end of each stream the result holds. The output files keep everything."""
    interactive: bool = False
    """Run it on a terminal, and keep its input open for `commands.write`."""
    rows: Extent = 24
    """The height of its terminal."""
    columns: Extent = 80
    """The width of its terminal."""
    observe: bool = False
    """Send its output as `commands.output` notifications while this request waits."""
    schedule: Schedule | None = None
    """Its place in the queue: `sequential` waits its turn and holds up the next, `async` only waits its turn, and
    `immediate` does neither. By default `sequential`, or `async` if `waitMs` is 0.
    """
    wait_ms: WaitMs | None = None
    shell: Word | None = None
    """The name of a shell state. Commands that share one take turns, and carry over its directory, variables and
    functions.
    """
    kill_leftovers: bool = False
    """Stop its descendants when its own process exits, instead of letting them live on."""
    output_limit_bytes: Count = DEFAULT_OUTPUT_LIMIT
    """Stop it once it has written more than this to both streams together."""
    policy_context: dict[str, Any] | None = None
    """Any object, which the result returns as `policy_context`. The daemon does not act on it."""
    snapshot_binding: dict[str, Any] | None = None
    """Any object, which the result returns as `snapshot_binding`. The daemon does not act on it."""


class OnCommand[R](Call[R]):
    """The base of requests about one command."""

    command_id: Word
    """The command's id, or the start of it."""


class Wait(OnCommand[RunResult]):
    """Answer once the command has ended or the wait is over. It never stops the command."""

    method = "commands.wait"
    wait_ms: WaitMs | None = None


class Attach(OnCommand[RunResult]):
    """Send `commands.output` notifications from an offset of the combined output, then the final result."""

    method = "commands.attach"
    offset: Count = 0
    """The byte of the combined output to start at."""


class Cancel(OnCommand[RunResult]):
    """Stop the command and all of its descendants, and answer its final result."""

    method = "commands.cancel"


class Write(OnCommand[None]):
    """Write to the command's input. A write that is repeated with its `id` is taken once."""

    method = "commands.write"
    data: bytes = b""
    """The bytes to write, in base64."""
    close: bool = False
    """End its input after `data`."""
    id: Uuid | None = None
    """A UUID for this write, so that a repeat of it is not written twice."""


class Resize(OnCommand[None]):
    """Set the size of the command's terminal."""

    method = "commands.resize"
    rows: Extent
    """The new height."""
    columns: Extent
    """The new width."""


class Signal(OnCommand[None]):
    """Send a signal to the command's process group."""

    method = "commands.signal"
    signal: Word = "SIGINT"
    """The signal's name, such as `SIGTERM` or `term`."""

    def is_repeatable(self) -> bool:
        return False


class OutputSlice(Answer):
    """A part of a command's output."""

    data: bytes
    total_bytes: int
    """The size of the whole channel so far."""
    ended: bool
    """Whether the command has ended, so that no more will come."""


class Read(OnCommand[OutputSlice]):
    """Read exact bytes of the command's output."""

    method = "commands.read"
    channel: Literal["combined", "stdout", "stderr"] = "combined"
    """One stream, or `combined` for both in order of arrival."""
    offset: Count = 0
    """The byte to start at."""
    length: ReadLength = LARGEST_READ
    """The most bytes to read."""


class Describe(OnCommand[Description]):
    """Answer a command's result and its queue entry, with why it ended and what it used."""

    method = "commands.describe"


class ListCommands(Listing[CapsuleProcessCommand]):
    """List a capsule's queue, in order."""

    method = "commands.list"
    capsule_id: CapsuleId


class OutputChunk(Answer):
    """The parameters of a `commands.output` notification."""

    command_id: str
    channel: Channel
    offset: int
    """Where `data` starts in the combined output."""
    data: bytes


class GetAudit(Call[AuditEntry]):
    """Answer the audit entry behind an `audit_id`."""

    method = "audit.get"
    audit_id: Word
    """The `audit_id` of a command's result."""


class ListAudit(Listing[AuditEntry]):
    """List a capsule's audit entries, also after it has been deleted."""

    method = "audit.list"
    capsule_id: CapsuleId

"""The methods about checkpoints, and about a capsule's Python interpreter."""

from typing import Any

from .base import Answer, CapsuleId, Listing, Name, OnCapsule, RequestId
from .capsules import CapsuleProcess
from .commands import Milliseconds

# The media types whose content is in base64 on the wire.
BINARY_MEDIA = ("image/png", "image/jpeg", "image/gif", "application/pdf")


class CheckpointInfo(Answer):
    """A recorded state of a capsule."""

    name: str
    date_created: str
    copied_bytes: int
    """The size of the files that were copied for it. It shares the others."""


class MakeCheckpoint(OnCapsule[CheckpointInfo]):
    """Record a capsule's files, overlays, users, variables and named shells. Its processes go on."""

    method = "capsuleRuns.checkpoint"
    name: Name
    """What to call it."""
    replace: bool = False
    """Drop any earlier checkpoint of this name, instead of refusing."""
    id: RequestId | None = None


class Restore(OnCapsule[CapsuleProcess]):
    """Stop a capsule's processes, and put back all that a checkpoint holds. An ended capsule starts again."""

    method = "capsuleRuns.restore"
    name: Name
    """The checkpoint's name."""


class ListCheckpoints(Listing[CheckpointInfo]):
    """List a capsule's checkpoints, oldest first."""

    method = "capsuleRuns.checkpoints"
    capsule_id: CapsuleId


class DeleteCheckpoint(OnCapsule[None]):
    """Delete a checkpoint, and the files that only it holds."""

    method = "capsuleRuns.deleteCheckpoint"
    name: Name
    """The checkpoint's name."""


class CodeError(Answer):
    """An exception that code has raised."""

    name: str
    """Its class, or `InterpreterLost` if the interpreter has ended and its state is gone."""
    message: str
    traceback: str


class CodeResult(Answer):
    """What code has printed, shown and returned."""

    stdout: str = ""
    """The last MiB of what it and its children wrote."""
    stderr: str = ""
    value: str | None = None
    """The `repr` of its last expression, unless that is None."""
    error: CodeError | None = None
    displays: list[dict[str, Any]] = []
    """For each thing shown, its content by media type. Pictures are in base64, which the clients turn into bytes."""
    timed_out: bool = False
    """Whether it was interrupted for its deadline."""


class RunCode(OnCapsule[CodeResult]):
    """Run Python code in the capsule's interpreter, which keeps its state. Calls take turns, beside the queue."""

    method = "capsuleRuns.runCode"
    code: str
    """The code, in which `await` works at the top level."""
    deadline_ms: Milliseconds = 600_000
    """Interrupt it after this many milliseconds. 0 means never."""
    id: RequestId | None = None

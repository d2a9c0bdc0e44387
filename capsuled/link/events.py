"""What a worker sends to the daemon.

The daemon does not trust it, and decodes each packet into the matching Struct of `sandbox/events.py`.
"""

from typing import Literal, NotRequired, TypedDict

from .init_messages import StopReason

SpawnStep = Literal["program", "directory", "user", "policy"]


class ProblemReport(TypedDict):
    """Why a request failed. `Failure` explains the fields."""

    message: str
    kind: str | None
    errno: str | None
    field: str | None


class ReplyEvent(TypedDict):
    """The answer to the request with the number `n`: either a value or an error."""

    op: Literal["reply"]
    n: int
    value: NotRequired[object]
    error: NotRequired[ProblemReport]


class ProgressEvent(TypedDict):
    """How far a helper is: in bytes of an image's source, or in entries of a folder."""

    op: Literal["progress"]
    done: int
    total: int | None


class HelloEvent(TypedDict):
    """An init's first packet to each daemon, with the names of the requests that it serves."""

    op: Literal["hello"]
    version: int
    ops: list[str]


class HeldEvent(TypedDict):
    """Carries descriptors that an earlier daemon left with the init."""

    op: Literal["held"]
    key: str


class FoundEvent(TypedDict):
    """Describes a command that an earlier daemon started, and carries its output pipes."""

    op: Literal["found"]
    id: str
    pid: int | None
    # When it started, in nanoseconds since the epoch.
    time: int
    # Whether its output passes through the init.
    relayed: bool


class ReadyEvent(TypedDict):
    """Ends an init's greeting: all `held` and `found` events have been sent."""

    op: Literal["ready"]


class FailedEvent(TypedDict):
    """Says why an init is about to exit."""

    op: Literal["failed"]
    message: str


class StartedEvent(TypedDict):
    """Gives a command's pid within the capsule."""

    op: Literal["started"]
    id: str
    pid: int


class SpawnReport(TypedDict):
    """Why a command could not start."""

    step: SpawnStep
    errno: str | None
    message: str


class ChildReport(TypedDict):
    """A process that was found beneath a command while that was being stopped."""

    pid: int
    parent_pid: int
    depth: int
    command_name: str
    signals: list[str]
    alive_after_cleanup: bool


class CleanupReport(TypedDict):
    """The signals that it took to stop a command, and the processes beneath it."""

    signals: list[str]
    children: list[ChildReport]


class EndedEvent(TypedDict):
    """Gives a command's result. It is sent to each new daemon until the command is released."""

    op: Literal["ended"]
    id: str
    time: int
    pid: int | None
    # The exit code, or a signal's number negated.
    status: NotRequired[int]
    cpu_ms: NotRequired[int]
    peak_bytes: NotRequired[int | None]
    failure: NotRequired[SpawnReport]
    stopped: NotRequired[StopReason]
    last_signal: NotRequired[str]
    cleanup: NotRequired[CleanupReport]


type WorkerEvent = (
    ReplyEvent
    | ProgressEvent
    | HelloEvent
    | HeldEvent
    | FoundEvent
    | ReadyEvent
    | FailedEvent
    | StartedEvent
    | EndedEvent
)

"""The methods that queue one entry and answer it at once."""

from typing import ClassVar

from .base import OnCapsule, Text, Uuid, Word
from .results import CapsuleProcessCommand, OperationType
from .times import Timespan

DEFAULT_DURATION = "00:05:00"


class Queued(OnCapsule[CapsuleProcessCommand], kw_only=True):
    operation: ClassVar[OperationType]
    # The parameter that names what it acts on.
    subject: ClassVar[str] = ""
    id: Uuid | None = None
    maximum_duration: Timespan | None = None


class Exec(Queued):
    """Queue shell text."""

    method, operation = "capsuleRuns.exec", "Command"
    command: Text
    arguments: list[Text] | None = None
    run_as_user: Word | None = None
    is_async: bool = False


class Terminate(Queued):
    """Stop every process and end the capsule: at once, or with `drain` after every earlier entry."""

    method, operation = "capsuleRuns.terminate", "Terminate"
    drain: bool = False

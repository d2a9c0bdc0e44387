"""A result as one exit status, the way a shell or `timeout` would give it."""

import signal
from typing import NamedTuple

from .command import AsyncCommand
from .wire.errors import NotFound
from .wire.results import EndReason, RunResult

DEADLINE = 124
OWN_FAILURE = 125
CANNOT_RUN = 126
NO_SUCH_PROGRAM = 127


def _signal_number(name: str) -> int:
    offset = name.removeprefix("SIGRTMIN")
    return signal.Signals[name].value if name in signal.Signals.__members__ else signal.SIGRTMIN + int(offset)


class ExitStatus(NamedTuple):
    status: int
    # Only for a command that did not end by itself.
    reason: EndReason | None = None
    why: str | None = None


async def exit_status_of(command: AsyncCommand, result: RunResult) -> ExitStatus:
    if result.exit_code is not None:
        return ExitStatus(result.exit_code)
    if result.status == "blocked":
        return ExitStatus(CANNOT_RUN)
    status = DEADLINE if result.timed_out else 128 + _signal_number(result.signal) if result.signal else OWN_FAILURE
    if result.status == "completed":
        return ExitStatus(status)
    try:
        described = await command.describe()
    except NotFound:
        # A deletion of the capsule stops a command, and takes its record too.
        return ExitStatus(status, "capsuleEnded", "the capsule ended: it was deleted")
    if described.failed_step == "program":
        status = NO_SUCH_PROGRAM if described.errno == "ENOENT" else CANNOT_RUN
    elif described.end_reason == "outputLimit":
        # Whether the signal or its own exit came first is chance.
        status = OWN_FAILURE
    return ExitStatus(status, described.end_reason, described.command.failure_details)

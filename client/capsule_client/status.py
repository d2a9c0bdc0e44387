"""A result as one exit status, the way a shell or `timeout` would give it."""

import signal

from .command import AsyncCommand
from .wire.errors import NotFound
from .wire.results import EndReason, RunResult

DEADLINE, OWN_FAILURE, CANNOT_RUN, NO_SUCH_PROGRAM = 124, 125, 126, 127


def _signal_number(name: str) -> int:
    offset = name.removeprefix("SIGRTMIN")
    return signal.Signals[name].value if name in signal.Signals.__members__ else signal.SIGRTMIN + int(offset)


async def why_stopped(command: AsyncCommand) -> tuple[EndReason | None, str | None]:
    """A deletion of the capsule stops a command, and takes its record too."""
    try:
        described = await command.describe()
    except NotFound:
        return "capsuleEnded", "the capsule ended: it was deleted"
    return described.end_reason, described.command.failure_details


async def exit_status(command: AsyncCommand, result: RunResult) -> int:
    if result.exit_code is not None:
        return result.exit_code
    if result.status == "blocked":
        return CANNOT_RUN
    if result.status == "spawn_failed":
        described = await command.describe()
        if described.failed_step != "program":
            return OWN_FAILURE
        return NO_SUCH_PROGRAM if described.errno == "ENOENT" else CANNOT_RUN
    if result.timed_out:
        return DEADLINE
    # Whether the signal or its own exit came first is chance.
    if result.status == "killed" and (await why_stopped(command))[0] == "outputLimit":
        return OWN_FAILURE
    return 128 + _signal_number(result.signal) if result.signal else OWN_FAILURE

"""Turns a command's result into one exit status, as a shell or `timeout` would give it."""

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
    if name in signal.Signals.__members__:
        return signal.Signals[name].value
    return signal.SIGRTMIN + int(name.removeprefix("SIGRTMIN"))


class ExitStatus(NamedTuple):
    """An exit status and, if the command did not end by itself, the reason as a code and in words."""

    status: int
    reason: EndReason | None = None
    why: str | None = None


def _status_without_exit_code(result: RunResult) -> int:
    if result.timed_out:
        return DEADLINE
    if result.signal:
        return 128 + _signal_number(result.signal)
    return OWN_FAILURE


async def exit_status_of(command: AsyncCommand, result: RunResult) -> ExitStatus:
    """Work out a result's exit status, asking the daemon why the command ended if the result does not say."""
    if result.exit_code is not None:
        return ExitStatus(result.exit_code)
    if result.status == "blocked":
        return ExitStatus(CANNOT_RUN)
    status = _status_without_exit_code(result)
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

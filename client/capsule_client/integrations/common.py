"""What the adapters share: running a command as frameworks expect, and raising Python's own file errors."""

import contextlib
import errno
import math
import os
from collections.abc import Iterator
from typing import NamedTuple, Unpack

from .._exit_status import exit_status_of
from ..capsule import AsyncCapsule
from ..exceptions import DeadlineExceeded
from ..options import CommandLine, RunOptions
from ..wire.errors import CapsuleEnded, FileError
from ..wire.results import RunResult

MOST_INLINE = 2_000_000


class Outcome(NamedTuple):
    """A command's exit status, as a shell would give it, and its result."""

    status: int
    result: RunResult


async def execute(
    capsule: AsyncCapsule, line: CommandLine, timeout: float | None, **options: Unpack[RunOptions]
) -> Outcome:
    """Run a command at once, outside the queue, since frameworks order their calls themselves.

    A timeout is part of the result. It raises `CapsuleEnded` if the capsule's end cut the command short.
    """
    options["deadline_ms"] = math.ceil(timeout * 1000) if timeout else 0
    options["schedule"] = "immediate"
    try:
        result = await capsule.run(line, **options)
    except DeadlineExceeded as overdue:
        result = overdue.result
    command = capsule.command(result.command_id)
    ending = await exit_status_of(command, result)
    if ending.reason == "capsuleEnded":
        raise CapsuleEnded(ending.why or "the capsule ended")
    return Outcome(ending.status, result)


async def streams(capsule: AsyncCapsule, result: RunResult, limit: int) -> tuple[str, str]:
    """Return the last `limit` bytes of stdout and of stderr, for a command that ran with `retain=MOST_INLINE`."""
    if result.byte_count <= min(limit, MOST_INLINE):
        return result.stdout, result.stderr
    command = capsule.command(result.command_id)
    out, error = [await command.read(name, -limit) for name in ("stdout", "stderr")]
    return out.decode(errors="replace"), error.decode(errors="replace")


async def combined(capsule: AsyncCapsule, result: RunResult, limit: int) -> str:
    """Return the last `limit` bytes of both streams together.

    The command must have run with a `retain` of `limit` or `MOST_INLINE`, whichever is less.
    """
    if result.byte_count <= min(limit, MOST_INLINE) and not (result.stdout and result.stderr):
        return result.stdout + result.stderr
    return (await capsule.command(result.command_id).read("combined", -limit)).decode(errors="replace")


@contextlib.contextmanager
def builtin_errors(path: str) -> Iterator[None]:
    """Turn a `FileError` in the block into the matching `OSError`, such as `FileNotFoundError`."""
    try:
        yield
    except FileError as error:
        number = getattr(errno, error.errno or "EIO")
        raise OSError(number, os.strerror(number), path) from error

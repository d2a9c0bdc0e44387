"""Pipes for commands."""

import contextlib
import fcntl
import os

LARGE_PIPE = 1024 * 1024


def open_pipe() -> tuple[int, int]:
    """Make a pipe that any user may reopen, and return its reading and writing ends."""
    reading, writing = os.pipe()
    # `/dev/stdin` and `/dev/stdout` reopen the pipe, as the command's user.
    os.fchmod(reading, 0o666)
    return reading, writing


def enlarge(pipe: int) -> None:
    """Give a pipe a larger buffer, if the kernel allows.

    All of a user's pipes share a budget, so this is only for those that carry much.
    """
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, LARGE_PIPE)

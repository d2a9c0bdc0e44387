"""Pipes for commands."""

import contextlib
import fcntl
import os

LARGE_PIPE = 1024 * 1024


def open_pipe() -> tuple[int, int]:
    reading, writing = os.pipe()
    # `/dev/stdin` and `/dev/stdout` reopen the pipe, as the command's user.
    os.fchmod(reading, 0o666)
    return reading, writing


def enlarge(pipe: int) -> None:
    """A user's pipes have a budget, so only those that carry much get more room."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, LARGE_PIPE)

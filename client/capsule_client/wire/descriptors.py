"""Closes a bare file descriptor. The client and the sandbox's helpers share it."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    """Close a file descriptor when the block ends."""
    try:
        yield fd
    finally:
        os.close(fd)

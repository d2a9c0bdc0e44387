"""Closing a bare descriptor, for the client and for what runs inside."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)

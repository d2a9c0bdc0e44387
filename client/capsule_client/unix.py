"""Unix socket addresses of any length."""

import contextlib
import os
from collections.abc import Iterator

LONGEST_ADDRESS = 107


@contextlib.contextmanager
def short_address(path: str) -> Iterator[str]:
    if len(os.fsencode(path)) <= LONGEST_ADDRESS:
        yield path
        return
    folder, name = os.path.split(path)
    fd = os.open(folder or ".", os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)

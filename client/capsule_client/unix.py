"""Makes Unix socket paths of any length usable."""

import contextlib
import os
from collections.abc import Iterator

LONGEST_ADDRESS = 107


@contextlib.contextmanager
def short_address(path: str) -> Iterator[str]:
    """Yield an address for `path` that fits in a socket address, going through `/proc` if it is too long."""
    if len(os.fsencode(path)) <= LONGEST_ADDRESS:
        yield path
        return
    folder, name = os.path.split(path)
    fd = os.open(folder or ".", os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)

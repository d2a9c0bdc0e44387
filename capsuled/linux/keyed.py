"""The system calls that a capsule's init may make and its commands may not, though they share one filter.

Each has at most five arguments. The filter lets it pass only with a random key as the sixth, which the kernel ignores.
Commands can read neither the init's memory nor the filter, and they lack the capability for these calls anyway.
"""

import os

from .libc import syscall
from .libseccomp import call_number

KEY = int.from_bytes(os.urandom(8)) >> 1
KEY_INDEX = 5


def keyed_syscall(name: str, what: str, *arguments: object) -> None:
    """Make a system call with the key. An error names `what`."""
    syscall(call_number(name), what, *arguments, *[0] * (KEY_INDEX - len(arguments)), KEY)

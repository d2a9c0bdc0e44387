"""The C library, with failures as `OSError`."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long


def check(result: int, what: str | None = None) -> int:
    """Return a C function's result, or raise its `errno` if that is negative. The error names `what`."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)
    return result


def syscall(number: int, what: str, *arguments: object) -> int:
    """Make a system call by number. From 424 up, the numbers are the same on every architecture."""
    widened = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    return check(libc.syscall(ctypes.c_long(number), *widened), what)

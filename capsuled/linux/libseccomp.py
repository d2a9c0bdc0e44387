"""Building seccomp programs with libseccomp."""

import ctypes
import functools
import os
import struct

from .descriptors import closing, memfd_create
from .libc import check

ALLOW = 0x7FFF0000
ERRNO = 0x00050000
CMP_NE = 1
CMP_EQ = 4
CMP_MASKED_EQ = 7
FLTATR_CTL_OPTIMIZE = 8
BINARY_TREE = 2
UNKNOWN_CALL = -1


@functools.cache
def _library() -> ctypes.CDLL:
    """Load libseccomp, once."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError as error:
        raise OSError(f"{error}; install libseccomp 2.5 or later") from None
    library.seccomp_init.restype = ctypes.c_void_p
    return library


@functools.cache
def call_number(name: str) -> int:
    """Look up a system call's number on this architecture."""
    number: int = _library().seccomp_syscall_resolve_name(name.encode())
    return number


def argument(index: int, comparison: int, first: int, second: int = 0) -> bytes:
    """Describe a test of one argument. `CMP_MASKED_EQ` takes the mask and then the value."""
    return struct.pack("IIQQ", index, comparison, first, second)


class Program:
    """A filter that is being built. It kills a process of any architecture that was not added."""

    def __init__(self, default: int) -> None:
        self._context = ctypes.c_void_p(_library().seccomp_init(default))
        _library().seccomp_attr_set(self._context, FLTATR_CTL_OPTIMIZE, BINARY_TREE)

    def add_architecture(self, name: str) -> None:
        """Let the rules that follow apply to another architecture too."""
        token = _library().seccomp_arch_resolve_name(name.encode())
        check(_library().seccomp_arch_add(self._context, token), f"seccomp {name}")

    def add(self, action: int, call: str, *tests: bytes) -> None:
        """Add a rule. A call that is newer than the library keeps the default action."""
        number = _library().seccomp_syscall_resolve_name(call.encode())
        if number != UNKNOWN_CALL:
            result = _library().seccomp_rule_add_array(self._context, action, number, len(tests), b"".join(tests))
            check(result, f"seccomp {call}")

    def finish(self) -> bytes:
        """Return the BPF instructions."""
        with closing(memfd_create("filter")) as fd:
            check(_library().seccomp_export_bpf(self._context, fd), "seccomp")
            _library().seccomp_release(self._context)
            return os.pread(fd, os.fstat(fd).st_size, 0)

"""A capsule's system call filter. The launcher builds it once; each init loads it, and commands inherit it."""

import ctypes
import errno
import os
import struct

from .keyed import KEY, KEY_INDEX
from .libseccomp import ALLOW, CMP_EQ, CMP_MASKED_EQ, CMP_NE, ERRNO, Program, argument, call_number
from .process import NAMESPACE_FLAGS, PR_SET_SECCOMP, prctl
from .syscall_lists import ALLOWED, FOR_THE_INIT, NOT_PERMITTED

SECCOMP_MODE_FILTER = 2
AF_PACKET = 17
AF_ALG = 38
AF_VSOCK = 40
AF_XDP = 44
SOCK_PACKET = 10
SOCK_TYPE_MASK = 0xF
TIOCSTI = 0x5412
TIOCLINUX = 0x541C
LOW_WORD = 0xFFFFFFFF
# Plain Linux, 32-bit `uname`, each with an old version number, and the query.
PERSONALITIES = (0, 0x8, 0x20000, 0x20008, LOW_WORD)
# Arguments that an allowed call may not have: the call, an argument's index, a mask and a value.
REFUSED_ARGUMENTS = [
    *(("clone", 0, flag, flag) for flag in NAMESPACE_FLAGS),
    ("socket", 0, LOW_WORD, AF_VSOCK),
    ("socket", 0, LOW_WORD, AF_ALG),
    # Frames sent this way would pass by the packet filter of the `full` network.
    ("socket", 0, LOW_WORD, AF_PACKET),
    ("socket", 0, LOW_WORD, AF_XDP),
    ("socket", 1, SOCK_TYPE_MASK, SOCK_PACKET),
    ("ioctl", 1, LOW_WORD, TIOCSTI),
    ("ioctl", 1, LOW_WORD, TIOCLINUX),
]
COMPATIBLE = {"x86_64": ["x86"], "aarch64": ["arm"]}


def _add_compatible(program: Program) -> None:
    """Let the rules that follow cover this machine's 32-bit programs too."""
    for architecture in COMPATIBLE.get(os.uname().machine, []):
        program.add_architecture(architecture)


def _build_allowlist() -> bytes:
    """Build the program that answers ENOSYS to each call that is not listed."""
    program = Program(ERRNO | errno.ENOSYS)
    # These come first, so that they hold only where an argument has room for the whole key.
    for name in FOR_THE_INIT:
        program.add(ALLOW, name, argument(KEY_INDEX, CMP_EQ, KEY))
        # The init cannot load the library once it is inside.
        call_number(name)
    _add_compatible(program)
    for name in ALLOWED:
        program.add(ALLOW, name)
    for personality in PERSONALITIES:
        program.add(ALLOW, "personality", argument(0, CMP_EQ, personality))
    return program.finish()


def _build_refusals() -> bytes:
    """Build the program that answers EPERM to certain calls and arguments."""
    program = Program(ALLOW)
    for name in FOR_THE_INIT:
        program.add(ERRNO | errno.EPERM, name, argument(KEY_INDEX, CMP_NE, KEY))
    _add_compatible(program)
    for name in NOT_PERMITTED:
        program.add(ERRNO | errno.EPERM, name)
    for name, index, mask, value in REFUSED_ARGUMENTS:
        program.add(ERRNO | errno.EPERM, name, argument(index, CMP_MASKED_EQ, mask, value))
    return program.finish()


def build_filter() -> list[bytes]:
    """Build two programs, since libseccomp cannot say "allowed, except with these arguments" in one.

    A call must pass both. Where both refuse it, the caller gets the later one's error.
    """
    return [_build_allowlist(), _build_refusals()]


def load_filter(programs: list[bytes]) -> None:
    """Apply the filter to this process. It needs CAP_SYS_ADMIN, since `no_new_privs` stays off for `sudo`."""
    for program in programs:
        address = ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, struct.pack("HP", len(program) // 8, address))

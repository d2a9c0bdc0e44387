"""The C library's `posix_spawn`. Python's own leaves signals 32 and 33 ignored in the child."""

import ctypes
import os
from collections.abc import Sequence

from .libc import libc
from .process import SIGSET_BYTES

POSIX_SPAWN_SETSIGDEF = 0x04
POSIX_SPAWN_SETSIGMASK = 0x08
POSIX_SPAWN_SETSID = 0x80
OPAQUE_WORDS = 64

_attributes = (ctypes.c_long * OPAQUE_WORDS)()
libc.posix_spawnattr_init(_attributes)
libc.posix_spawnattr_setsigdefault(_attributes, b"\xff" * SIGSET_BYTES)
libc.posix_spawnattr_setsigmask(_attributes, bytes(SIGSET_BYTES))
libc.posix_spawnattr_setflags(_attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID)
_actions = (ctypes.c_long * OPAQUE_WORDS)()


def _strings(values: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(values) + 1))(*[value.encode(errors="surrogateescape") for value in values])


def posix_spawn(program: str, argv: Sequence[str], environment: Sequence[str], streams: Sequence[int] | str) -> int:
    """Start a program in a new session, on three descriptors or on the terminal at a path."""
    pid = ctypes.c_int()
    libc.posix_spawn_file_actions_init(_actions)
    try:
        if isinstance(streams, str):
            # Opening it after `setsid` is what makes it the controlling terminal.
            libc.posix_spawn_file_actions_addopen(_actions, 0, streams.encode(), os.O_RDWR, 0)
            streams = (0, 0, 0)
        for target, source in enumerate(streams):
            libc.posix_spawn_file_actions_adddup2(_actions, source, target)
        failure = libc.posix_spawn(
            ctypes.byref(pid), os.fsencode(program), _actions, _attributes, _strings(argv), _strings(environment)
        )
    finally:
        libc.posix_spawn_file_actions_destroy(_actions)
    if failure:
        raise OSError(failure, os.strerror(failure))
    return pid.value

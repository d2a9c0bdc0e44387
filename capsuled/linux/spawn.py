"""The C library's `posix_spawn`. Python's own leaves signals 32 and 33 ignored in the child."""

import ctypes
import os
from collections.abc import Iterable, Sequence

from .libc import libc
from .process import SIGSET_BYTES

POSIX_SPAWN_SETSIGDEF = 0x04
POSIX_SPAWN_SETSIGMASK = 0x08
POSIX_SPAWN_SETSID = 0x80
OPAQUE_WORDS = 64

_posix_spawn = libc.posix_spawn
_attributes = (ctypes.c_long * OPAQUE_WORDS)()
libc.posix_spawnattr_init(_attributes)
libc.posix_spawnattr_setsigdefault(_attributes, b"\xff" * SIGSET_BYTES)
libc.posix_spawnattr_setsigmask(_attributes, bytes(SIGSET_BYTES))
libc.posix_spawnattr_setflags(_attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID)


def _strings(values: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    """Build a C array of strings that ends with NULL."""
    encoded = [value.encode(errors="surrogateescape") for value in values]
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


class _Actions:
    """The C library's list of steps that give a child its standard streams."""

    def __init__(self, streams: tuple[int, ...] | str) -> None:
        self.value = (ctypes.c_long * OPAQUE_WORDS)()
        libc.posix_spawn_file_actions_init(self.value)
        if isinstance(streams, str):
            # Opening it after `setsid` is what makes it the controlling terminal.
            libc.posix_spawn_file_actions_addopen(self.value, 0, streams.encode(), os.O_RDWR, 0)
            streams = (0, 0, 0)
        for target, source in enumerate(streams):
            libc.posix_spawn_file_actions_adddup2(self.value, source, target)

    def __del__(self) -> None:
        libc.posix_spawn_file_actions_destroy(self.value)


def posix_spawn(program: str, argv: Sequence[str], variables: dict[str, str], streams: tuple[int, ...] | str) -> int:
    """Start a program in a new session, on three descriptors or on the terminal at a path."""
    pid = ctypes.c_int()
    actions = _Actions(streams)
    environment = _strings(f"{name}={value}" for name, value in variables.items())
    if failure := _posix_spawn(
        ctypes.byref(pid), os.fsencode(program), actions.value, _attributes, _strings(argv), environment
    ):
        raise OSError(failure, os.strerror(failure))
    return pid.value

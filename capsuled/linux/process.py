"""System calls about processes: namespaces, capabilities, signals and names."""

import contextlib
import ctypes
import os
import signal
import struct
from collections.abc import Iterable, Iterator

from .keyed import keyed_syscall
from .libc import check, libc, syscall
from .process_stat import read_stat

CLONE_PIDFD = 0x1000
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
NAMESPACE_FLAGS = (CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWUTS, CLONE_NEWIPC, CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET)
CLONE_INTO_CGROUP = 0x200000000
CAP_SYS_ADMIN = 21
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PTRACE_DETACH = 17
CAPABILITY_VERSION_3 = 0x20080522
SIGSET_BYTES = 128
_CAPABILITY_HEADER = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))


def clone(flags: int, cgroup: int | None = None) -> tuple[int, int]:
    """Fork into new namespaces, and return the pid (0 in the child) and a pidfd. The caller must have one thread."""
    pidfd = ctypes.c_int(-1)
    flags |= CLONE_PIDFD | (0 if cgroup is None else CLONE_INTO_CGROUP)
    fields = (flags, ctypes.addressof(pidfd), 0, 0, signal.SIGCHLD, 0, 0, 0, 0, 0, cgroup or 0)
    arguments = struct.pack("11Q", *fields)
    return syscall(435, "clone3", arguments, len(arguments)), pidfd.value


def unshare(flags: int) -> None:
    keyed_syscall("unshare", "unshare", flags)


def setns(fd: int, flags: int) -> None:
    keyed_syscall("setns", "setns", fd, flags)


def prctl(option: int, *arguments: int | bytes) -> None:
    padded = (*arguments, 0, 0, 0, 0)[:4]
    widened = (ctypes.c_ulong(value) if isinstance(value, int) else value for value in padded)
    check(libc.prctl(option, *widened), "prctl")


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent exits. A later change of ids undoes this."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def capset(capabilities: Iterable[int]) -> None:
    """Keep only these capabilities, effective and permitted."""
    high, low = divmod(sum(1 << number for number in capabilities), 1 << 32)
    check(libc.capset(_CAPABILITY_HEADER, struct.pack("6I", low, low, 0, high, high, 0)), "capset")


@contextlib.contextmanager
def using_only(capability: int) -> Iterator[None]:
    """Leave only one capability in effect during the block. Its number must be below 32."""
    sets = (ctypes.c_uint32 * 6)()
    check(libc.capget(_CAPABILITY_HEADER, sets), "capget")
    narrowed = struct.pack("6I", 1 << capability, sets[1], sets[2], 0, sets[4], sets[5])
    check(libc.capset(_CAPABILITY_HEADER, narrowed), "capset")
    try:
        yield
    finally:
        check(libc.capset(_CAPABILITY_HEADER, sets), "capset")


def set_effective_uid(uid: int) -> None:
    """Change root's effective uid, and keep the capabilities that this would set aside."""
    sets = (ctypes.c_uint32 * 6)()
    check(libc.capget(_CAPABILITY_HEADER, sets), "capget")
    os.seteuid(uid)
    check(libc.capset(_CAPABILITY_HEADER, sets), "capset")


def ptrace_detach(pid: int, signal_number: int) -> None:
    """Stop tracing a process, and deliver a signal to it unless that is 0."""
    check(libc.ptrace(PTRACE_DETACH, pid, None, ctypes.c_long(signal_number)), "ptrace")


def signalfd(number: int) -> int:
    """Block a signal and read it from a descriptor, so that no handler is needed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    mask = struct.pack("L", 1 << number - 1).ljust(SIGSET_BYTES, b"\0")
    return check(libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK), "signalfd")


def close_all_but(*kept: int) -> None:
    """Close every descriptor above standard error, except these."""
    start = 3
    for fd in (*sorted(kept), 2**31 - 1):
        if start < fd:
            syscall(436, "close_range", start, fd - 1, 0)
        start = max(start, fd + 1)


class Title:
    """This process's command line in `/proc`, which forks inherit and may rewrite."""

    def __init__(self) -> None:
        own = read_stat(os.getpid())
        if own is None:
            raise OSError("/proc does not show this process")
        self._start = own.arguments_start
        self._end = own.arguments_end

    def set(self, name: str) -> None:
        """Change the name that `ps` shows for this process."""
        # A last byte that is not NUL makes the kernel show the text up to the first NUL alone.
        text = (name.encode() + b"\0").ljust(self._end - self._start, b" ")
        ctypes.memmove(self._start, text, self._end - self._start)
        prctl(PR_SET_NAME, name.encode())

"""Taking from the gateway all that it does not need: files, the network, ids, capabilities and most system calls."""

import errno
import os

from ..link.state_paths import STAGE
from ..linux import mounts, process
from ..linux.libseccomp import ALLOW, ERRNO, Program
from ..linux.seccomp import load_filter

PR_SET_NO_NEW_PRIVS = 38
# Nothing here makes or connects a socket, starts a process or signals one.
SYSTEM_CALLS = """
    brk clock_gettime close epoll_ctl epoll_pwait epoll_pwait2 epoll_wait exit exit_group fcntl fstat futex getpeername
    getpid getrandom getsockname getsockopt gettid gettimeofday lseek madvise memfd_create mmap mprotect mremap munmap
    newfstatat openat pread64 read recvfrom recvmsg restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn sched_yield
    sendmsg sendto setsockopt shutdown statx time unlink unlinkat write writev ioctl
""".split()


def confine(uid: int | None) -> None:
    """Give up the launcher's privileges. The root becomes an empty folder in memory, so nothing can be imported."""
    program = Program(ERRNO | errno.EPERM)
    for name in SYSTEM_CALLS:
        program.add(ALLOW, name)
    instructions = program.finish()
    process.unshare(process.CLONE_NEWNET | process.CLONE_NEWIPC)
    mounts.unshare_mounts()
    flags = mounts.MS_NOSUID | mounts.MS_NODEV | mounts.MS_NOEXEC
    mounts.mount("tmpfs", f"{STAGE}/root", "tmpfs", flags, "mode=1777,size=1m")
    os.chroot(f"{STAGE}/root")
    os.chdir("/")
    if uid is not None:
        os.setgroups([])
        os.setresgid(uid, uid, uid)
        os.setresuid(uid, uid, uid)
    process.capset([])
    # It holds secrets, which neither a debugger nor a core file may show.
    process.prctl(process.PR_SET_DUMPABLE, 0)
    process.prctl(PR_SET_NO_NEW_PRIVS, 1)
    load_filter([instructions])

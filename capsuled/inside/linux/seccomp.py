"""The system call filter. libseccomp builds it once, in the launcher; each init loads it."""

import ctypes
import errno
import os
import struct

from capsule_client.wire.descriptors import closing

from .descriptors import memfd_create
from .libc import check
from .process import CLONE_NEWUSER, PR_SET_SECCOMP, prctl

ALLOW = 0x7FFF0000
ERRNO = 0x00050000
CMP_MASKED_EQ = 7
FLTATR_CTL_OPTIMIZE = 8
SECCOMP_MODE_FILTER = 2
AF_PACKET, AF_ALG, AF_VSOCK, AF_XDP = 17, 38, 40, 44
SOCK_PACKET, SOCK_TYPE_MASK = 10, 0xF
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
LOW_WORD = 0xFFFFFFFF

# What no namespace confines, or has a long record of kernel faults.
DENIED = """
    acct add_key bpf delete_module finit_module init_module ioperm iopl kexec_file_load kexec_load keyctl
    lookup_dcookie open_by_handle_at perf_event_open quotactl quotactl_fd request_key swapoff swapon
    syslog uselib userfaultfd vm86 vm86old
""".split()
# Programs fall back from these when they seem absent. A filter cannot read the flags of clone3.
ABSENT = ["clone3", "io_uring_setup", "io_uring_enter", "io_uring_register"]
# The call, an argument's index, a mask and the value that is refused.
DENIED_WITH = [
    ("clone", 0, CLONE_NEWUSER, CLONE_NEWUSER),
    ("unshare", 0, CLONE_NEWUSER, CLONE_NEWUSER),
    ("socket", 0, LOW_WORD, AF_VSOCK),
    ("socket", 0, LOW_WORD, AF_ALG),
    # Frames sent this way would pass by the packet filter of the `full` network.
    ("socket", 0, LOW_WORD, AF_PACKET),
    ("socket", 0, LOW_WORD, AF_XDP),
    ("socket", 1, SOCK_TYPE_MASK, SOCK_PACKET),
    ("ioctl", 1, LOW_WORD, TIOCSTI),
    ("ioctl", 1, LOW_WORD, TIOCLINUX),
]
# The filter kills a program of any other architecture.
COMPATIBLE = {"x86_64": [b"x86"], "aarch64": [b"arm"]}


def build_filter() -> bytes:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ALLOW))
    library.seccomp_attr_set(context, FLTATR_CTL_OPTIMIZE, 2)
    for architecture in COMPATIBLE.get(os.uname().machine, []):
        check(library.seccomp_arch_add(context, library.seccomp_arch_resolve_name(architecture)), "seccomp")

    def refuse(name: str, answer: int, comparison: bytes | None = None) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        count = int(comparison is not None)
        check(library.seccomp_rule_add_array(context, ERRNO | answer, number, count, comparison), f"seccomp {name}")

    for name in DENIED:
        refuse(name, errno.EPERM)
    for name in ABSENT:
        refuse(name, errno.ENOSYS)
    for name, index, mask, value in DENIED_WITH:
        refuse(name, errno.EPERM, struct.pack("IIQQ", index, CMP_MASKED_EQ, mask, value))
    with closing(memfd_create("filter")) as fd:
        check(library.seccomp_export_bpf(context, fd), "seccomp")
        library.seccomp_release(context)
        return os.pread(fd, os.fstat(fd).st_size, 0)


def load_filter(program: bytes) -> None:
    """Needs CAP_SYS_ADMIN, since `no_new_privs` stays off for `sudo`."""
    instructions = ctypes.create_string_buffer(program)
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, struct.pack("HP", len(program) // 8, ctypes.addressof(instructions)))

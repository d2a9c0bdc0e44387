"""Which system calls a capsule may make. Docker's default profile allows each of them too."""

_FILES = """
    access chdir chmod chown chown32 chroot creat faccessat faccessat2 fchdir fchmod fchmodat fchmodat2 fchown fchown32
    fchownat fstat fstat64 fstatat64 fstatfs fstatfs64 futimesat getcwd getdents getdents64 lchown lchown32 link linkat
    listmount lstat lstat64 mkdir mkdirat mknod mknodat name_to_handle_at newfstatat open openat openat2 readlink
    readlinkat rename renameat renameat2 rmdir stat stat64 statfs statfs64 statmount statx symlink symlinkat truncate
    truncate64 umask unlink unlinkat utime utimensat utimensat_time64 utimes
"""
_ATTRIBUTES = """
    getxattr getxattrat fgetxattr lgetxattr setxattr setxattrat fsetxattr lsetxattr
    listxattr listxattrat flistxattr llistxattr removexattr removexattrat fremovexattr lremovexattr
"""
_DESCRIPTORS = """
    _llseek cachestat close close_range copy_file_range dup dup2 dup3 fadvise64 fadvise64_64 fallocate fcntl fcntl64
    fdatasync flock fsync ftruncate ftruncate64 ioctl lseek pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2
    read readahead readv sendfile sendfile64 splice sync sync_file_range sync_file_range2 syncfs tee vmsplice write
    writev io_cancel io_destroy io_getevents io_pgetevents io_pgetevents_time64 io_setup io_submit
"""
_WAITING = """
    _newselect epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex
    futex_requeue futex_time64 futex_wait futex_waitv futex_wake inotify_add_watch inotify_init inotify_init1
    inotify_rm_watch poll ppoll ppoll_time64 pselect6 pselect6_time64 select
"""
_MEMORY = """
    brk madvise map_shadow_stack membarrier memfd_create mincore mlock mlock2 mlockall mmap mmap2 mprotect mremap mseal
    msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect remap_file_pages
"""
_PROCESSES = """
    clone execve execveat exit exit_group fork get_robust_list getpgid getpgrp getpid getppid getrlimit getrusage getsid
    gettid pidfd_open prctl prlimit64 process_mrelease process_vm_readv process_vm_writev ptrace restart_syscall rseq
    set_robust_list set_tid_address setpgid setrlimit setsid times ugetrlimit vfork wait4 waitid waitpid
"""
_SCHEDULING = """
    getcpu getpriority ioprio_get ioprio_set sched_get_priority_max sched_get_priority_min sched_getaffinity
    sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_rr_get_interval_time64 sched_setaffinity
    sched_setattr sched_setparam sched_setscheduler sched_yield setpriority
"""
_RIGHTS = """
    capget capset getegid getegid32 geteuid geteuid32 getgid getgid32 getgroups getgroups32 getresgid getresgid32
    getresuid getresuid32 getuid getuid32 setfsgid setfsgid32 setfsuid setfsuid32 setgid setgid32 setgroups setgroups32
    setregid setregid32 setresgid setresgid32 setresuid setresuid32 setreuid setreuid32 setuid setuid32
    landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp
"""
_SIGNALS = """
    kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend
    rt_sigtimedwait rt_sigtimedwait_time64 rt_tgsigqueueinfo sigaltstack signalfd signalfd4 sigprocmask sigreturn tgkill
    tkill
"""
_TIME = """
    adjtimex alarm clock_adjtime clock_adjtime64 clock_getres clock_getres_time64 clock_gettime clock_gettime64
    clock_nanosleep clock_nanosleep_time64 getitimer gettimeofday nanosleep setitimer time timer_create timer_delete
    timer_getoverrun timer_gettime timer_gettime64 timer_settime timer_settime64 timerfd_create timerfd_gettime
    timerfd_gettime64 timerfd_settime timerfd_settime64
"""
_SOCKETS = """
    accept accept4 bind connect getpeername getsockname getsockopt listen recv recvfrom recvmmsg recvmmsg_time64 recvmsg
    send sendmmsg sendmsg sendto setsockopt shutdown socket socketpair
"""
_IPC = """
    mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedreceive_time64 mq_timedsend mq_timedsend_time64 mq_unlink
    msgctl msgget msgrcv msgsnd semctl semget semop semtimedop semtimedop_time64 shmat shmctl shmdt shmget ipc
"""
_MACHINE = """
    getrandom sysinfo uname arch_prctl get_thread_area modify_ldt set_thread_area uretprobe
    arm_fadvise64_64 arm_sync_file_range breakpoint cacheflush set_tls riscv_flush_icache riscv_hwprobe swapcontext
"""
ALLOWED = " ".join([
    _FILES, _ATTRIBUTES, _DESCRIPTORS, _WAITING, _MEMORY, _PROCESSES, _SCHEDULING, _RIGHTS, _SIGNALS, _TIME, _SOCKETS,
    _IPC, _MACHINE,
]).split()  # fmt: skip

# The init makes these after it has loaded the filter. They pass only with its key.
FOR_THE_INIT = ["mount", "move_mount", "sethostname", "setns", "umount2", "unshare"]

# Any other call seems absent, so that programs fall back as on an older kernel. These say "not permitted" instead.
NOT_PERMITTED = """
    acct add_key bpf clock_settime delete_module fanotify_init finit_module get_mempolicy init_module ioperm iopl kcmp
    kexec_file_load kexec_load keyctl mbind open_by_handle_at perf_event_open pivot_root quotactl reboot request_key
    set_mempolicy setdomainname settimeofday swapoff swapon syslog userfaultfd vhangup
""".split()

"""What a capsule sees of `/proc` and `/sys`. Runs in the init as it sets itself up, before it drops any privilege."""

import contextlib
import glob
import os

from ...linux import mounts
from ...linux.mounts import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, mount
from ...linux.paths import write_setting

INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC
# These tell of the host's hardware, timing or keys. Docker hides the same ones.
MASKED = """
    /proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug /proc/scsi
    /proc/timer_list /proc/timer_stats /sys/devices/system/cpu/cpu*/thermal_throttle /sys/devices/virtual/powercap
    /sys/firmware
""".split()
READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
# Java ignores every limit of cgroup v1 unless all of these are mounted.
JAVAS_CONTROLLERS = {"memory", "cpu", "cpuacct", "cpuset"}
EMPTY_FOLDER = "/dev/mqueue"
EMPTY_FILE = "/dev/null"


def find_masked_paths() -> dict[str, str]:
    """Map each path to hide that this kernel has to the empty file or folder that covers it."""
    paths = [path for pattern in MASKED for path in glob.glob(pattern)]
    return {path: EMPTY_FOLDER if os.path.isdir(path) else EMPTY_FILE for path in paths}


def _access_times(path: str) -> int:
    """Return the host's mount flags for access times. In a user namespace, proc and sysfs mount with no others."""
    found = os.statvfs(path).f_flag
    strict = 0 if found & (os.ST_NOATIME | os.ST_RELATIME) else mounts.MS_STRICTATIME
    return strict | found & (os.ST_NOATIME | os.ST_NODIRATIME)


def _mask(root: str, top: str, masked: dict[str, str]) -> None:
    """Cover each of the masked paths that lies beneath `top`."""
    for path, cover in masked.items():
        if path.startswith(top):
            with contextlib.suppress(FileNotFoundError):
                mount(root + cover, root + path, flags=mounts.MS_BIND)


def mount_proc(root: str, point: int, masked: dict[str, str]) -> None:
    """Mount `/proc` on an open folder of the capsule's root, which already has its `/dev`."""
    mount("proc", f"/proc/self/fd/{point}", "proc", INERT | _access_times("/proc"))
    _mask(root, "/proc/", masked)
    for path in READ_ONLY:
        with contextlib.suppress(FileNotFoundError):
            mounts.bind_read_only(root + path, root + path)


def mount_sys(root: str, point: int, masked: dict[str, str]) -> None:
    """Mount `/sys` on an open folder of the capsule's root. The kernel allows it only while the host's is in view."""
    mount("sysfs", f"/proc/self/fd/{point}", "sysfs", INERT | MS_RDONLY | _access_times("/sys"))
    _mask(root, "/sys/", masked)


def mount_cgroups(root: str, controllers: list[str]) -> None:
    """Mount the capsule's own cgroup, by which Java, Node and Go size their heaps and thread pools."""
    top = f"{root}/sys/fs/cgroup"
    if controllers == [""]:
        mount("cgroup", top, "cgroup2", INERT | MS_RDONLY)
        return
    with open("/proc/self/cgroup", "rb") as file:
        hierarchies = [os.fsdecode(line.split(b":")[1]) for line in file]
    mount("cgroup", top, "tmpfs", INERT, "mode=755,size=4k")
    for hierarchy in hierarchies:
        names = set(hierarchy.split(","))
        for name in names & {*controllers, *JAVAS_CONTROLLERS}:
            os.mkdir(f"{top}/{name}")
            mount("cgroup", f"{top}/{name}", "cgroup", INERT | MS_RDONLY, hierarchy)
            if names.isdisjoint(controllers):
                # The capsule has no cgroup of its own there, and the daemon's would show its neighbours.
                mount(root + EMPTY_FOLDER, f"{top}/{name}", flags=mounts.MS_BIND)
    mount("cgroup", top, flags=mounts.MS_REMOUNT | mounts.MS_BIND | INERT | MS_RDONLY)


def limit_inotify(share: float) -> None:
    """Let this user namespace have only a share of the inotify instances and watches that the host gives a user."""
    for kind in ("instances", "watches"):
        with open(f"/proc/sys/fs/inotify/max_user_{kind}", "rb") as file:
            write_setting(f"/proc/sys/user/max_inotify_{kind}", str(int(share * int(file.read()))))

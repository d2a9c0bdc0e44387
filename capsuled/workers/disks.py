"""Giving a capsule with a disk limit a filesystem of its own: ext4 in a sparse file.

Runs in the init and in helpers, as the host's root. Each process that needs the filesystem mounts it over the capsule's
folder, in a mount namespace of its own. So every path stays the same, and the loop device goes with the last process.
"""

import fcntl
import os

from ..link.conventions import TOOLS_PATH
from ..link.failures import Failure
from ..linux.mounts import unshare_mounts

IMAGE = "disk.img"


def _run(*argv: str) -> None:
    import subprocess  # Kept out of the launcher, whose memory every capsule copies.

    done = subprocess.run(argv, env={"PATH": TOOLS_PATH}, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise Failure(
            f"cannot set up the capsule's disk: {done.stderr.decode(errors='replace').strip()}", "unsupported"
        )


def enter_disk(folder: str, size: int) -> None:
    """Mount a capsule's filesystem on its folder, for this process alone. The first call creates it."""
    if os.path.ismount(folder):
        return
    unshare_mounts()
    image = f"{folder}/{IMAGE}"
    with open(image, "ab") as file:
        # `mount` reuses the loop device that a file has. Two at once would each make one.
        fcntl.flock(file, fcntl.LOCK_EX)
        if file.tell() == 0:
            file.truncate(size)
            _run("mke2fs", "-qF", "-t", "ext4", "-m", "0", "-i", "8192", "-E", "lazy_journal_init,nodiscard", image)
        _run("mount", "--no-mtab", "-t", "ext4", "-o", "loop,nodev,discard,noinit_itable", image, folder)

"""The mode `full`: pasta behind a packet filter. It lives as long as the sandbox."""

import os
import shutil

from ..link import mount_messages
from ..sandbox.launcher import Launcher
from .site import Site

FULL_REMEDY = "install the system packages passt and nftables, and let the daemon's user open /dev/net/tun"


def find_full_programs() -> dict[str, str] | None:
    """Find the programs that the mode `full` needs, if this host can provide that mode."""
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    found = {name: program for name in ("pasta", "nft") if (program := shutil.which(name, path=path))}
    return found if len(found) == 2 and os.access("/dev/net/tun", os.R_OK | os.W_OK) else None


async def start_pasta(launcher: Launcher, site: Site) -> None:
    sandbox = site.sandbox
    async with launcher.helper() as helper:
        fields: mount_messages.StartPasta = {
            "pid": sandbox.pid,
            "ids": site.ids,
            "cgroups": sandbox.cgroup.joining_files(to_outlive_us=True),
            "programs": find_full_programs() or {},
        }
        await helper.call(mount_messages.START_PASTA, fields, fds=[sandbox.live_pidfd()])

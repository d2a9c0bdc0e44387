"""Mounting an overlay. Runs with the launcher's privileges, in a private mount namespace."""

import os
from collections.abc import Container, Sequence

from ..link.launcher_messages import RootPart
from ..link.state_paths import STAGE
from ..linux.mounts import MS_NODEV, MS_RDONLY, mount
from ..linux.process import CAP_SYS_ADMIN, using_only
from .privilege import Privilege


def make_upper(upper: str, work: str, uid: int, gid: int, mode: int = 0o755) -> None:
    """Create an overlay's upper and work folders, or make used ones fit to mount again.

    The overlay's top folder takes its owner and mode from the upper one.
    """
    if not os.path.isdir(upper):
        os.makedirs(upper)
        os.chown(upper, uid, gid)
        os.chmod(upper, mode)
    os.makedirs(work, exist_ok=True)
    # The kernel refuses an upper that a volatile mount has used, until this marker is gone.
    marker = f"{work}/work/incompat/volatile"
    if os.path.isdir(marker):
        os.unlink(f"{marker}/dirty")
        os.rmdir(marker)


def mount_overlay(target: str, lower: Sequence[str], upper: str, work: str, privilege: Privilege) -> None:
    # Without `volatile`, unmounting syncs the whole disk.
    options = f"lowerdir={':'.join(lower)},upperdir={upper},workdir={work},volatile,index=off,metacopy=off,"
    mount("overlay", target, "overlay", MS_NODEV, options + privilege.overlay_option)


def guard_host_folders(parts: Sequence[RootPart], mapped: Container[str]) -> None:
    """Cover each id-mapped host folder with a read-only overlay that refuses its private files. Call it in `LAYERS`.

    Through the mapping, the capsule's root could read every file of the host's root. But an overlay also checks each
    access against the rights of whoever mounted it, and these are mounted with no right to private files.
    """
    if paths := [part["lower"][-1] for part in parts if part["name"] in mapped]:
        with using_only(CAP_SYS_ADMIN):
            for path in paths:
                mount("overlay", path, "overlay", MS_RDONLY, f"lowerdir={path}:../{STAGE}/dev/mqueue")

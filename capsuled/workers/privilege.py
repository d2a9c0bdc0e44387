"""What follows from whether the launcher is the host's root, or root only in a user namespace of its own."""

from typing import NamedTuple

from ..link.launcher_messages import LauncherSettings


class Privilege(NamedTuple):
    """What the kernel lets the launcher and its forks do."""

    # What the names of an overlay's extended attributes begin with, and the mount option that goes with it.
    overlay_prefix: str
    overlay_option: str
    # Whether they may copy a host's mount without those beneath it, and map its ids.
    can_map_mounts: bool
    can_make_devices: bool
    # Whether all capsules count against the kernel's limits for the daemon's user, such as those on inotify.
    shares_user_limits: bool


HOST_ROOT = Privilege(
    overlay_prefix="trusted.overlay.",
    overlay_option="redirect_dir=on",
    can_map_mounts=True,
    can_make_devices=True,
    shares_user_limits=False,
)
ROOTLESS = Privilege(
    overlay_prefix="user.overlay.",
    overlay_option="userxattr",
    can_map_mounts=False,
    can_make_devices=False,
    shares_user_limits=True,
)


def privilege_of(settings: LauncherSettings) -> Privilege:
    return ROOTLESS if settings["rootless"] else HOST_ROOT

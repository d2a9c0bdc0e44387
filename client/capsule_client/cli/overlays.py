"""Finds a capsule's overlay mounts and the changes that they hold."""

from ..blocking import Capsule
from ..wire.capsules import CapsuleSummary
from ..wire.files import Change
from ..wire.settings import Mount
from .output import complain


def mounted(capsule: CapsuleSummary) -> list[Mount]:
    """List the overlays that a capsule has mounted."""
    return [each for each in capsule.virtual_file_system_mounts if each.mode == "overlay"]


def unmounted_changes(capsule: Capsule, found: CapsuleSummary, path: str = "/") -> list[tuple[Mount, list[Change]]]:
    """List each overlay that was unmounted and still holds changes, with those changes."""
    pairs = [(mount, capsule.diff(path, mount.mount_name)) for mount in found.unmounted_overlays]
    return [(mount, changes) for mount, changes in pairs if changes]


def offer_changes(capsule: Capsule) -> bool:
    """Tell the user how to review and apply the changes in a capsule's overlays. Say whether there are any."""
    mounts = mounted(capsule.get())
    changed = {mount.mount_name: count for mount in mounts if (count := len(capsule.diff(mount.target or "/")))}
    id = capsule.id[:8]
    if changed:
        names = [mount.mount_name for mount in mounts if mount.host_path and mount.mount_name in changed]
        takes = "".join(f"  take them:   capsule apply {id} {name}\n" for name in names)
        total = sum(changed.values())
        summary = f"kept capsule {id} for its {total} change{'s' * (total > 1)}"
        complain(f"{summary}\n  review them: capsule diff --patch {id}\n{takes}  drop them:   capsule rm {id}")
    return bool(changed)

"""Where things lie in the state folder. The paths are relative to it, since the workers run there."""

CAPSULES = "capsules"
LAYERS = "layers"
VOLUMES = "volumes"
# What skopeo has downloaded for an import.
PULLS = "pulls"
# The launcher's own mounts.
STAGE = "stage"
# Held by the launcher and its helpers for as long as any of them lives.
LAUNCHER_LOCK = "launcher.lock"
# Within a layer, marks it as a later capture of the same capsule as the layer beneath.
CONTINUES = "continues"
# Within a capsule's folder, the upper layers of its root.
UPPERS = "files"


def capsule_folder(key: str) -> str:
    return f"{CAPSULES}/{key}"


def upper_folder(key: str, part: str = "") -> str:
    """Return where a capsule's changes to one overlay of its root lie, or to all of them."""
    return f"{capsule_folder(key)}/{UPPERS}/{part}".rstrip("/")


def part_folders(folder: str, part: str) -> tuple[str, str]:
    """Return the upper and the work folder of one overlay of a root, given the capsule's folder."""
    return f"{folder}/{UPPERS}/{part}", f"{folder}/work/{part}"


def overlay_folders(folder: str) -> tuple[str, str]:
    """Return the upper and the work folder of an overlay mount, given its `mount_folder`."""
    return f"{folder}/upper", f"{folder}/work"


def manifest_file(folder: str) -> str:
    """Return the manifest of a host folder's overlay or stored copy, given the folder of that."""
    return f"{folder}/manifest"


def mount_folder(key: str, mount_key: str = "") -> str:
    """Return where a capsule's changes to one overlay mount lie, or to all of them."""
    return f"{capsule_folder(key)}/mounts/{mount_key}".rstrip("/")


def layer_folder(name: str) -> str:
    return f"{LAYERS}/{name}"


def stored_files(folder: str) -> str:
    """Return where the files of a host folder's stored copy lie, given its `layer_folder`."""
    return overlay_folders(folder)[0]


def volume_folder(key: str) -> str:
    return f"{VOLUMES}/{key}"

"""Telling a helper which of a capsule's folders hold its changes."""

import posixpath

from ...link.checkpoint_messages import OnStore, RecordTree
from ...link.state_paths import UPPERS, capsule_folder, manifest_file, mount_folder, overlay_folders
from ..record import CapsuleRecord, Mounted


def inside(record: CapsuleRecord, path: str) -> str:
    """Turn a path from the state folder into one from the capsule's."""
    return posixpath.relpath(path, capsule_folder(record.key))


def store_of(record: CapsuleRecord) -> OnStore:
    return {"capsule": record.key, "disks": record.disks}


def paths_of(record: CapsuleRecord, overlays: list[Mounted]) -> list[str]:
    """List what holds the changes to these overlays."""
    folders = [inside(record, mount_folder(record.key, each.key)) for each in overlays]
    return [*(overlay_folders(each)[0] for each in folders), *map(manifest_file, folders)]


def tree_of(record: CapsuleRecord) -> RecordTree:
    """Describe what holds the changes to a capsule's root and to all of its overlays."""
    whole = [mount_folder(record.key, each.key) for each in record.overlays if each.has_own_copy]
    return {**store_of(record), "paths": [UPPERS, *paths_of(record, record.overlays)], "whole": whole}

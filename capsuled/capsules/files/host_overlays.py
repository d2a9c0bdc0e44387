"""Giving an overlay its copy of a host folder, and describing it to helpers."""

import contextlib
import posixpath
from collections.abc import Awaitable, Callable

import msgspec

from capsule_client.wire.base import MIB
from capsule_client.wire.capsules import Copying
from capsule_client.wire.errors import LimitExceeded

from ...link import overlay_messages as messages
from ...link.overlay_messages import HostChanges, HostOverlay
from ...link.state_paths import layer_folder, mount_folder
from ...linux.descriptors import close_all
from ...linux.idmap import IdMap
from ...sandbox import events
from ...sandbox.factory import boot_id
from ...sandbox.ids import Ids
from ...sandbox.launcher import Helper
from ...store.disk_space import Disk
from ..record import CapsuleRecord, Mounted
from .stored_copies import StoredCopies, key_of

# A stored copy serves a new mount while the host's changes since are at most these. They go into its upper layer.
MOST_STALE_BYTES = 16 * MIB
MOST_STALE_ENTRIES = 20
MORE_FOR_EACH_FOLDER = 0.05


def _is_recent_enough(changes: HostChanges, record: CapsuleRecord) -> bool:
    if record.disks:
        # What a mount starts with must not count against the capsule's limit.
        return changes["is_empty"]
    most = MOST_STALE_ENTRIES + changes["folders"] * MORE_FOR_EACH_FOLDER
    return changes["entries"] <= most and changes["size"] <= MOST_STALE_BYTES


class HostOverlays:
    def __init__(self, ids: Ids, disk: Disk, copies: StoredCopies) -> None:
        self._ids = ids
        self._disk = disk
        self.copies = copies
        # The copies that are under way, by the key of the capsule.
        self.progress: dict[str, Copying] = {}

    def describe(self, record: CapsuleRecord, mounted: Mounted) -> HostOverlay:
        mount = mounted.mount
        uid, gid = map(IdMap(self._ids.rows(record.base.daemon_uid)).outside, record.account)
        others = record.mounts if any(mounted is each for each in record.mounts) else []
        inner = [each.target for each in others if each.target.startswith(f"{mounted.target}/")]
        return {
            "path": mount.host_path or "",
            "caller": self._ids.rights_of(mounted.caller),
            "inode": mounted.inode,
            "is_file": mounted.is_file,
            "is_git_folder": mounted.is_git_folder,
            "target": mounted.target,
            "folder": mount_folder(record.key, mounted.key),
            "stored": mounted.stored and layer_folder(mounted.stored),
            "owner": (uid, gid),
            "hide": {"always": mount.hide, "if_ignored": mount.hide_ignored, "git_logins": mount.hide_git_logins},
            "ignore": mount.ignore,
            "covered": [posixpath.relpath(target, mounted.target) for target in inner],
        }

    def room(self, owner: int) -> tuple[int, int]:
        """Return how many bytes and inodes one copy may take."""
        self._disk.check_share(owner)
        size, inodes = (
            max(0, min(space.free() - space.floor, space.cap if owner else 2**62))
            if space in self._disk.spaces
            else 2**62
            for space in (self._disk.bytes, self._disk.inodes)
        )
        return size, inodes

    async def _fill(self, helper: Helper, record: CapsuleRecord, overlay: HostOverlay, previous: str | None) -> None:
        """Copy a host folder into an overlay's upper layer, or into a new stored copy."""
        is_shared = not overlay["folder"].startswith(mount_folder(record.key))

        def on_event(event: events.AnyEvent, fds: list[int]) -> None:
            close_all(fds)
            if record.ending and record.ended is None:
                helper.kill()
            elif isinstance(event, events.Progress):
                self.progress[record.key] = Copying(overlay["path"], event.done, event.total or 0)

        helper.channel.on_event = on_event
        fields: messages.Fill = {
            "overlay": overlay | {"stored": None, "covered": []},
            "previous": previous and layer_folder(previous),
            "is_shared": is_shared,
            "room": self.room(record.owner),
            "disks": [] if is_shared else record.disks,
        }
        try:
            await helper.call(messages.FILL, fields)
        except LimitExceeded:
            self.copies.forget(record.owner)
            raise
        finally:
            self.progress.pop(record.key, None)

    async def _store(self, helper: Helper, record: CapsuleRecord, mounted: Mounted, previous: str | None) -> None:
        """Make a new stored copy for an overlay."""
        with contextlib.ExitStack() as stack:
            name = self.copies.layers.scratch(stack)
            await self._fill(helper, record, self.describe(record, mounted) | {"folder": layer_folder(name)}, previous)
            self._use(record, mounted, name)

    def _use(self, record: CapsuleRecord, mounted: Mounted, name: str) -> None:
        self.copies.layers.acquire([name])
        self.copies.remember(key_of(record, mounted), name)
        mounted.stored = name
        mounted.boot_id = boot_id()

    async def create(
        self, helper: Helper, record: CapsuleRecord, mounted: Mounted, build: Callable[[], Awaitable[int]]
    ) -> int:
        """Give a new overlay the host folder as it is now, and return the mount that `build` makes of it."""
        overlay = self.describe(record, mounted)
        facts = (await helper.call(messages.INSPECT, {"path": overlay["path"], "caller": overlay["caller"]})).value
        mounted.inode = facts["inode"]
        mounted.is_file = facts["is_file"]
        mounted.is_git_folder = facts["is_git_folder"]
        if mounted.has_own_copy:
            await self._fill(helper, record, self.describe(record, mounted), None)
            return await build()
        async with self.copies.newest(key_of(record, mounted)) as newest:
            changes = None
            if newest:
                overlay = self.describe(record, mounted) | {"stored": layer_folder(newest), "covered": []}
                changes = (await helper.call(messages.SCAN_HOST, {"overlay": overlay, "disks": record.disks})).value
            if newest and changes and _is_recent_enough(changes, record):
                self._use(record, mounted, newest)
            else:
                await self._store(helper, record, mounted, newest)
                changes = None
        tree = await build()
        if changes and not changes["is_empty"]:
            await self._catch_up(helper, record, tree)
        return tree

    async def _catch_up(self, helper: Helper, record: CapsuleRecord, tree: int) -> None:
        """Write the changes that the helper has just found into a new overlay. If that fails, its mount is closed."""
        try:
            room = self.room(record.owner)
            fields = messages.BringIn(is_alone=True, is_new=True, skip_ignored=False, prefer_host=[], room=room)
            await helper.call(messages.BRING_IN, fields, fds=[tree])
        except BaseException:
            close_all([tree])
            raise

    async def adopt(self, helper: Helper, record: CapsuleRecord, mounted: Mounted) -> None:
        """Migrate an overlay that version 0.1.0 mounted, unless another call just has."""
        async with self.copies.newest(key_of(record, mounted)) as newest:
            if mounted.stored:
                return
            migrated = msgspec.structs.replace(mounted)
            await self._store(helper, record, migrated, newest)
            try:
                overlay = self.describe(record, migrated)
                await helper.call(messages.ADOPT, {"overlay": overlay, "since": mounted.since, "disks": record.disks})
            except BaseException:
                self.copies.layers.release([migrated.stored or ""])
                raise
            mounted.stored = migrated.stored
            mounted.is_direct = True

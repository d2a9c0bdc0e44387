"""The space on the state folder's filesystem, of which there are two kinds: bytes and inodes."""

import os

from capsule_client.wire.base import MIB
from capsule_client.wire.errors import LimitExceeded

from ..base.config import Config
from ..link.helper_messages import Unit

LARGEST_FLOOR = 2048 * MIB
LARGEST_INODE_FLOOR = 131_072


class Space:
    """One kind of space: how much must stay free, and how much one user may take."""

    def __init__(self, state: str, unit: Unit, floor: int, cap: int) -> None:
        self._state = state
        self.unit = unit
        self.floor = floor
        self.cap = cap
        self.over_cap: set[int] = set()

    def free(self) -> int:
        disk = os.statvfs(self._state)
        return disk.f_favail if self.unit == "inodes" else disk.f_bavail * disk.f_frsize

    def used(self) -> int:
        disk = os.statvfs(self._state)
        return disk.f_files - disk.f_ffree if self.unit == "inodes" else (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def refusal(self) -> LimitExceeded:
        return LimitExceeded(
            f"a user may have {self.cap} {self.unit} on disk (perUser.diskBytes); delete capsules, images or volumes"
        )


class Disk:
    """Both kinds of space, with the limits that the config sets for them."""

    def __init__(self, config: Config, state: str) -> None:
        disk = os.statvfs(state)
        size = disk.f_blocks * disk.f_frsize
        floor = min(LARGEST_FLOOR, size // 20) if config.disk_floor_bytes is None else config.disk_floor_bytes
        cap = config.per_user.disk_bytes or size // 2
        self.bytes = Space(state, "bytes", floor, cap)
        # A small disk's inodes are gone within a second, so their floor is a larger part of it.
        inode_floor = min(LARGEST_INODE_FLOOR, disk.f_files // 4) if floor else 0
        self.inodes = Space(state, "inodes", inode_floor, max(disk.f_files // 2, disk.f_files * cap // (size or 1)))
        # A filesystem that makes inodes as it needs them, as btrfs does, reports none.
        self.spaces = [self.bytes, self.inodes] if disk.f_files else [self.bytes]

    def check_share(self, uid: int) -> None:
        """Refuse a user who is past its share."""
        for space in self.spaces:
            if uid in space.over_cap:
                raise space.refusal()

    def check_room(self, uid: int) -> None:
        """Refuse work that is sure to take space, if the user or the disk has none."""
        self.check_share(uid)
        for space in self.spaces:
            if space.free() < space.floor:
                raise LimitExceeded(
                    f"less than {space.floor} {space.unit} of disk are free (diskFloorBytes); free some space"
                )

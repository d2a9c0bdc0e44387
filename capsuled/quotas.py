"""What each caller is using, against the caps of a shared host. Root has no caps."""

import collections
import os
from typing import Literal

import trio

from capsule_client.wire.base import MIB
from capsule_client.wire.errors import LimitExceeded

from .config import Config

Resource = Literal["capsules", "queued_commands", "queued_bytes", "connections", "requests_in_flight"]
REMEDIES: dict[Resource, str] = {
    "capsules": "live capsules (perUser.capsules); end some",
    "queued_commands": "unfinished commands (perUser.queuedCommands); wait for some",
    "queued_bytes": "bytes of unfinished commands and their input (perUser.queuedBytes); wait for some",
    "connections": "connections (perUser.connections); close some",
    "requests_in_flight": "requests in flight (perUser.requestsInFlight); wait for some answers",
}
LARGEST_FLOOR = 2048 * MIB


class Quotas:
    def __init__(self, config: Config, state: str) -> None:
        self._caps, self._state = config.per_user, state
        self._used: collections.Counter[tuple[int, Resource]] = collections.Counter()
        disk = os.statvfs(state)
        size = disk.f_blocks * disk.f_frsize
        self.disk_floor = min(LARGEST_FLOOR, size // 20) if config.disk_floor_bytes is None else config.disk_floor_bytes
        self.disk_cap = self._caps.disk_bytes or size // 2
        self.over_disk_cap: set[int] = set()
        # Images are measured in turn, so that each counts those before it.
        self.admitting_image = trio.Lock()

    def check(self, uid: int, resource: Resource, more: int = 1) -> None:
        cap = getattr(self._caps, resource)
        if uid and self._used[uid, resource] + more > cap:
            raise LimitExceeded(f"a user may have {cap} {REMEDIES[resource]}")

    def add(self, uid: int, resource: Resource, amount: int = 1) -> None:
        self._used[uid, resource] += amount

    def total(self, resource: Resource) -> int:
        return sum(amount for (_, which), amount in self._used.items() if which == resource)

    def free_disk(self) -> int:
        disk = os.statvfs(self._state)
        return disk.f_bavail * disk.f_frsize

    def used_disk(self) -> int:
        disk = os.statvfs(self._state)
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def disk_refusal(self) -> LimitExceeded:
        return LimitExceeded(
            f"a user may have {self.disk_cap} bytes on disk (perUser.diskBytes); delete capsules, images or volumes"
        )

    def check_own_disk(self, uid: int) -> None:
        if uid in self.over_disk_cap:
            raise self.disk_refusal()

    def check_disk(self, uid: int) -> None:
        """Before work that is sure to take space."""
        self.check_own_disk(uid)
        if self.free_disk() < self.disk_floor:
            raise LimitExceeded(f"less than {self.disk_floor} bytes of disk are free (diskFloorBytes); free some space")

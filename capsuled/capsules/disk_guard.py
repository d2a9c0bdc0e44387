"""Stopping the capsule that fills the disk, or takes its owner past the cap.

Free space is cheap to read, so that is watched, more often the less room there is. Folders are
measured only once it has fallen far enough for some limit to have been passed.
"""

import collections
import math
import time
from typing import NoReturn

import structlog
import trio

from capsule_client.wire.base import MIB
from capsule_client.wire.errors import RpcError

from .capsule import Capsule
from .disk_usage import Group, belongings, folders_of, measure
from .registry import Registry
from .stats import host_pids

log = structlog.get_logger()
FASTEST_WRITER = 2048 * MIB
SHORTEST_WAIT, LONGEST_WAIT = 0.05, 10
# Less growth than this is a capsule's ordinary life, even on a disk that is nearly full.
NOTICEABLE = 4 * MIB
RECOUNT_SECONDS = 2
CLOCK_TICK_NS = 20_000_000


class DiskGuard:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._services, self._quotas = registry, registry.services, registry.services.quotas
        self._free = self._quotas.free_disk()
        # When the disk was last looked at with nothing to explain, and how much has gone since.
        self._since, self._fallen = time.time_ns(), 0
        self._sizes: dict[int, int] = {}
        # For each owner, the most that it can be using.
        self._bounds: dict[int, float] = collections.defaultdict(lambda: math.inf)
        self._recounted = -math.inf
        self._watched: set[int] = set()

    def _owners(self) -> set[int]:
        return {capsule.record.owner for capsule in self._registry.live.values()} - {0} | self._quotas.over_disk_cap

    async def serve(self) -> NoReturn:
        while True:
            await self._registry.changed.until(lambda: self._registry.live or self._quotas.over_disk_cap)
            try:
                await self._look()
            except (RpcError, OSError) as error:
                log.warning("cannot measure the disk", error=str(error))
            self._watched = self._owners() | {self._registry.newest_owner}
            rooms = [self._quotas.disk_cap - self._bounds[owner] for owner in self._owners()]
            room = min([self._free - self._quotas.disk_floor, *rooms])
            with trio.move_on_after(min(LONGEST_WAIT, max(SHORTEST_WAIT, room / FASTEST_WRITER))):
                await self._registry.changed.until(self._has_a_new_owner)

    def _has_a_new_owner(self) -> bool:
        owner = self._registry.newest_owner
        return owner != 0 and owner not in self._watched

    async def _look(self) -> None:
        now, free = time.time_ns(), self._quotas.free_disk()
        fall, self._free = max(0, self._free - free), free
        self._fallen += fall
        used = self._quotas.used_disk()
        for owner in {*self._bounds, *self._owners()}:
            self._bounds[owner] = min(self._bounds[owner] + fall, used)
        low = free < self._quotas.disk_floor
        if low and self._fallen >= NOTICEABLE:
            await self._stop_the_filler(list(self._registry.live.values()), "the host's disk (diskFloorBytes)")
        suspects = [owner for owner in self._owners() if self._bounds[owner] > self._quotas.disk_cap]
        suspects += self._quotas.over_disk_cap.difference(suspects)
        if suspects and (self._fallen >= NOTICEABLE or trio.current_time() > self._recounted + RECOUNT_SECONDS):
            self._recounted = trio.current_time()
            for owner in suspects:
                await self._recount(owner)
        if self._fallen >= NOTICEABLE or not (low or suspects):
            self._since, self._fallen = now, 0

    async def _measure(self, groups: list[Group]) -> list[tuple[int, int]]:
        return await measure(self._registry, groups, self._since - CLOCK_TICK_NS)

    async def _stop_the_filler(self, capsules: list[Capsule], what: str) -> None:
        groups = [(folders_of(capsule), host_pids(capsule.sandbox)) for capsule in capsules]
        growth = {}
        for capsule, (total, recent) in zip(capsules, await self._measure(groups), strict=True):
            growth[capsule] = min(recent, total - self._sizes.get(capsule.number, 0))
            self._sizes[capsule.number] = total
        self._sizes = {number: size for number, size in self._sizes.items() if number in self._registry.live}
        for capsule, grown in growth.items():
            # Something outside the capsules may be the cause.
            if grown >= max(NOTICEABLE, self._fallen) / 4 or (grown == max(growth.values()) >= NOTICEABLE):
                capsule.end(
                    "Error", f"it was stopped for filling {what}; delete it, or a volume that it wrote to, for space"
                )

    async def _recount(self, owner: int) -> None:
        ((self._bounds[owner], _),) = await self._measure([belongings(self._registry, owner)])
        if self._bounds[owner] <= self._quotas.disk_cap:
            self._quotas.over_disk_cap.discard(owner)
            return
        self._quotas.over_disk_cap.add(owner)
        live = [capsule for capsule in self._registry.live.values() if capsule.record.owner == owner]
        await self._stop_the_filler(live, "its owner's share of the disk (perUser.diskBytes)")

"""Stopping the capsule that fills the disk, or takes its owner past the cap.

Free space is cheap to read, so that is watched, more often the less room there is. Folders are
measured only once it has fallen far enough for some limit to have been passed.
"""

import collections
import math
import time
from collections.abc import Awaitable, Sequence
from typing import NoReturn

import structlog
import trio

from capsule_client.wire.base import MIB
from capsule_client.wire.errors import RpcError

from ..images.catalog import Image
from .capsule import Capsule
from .registry import Registry
from .stats import host_pids

log = structlog.get_logger()
FASTEST_WRITER = 2048 * MIB
SHORTEST_WAIT, LONGEST_WAIT = 0.05, 10
# Less growth than this is a capsule's ordinary life, even on a disk that is nearly full.
NOTICEABLE = 4 * MIB
RECOUNT_SECONDS = 2
CLOCK_TICK_NS = 20_000_000
# Folders, and processes whose deleted files count too.
Group = tuple[list[str], list[int]]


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
        return await _measure(self._registry, groups, self._since - CLOCK_TICK_NS)

    async def _stop_the_filler(self, capsules: list[Capsule], what: str) -> None:
        groups = [(_folders(capsule), host_pids(capsule.sandbox)) for capsule in capsules]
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
        ((self._bounds[owner], _),) = await self._measure([_belongings(self._registry, owner)])
        if self._bounds[owner] <= self._quotas.disk_cap:
            self._quotas.over_disk_cap.discard(owner)
            return
        self._quotas.over_disk_cap.add(owner)
        live = [capsule for capsule in self._registry.live.values() if capsule.record.owner == owner]
        await self._stop_the_filler(live, "its owner's share of the disk (perUser.diskBytes)")


def _folders(capsule: Capsule) -> list[str]:
    volumes = [f"volumes/{mounted.volume}" for mounted in capsule.record.mounts if mounted.volume]
    return [capsule.folder, capsule.output_folder, *volumes]


def _belongings(registry: Registry, owner: int, more_layers: Sequence[str] = ()) -> Group:
    services, capsules = registry.services, list(registry.after(owner, 0))
    images = [*services.images.all(owner), *(capsule.record.base for capsule in capsules)]
    folders = {f"layers/{name}" for name in {*more_layers}.union(*(image.layers for image in images))}
    folders |= {f"volumes/{volume.key}" for volume in services.volumes.all(owner)}
    pids = [pid for capsule in capsules for pid in host_pids(capsule.sandbox)]
    return list(folders.union(*map(_folders, capsules))), pids


async def _measure(registry: Registry, groups: list[Group], since: int) -> list[tuple[int, int]]:
    """For each group, its bytes, and those of the files that have changed since then."""
    async with registry.services.launcher.helper() as helper:
        found = await helper.call("usage.measure", groups=groups, since=since)
    return found.decode(list[tuple[int, int]])


async def within_share(registry: Registry, owner: int, making: Awaitable[Image]) -> Image:
    """An image grows with no capsule to stop, so one that takes its owner past the cap is refused."""
    image, quotas = await making, registry.services.quotas
    if owner and quotas.used_disk() > quotas.disk_cap:
        async with quotas.admitting_image:
            ((total, _),) = await _measure(registry, [_belongings(registry, owner, image.layers)], time.time_ns())
        if total > quotas.disk_cap:
            raise quotas.disk_refusal()
    return image

"""Steering the OOM killer to the largest capsule when several together reach a shared memory limit.

The kernel kills the largest process, which may be a small capsule's only one. Commands start first in line for that.
Once half of a shared limit is in use, the processes of every capsule but the largest are moved back in the line.
"""

import time
from typing import NoReturn

import structlog
import trio

from capsule_client.wire.base import MIB
from capsule_client.wire.errors import RpcError

from ...link.helper_messages import SET_OOM_SCORES
from ...sandbox.cgroups import Cgroups
from ...sandbox.warm_helper import WarmHelper
from ..capsule import Capsule
from ..registry import Registry
from ..stats import host_pids

log = structlog.get_logger()
# A score counts in thousandths of the limit. No capsule but the largest can have a process of over half of it.
FIRST = 1000
SPARED = 500
FASTEST_GROWTH = 4096 * MIB
SHORTEST_WAIT = 0.025
LONGEST_WAIT = 10
# With many capsules a look is slow, and the guard then rests this many times its CPU time.
REST = 10


class MemoryGuard:
    def __init__(self, registry: Registry, cgroups: Cgroups, warm: WarmHelper) -> None:
        self._registry = registry
        self._cgroups = cgroups
        self._warm = warm
        self._scores: dict[int, int] = {}
        self._spared: set[Capsule] = set()

    async def serve(self) -> None:
        if "memory" in self._cgroups.controllers:
            await self._keep_looking()

    async def _keep_looking(self) -> NoReturn:
        while True:
            await self._registry.changed.until(lambda: len(self._registry.live) > 1)
            began = time.process_time()
            room = 0
            try:
                room = await self._look()
            except (RpcError, OSError) as error:
                log.warning("cannot rank the capsules by memory", error=str(error))
            rest = REST * (time.process_time() - began)
            await trio.sleep(min(LONGEST_WAIT, max(SHORTEST_WAIT, rest, room / FASTEST_GROWTH)))

    async def _look(self) -> int:
        """Steer the OOM killer to the largest capsule of each pool that is over half full.

        Returns half of the bytes that are left in the pool with the least room.
        """
        capsules = list(self._registry.live.values())
        rooms = []
        crowded = []
        for owner, (cgroup, limit) in self._cgroups.memory_pools({each.record.owner for each in capsules}).items():
            held = cgroup.held_bytes()
            rooms.append(limit - held)
            if held > limit / 2:
                crowded.append([each for each in capsules if owner in (None, each.record.owner)])
        if crowded or self._spared:
            await self._apply(await trio.to_thread.run_sync(self._choose_scores, crowded))
        return min(rooms) // 2

    async def _apply(self, scores: dict[int, int]) -> None:
        """Set the scores that have changed. Without root, only a helper may do so for a capsule's other users."""
        if changed := list(scores.items() - self._scores.items()):
            async with self._warm.borrow(leaves_traces=False) as helper:
                await helper.call(SET_OOM_SCORES, {"scores": changed})
        self._scores = scores

    def _choose_scores(self, pools: list[list[Capsule]]) -> dict[int, int]:
        """Map pids to OOM scores: `SPARED` in all but a pool's largest capsule, `FIRST` in one no longer spared."""
        held = {capsule: capsule.record.cgroup.held_bytes() for pool in pools for capsule in pool}
        largest = {max(pool, key=held.__getitem__) for pool in pools if pool}
        scores = dict.fromkeys(self._spared, FIRST)
        self._spared = held.keys() - largest
        scores |= dict.fromkeys(self._spared, SPARED)
        return {pid: score for capsule, score in scores.items() for pid in host_pids(capsule.sandbox)}

"""Stopping the capsule that fills the disk, with bytes or with files, or takes its owner past the cap.

Free space is cheap to read, so that is watched, more often the less room there is. Folders are
measured only once it has fallen far enough for some limit to have been passed.
"""

import collections
import contextlib
import math
import time
from typing import NoReturn

import structlog
import trio

from capsule_client.wire.base import MIB
from capsule_client.wire.errors import RpcError

from ...sandbox.measuring import Survey
from ...store.disk_space import Space
from ..capsule import Capsule
from ..registry import Registry
from ..stats import host_pids
from .disk_usage import DiskUsage, folders_of

log = structlog.get_logger()
FASTEST_WRITER = {"bytes": 2048 * MIB, "inodes": 200_000}
# Less growth than this is a capsule's ordinary life, even on a disk that is nearly full.
NOTICEABLE = {"bytes": 4 * MIB, "inodes": 500}
SHORTEST_WAIT = 0.05
LONGEST_WAIT = 10
RECOUNT_SECONDS = 2
# A capsule that is slower than this to freeze is measured while it runs.
FREEZE_SECONDS = 0.5
CLOCK_TICK_NS = 20_000_000


class Guard:
    """Watches free bytes or inodes, and stops the capsule that uses them up. A subclass defines the limit."""

    def __init__(self, registry: Registry, usage: DiskUsage, space: Space) -> None:
        self._registry = registry
        self._space = space
        self._usage = usage
        self._noticeable = NOTICEABLE[space.unit]
        self._free = space.free()
        # When the disk was last looked at with nothing to explain, and how much has gone since.
        self._since = time.time_ns()
        self._fallen = 0
        # What each capsule took when it was last measured, since a limit was passed.
        self._sizes: dict[int, int] = {}
        self._freeze_below = math.inf

    async def _check(self, fall: int) -> bool:
        """Act on a limit that has been passed, and say whether one has."""
        raise NotImplementedError

    def _room(self) -> float:
        """Return how far the free space can fall before a limit is passed."""
        raise NotImplementedError

    def _is_news(self) -> bool:
        """Say whether the capsules have changed so that the disk must be checked now, not at the next interval."""
        return False

    async def serve(self) -> NoReturn:
        while True:
            await self._registry.changed.until(lambda: self._registry.live or self._space.over_cap)
            try:
                await self._look()
            except (RpcError, OSError) as error:
                log.warning("cannot measure the disk", error=str(error))
            wait = self._room() / FASTEST_WRITER[self._space.unit]
            with trio.move_on_after(min(LONGEST_WAIT, max(SHORTEST_WAIT, wait))):
                await self._registry.changed.until(self._is_news)

    async def _look(self) -> None:
        now = time.time_ns()
        free = self._space.free()
        fall = max(0, self._free - free)
        self._free = free
        self._fallen += fall
        if not (is_passed := await self._check(fall)):
            self._freeze_below = math.inf
            self._sizes.clear()
        if self._fallen >= self._noticeable or not is_passed:
            self._since = now
            self._fallen = 0

    def _suspects(self, owner: int | None) -> dict[Capsule, list[int]]:
        """List the capsules that can have written since the last look, with their processes."""
        quiet_from = trio.current_time() - (time.time_ns() - self._since) / 1e9
        live = (each for each in self._registry.live.values() if owner in (None, each.record.owner))
        pids = {capsule: host_pids(capsule.sandbox) for capsule in live if not capsule.record.ending}
        return {each: own for each, own in pids.items() if own or (each.idle_since or math.inf) >= quiet_from}

    async def _measure_growth(self, suspects: dict[Capsule, list[int]], enough: float) -> dict[Capsule, int]:
        """Measure capsules until one has grown enough. Those that take long are held still meanwhile."""
        capsules = list(suspects)
        growth = dict[Capsule, int]()
        groups = [(folders_of(capsule), pids) for capsule, pids in suspects.items()]
        may_freeze = self._free < self._freeze_below
        async with self._usage.launcher.helper() as helper, contextlib.AsyncExitStack() as frozen:
            survey = Survey(helper, groups, self._space.unit, self._since - CLOCK_TICK_NS)
            while True:
                for index, total, recent in await survey.step():
                    capsule = capsules[index]
                    growth[capsule] = min(recent, total - self._sizes.get(capsule.number, 0))
                    self._sizes[capsule.number] = total
                if not survey.unfinished or max(growth.values(), default=0) >= enough:
                    return growth
                if may_freeze:
                    may_freeze = False
                    for index in survey.unfinished:
                        with trio.move_on_after(FREEZE_SECONDS):
                            await frozen.enter_async_context(capsules[index].frozen())

    async def _stop_the_filler(self, owner: int | None, what: str) -> None:
        if not (suspects := self._suspects(owner)):
            return
        enough = max(self._noticeable, self._fallen) / 4
        known = set(self._sizes)
        growth = await self._measure_growth(suspects, enough)
        most = max(growth.values())
        fillers = [each for each, grown in growth.items() if grown >= enough or grown == most >= self._noticeable]
        with_what = " with files" if self._space.unit == "inodes" else ""
        why = f"it was stopped for filling {what}{with_what}; delete it, or a volume that it wrote to, for space"
        # A first measurement takes a large file that was only touched for growth, so it stops nobody.
        for capsule in fillers:
            if capsule.number in known:
                capsule.end("Error", why)
        if not fillers and self._free < self._freeze_below:
            # Something outside the capsules is the cause, so they are not held up again at each look.
            self._freeze_below = self._free / 2


class FloorGuard(Guard):
    """Keeps some of the disk free."""

    def _room(self) -> float:
        return self._free - self._space.floor

    async def _check(self, fall: int) -> bool:
        if self._room() < 0:
            self._usage.make_room()
        if self._room() < 0 and self._fallen >= self._noticeable:
            await self._stop_the_filler(None, "the host's disk (diskFloorBytes)")
        return self._room() < 0


class ShareGuard(Guard):
    """Keeps each user within its share. Counting all that a user has can take seconds, so this has its own task."""

    def __init__(self, registry: Registry, usage: DiskUsage, space: Space) -> None:
        super().__init__(registry, usage, space)
        # For each owner, the most that it can be using.
        self._bounds: dict[int, float] = collections.defaultdict(lambda: math.inf)
        self._recounted = -math.inf
        self._watched = {0}

    def _owners(self) -> set[int]:
        return {capsule.record.owner for capsule in self._registry.live.values()} - {0} | self._space.over_cap

    def _room(self) -> float:
        return min((self._space.cap - self._bounds[owner] for owner in self._owners()), default=math.inf)

    def _is_news(self) -> bool:
        return self._registry.newest_owner not in self._watched

    async def _check(self, fall: int) -> bool:
        space = self._space
        owners = self._owners()
        self._watched = {0, self._registry.newest_owner, *owners}
        used = space.used()
        for owner in {*self._bounds, *owners}:
            self._bounds[owner] = min(self._bounds[owner] + fall, used)
        doubtful = {owner for owner in owners if self._bounds[owner] > space.cap} | space.over_cap
        if doubtful and (self._fallen >= self._noticeable or trio.current_time() > self._recounted + RECOUNT_SECONDS):
            self._recounted = trio.current_time()
            for owner in doubtful:
                await self._recount(owner)
        return bool(doubtful)

    async def _recount(self, owner: int) -> None:
        self._bounds[owner] = await self._usage.of_owner(owner, self._space.unit)
        if self._bounds[owner] <= self._space.cap:
            self._space.over_cap.discard(owner)
            return
        self._space.over_cap.add(owner)
        self._usage.make_room(owner)
        await self._stop_the_filler(owner, "its owner's share of the disk (perUser.diskBytes)")


async def serve_disk_guards(registry: Registry, usage: DiskUsage) -> None:
    async with trio.open_nursery() as nursery:
        for space in usage.disk.spaces:
            nursery.start_soon(FloorGuard(registry, usage, space).serve)
            nursery.start_soon(ShareGuard(registry, usage, space).serve)

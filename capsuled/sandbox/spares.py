"""Sandboxes that are made before they are asked for, for the kinds of start that have come lately.

A spare has run nothing, serves one capsule, and is given only to a start of exactly its kind.
"""

import collections
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn, Protocol

import structlog
import trio

from capsule_client.wire.errors import RpcError

from ..base.concurrency import Notifier, Tasks
from ..link.state_paths import capsule_folder
from ..store.layout import new_key
from ..store.trash import Trash
from .factory import Factory, SandboxSpec
from .sandbox import Sandbox

log = structlog.get_logger()
MOST_KINDS = 4
PER_KIND = 2
# For a kind whose spares have run out. More of them, made side by side, save 15% when starts come back to back.
PER_BUSY_KIND = 6
AT_ONCE = 3
KEEP_SECONDS = 600
# Making one takes a core for some milliseconds, which the capsule that has just started needs more.
QUIET_SECONDS = 0.02


class SpareKind(NamedTuple):
    """All that must be equal for a spare to serve a start."""

    spec: SandboxSpec
    user: str
    # None where mounts must be in place first.
    directory: str | None
    # Whether its traffic is led to the daemon, as for an allowlist.
    is_wired: bool = False


class Spare(NamedTuple):
    key: str
    sandbox: Sandbox
    account: tuple[int, int]


class LayerUsers(Protocol):
    def acquire(self, names: tuple[str, ...]) -> None: ...
    def release(self, names: tuple[str, ...]) -> None: ...


class Spares:
    def __init__(
        self,
        tasks: Tasks,
        factory: Factory,
        trash: Trash,
        layers: LayerUsers,
        wire: Callable[[Sandbox], Awaitable[None]],
    ) -> None:
        self._wire = wire
        self._tasks = tasks
        self._factory = factory
        self._trash = trash
        self._layers = layers
        # When each kind was last asked for, oldest first.
        self._asked: dict[SpareKind, float] = {}
        self._ready: dict[SpareKind, collections.deque[Spare]] = {}
        self._leaving: list[Spare] = []
        self._changed = Notifier()
        self._busy: set[SpareKind] = set()
        self._making = 0
        self._closed = False

    def take(self, kind: SpareKind) -> Spare | None:
        """Return a spare of this kind, if one is ready. A kind that is asked for twice gets spares from then on."""
        seen = self._asked.pop(kind, None) is not None
        if kind in self._ready and not self._ready[kind]:
            self._busy.add(kind)
        self._asked[kind] = trio.current_time()
        if seen:
            self.expect(kind)
        for old in list(self._asked)[: -2 * MOST_KINDS]:
            self._forget(old)
        ready = self._ready.get(kind)
        while ready:
            spare = ready.popleft()
            if not spare.sandbox.channel.closed:
                return spare
            self._leaving.append(spare)
        return None

    def expect(self, kind: SpareKind) -> None:
        """Keep spares of this kind ready, until it goes unused."""
        if self._closed:
            return
        self._asked.setdefault(kind, trio.current_time())
        if kind not in self._ready:
            self._layers.acquire(kind.spec.rootfs.layers)
            self._ready[kind] = collections.deque()
            for old in [each for each in self._asked if each in self._ready][:-MOST_KINDS]:
                self._forget(old)
        self._tasks.in_a_moment(self._changed.notify)

    def forget_users_of(self, layers: list[str]) -> None:
        """Drop the spares that are made of these layers, which can then be deleted."""
        for kind in [kind for kind in self._asked if kind.spec.rootfs.layers[: len(layers)] == tuple(layers)]:
            self._forget(kind)

    def _forget(self, kind: SpareKind) -> None:
        self._asked.pop(kind, None)
        self._busy.discard(kind)
        if kind in self._ready:
            self._leaving += self._ready.pop(kind)
            self._layers.release(kind.spec.rootfs.layers)
            self._changed.notify()

    def _missing(self, kind: SpareKind) -> int:
        wanted = PER_BUSY_KIND if kind in self._busy else PER_KIND
        return max(0, wanted - len(self._ready[kind])) if kind in self._ready else 0

    def _wanted(self) -> SpareKind | None:
        return next(filter(self._missing, reversed(self._asked)), None)

    async def serve(self) -> NoReturn:
        """Make the spares that are missing, and destroy those that are no longer wanted."""
        while True:
            await self._clear()
            if kind := self._wanted():
                with trio.move_on_at(self._asked[kind] + QUIET_SECONDS):
                    await self._changed.until(lambda: not all(self._ready.values()))
                async with trio.open_nursery() as nursery:
                    for _ in range(min(self._missing(kind), AT_ONCE if kind in self._busy else 1)):
                        nursery.start_soon(self._make, kind)
                continue
            with trio.move_on_at(min(self._asked.values(), default=float("inf")) + KEEP_SECONDS):
                await self._changed.until(lambda: self._leaving or self._wanted())
            for kind in [kind for kind, when in self._asked.items() if when + KEEP_SECONDS <= trio.current_time()]:
                self._forget(kind)

    async def _make(self, kind: SpareKind) -> None:
        key = new_key()
        sandbox = None
        self._making += 1
        try:
            sandbox = await self._factory.open(key, kind.spec)
            if kind.is_wired:
                await self._wire(sandbox)
            spare = Spare(key, sandbox, await sandbox.prepare(kind.user, kind.directory, warm=True))
        except (RpcError, OSError) as error:
            log.debug("cannot keep a sandbox ready", error=str(error))
            self._forget(kind)
            if sandbox:
                self._leaving.append(Spare(key, sandbox, (0, 0)))
            else:
                self._trash.discard(capsule_folder(key))
        else:
            if kind in self._ready:
                self._ready[kind].append(spare)
            else:
                self._leaving.append(spare)
        finally:
            self._making -= 1
            self._changed.notify()

    async def _clear(self) -> None:
        while self._leaving:
            key, sandbox, _ = self._leaving.pop()
            sandbox.destroy()
            with self._trash.busy():
                await sandbox.dead.wait()
                self._trash.discard(capsule_folder(key))

    async def close(self) -> None:
        self._closed = True
        for kind in list(self._asked):
            self._forget(kind)
        await self._changed.until(lambda: not self._making)
        await self._clear()

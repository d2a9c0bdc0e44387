"""What all endpoints share: the table of routes, the client, and finding a container."""

import collections
import contextlib
import os
import re
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from .._transport.paging import collect
from ..client import AsyncClient
from ..wire.capsules import CapsuleSummary, Get, ListCapsules
from ..wire.commands import Run
from ..wire.errors import InvalidParams, NotFound
from ..wire.events import Event, FollowEvents
from ..wire.images import ImageInfo
from ..wire.network import NetworkInfo
from ..wire.results import RunResult
from ..wire.services import ServiceStatus
from ..wire.storage import VolumeInfo
from .http import ApiError

# The label that holds the request by which a container was made.
CONFIG_LABEL = "docker.config"

type Tree = dict[str, Any]
type Endpoint = Callable[..., Awaitable[None]]
ROUTES: list[tuple[list[str], re.Pattern[str], Endpoint]] = []


def route(methods: str, path: str) -> Callable[[Endpoint], Endpoint]:
    """Register an endpoint. It gets the engine, the request, and what stands for each `*` or `**` in the path."""

    def register(endpoint: Endpoint) -> Endpoint:
        pattern = path.replace("**", "(.+)").replace("*", "([^/]+)")
        ROUTES.append((methods.split(), re.compile(rf"(?:/v[0-9.]+)?{pattern}"), endpoint))
        return endpoint

    return register


def long_id(id: str) -> str:
    """Write a UUID as Docker's 64 digits."""
    return id.replace("-", "") * 2


def short_uuid(digits: str) -> str:
    """Return the start of the UUID for which the start of a long id stands."""
    return str(uuid.UUID(digits[:32].ljust(32, "0")))[: len(digits) + sum(len(digits) > at for at in (8, 12, 16, 20))]


def has_labels(labels: Mapping[str, str], wanted: Iterable[str]) -> bool:
    pairs = (each.partition("=") for each in wanted)
    return all(key in labels and (not equals or labels[key] == value) for key, equals, value in pairs)


def truths(filters: Mapping[str, list[str]], name: str) -> list[bool]:
    return [each.lower() in ("true", "1") for each in filters.get(name, ())]


class Container(NamedTuple):
    capsule: CapsuleSummary
    config: Tree
    service: ServiceStatus

    @property
    def id(self) -> str:
        return self.capsule.id

    @property
    def state(self) -> str:
        if self.service.held:
            return "created"
        return "exited" if self.capsule.date_ended else "paused" if self.capsule.paused else "running"

    @property
    def is_running(self) -> bool:
        return self.state in ("running", "paused")


def _as_container(found: CapsuleSummary) -> Container | None:
    # A fork has its parent's labels, but no name.
    if CONFIG_LABEL in found.labels and found.service and found.name:
        return Container(found, msgspec.json.decode(found.labels[CONFIG_LABEL]), found.service)
    return None


class Exec(NamedTuple):
    """A command that has been asked for, and not started."""

    call: Run
    channels: list[str]
    detach_keys: bytes


class Engine:
    """A client, and the little that matters only while requests are under way."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self.execs: dict[str, Exec] = {}
        # By exec: its result, from its end until that is first asked for. The daemon has it too.
        self.results: dict[str, RunResult] = {}
        # By container: how many requests need it not to be removed by itself yet.
        self.users: collections.Counter[str] = collections.Counter()

    async def lookup(self, key: str) -> Container | None:
        key = key.removeprefix("/")
        as_ids = [short_uuid(key)] if re.fullmatch(r"[0-9a-f]{9,64}", key) else []
        for each in as_ids if len(key) == 64 else [key, *as_ids]:
            with contextlib.suppress(NotFound, InvalidParams):
                return _as_container(await self.client.call(Get(each, with_commands=False)))
        return None

    async def find(self, key: str) -> Container:
        if found := await self.lookup(key):
            return found
        raise ApiError(404, f"No such container: {key}")

    async def find_running(self, key: str) -> Container:
        if not (found := await self.find(key)).is_running:
            raise ApiError(409, f"container {long_id(found.id)} is not running")
        return found

    async def capsules(self) -> list[CapsuleSummary]:
        """List the caller's capsules, also those that are not containers."""
        return await collect(self.client._session, ListCapsules(own=True))

    async def containers(self) -> list[Container]:
        found = await self.client.capsules(labels={CONFIG_LABEL: None}, own=True)
        return list(filter(None, map(_as_container, found)))

    def _own[T: (ImageInfo, NetworkInfo, VolumeInfo)](self, found: list[T]) -> list[T]:
        """Leave out what other users have, which the daemon lists for root."""
        is_root = os.geteuid() == 0 and not self.client._session.dialer.is_remote
        return [each for each in found if each.owner == 0] if is_root else found

    async def images(self) -> list[ImageInfo]:
        return self._own(await self.client.images())

    async def networks(self) -> list[NetworkInfo]:
        return self._own(await self.client.networks())

    async def volumes(self) -> list[VolumeInfo]:
        return self._own(await self.client.volumes())

    async def capsule_events(self, cursor: int) -> AsyncGenerator[Event]:
        """Yield the events of capsules after a cursor. Those of commands would cost each exec two more requests."""
        while True:
            found = await self.client.call(FollowEvents(cursor, with_commands=False))
            cursor = found.cursor
            for event in found.items:
                yield event

    async def until(self, id: str, condition: Callable[[Container], object]) -> Container | None:
        """Wait until a container meets a condition, and return it, or None if it is removed first."""
        cursor = (await self.client.call(FollowEvents())).cursor
        if (found := await self.lookup(id)) is None or condition(found):
            return found
        async with contextlib.aclosing(self.client.events(cursor)) as events:
            async for event in events:
                if event.capsule_id == id and ((found := await self.lookup(id)) is None or condition(found)):
                    break
        return found

    @contextlib.contextmanager
    def using(self, id: str) -> Iterator[None]:
        self.users[id] += 1
        try:
            yield
        finally:
            self.users -= collections.Counter([id])

"""Building a plan's stages side by side, each step from the cache if it is there."""

import contextlib
import itertools
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, NamedTuple

import trio

from capsule_client.wire.errors import BuildFailed, LimitExceeded, RpcError
from capsule_client.wire.images import BuildEvent, BuildImage
from capsule_client.wire.settings import Network

from ..base.concurrency import Notifier
from ..images.build_cache import BuildCache, Built, key_of
from ..images.catalog import Image
from ..images.importing import MOST_LAYERS
from ..link import build_messages as messages
from .readers import Readers
from .steps import BuildStep, CopyFiles, Download, MakeDirectory, Origin, RunCommand, Stage, StepMount
from .workshop import PROXY_ARGUMENTS, Files, Made, Workshop

SCRATCH = Files([], "scratch", 0)
# Where a bind mount's source lies in the layer that is made for it.
BOUND = "source"

type Tell = Callable[[BuildEvent], Awaitable[None]]


def files_of(image: Image) -> Files:
    return Files(image.content_layers, key_of(image.content_layers), image.daemon_uid, image.size)


class BuildJob(NamedTuple):
    """What all stages of one build share."""

    owner: int
    call: BuildImage
    network: Network | None
    secrets: Mapping[str, bytes]
    cache: BuildCache
    readers: Readers
    tell: Tell
    # The entries of the cache that it has used or made.
    used: list[Built]
    finished: dict[Stage, Files]
    changed: Notifier
    numbers: itertools.count[int]


class StageBuilder:
    """Builds one stage."""

    def __init__(self, job: BuildJob, workshop: Workshop, stage: Stage) -> None:
        self._job = job
        self._workshop = workshop
        self._stage = stage
        self._event = BuildEvent(0, "", "started")
        self._has_started = False

    async def build(self) -> None:
        stage, job = self._stage, self._job
        files = SCRATCH if stage.base is None else await self._files(stage.base, SCRATCH)
        for index, step in enumerate(stage.steps, 1):
            name = "" if stage.name.isdecimal() else f"{stage.name} "
            self._event = BuildEvent(next(job.numbers), f"[{name}{index}/{len(stage.steps)}] {step.text}", "started")
            self._has_started = False
            try:
                files = await self._take(step, files)
            except RpcError as error:
                raise BuildFailed(f"Dockerfile, line {step.line}: {step.text[:200]} failed: {error}") from None
            await self._tell("finished" if self._has_started else "cached")
        job.finished[stage] = files
        job.changed.notify()

    async def _tell(self, kind: Literal["started", "output", "finished", "cached"], data: bytes = b"") -> None:
        await self._job.tell(BuildEvent(self._event.step, self._event.text, kind, data))

    async def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            await self._tell("started")

    async def _files(self, origin: Stage | Image | Download, into: Files) -> Files:
        """Return the files of an image, of a stage once that is built, or of a download."""
        if isinstance(origin, Image):
            return files_of(origin)
        if isinstance(origin, Stage):
            await self._job.changed.until(lambda: origin in self._job.finished)
            return self._job.finished[origin]
        empty = SCRATCH._replace(daemon_uid=into.daemon_uid)

        async def download() -> Made:
            return await self._workshop.download(origin, empty, self._job.network)

        if origin.checksum:
            return await self._once(empty, [origin], download)
        # Only its content can tell whether it has changed.
        layer = (await download()).layer or ""
        return Files([layer], layer, into.daemon_uid)

    async def _source(self, origin: Origin, into: Files) -> Files | None:
        return None if origin is None else await self._files(origin, into)

    async def _once(self, files: Files, facts: list[object], make: Callable[[], Awaitable[Made]]) -> Files:
        """Return these files with a step on top, which is made unless the cache has it. `make` may correct `facts`."""
        job = self._job
        key = key_of(files.id, files.daemon_uid, facts)
        async with job.cache.turn(job.owner, key):
            built = None if job.call.no_cache else job.cache.get(job.owner, key)
            if built is None:
                await self._start()
                made = await make()
                built = Built(job.owner, key_of(files.id, files.daemon_uid, facts), made.layer, made.size)
                job.cache.put(built)
        job.used.append(built)
        if built.layer is None:
            return files._replace(id=built.id)
        if len(files.layers) >= MOST_LAYERS:
            raise LimitExceeded(f"an image has at most {MOST_LAYERS} layers; join some steps")
        layer = self._workshop.finisher.keep(built.layer)
        return Files([layer, *files.layers], built.id, files.daemon_uid, files.size + built.size)

    async def _take(self, step: BuildStep, files: Files) -> Files:
        match action := step.action:
            case RunCommand():
                return await self._run(action, files)
            case CopyFiles():
                return await self._copy(
                    await self._source(action.origin, files), action.selection, action.placement, files
                )
            case MakeDirectory():
                if not await self._workshop.missing(files, [action.path]):
                    return files
                return await self._copy(None, messages.select(), messages.into(action.path, action.user), files)

    async def _copy(
        self, source: Files | None, selection: messages.Selection, placement: messages.Placement, files: Files
    ) -> Files:
        readers = self._job.readers
        facts: list[object] = [placement, await readers.digest(source, selection)]

        async def make() -> Made:
            # The context may have changed since it was hashed, and the entry must be filed under what was copied.
            made, facts[1] = await self._workshop.copy(files, await readers.of(source), selection, placement)
            return made

        return await self._once(files, facts, make)

    async def _bound(self, mount: StepMount, files: Files) -> tuple[Files, str]:
        """Copy what a bind mount shows into a layer of its own, and return that with the digest of its content."""
        source, selection = await self._source(mount.origin, files), messages.select(mount.source)
        placement = messages.into(f"/{BOUND}") | {"is_folder": False}
        empty = SCRATCH._replace(daemon_uid=files.daemon_uid)
        digest = await self._job.readers.digest(source, selection)
        return await self._copy(source, selection, placement, empty), digest

    async def _run(self, action: RunCommand, files: Files) -> Files:
        job = self._job
        digests = []
        for mount in action.mounts:
            if mount.kind == "bind":
                digests.append(
                    await job.readers.digest(await self._source(mount.origin, files), messages.select(mount.source))
                )
        facts: list[object] = [
            action._replace(mounts=[mount._replace(origin=None) for mount in action.mounts]),
            digests,
        ]

        async def make() -> Made:
            proxies = {name: value for name, value in job.call.arguments.items() if name in PROXY_ARGUMENTS}
            variables = proxies | action.variables
            mounts = []
            async with contextlib.AsyncExitStack() as stack:
                digests.clear()
                caches = await self._take_caches(action, files, stack)
                for mount in action.mounts:
                    secret = job.secrets[mount.source] if mount.kind == "secret" else b""
                    variables |= {mount.variable: os.fsdecode(secret)} if mount.variable else {}
                    layer = caches.get(mount.source) if mount.kind == "cache" else None
                    if mount.kind == "bind":
                        bound, digest = await self._bound(mount, files)
                        layer = bound.layers[0] if bound.layers else None
                        digests.append(digest)
                    source = messages.StepMountSource(
                        kind=mount.kind,
                        layer=layer,
                        is_writable=mount.is_writable,
                        attributes=mount.attributes,
                        size=mount.size,
                    )
                    mounts.append((mount.target, source, secret))
                return await self._workshop.run(
                    files, action, job.network, mounts, variables, lambda data: self._tell("output", data)
                )

        return await self._once(files, facts, make)

    async def _take_caches(self, action: RunCommand, files: Files, stack: contextlib.AsyncExitStack) -> dict[str, str]:
        """Have a step's cache mounts to itself until the stack closes, and return the layer of each id."""
        job, finisher = self._job, self._workshop.finisher

        async def give_back(key: str, layer: str) -> None:
            with trio.CancelScope(shield=True):
                size = (await finisher.helper.call(messages.MEASURE_LAYER, {"scratch": layer})).value
            job.cache.put(Built(job.owner, key, layer, size))

        layers = {}
        # In one order, so that two steps never wait for each other.
        for id, attributes in sorted(
            {each.source: each.attributes for each in action.mounts if each.kind == "cache"}.items()
        ):
            key = key_of("cache", id, attributes, files.daemon_uid)
            await stack.enter_async_context(job.cache.turn(job.owner, key))
            built = job.cache.get(job.owner, key)
            layers[id] = finisher.keep(built.layer) if built and built.layer else finisher.new_layer()
            stack.push_async_callback(give_back, key, layers[id])
        return layers

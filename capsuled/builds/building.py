"""One build, from its request to its image."""

import contextlib
import itertools
from typing import NamedTuple

import msgspec
import trio

from capsule_client.wire.errors import InvalidParams, RpcError
from capsule_client.wire.images import BuildEvent, BuildImage
from capsule_client.wire.settings import Network

from ..base.caller import Caller
from ..base.concurrency import Notifier
from ..capsules.start import Starter
from ..images.build_cache import BuildCache, key_of
from ..images.catalog import Image
from ..images.finishing import Finisher
from ..images.pulling import Puller
from .planning import Planner
from .readers import Readers
from .stages import BuildJob, StageBuilder, Tell
from .steps import Stage
from .workshop import Workshop

PUBLIC = Network("allowlist", ["*:*"])


def _decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidParams(f"Dockerfile, line {line}: it is not UTF-8; save it in that encoding") from None


class Builder(NamedTuple):
    starter: Starter
    puller: Puller
    cache: BuildCache
    # Those of what has been selected in layers, which never change.
    digests: dict[str, str]

    def _check(self, caller: Caller, call: BuildImage) -> tuple[Network | None, dict[str, bytes]]:
        """Check a request, and return the network of its steps and the values of its secrets."""
        starter = self.starter
        for name, path in (("context", call.context), ("dockerfile", call.dockerfile or "/")):
            if not path.startswith("/"):
                raise InvalidParams(f"`{name}` must be absolute, and {path!r} is not", field=name)
        if call.dockerfile and call.text is not None:
            raise InvalidParams("give at most one of `dockerfile` and `text`")
        starter.disk.check_room(caller.uid)
        network = call.network or (PUBLIC if "allowlist" in starter.networks.modes else None)
        if network:
            starter.networks.check(network)
        stored = {id: starter.secrets.path(caller, name).read_bytes() for id, name in call.stored_secrets.items()}
        return network, stored | call.secrets

    async def build(self, caller: Caller, call: BuildImage, kept: contextlib.ExitStack, tell: Tell) -> Image:
        """Build an image, whose layers stay in use until `kept` closes."""
        network, secrets = self._check(caller, call)
        factory, layers = self.starter.bring_up.factory, self.starter.bring_up.layers
        numbers = itertools.count(1)

        async def find_image(name: str) -> Image:
            async def announce() -> None:
                await tell(BuildEvent(next(numbers), f"pull {name}", "started"))

            image = await self.puller.find_or_pull(caller, name, call.login_variables, announce)
            for layer in image.layers:
                layers.keep(layer, kept)
            return image

        async with contextlib.AsyncExitStack() as helpers:
            readers = Readers(factory.launcher, factory.ids, helpers, self.digests)
            data = await readers.open_context(caller, call)
            planner = Planner(_decode(data) if call.text is None else call.text, call.arguments, secrets, find_image)
            target = await planner.plan(call.target)
            job = BuildJob(caller.uid, call, network, secrets, self.cache, readers, tell, [], {}, Notifier(), numbers)
            finishers = {}
            for stage in planner.stages.values():
                helper = await helpers.enter_async_context(factory.launcher.helper())
                finishers[stage] = Finisher(helper, factory.ids, layers, kept)
            await self._build_stages(job, caller, finishers)
            return await self._finish(job, target, finishers[target])

    async def _build_stages(self, job: BuildJob, caller: Caller, finishers: dict[Stage, Finisher]) -> None:
        """Build all stages at once. The first failure stops the others."""
        failures: list[RpcError] = []

        async def build(stage: Stage) -> None:
            try:
                await StageBuilder(
                    job, Workshop(self.starter, finishers[stage], caller, job.call.limits), stage
                ).build()
            except RpcError as error:
                failures.append(error)
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for stage in finishers:
                nursery.start_soon(build, stage)
        if failures:
            raise failures[0]

    async def _finish(self, job: BuildJob, target: Stage, finisher: Finisher) -> Image:
        files = job.finished[target]
        is_new = any(built.unsynced_in for built in job.used)
        image = await finisher.publish(files.layers, target.settings, files.daemon_uid, {}, sync=is_new)
        self.cache.mark_synced(job.used)
        base: Stage | Image | None = target
        while isinstance(base, Stage):
            base = base.base
        digest = f"sha256:{key_of(files.layers, target.settings)}"
        inherited = {"users": base.users, "packages": base.packages} if base else {}
        return msgspec.structs.replace(image, digest=digest, size=files.size, **inherited)

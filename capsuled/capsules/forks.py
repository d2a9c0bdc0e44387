"""Forks: capsules that start from one copy of another's files."""

import contextlib
import uuid

import msgspec
import trio

from capsule_client.wire.capsules import Start
from capsule_client.wire.images import Fork
from capsule_client.wire.times import format_timespan

from ..base.caller import Caller
from ..commands.record import fingerprint
from ..commands.requests import new_id
from ..images.catalog import Image
from ..sandbox.launcher import Helper
from . import start
from .bring_up import Supplies
from .capsule import Capsule
from .files import mounting
from .files.snapshots import capture
from .record import CapsuleRecord
from .registry import Registry

AT_ONCE = 4


def _start_call(record: CapsuleRecord, variables: dict[str, str]) -> Start:
    return Start(
        labels=record.labels,
        image=record.image,
        variables=variables,
        network=record.network,
        limits=record.limits,
        policy=record.policy,
        maximum_duration=None if record.maximum_duration is None else format_timespan(record.maximum_duration),
        idle_timeout=None if record.idle_timeout is None else format_timespan(record.idle_timeout),
        ends_with_client=record.client is not None,
        ephemeral=record.ephemeral,
    )


async def _secrets_of(parent: Capsule) -> Supplies:
    """From its init, since the stored ones may have changed."""
    found = await parent.live_sandbox().channel.call("secrets")
    values = {name: bytes.fromhex(value) for name, value in found.decode(dict[str, str]).items()}
    mounts = [mount for mount in parent.record.secrets if mount.mount_name in values]
    return Supplies([(mount, values[mount.mount_name]) for mount in mounts], found.data)


class Forking:
    def __init__(self, registry: Registry, caller: Caller, parent: Capsule, call: Fork) -> None:
        self._registry = registry
        self._caller = caller
        self._parent = parent
        self._services = parent.services
        id = new_id(call.id)
        self._fingerprint = fingerprint(msgspec.structs.replace(call, capsule_id=parent.record.id, id=id))
        # The first has the request's own id, so that another request under it is a conflict.
        self._ids = [id, *(str(uuid.uuid5(uuid.UUID(id), str(number))) for number in range(1, call.count))]
        self._made: dict[str, Capsule] = {}
        self._failure: Exception | None = None

    async def run(self) -> list[Capsule]:
        async with self._parent.forking:
            for id in self._ids:
                if original := await start.repeated(self._registry, self._caller, id, self._fingerprint):
                    self._made[id] = original
            if len(self._made) < len(self._ids):
                await self._parent.provisioned()
                with contextlib.ExitStack() as stack:
                    async with self._services.launcher.helper() as helper:
                        await self._fork(helper, stack)
        return [self._made[id] for id in self._ids]

    async def _fork(self, helper: Helper, stack: contextlib.ExitStack) -> None:
        parent = self._parent
        missing = [id for id in self._ids if id not in self._made]
        variables = (await parent.live_sandbox().channel.call("variables")).decode(dict[str, str])
        self._services.quotas.check(self._caller.uid, "capsules", len(missing))
        self._supplies = await _secrets_of(parent)
        self._mounts = list(parent.record.mounts)
        for mounted in self._mounts:
            mounting.require_rights(self._caller, mounted)
        self._overlays = f"layers/{self._services.layers.scratch(stack)}"

        async def copy_overlays() -> None:
            for mounted in self._mounts:
                if mounted.mount.mode == "overlay":
                    source = mounting.upper_folder(parent.record, mounted)
                    await helper.call(
                        "copying.copy_overlay",
                        source=source,
                        target=f"{self._overlays}/{mounted.key}",
                        disks=parent.record.disks,
                    )

        image = await capture(parent, helper, stack, copy_overlays)
        call = _start_call(parent.record, variables)
        waiting = iter(missing)

        async def work() -> None:
            while self._failure is None and (id := next(waiting, None)):
                try:
                    self._made[id] = await self._start_one(helper, msgspec.structs.replace(call, id=id), image)
                except Exception as error:
                    self._failure = self._failure or error

        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(work)
        self._services.spares.forget_users_of(image.layers)
        if self._failure:
            for id in set(missing) & set(self._made):
                await self._registry.delete(self._made[id])
            raise self._failure

    async def _start_one(self, helper: Helper, call: Start, image: Image) -> Capsule:
        record = start.new_record(self._registry, self._caller, call, image, self._fingerprint)
        record.mounts = [msgspec.structs.replace(mounted) for mounted in self._mounts]

        async def copy_overlays() -> None:
            for mounted in record.mounts:
                if mounted.mount.mode == "overlay":
                    target = mounting.upper_folder(record, mounted)
                    await helper.call(
                        "copying.copy_overlay",
                        source=f"{self._overlays}/{mounted.key}",
                        target=target,
                        disks=record.disks,
                    )

        return await start.launch(
            self._registry, self._caller, record, call, self._supplies._replace(prepare=copy_overlays)
        )

"""Forks: capsules that start from one copy of another's files."""

import contextlib
import uuid
from typing import NamedTuple

import msgspec
import trio

from capsule_client.wire.capsules import Start
from capsule_client.wire.errors import Denied
from capsule_client.wire.images import Fork

from ..base.caller import Caller
from ..base.repeats import fingerprint_of, new_id
from ..images.catalog import Image
from ..link.layer_messages import COPY_OVERLAY
from ..link.state_paths import layer_folder, mount_folder
from ..sandbox.launcher import Helper
from .bring_up import Volatile, read_volatile
from .capsule import Capsule
from .copies.checkpoint_book import Checkpoint, CheckpointBook
from .copies.snapshots import Snapshots
from .copies.trees import inside
from .files.mounting import require_rights
from .record import CapsuleRecord, Mounted
from .resuming import require_variables
from .start import Starter

AT_ONCE = 4


class Template(NamedTuple):
    """What each fork of one request starts from."""

    call: Start
    image: Image
    volatile: Volatile
    mounts: list[Mounted]
    # The folder with a copy of each overlay's changes, by the key of its mount.
    overlays: str


async def _copy_overlay(helper: Helper, record: CapsuleRecord, mounted: Mounted, source: str, target: str) -> None:
    await helper.call(
        COPY_OVERLAY, {"source": source, "target": target, "is_whole": mounted.has_own_copy, "disks": record.disks}
    )


class Forker(NamedTuple):
    starter: Starter
    snapshots: Snapshots
    book: CheckpointBook

    async def fork(self, caller: Caller, parent: Capsule, call: Fork) -> list[Capsule]:
        """Start the forks that a request asks for and that do not exist yet. If one fails, none of those stays."""
        id = new_id(call.id)
        fingerprint = fingerprint_of(call, capsule_id=parent.record.id, id=id)
        # The first has the request's own id, so that another request under it is a conflict.
        ids = [id, *(str(uuid.uuid5(uuid.UUID(id), str(number))) for number in range(1, call.count))]
        async with parent.forking:
            forks = {
                each: fork for each in ids if (fork := await self.starter.find_original(caller, each, fingerprint))
            }
            if missing := [each for each in ids if each not in forks]:
                await parent.provisioned()
                self.starter.quotas.check(caller.uid, "capsules", len(missing))
                with contextlib.ExitStack() as stack:
                    async with self.snapshots.launcher.helper() as helper:
                        checkpoint = self.book.find(parent, call.checkpoint) if call.checkpoint else None
                        template = await self._capture(caller, parent, checkpoint, helper, stack)
                        forks |= await self._start_all(caller, missing, fingerprint, template, helper)
        return [forks[each] for each in ids]

    async def _capture(
        self,
        caller: Caller,
        parent: Capsule,
        checkpoint: Checkpoint | None,
        helper: Helper,
        stack: contextlib.ExitStack,
    ) -> Template:
        record, volatile = parent.record, await read_volatile(parent)
        if caller.uid != record.owner and (record.network.join or any(mount.hosts for mount in record.secrets)):
            raise Denied("only its owner can fork a capsule that is on a private network, or has secrets filled in")
        mounts = list(record.mounts)
        if checkpoint:
            mounts = [each for each in mounts if checkpoint.covers(each) or not each.is_overlay]
            if memory := self.book.memory(parent, checkpoint):
                volatile = volatile._replace(variables=memory.variables, shells=memory.shells)
            require_variables(checkpoint.variable_names, volatile.variables)
        for mounted in mounts:
            require_rights(caller, mounted)
            await parent.files.migrate(mounted)
            if mounted.stored:
                self.snapshots.layers.keep(mounted.stored, stack)
        overlays = layer_folder(self.snapshots.layers.scratch(stack))

        async def copy_overlays(folder: str) -> None:
            for mounted in filter(lambda each: each.is_overlay, mounts):
                source = f"{folder}/{inside(record, mount_folder(record.key, mounted.key))}"
                await _copy_overlay(helper, record, mounted, source, f"{overlays}/{mounted.key}")

        image = await self.snapshots.capture(parent, helper, stack, copy_overlays, checkpoint)
        call = msgspec.structs.replace(
            record.options, network=record.network, limits=record.limits, policy=record.policy
        )
        return Template(call, image, volatile, mounts, overlays)

    async def _start_all(
        self, caller: Caller, ids: list[str], fingerprint: str, template: Template, helper: Helper
    ) -> dict[str, Capsule]:
        waiting = iter(ids)
        made: dict[str, Capsule] = {}
        failures: list[Exception] = []

        async def work() -> None:
            while not failures and (id := next(waiting, None)):
                try:
                    made[id] = await self._start_one(caller, id, fingerprint, template, helper)
                except Exception as error:
                    failures.append(error)

        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(work)
        self.starter.spares.forget_users_of(template.image.layers)
        if failures:
            for fork in made.values():
                await self.starter.closer.delete(fork)
            raise failures[0]
        return made

    async def _start_one(
        self, caller: Caller, id: str, fingerprint: str, template: Template, helper: Helper
    ) -> Capsule:
        call = msgspec.structs.replace(template.call, id=id)
        record = self.starter.new_record(caller, call, template.image, fingerprint)
        record.mounts = [msgspec.structs.replace(mounted) for mounted in template.mounts]

        async def copy_overlays() -> None:
            for mounted in record.overlays:
                source, target = f"{template.overlays}/{mounted.key}", mount_folder(record.key, mounted.key)
                await _copy_overlay(helper, record, mounted, source, target)

        return await self.starter.launch(caller, record, call, template.volatile, copy_overlays)

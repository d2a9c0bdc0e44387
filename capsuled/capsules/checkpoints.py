"""Checkpoints: recording a capsule's state, going back to it, and comparing two."""

import contextlib
import posixpath
import sqlite3
import time
from typing import NamedTuple

import msgspec

from capsule_client.wire import checkpoints as wire
from capsule_client.wire.base import Page
from capsule_client.wire.capsules import Resume
from capsule_client.wire.changes import Change, Diff
from capsule_client.wire.errors import Conflict, InvalidParams, NotFound, RpcError

from ..base.caller import Caller
from ..base.repeats import new_id
from ..link import checkpoint_messages as messages
from ..link import init_messages
from ..link.layer_messages import Overlay
from ..link.state_paths import (
    UPPERS,
    layer_folder,
    mount_folder,
    overlay_folders,
    stored_files,
    volume_folder,
)
from ..sandbox.factory import boot_id
from ..sandbox.warm_helper import WarmHelper
from .bring_up import Volatile
from .capsule import Capsule
from .copies.checkpoint_book import Checkpoint, CheckpointBook, Memory
from .copies.review import Review
from .copies.trees import inside, paths_of, store_of, tree_of
from .files.mounting import require_rights
from .operations.secrets import value_to_mount
from .record import CapsuleRecord, Mounted, Restoring
from .renewal import renew
from .resuming import check_resumable, require_variables, resume
from .start import Starter


def _as_part(record: CapsuleRecord, mounted: Mounted) -> Overlay:
    lower = [stored_files(layer_folder(mounted.stored))] if mounted.stored else []
    lower += [volume_folder(mounted.volume)] if mounted.volume else []
    upper = overlay_folders(mount_folder(record.key, mounted.key))[0]
    target = posixpath.dirname(mounted.target) if mounted.is_file else mounted.target
    return {"name": mounted.mount.mount_name, "target": target, "upper": upper, "lower": lower}


class Checkpoints(NamedTuple):
    book: CheckpointBook
    starter: Starter
    review: Review
    warm: WarmHelper

    async def _record(self, capsule: Capsule) -> messages.Recorded:
        """Record the files as they are at one moment. The caller must have its turn."""
        record = capsule.record
        capsule.refuse_if_half_restored()
        self.starter.disk.check_share(record.owner)
        for mounted in record.overlays:
            await capsule.files.migrate(mounted)
        fields = tree_of(record)
        async with self.warm.borrow(leaves_traces=bool(record.disks)) as helper, capsule.still():
            return (await helper.call(messages.RECORD_TREE, fields)).value

    async def _read_memory(self, capsule: Capsule) -> Memory | None:
        if capsule.record.ending:
            return None
        channel = capsule.live_sandbox().channel
        variables = channel.request(init_messages.GET_VARIABLES, {})
        shells = (await channel.call(init_messages.GET_SHELLS, {})).data
        return Memory((await variables.get()).value, shells)

    async def make(self, capsule: Capsule, call: wire.MakeCheckpoint) -> Checkpoint:
        record, id = capsule.record, new_id(call.id)
        await capsule.provisioned()
        async with capsule.forking, self.review.turn(capsule):
            if (old := self.book.get(capsule, call.name)) and old.id == id:
                return old
            if old and not call.replace:
                raise Conflict(f"the capsule has a checkpoint {call.name!r}; replace it, or choose another name")
            if record.started is None:
                raise Conflict("the capsule never started")
            memory, overlays = await self._read_memory(capsule), [each.key for each in record.overlays]
            made = await self._record(capsule)
            if not record.has_checkpoints:
                record.has_checkpoints = True
                capsule.save()
            lists = overlays, list(record.users), list(record.packages), record.variable_names
            checkpoint = Checkpoint(call.name, id, time.time_ns(), made["root"], made["size"], *lists, boot_id())
            self.book.put(capsule, checkpoint, memory)
            if old:
                self.book.forget(capsule, old.id)
                await self._sweep(capsule)
        await capsule.acknowledged()
        return checkpoint

    async def delete(self, capsule: Capsule, name: str) -> None:
        async with capsule.forking, self.review.turn(capsule):
            if (old := self.book.get(capsule, name)) is None:
                raise NotFound(f"the capsule has no checkpoint {name!r}")
            self.book.remove(capsule, name)
            self.book.forget(capsule, old.id)
            await self._sweep(capsule)

    async def _sweep(self, capsule: Capsule) -> None:
        roots = [each.root for each in self.book.all(capsule)]
        async with self.warm.borrow(leaves_traces=bool(capsule.record.disks)) as helper:
            await helper.call(messages.SWEEP_STORE, {**store_of(capsule.record), "roots": roots})

    async def _put_files_back(self, capsule: Capsule, checkpoint: Checkpoint) -> None:
        """Restore the files of a capsule that has no process. Until that is done, its record says so."""
        record = capsule.record
        record.restoring = record.restoring or Restoring(checkpoint.name, list(record.secrets))
        record.restoring.name = checkpoint.name
        capsule.save()
        covered = [UPPERS, *paths_of(record, list(filter(checkpoint.covers, record.overlays)))]
        fields: messages.RestoreTree = {**tree_of(record), "root": checkpoint.root, "covered": covered}
        # A whole copy is flushed by a child, which nobody would reap.
        async with self.warm.borrow(leaves_traces=bool(record.disks or fields["whole"])) as helper:
            await helper.call(messages.RESTORE_TREE, fields)
        record.users, record.packages = list(checkpoint.users), list(checkpoint.packages)

    async def restore(self, capsule: Capsule, caller: Caller, name: str) -> None:
        """Bring a capsule back to a checkpoint, and leave it running."""
        record = capsule.record
        async with capsule.forking:
            await capsule.ready()
            checkpoint = self.book.find(capsule, name)
            for mounted in record.mounts:
                require_rights(caller, mounted)
            memory = self.book.memory(capsule, checkpoint)
            if memory is None:
                # The capsule has ended since, and so has that daemon. Its present variables must do.
                now = await self._read_memory(capsule)
                memory = Memory(now.variables if now else record.stored_variables, b"{}")
                require_variables(checkpoint.variable_names, memory.variables)

            async def change(volatile: Volatile) -> Volatile:
                await self._put_files_back(capsule, checkpoint)
                return volatile._replace(variables=memory.variables, shells=memory.shells)

            if record.ending:
                # What would refuse the start must do so before any file is changed.
                await capsule.settled()
                check_resumable(self.starter, record, caller)
                for mount in record.secrets:
                    value_to_mount(self.starter.secrets, caller, record.owner, mount)
                await self._restore_ended(capsule, checkpoint)
                call = Resume("", memory.variables, forget_variables=True)
                await resume(self.starter, capsule, caller, call, memory.shells)
            else:
                await capsule.unpause()
                await renew(capsule, self.starter.bring_up, change)
                record.restoring = None
                capsule.save()

    async def _restore_ended(self, capsule: Capsule, checkpoint: Checkpoint) -> None:
        await capsule.settled()
        async with capsule.setting_up, self.review.turn(capsule), capsule.files.suspended():
            if not capsule.record.ending:
                raise Conflict("the capsule was resumed meanwhile; try again")
            if capsule.sandbox:
                await capsule.sandbox.dead.wait()
            await self._put_files_back(capsule, checkpoint)
            if restoring := capsule.record.restoring:
                capsule.record.secrets, capsule.record.restoring = restoring.secrets, None
            capsule.save()

    async def finish_interrupted(self, capsule: Capsule) -> None:
        """Complete the files of a restore that an earlier daemon was killed in."""
        record = capsule.record
        if record.restoring and record.ending:
            with contextlib.suppress(RpcError, OSError, sqlite3.OperationalError):
                await self._restore_ended(capsule, self.book.find(capsule, record.restoring.name))
        elif record.restoring:
            record.restoring = None
            capsule.save(is_required=False)

    async def diff(self, capsule: Capsule, call: Diff, after: str) -> Page[Change]:
        """List a page of the changes from one checkpoint to another, or to now."""
        record = capsule.record
        if call.since is None or call.mount_name:
            raise InvalidParams("a comparison of checkpoints needs `since`, and takes no `mountName`", field="since")
        async with self.review.turn(capsule):
            sides = [self.book.find(capsule, name) for name in (call.since, call.until) if name]
            overlays = [each for each in record.mounts if all(side.covers(each) for side in sides)]
            parts = self.review.mounter.describe_root(record) + [_as_part(record, each) for each in overlays]
            fields: messages.CompareTrees = {
                **store_of(record),
                "roots": (sides[0].root, sides[1].root if call.until else (await self._record(capsule))["root"]),
                "parts": [part | {"upper": inside(record, part["upper"])} for part in parts],
                "within": posixpath.normpath(posixpath.join(record.directory, call.path)),
                "after": after,
                "limit": call.limit,
            }
            page = msgspec.convert((await self.review.launcher.ask(messages.COMPARE_TREES, fields)).value, Page[Change])
            if not (call.until or page.next):
                await self._sweep(capsule)
            return page

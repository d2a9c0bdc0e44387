"""Listing a capsule's changes, and carrying those of an overlay between it and its host folder."""

import contextlib
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
import trio

from capsule_client.wire import changes as wire
from capsule_client.wire.base import Page
from capsule_client.wire.errors import Conflict, InvalidParams, NotFound, RpcError

from ...base.caller import Caller
from ...link import overlay_messages as messages
from ...link.conventions import SECRETS
from ...link.state_paths import mount_folder
from ...sandbox.launcher import Launcher
from ...sandbox.streaming import stream_from
from ...store.trash import Trash
from ..capsule import Capsule
from ..files.mounting import Mounter, require_rights
from ..record import Mounted

PATCH_PIECE = 256 * 1024


def find_overlay(capsule: Capsule, name: str) -> Mounted:
    """Find an overlay of a host folder, mounted or not."""
    for mounted in (*capsule.record.mounts, *capsule.record.unmounted):
        if mounted.mount.mount_name == name:
            if not mounted.is_host_overlay:
                message = f"the mount {name!r} in `mountName` is not an overlay of a host folder"
                raise InvalidParams(message, field="mountName")
            return mounted
    raise NotFound(f"the capsule has no mount {name!r}")


def path_within(mounted: Mounted, path: str) -> str | None:
    """Return a path of the capsule's, or one from a mount's top, as helpers take it. It is None if it lies outside."""
    inner = posixpath.relpath(posixpath.join(mounted.target, path), mounted.target)
    return None if f"{inner}/".startswith("../") else "" if inner == "." else inner


def _set_applying(capsule: Capsule, mounted: Mounted, applying: bool) -> None:
    mounted.applying = applying
    capsule.save(is_required=False)


class Review(NamedTuple):
    launcher: Launcher
    mounter: Mounter
    trash: Trash

    @contextlib.asynccontextmanager
    async def turn(self, capsule: Capsule) -> AsyncIterator[None]:
        """Have a capsule's files to oneself during the block. Even a diff writes to an overlay's manifest."""
        await capsule.ready()
        with capsule.in_use():
            async with capsule.copying:
                capsule.files.require_files()
                yield

    async def describe(self, capsule: Capsule, mounted: Mounted) -> messages.OnOverlay:
        # The files that are not yet back would pass for deletions.
        capsule.refuse_if_half_restored()
        await capsule.files.migrate(mounted)
        return {"overlay": self.mounter.overlays.describe(capsule.record, mounted), "disks": capsule.record.disks}

    async def _select(self, capsule: Capsule, mounted: Mounted, call: wire.OnChanges[Any]) -> messages.Select:
        only = None
        if call.only is not None:
            only = [inner for path in call.only if (inner := path_within(mounted, path)) is not None]
            if len(only) < len(call.only):
                raise InvalidParams(f"a path in `only` lies outside the mount at {mounted.target}", field="only")
        return {**await self.describe(capsule, mounted), "only": only, "skip_ignored": call.skip_ignored}

    async def _list(self, capsule: Capsule, mounts: list[Mounted], call: wire.Diff, after: str) -> Page[wire.Change]:
        """List a page of the changes in some overlay mounts and, unless the call names one, in the capsule's root."""
        record = capsule.record
        volumes = [self.mounter.describe_volume_overlay(record, each) for each in mounts if each.volume]
        fields: messages.ListChanges = {
            "parts": volumes if call.mount_name else self.mounter.describe_root(record) + volumes,
            "overlays": [
                (await self.describe(capsule, each))["overlay"] for each in mounts if each.inode and not each.volume
            ],
            "covered": [SECRETS, *(each.target for each in record.mounts)],
            "within": posixpath.normpath(posixpath.join(record.directory, call.path)),
            "after": after,
            "limit": call.limit,
            "disks": record.disks,
        }
        return msgspec.convert((await self.launcher.ask(messages.DIFF, fields)).value, Page[wire.Change])

    async def diff(self, capsule: Capsule, caller: Caller, call: wire.Diff, after: str) -> Page[wire.Change]:
        """List a page of the changes at or beneath a path: in all of the capsule, or in one overlay mount."""
        async with self.turn(capsule):
            if call.mount_name:
                mounts = [find_overlay(capsule, call.mount_name)]
                require_rights(caller, mounts[0])
            else:
                # Comparing reads the host folder, with the rights of whoever mounted it.
                mounts = [each for each in capsule.record.mounts if each.is_overlay]
                mounts = [each for each in mounts if each.volume or caller.uid in (0, each.caller.uid)]
            return await self._list(capsule, mounts, call, after)

    async def _review(self, capsule: Capsule, mounted: Mounted, call: wire.OnChanges[Any]) -> wire.Review:
        found = await self.launcher.ask(messages.REVIEW, await self._select(capsule, mounted, call))
        return msgspec.convert(found.value, wire.Review)

    async def review(self, capsule: Capsule, caller: Caller, call: wire.OnChanges[Any]) -> wire.Review:
        async with self.turn(capsule):
            mounted = find_overlay(capsule, call.mount_name)
            require_rights(caller, mounted)
            return await self._review(capsule, mounted, call)

    async def patch(
        self, capsule: Capsule, caller: Caller, call: wire.Patch, send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Pass an overlay's patch to `send`, in pieces."""
        async with self.turn(capsule), self.launcher.helper() as helper:
            mounted = find_overlay(capsule, call.mount_name)
            require_rights(caller, mounted)
            fields = await self._select(capsule, mounted, call)
            await stream_from(helper, messages.WRITE_PATCH, fields, send, PATCH_PIECE)

    async def has_unapplied(self, capsule: Capsule, mounted: Mounted) -> bool:
        """Say whether an overlay has changes."""
        name = mounted.mount.mount_name
        async with self.turn(capsule):
            if mounted.volume:
                return bool((await self._list(capsule, [mounted], wire.Diff("", mount_name=name, limit=1), "")).items)
            return (await self._review(capsule, mounted, wire.ReviewChanges("", name))).has_work

    async def free_name(self, capsule: Capsule, name: str) -> None:
        """Forget the unmounted overlay of this name, if there is one, or refuse if that would lose changes."""
        for mounted in capsule.record.unmounted:
            if mounted.mount.mount_name == name:
                if await self.has_unapplied(capsule, mounted):
                    raise Conflict(f"the unmounted overlay {name!r} still has changes; apply them, or use another name")
                await self.discard_overlay(capsule, mounted)
                return

    async def discard_overlay(self, capsule: Capsule, mounted: Mounted) -> None:
        """Delete the changes of an overlay that is not mounted."""
        record = capsule.record
        record.unmounted = [other for other in record.unmounted if other is not mounted]
        capsule.save()
        if mounted.stored:
            self.mounter.overlays.copies.layers.release([mounted.stored])
            mounted.stored = None
        folder = mount_folder(record.key, mounted.key)
        if record.disks:
            await self.launcher.delete_folders([folder], record.disks)
        else:
            self.trash.discard(folder)

    async def apply(self, capsule: Capsule, caller: Caller, call: wire.ApplyChanges) -> wire.Applied:
        """Write an overlay's changes to its host folder, with the capsule frozen."""
        async with self.turn(capsule):
            mounted = find_overlay(capsule, call.mount_name)
            require_rights(caller, mounted)
            applied = await self._write(capsule, mounted, call)
            is_whole = call.only is None and not (applied.conflicts or applied.left_out or applied.ignored)
            if is_whole and mounted in capsule.record.unmounted:
                with trio.CancelScope(shield=True):
                    await self.discard_overlay(capsule, mounted)
        return applied

    async def _write(self, capsule: Capsule, mounted: Mounted, call: wire.ApplyChanges) -> wire.Applied:
        selected = await self._select(capsule, mounted, call)
        is_direct = mounted.is_direct and not capsule.record.ended and mounted in capsule.record.mounts
        fields: messages.Apply = {**selected, "skip_conflicts": call.skip_conflicts, "is_direct": is_direct}
        _set_applying(capsule, mounted, True)
        try:
            async with capsule.frozen():
                report = (await self.launcher.ask(messages.APPLY, fields)).value
        except BaseException:
            with trio.CancelScope(shield=True):
                await self._finish_step(capsule, mounted)
            raise
        _set_applying(capsule, mounted, False)
        return msgspec.convert(report, wire.Applied)

    async def _finish_step(self, capsule: Capsule, mounted: Mounted) -> None:
        """Leave the host folder tidy after an apply that was cut short. If that fails too, the next apply does it."""
        with contextlib.suppress(RpcError):
            await self.launcher.ask(messages.RECOVER_APPLY, await self.describe(capsule, mounted))
            _set_applying(capsule, mounted, False)

    async def finish_interrupted(self, capsule: Capsule) -> None:
        """Tidy up after the applies that an earlier daemon was killed in."""
        async with capsule.copying:
            for mounted in capsule.record.overlays:
                if mounted.applying:
                    await self._finish_step(capsule, mounted)

"""Reviewing a capsule's changes, and applying those of an overlay mount."""

import contextlib
import posixpath

import trio

from capsule_client.wire.base import Page
from capsule_client.wire.errors import Conflict, InvalidParams, NotFound, RpcError
from capsule_client.wire.files import Applied, Change

from ...base.caller import Caller
from ...link.conventions import SECRETS
from ...link.packets import Json
from ...sandbox.channel import Response
from ..capsule import Capsule
from ..pausing import paused
from ..record import Mounted
from . import mounting


def root_parts(capsule: Capsule) -> list[Json]:
    """The overlays of its root, with paths that are relative to the state folder."""
    return [
        part
        | {
            "upper": f"capsules/{capsule.record.key}/files/{part['name']}",
            "host": None,
            "lower": [f"layers/{path}" for path in part["lower"]],
        }
        for part in capsule.services.factory.parts(capsule.record.rootfs)
    ]


async def _diff(
    capsule: Capsule, parts: list[Json], covered: list[str], within: str, after: str, limit: int
) -> Page[Change]:
    async with capsule.services.launcher.helper() as helper:
        found = await helper.call(
            "changes.diff",
            parts=parts,
            covered=covered,
            within=within,
            after=after,
            disks=capsule.record.disks,
            limit=limit,
            rootless=capsule.services.ids.rootless,
        )
    return found.decode(Page[Change])


async def diff(capsule: Capsule, path: str, mount_name: str | None, after: str, limit: int) -> Page[Change]:
    await capsule.ready()
    capsule.files.require_files()
    record = capsule.record
    services = capsule.services
    within = posixpath.normpath(posixpath.join(record.directory, path))
    if mount_name:
        part = mounting.overlay_part(services, record, _find_overlay(capsule, mount_name))
        return await _diff(capsule, [part], [], within, after, limit)
    overlays = [mounting.overlay_part(services, record, each) for each in record.mounts if each.mount.mode == "overlay"]
    covered = [SECRETS, *(each.mount.target or "" for each in record.mounts)]
    return await _diff(capsule, root_parts(capsule) + overlays, covered, within, after, limit)


async def free_name(capsule: Capsule, name: str) -> None:
    """Forget an unmounted overlay, unless that would lose changes."""
    for mounted in capsule.record.unmounted:
        if mounted.mount.mount_name == name:
            if await has_unapplied(capsule, mounted):
                raise Conflict(f"the unmounted overlay {name!r} still has changes; apply them, or use another name")
            await discard_overlay(capsule, mounted)
            return


async def discard_overlay(capsule: Capsule, mounted: Mounted) -> None:
    record = capsule.record
    record.unmounted = [other for other in record.unmounted if other is not mounted]
    capsule.save()
    services = capsule.services
    folder = mounting.upper_folder(record, mounted)
    if not record.disks:
        services.trash.discard(services.layout.path(folder))
        return
    async with services.launcher.helper() as helper:
        await helper.call("removal.remove", paths=[folder], disks=record.disks)


def _find_overlay(capsule: Capsule, name: str) -> Mounted:
    for mounted in (*capsule.record.mounts, *capsule.record.unmounted):
        if mounted.mount.mount_name == name:
            if mounted.mount.mode != "overlay" or mounted.mount.host_path is None:
                raise InvalidParams(f"the mount {name!r} in `mountName` is not an overlay of a host folder")
            return mounted
    raise NotFound(f"the capsule has no mount {name!r}")


async def copy_renamed(capsule: Capsule, mounted: Mounted) -> None:
    """Needed before a host folder is written, and possible only while its overlay is mounted."""
    record = capsule.record
    services = capsule.services
    if services.ids.rootless or mounted.volume:
        return
    async with services.launcher.helper() as helper:
        upper = f"{mounting.upper_folder(record, mounted)}/upper"
        names = (await helper.call("renames.find", upper=upper, disks=record.disks)).data
    if names:
        user = "{}:{}".format(*record.account)
        await capsule.files.call("renames.copy_up", names, user=user, deny_root=False, path=mounted.mount.target)


async def apply(capsule: Capsule, caller: Caller, name: str) -> Applied:
    await capsule.ready()
    capsule.files.require_files()
    mounted = _find_overlay(capsule, name)
    mounting.require_rights(caller, mounted)
    async with capsule.copying:
        if mounted in capsule.record.mounts:
            with trio.CancelScope(shield=True):
                await copy_renamed(capsule, mounted)
        _set_applying(capsule, mounted, True)
        try:
            async with paused(capsule):
                applied = (await _ask_to_apply(capsule, mounted, "applying.apply")).decode(Applied)
        except BaseException:
            with trio.CancelScope(shield=True):
                await _finish_step(capsule, mounted)
            raise
        _set_applying(capsule, mounted, False)
    if mounted in capsule.record.unmounted:
        with trio.CancelScope(shield=True):
            await discard_overlay(capsule, mounted)
    return applied


def _set_applying(capsule: Capsule, mounted: Mounted, applying: bool) -> None:
    mounted.applying = applying
    capsule.save_if_possible()


async def _ask_to_apply(capsule: Capsule, mounted: Mounted, op: str) -> Response:
    record = capsule.record
    services = capsule.services
    part = mounting.overlay_part(services, record, mounted)
    async with services.launcher.helper() as helper:
        return await helper.call(op, part=part, rootless=services.ids.rootless, disks=record.disks)


async def _finish_step(capsule: Capsule, mounted: Mounted) -> None:
    """Leave the host folder tidy after an apply that was cut short. If that fails too, the next apply does it."""
    with contextlib.suppress(RpcError):
        await _ask_to_apply(capsule, mounted, "applying.recover")
        _set_applying(capsule, mounted, False)


async def finish_interrupted(capsule: Capsule) -> None:
    """Tidy up after the applies that an earlier daemon was killed in."""
    async with capsule.copying:
        for mounted in capsule.record.overlays:
            if mounted.applying:
                await _finish_step(capsule, mounted)


async def has_unapplied(capsule: Capsule, mounted: Mounted) -> bool:
    part = mounting.overlay_part(capsule.services, capsule.record, mounted)
    return bool((await _diff(capsule, [part], _mount_points(capsule, mounted), "/", "", 1)).items)


def _mount_points(capsule: Capsule, mounted: Mounted) -> list[str]:
    """List what covers parts of an overlay. The folders that were made to mount on are nobody's work."""
    return [each.mount.target or "" for each in capsule.record.mounts] if mounted in capsule.record.mounts else []

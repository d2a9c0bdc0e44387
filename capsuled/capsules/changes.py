"""Reviewing a capsule's changes, and applying those of an overlay mount."""

import posixpath

from capsule_client.wire.base import Page
from capsule_client.wire.errors import Conflict, InvalidParams, NotFound
from capsule_client.wire.files import Applied, Change

from ..caller import Caller
from ..inside.init.attachments import SECRETS
from ..inside.link import Json
from . import mounting
from .capsule import Capsule
from .pausing import paused
from .record import Mounted


def root_parts(capsule: Capsule) -> list[Json]:
    """The overlays of its root, with paths that are relative to the state folder."""
    return [
        part
        | {
            "upper": f"capsules/{capsule.record.key}/files/{part['name']}",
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
    record, services = capsule.record, capsule.services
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
            part = mounting.overlay_part(capsule.services, capsule.record, mounted)
            if (await _diff(capsule, [part], [], "/", "", 1)).items:
                raise Conflict(f"the unmounted overlay {name!r} still has changes; apply them, or use another name")
            await discard_overlay(capsule, mounted)
            return


async def discard_overlay(capsule: Capsule, mounted: Mounted) -> None:
    record = capsule.record
    record.unmounted = [other for other in record.unmounted if other is not mounted]
    capsule.save()
    services, folder = capsule.services, mounting.upper_folder(record, mounted)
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
    record, services = capsule.record, capsule.services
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
    record, services, mounted = capsule.record, capsule.services, _find_overlay(capsule, name)
    mounting.require_rights(caller, mounted)
    fields: Json = {
        "part": mounting.overlay_part(services, record, mounted),
        "rootless": services.ids.rootless,
        "disks": record.disks,
    }
    async with capsule.copying:
        if mounted in record.mounts:
            await copy_renamed(capsule, mounted)
        async with services.launcher.helper() as helper, paused(capsule):
            applied = (await helper.call("applying.apply", **fields)).decode(Applied)
    if mounted in record.unmounted:
        await discard_overlay(capsule, mounted)
    return applied

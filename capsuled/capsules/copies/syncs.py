"""Bringing the host's later changes into a live capsule's overlays."""

import contextlib

import msgspec

from capsule_client.wire.changes import CheckoutChange, SyncChanges, Synced
from capsule_client.wire.errors import InvalidParams, Unsupported

from ...base.caller import Caller
from ...link import init_messages
from ...link import overlay_messages as messages
from ...linux.descriptors import close_all
from ...sandbox.channel import TOO_OLD
from ...sandbox.launcher import Helper
from ..capsule import Capsule
from ..files.mounting import require_rights
from ..record import Mounted
from .review import Review, find_overlay, path_within


def _choose(capsule: Capsule, call: SyncChanges) -> list[Mounted]:
    """List the overlays that a request means."""
    mounts = [mounted for mounted in capsule.record.mounts if mounted.is_host_overlay]
    if call.mount_name is None:
        if call.hide is not None or call.ignore is not None:
            raise InvalidParams("`hide` and `ignore` need a `mountName`", field="mountName")
        return mounts
    if (named := find_overlay(capsule, call.mount_name)) not in mounts:
        raise InvalidParams(f"the overlay {call.mount_name!r} is not mounted", field="mountName")
    return [named]


def _set_rules(capsule: Capsule, mounted: Mounted, call: SyncChanges) -> None:
    rules = {name: value for name, value in (("hide", call.hide), ("ignore", call.ignore)) if value is not None}
    if (mount := msgspec.structs.replace(mounted.mount, **rules)) != mounted.mount:
        mounted.mount = mount
        capsule.save()


async def _bring_in(
    review: Review, helper: Helper, capsule: Capsule, mounted: Mounted, call: SyncChanges
) -> messages.SyncReport:
    """Write what the helper's scan has found. Only a whole copy of a folder can be written while its capsule runs."""
    is_alone = mounted.is_file or not mounted.has_own_copy
    fields: messages.BringIn = {
        "is_alone": is_alone,
        "is_new": False,
        "skip_ignored": call.skip_ignored,
        "prefer_host": [inner for path in call.prefer_host if (inner := path_within(mounted, path)) is not None],
        "room": review.mounter.overlays.room(capsule.record.owner),
    }
    async with contextlib.AsyncExitStack() as stack:
        fds = []
        if not mounted.has_own_copy:
            channel = capsule.live_sandbox().channel
            fds = (await channel.call(init_messages.OPEN_MOUNT, {"name": mounted.mount.mount_name})).fds
            stack.callback(close_all, fds)
        if is_alone:
            await stack.enter_async_context(capsule.frozen())
        return (await helper.call(messages.BRING_IN, fields, fds=fds)).value


async def sync(review: Review, capsule: Capsule, caller: Caller, call: SyncChanges) -> Synced:
    """Sync the overlays that a request means, one after another."""
    total = Synced(0, 0, 0, [], [], [])
    async with review.turn(capsule), review.launcher.helper() as helper:
        capsule.refuse_if_ending()
        for mounted in _choose(capsule, call):
            require_rights(caller, mounted)
            await capsule.files.migrate(mounted)
            if mounted.is_direct:
                raise Unsupported(f"an older capsuled mounted the overlay {mounted.mount.mount_name!r}; {TOO_OLD}")
            _set_rules(capsule, mounted, call)
            found = (await helper.call(messages.SCAN_HOST, await review.describe(capsule, mounted))).value
            total.hidden += found["hidden"]
            if not found["is_empty"]:
                written = await _bring_in(review, helper, capsule, mounted, call)
                total.added += written["added"]
                total.modified += written["modified"]
                total.deleted += written["deleted"]
                total.conflicts += written["conflicts"]
                total.checkouts += msgspec.convert(written["checkouts"], list[CheckoutChange])
    return total

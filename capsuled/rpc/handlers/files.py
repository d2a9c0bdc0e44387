"""`files.*`, and the methods about what a capsule has changed."""

import functools
import posixpath
from typing import Any

import msgspec
import trio

from capsule_client.wire import files as wire
from capsule_client.wire.base import MIB, Listing, Page
from capsule_client.wire.errors import InvalidParams
from capsule_client.wire.times import format_date

from ...capsules.capsule import Capsule
from ...capsules.files import changes
from ...link.packets import Json
from ...sandbox.channel import CapsuleGone, Response
from ..methods import Context, method

READY = b'{"jsonrpc":"2.0","method":"files.ready"}\n'
MOST_UNSENT_BYTES = 16 * MIB
# Dates have four digits for the year.
FIRST_TIME = -30_610_224_000 * 10**9
LAST_TIME = 253_402_300_799 * 10**9
AnyFileCall = (
    wire.ReadFile | wire.WriteFile | wire.StatFile | wire.ListFiles | wire.MakeFolder
    | wire.RemoveFile | wire.MoveFile | wire.MakeLink | wire.Upload | wire.Download | wire.WriteStream
)  # fmt: skip


def _common(capsule: Capsule, call: AnyFileCall) -> Json:
    user = capsule.record.default_user if call.user is None else str(call.user)
    path = posixpath.join(capsule.record.directory, call.path)
    return {"user": user, "path": path, "deny_root": not capsule.policy.allow_elevated}


async def _ask(
    context: Context, call: AnyFileCall, op: str, *, writes: bool, data: bytes = b"", **fields: Any
) -> Response:
    capsule = context.capsule(call.capsule_id)
    ask = functools.partial(capsule.files.call, f"files.{op}", data, **_common(capsule, call), **fields)
    with capsule.in_use():
        async with context.file_turns.setdefault(capsule.number, trio.StrictFIFOLock()):
            await capsule.ready()
            if writes:
                capsule.refuse_if_ending()
                return await ask()
            await context.stream.drained(MOST_UNSENT_BYTES)
            try:
                return await ask()
            except CapsuleGone:
                # Its files can be read once it has ended.
                await capsule.wait()
                return await ask()


def _hex_position(call: Listing[Any]) -> str:
    try:
        return bytes.fromhex(call.after or "").hex()
    except ValueError:
        raise InvalidParams("`after` must be the `next` of an earlier page") from None


def _dated(entry: Json) -> Json:
    return entry | {"modified": format_date(min(max(FIRST_TIME, entry["modified"]), LAST_TIME))}


@method()
async def read(context: Context, call: wire.ReadFile) -> wire.FileSlice:
    found = await _ask(context, call, "read", writes=False, offset=call.offset, length=call.length)
    return wire.FileSlice(found.data, found.decode(int))


@method(bulk=True)
async def write(context: Context, call: wire.WriteFile) -> None:
    if call.append and call.offset is not None:
        raise InvalidParams("give at most one of `append` and `offset`")
    await _ask(
        context, call, "write", writes=True, data=call.data, append=call.append, offset=call.offset, mode=call.mode
    )


@method()
async def stat(context: Context, call: wire.StatFile) -> wire.FileStatus:
    found = await _ask(context, call, "status", writes=False)
    return msgspec.convert(_dated(found.decode(dict[str, Any])), wire.FileStatus)


@method()
async def list_files(context: Context, call: wire.ListFiles) -> Page[wire.FileEntry]:
    found = await _ask(context, call, "listing", writes=False, after=_hex_position(call), limit=call.limit)
    page = found.decode(Page[dict[str, Any]])
    return Page(msgspec.convert(list(map(_dated, page.items)), list[wire.FileEntry]), page.next)


@method()
async def mkdir(context: Context, call: wire.MakeFolder) -> None:
    await _ask(context, call, "mkdir", writes=True)


@method()
async def remove(context: Context, call: wire.RemoveFile) -> None:
    await _ask(context, call, "remove", writes=True, recursive=call.recursive)


@method()
async def move(context: Context, call: wire.MoveFile) -> None:
    destination = posixpath.join(context.capsule(call.capsule_id).record.directory, call.destination)
    await _ask(context, call, "move", writes=True, destination=destination)


@method()
async def symlink(context: Context, call: wire.MakeLink) -> None:
    await _ask(context, call, "symlink", writes=True, target=call.target)


@method()
async def transfer(context: Context, call: wire.Upload | wire.Download | wire.WriteStream) -> None:
    """Lend the client's socket to a helper, so that no byte passes through the daemon."""
    capsule = context.capsule(call.capsule_id)
    stream = context.stream
    fields = _common(capsule, call)
    if isinstance(call, wire.WriteStream):
        fields |= {"append": call.append, "mode": call.mode}
    with capsule.in_use(), stream.lent() as connection:
        await capsule.ready()
        if not isinstance(call, wire.Download):
            capsule.refuse_if_ending()
        async with capsule.files.own_helper() as helper:
            stream.send(READY)
            await stream.drained(0)
            await helper.call(call.method.replace("writeStream", "write_stream"), fds=[connection], **fields)


@method(stops_with_caller=True)
async def diff(context: Context, call: wire.Diff) -> Page[wire.Change]:
    capsule = context.capsule(call.capsule_id)
    return await changes.diff(capsule, call.path, call.mount_name, _hex_position(call), call.limit)


@method(stops_with_caller=True)
async def apply_changes(context: Context, call: wire.ApplyChanges) -> wire.Applied:
    return await changes.apply(context.capsule(call.capsule_id), context.caller, call.mount_name)

"""The `files.*` methods."""

import posixpath
from collections.abc import Mapping
from typing import Protocol

import msgspec
import trio

from capsule_client.wire import files as wire
from capsule_client.wire.base import MIB, Page
from capsule_client.wire.errors import InvalidParams
from capsule_client.wire.times import format_date

from ...capsules.capsule import Capsule
from ...link import file_messages as messages
from ...link.ops import Op
from ...sandbox.channel import CapsuleGone, Response
from ..context import Context
from ..methods import method
from ..paging import hex_position

READY = b'{"jsonrpc":"2.0","method":"files.ready"}\n'
MOST_UNSENT_BYTES = 16 * MIB
# Dates have four digits for the year.
FIRST_TIME = -30_610_224_000 * 10**9
LAST_TIME = 253_402_300_799 * 10**9


class FileRequest(Protocol):
    capsule_id: str
    path: str
    user: str | int | None


def _locate(context: Context, call: FileRequest) -> tuple[Capsule, messages.FileCall]:
    """Find a request's capsule, and work out the fields that every file call has."""
    capsule = context.capsule(call.capsule_id)
    record = capsule.record
    return capsule, {
        "user": record.default_user if call.user is None else str(call.user),
        "path": posixpath.join(record.directory, call.path),
        "deny_root": not record.policy.allow_elevated,
    }


async def _change[Fields: Mapping[str, object]](
    context: Context, capsule: Capsule, op: Op[Fields, None], fields: Fields, data: bytes = b""
) -> None:
    """Make a call that writes, which only a live capsule takes."""
    with capsule.in_use():
        async with context.file_turns.setdefault(capsule.number, trio.StrictFIFOLock()):
            await capsule.ready()
            capsule.refuse_if_ending()
            await capsule.files.call(op, fields, data)


async def _look[Fields: Mapping[str, object], Result](
    context: Context, capsule: Capsule, op: Op[Fields, Result], fields: Fields
) -> Response[Result]:
    """Make a call that reads, also of a capsule that has ended or ends meanwhile."""
    with capsule.in_use():
        async with context.file_turns.setdefault(capsule.number, trio.StrictFIFOLock()):
            await capsule.ready()
            await context.stream.drained(MOST_UNSENT_BYTES)
            try:
                return await capsule.files.call(op, fields)
            except CapsuleGone:
                await capsule.wait()
                return await capsule.files.call(op, fields)


async def _transfer[Fields: Mapping[str, object]](
    context: Context, capsule: Capsule, op: Op[Fields, None], fields: Fields, *, writes: bool
) -> None:
    """Lend the client's socket to a helper, so that no byte passes through the daemon."""
    with capsule.in_use(), context.stream.lent() as connection:
        await capsule.ready()
        if writes:
            capsule.refuse_if_ending()
        async with capsule.files.own_helper() as helper:
            context.stream.send(READY)
            await context.stream.drained(0)
            await helper.call(op, fields, fds=[connection])


def _dated(facts: messages.FileFacts) -> dict[str, object]:
    return {**facts, "modified": format_date(min(max(FIRST_TIME, facts["modified"]), LAST_TIME))}


@method()
async def read(context: Context, call: wire.ReadFile) -> wire.FileSlice:
    capsule, fields = _locate(context, call)
    found = await _look(context, capsule, messages.READ, {**fields, "offset": call.offset, "length": call.length})
    return wire.FileSlice(found.data, found.value)


@method(bulk=True)
async def write(context: Context, call: wire.WriteFile) -> None:
    if call.append and call.offset is not None:
        raise InvalidParams("give at most one of `append` and `offset`")
    capsule, common = _locate(context, call)
    fields: messages.WriteRange = {**common, "append": call.append, "offset": call.offset, "mode": call.mode}
    await _change(context, capsule, messages.WRITE, fields, call.data)


@method()
async def stat(context: Context, call: wire.StatFile) -> wire.FileStatus:
    capsule, fields = _locate(context, call)
    return msgspec.convert(_dated((await _look(context, capsule, messages.STAT, fields)).value), wire.FileStatus)


@method()
async def list_files(context: Context, call: wire.ListFiles) -> Page[wire.FileEntry]:
    capsule, common = _locate(context, call)
    fields: messages.ListFolder = {**common, "after": hex_position(call), "limit": call.limit}
    page = (await _look(context, capsule, messages.LIST, fields)).value
    return Page(msgspec.convert(list(map(_dated, page["items"])), list[wire.FileEntry]), page["next"])


@method()
async def mkdir(context: Context, call: wire.MakeFolder) -> None:
    capsule, fields = _locate(context, call)
    await _change(context, capsule, messages.MKDIR, fields)


@method()
async def remove(context: Context, call: wire.RemoveFile) -> None:
    capsule, fields = _locate(context, call)
    await _change(context, capsule, messages.REMOVE, {**fields, "recursive": call.recursive})


@method()
async def move(context: Context, call: wire.MoveFile) -> None:
    capsule, fields = _locate(context, call)
    destination = posixpath.join(capsule.record.directory, call.destination)
    await _change(context, capsule, messages.MOVE, {**fields, "destination": destination})


@method()
async def symlink(context: Context, call: wire.MakeLink) -> None:
    capsule, fields = _locate(context, call)
    await _change(context, capsule, messages.SYMLINK, {**fields, "target": call.target})


@method()
async def upload(context: Context, call: wire.Upload) -> None:
    capsule, fields = _locate(context, call)
    await _transfer(context, capsule, messages.UPLOAD, fields, writes=True)


@method()
async def download(context: Context, call: wire.Download) -> None:
    capsule, fields = _locate(context, call)
    await _transfer(context, capsule, messages.DOWNLOAD, fields, writes=False)


@method()
async def write_stream(context: Context, call: wire.WriteStream) -> None:
    capsule, common = _locate(context, call)
    fields: messages.WriteContent = {**common, "append": call.append, "mode": call.mode}
    await _transfer(context, capsule, messages.WRITE_STREAM, fields, writes=True)

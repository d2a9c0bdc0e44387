"""The `commands.*` methods."""

import contextlib
import signal

import msgspec
import trio

from capsule_client.wire import commands as wire
from capsule_client.wire.base import Page
from capsule_client.wire.errors import InvalidParams
from capsule_client.wire.results import CapsuleProcessCommand, Description, RunResult

from ...base.concurrency import within
from ...commands.entry import Entry
from ...commands.output.storage import read_range
from ...commands.process import CANCELLED, Process
from ...commands.requests import from_run
from ...commands.views import description, queue_entry, run_result
from ...link import init_messages
from ...sandbox.channel import LinkClosed
from ..context import Context
from ..methods import method
from ..paging import page, position, rows_after

CHANNELS: tuple[wire.Channel, wire.Channel] = ("stdout", "stderr")
NOTIFICATION_BYTES = 128 * 1024


def _entry(context: Context, id: str) -> Entry:
    return context.parts.registry.find_entry(context.caller, id)[1]


class Observer:
    """Sends a command's output from its file, at the pace of the client."""

    def __init__(self, context: Context, entry: Entry, offset: int) -> None:
        self._stream = context.stream
        self._entry = entry
        self._offset = offset

    async def follow(self) -> None:
        output = self._entry.output
        while not output.closed or self._offset < output.size:
            await output.changed.until(lambda: output.closed or self._offset < output.size)
            await self.catch_up(output.size)

    async def catch_up(self, end: int) -> None:
        while self._offset < end:
            await self._stream.drained()
            self._send(min(NOTIFICATION_BYTES, end - self._offset))
            await trio.lowlevel.checkpoint()

    def _send(self, length: int) -> None:
        messages = [
            {"jsonrpc": "2.0", "method": "commands.output", "params": chunk}
            for stream, offset, data in self._entry.output.chunks(self._offset, length)
            for chunk in [wire.OutputChunk(self._entry.record.id, CHANNELS[stream], offset, data)]
        ]
        self._stream.send(_encode_lines(messages))
        self._offset += length


_encode_lines = msgspec.json.Encoder().encode_lines


@method(only_waits=True)
async def run(context: Context, call: wire.Run) -> RunResult:
    capsule = context.capsule(call.capsule_id)
    entry = context.parts.admission.admit(capsule, *from_run(call, context.caller))
    if call.wait_ms is None and not call.observe:
        await entry.wait()
        return await run_result(entry)
    observer = Observer(context, entry, 0) if call.observe else None
    with within(call.wait_ms):
        if observer:
            await observer.follow()
        await entry.wait()
    await capsule.acknowledged()
    result = await run_result(entry)
    if observer:
        await observer.catch_up(result.byte_count)
    return result


@method(only_waits=True)
async def wait(context: Context, call: wire.Wait) -> RunResult:
    entry = _entry(context, call.command_id)
    with within(call.wait_ms):
        await entry.wait()
    return await run_result(entry)


@method(only_waits=True)
async def attach(context: Context, call: wire.Attach) -> RunResult:
    entry = _entry(context, call.command_id)
    await Observer(context, entry, call.offset).follow()
    await entry.wait()
    return await run_result(entry)


@method(only_waits=True)
async def cancel(context: Context, call: wire.Cancel) -> RunResult:
    capsule, entry = context.parts.registry.find_entry(context.caller, call.command_id)
    capsule.queue.stop(entry, "cancelled", CANCELLED)
    with trio.CancelScope(shield=True):
        await entry.wait()
        # One that ended by itself may have left processes behind.
        if entry.record.pid and not entry.record.cleanup and capsule.sandbox:
            with contextlib.suppress(LinkClosed):
                await capsule.sandbox.channel.call(init_messages.STOP, {"id": entry.record.id, "reason": None})
    return await run_result(entry)


@method(bulk=True)
async def write(context: Context, call: wire.Write) -> None:
    entry = _entry(context, call.command_id)
    if not entry.record.options.input and call.data and not entry.done:
        raise InvalidParams("the command takes no input; run it with `input` or `interactive`")
    if isinstance(entry, Process):
        fields: init_messages.WriteInput = {"id": entry.record.id, "close": call.close, "write_id": call.id}
        await entry.control(init_messages.WRITE, fields, call.data)


@method()
async def resize(context: Context, call: wire.Resize) -> None:
    entry = _entry(context, call.command_id)
    if not entry.record.options.terminal:
        raise InvalidParams("the command has no terminal; run it with `interactive`")
    if isinstance(entry, Process):
        await entry.control(init_messages.RESIZE, {"id": entry.record.id, "rows": call.rows, "columns": call.columns})


@method()
async def send_signal(context: Context, call: wire.Signal) -> None:
    number = signal.Signals.__members__.get("SIG" + call.signal.upper().removeprefix("SIG"))
    if number is None:
        raise InvalidParams(f"`signal` must be a name such as SIGINT, not {call.signal!r}")
    entry = _entry(context, call.command_id)
    if isinstance(entry, Process):
        await entry.control(init_messages.SIGNAL, {"id": entry.record.id, "number": number.value})


@method(only_waits=True)
async def read(context: Context, call: wire.Read) -> wire.OutputSlice:
    entry = _entry(context, call.command_id)
    await context.stream.drained()
    output = entry.output
    ended = entry.done
    path = output.files.combined
    total = output.size
    if call.channel != "combined":
        output.expose()
        await output.settle()
        stream = CHANNELS.index(call.channel)
        path = output.files.stream_path(output.summary, stream)
        total = output.summary.sizes[stream]
    return wire.OutputSlice(read_range(path, call.offset, min(call.length, total - call.offset)), total, ended)


@method(only_waits=True)
async def describe(context: Context, call: wire.Describe) -> Description:
    return await description(_entry(context, call.command_id))


@method(only_waits=True)
async def list_commands(context: Context, call: wire.ListCommands) -> Page[CapsuleProcessCommand]:
    capsule = context.capsule(call.capsule_id)
    table = context.parts.entry_table
    rows = rows_after(lambda number: table.after(capsule.number, number), position(call))
    return await page(call, ((row.number, queue_entry(capsule.queue.load(*row))) for row in rows))

"""Running code in a capsule's interpreter, which is an ordinary command that reads requests from its input."""

import functools
import importlib.resources
import signal

import msgspec
import trio

from capsule_client.wire.checkpoints import CodeError, CodeResult, RunCode
from capsule_client.wire.commands import DEFAULT_GRACE_MS, Run
from capsule_client.wire.errors import Denied, Unsupported

from ...base.caller import Caller
from ...base.repeats import new_id
from ...commands.process import Process
from ...commands.record import encode
from ...commands.requests import from_run
from ...link import init_messages
from ..admission import Admission
from ..capsule import Capsule
from ..record import Cell

# It takes the working folder off the path while the driver imports, and reads no further than the driver's line.
BOOTSTRAP = "import sys; sys.path = [p for p in sys.path if p]; exec(open(0, 'rb', 0, closefd=False).readline())"
MARK = b"\0capsuled-cell "
KEPT_BYTES = 1024 * 1024
LARGEST_RESULT = 32 * 1024 * 1024
PIECE_BYTES = 1024 * 1024
LOST = "InterpreterLost"


@functools.cache
def _driver() -> str:
    return f"exec({(importlib.resources.files(__package__) / 'driver.py').read_text()!a})\n"


class Transcript:
    """What the interpreter has written for one request."""

    def __init__(self, entry: Process, cell: Cell) -> None:
        self._output = entry.output
        self._mark = MARK + cell.id.encode()
        self.offset = cell.start
        # For stdout and stderr: the end of what came before the mark, and all that has come after it.
        self._before = bytearray(), bytearray()
        self._after: list[bytearray | None] = [None, None]
        self._is_closed = [False, False]

    @property
    def is_whole(self) -> bool:
        return all(self._is_closed)

    def read_on(self) -> None:
        for stream, offset, data in self._output.chunks(self.offset, PIECE_BYTES):
            if self.is_whole:
                return
            self.offset = offset + len(data)
            self._take(stream, data)

    def _take(self, stream: int, data: bytes) -> None:
        before, after = self._before[stream], self._after[stream]
        if after is None:
            before += data
            if (found := before.find(self._mark, max(0, len(before) - len(data) - len(self._mark)))) < 0:
                del before[:-KEPT_BYTES]
                return
            data = bytes(before[found + len(self._mark) :])
            after = self._after[stream] = bytearray()
            del before[found:]
        if not self._is_closed[stream]:
            line, newline, _ = data.partition(b"\n")
            after += line[: LARGEST_RESULT - len(after)]
            self._is_closed[stream] = bool(newline)

    def result(self, lost: str) -> CodeResult:
        """Return the result. If the interpreter gave none, its error says why, with `lost`."""
        result = CodeResult(error=CodeError(LOST, f"{lost}; the next call starts a new one", ""))
        if self.is_whole:
            try:
                result = msgspec.json.decode(self._after[0] or b"", type=CodeResult)
            except msgspec.DecodeError, UnicodeDecodeError:
                result = CodeResult(error=CodeError("ResultTooLarge", "a value and its displays may take 32 MiB", ""))
        # A request whose caller had gone may have ended only now.
        texts = (each.rpartition(MARK)[2].partition(b"\n")[2] if MARK in each else each for each in self._before)
        result.stdout, result.stderr = (each[-KEPT_BYTES:].decode(errors="replace") for each in texts)
        return result


async def _start(admission: Admission, capsule: Capsule, caller: Caller) -> Process:
    for program in ("python3", "python"):
        call = Run("", program, ["-uc", BOOTSTRAP], stdin=_driver(), input=True, deadline_ms=0, schedule="immediate")
        call.output_limit_bytes = 2**53
        entry = admission.admit(capsule, *from_run(call, caller))
        assert isinstance(entry, Process)
        # Before any wait, since the caller may leave.
        capsule.record.cell = Cell(entry.record.id, "", 0)
        capsule.save(is_required=False)
        await entry.changed.until(lambda: entry.spawned or entry.done)  # noqa: B023 - it is used at once
        await entry.launched()
        if not entry.done:
            return entry
        capsule.record.cell = None
        if entry.record.end_reason == "blocked":
            raise Denied(entry.record.details or "the policy blocks Python")
    capsule.refuse_if_ending()
    raise Unsupported(f"the capsule cannot run Python: {entry.record.details}")


async def _follow(capsule: Capsule, entry: Process, transcript: Transcript, seconds: float) -> bool:
    """Read until the request is done or the interpreter gone, and say whether that came in time."""
    assert capsule.sandbox is not None
    output, freezer = entry.output, capsule.sandbox.freezer
    due, frozen_before = trio.current_time() + seconds, freezer.time.total

    def has_news() -> bool:
        return output.closed or transcript.offset < output.size

    while not (transcript.is_whole or (output.closed and transcript.offset >= output.size)):
        await freezer.outlast(output.changed, has_news, due, frozen_before)
        if transcript.offset < output.size:
            transcript.read_on()
        if not transcript.is_whole:
            if trio.current_time() >= due + (freezer.time.total - frozen_before) / 1e9:
                return False
            await trio.lowlevel.checkpoint()
    return True


async def _interrupt(capsule: Capsule, entry: Process, transcript: Transcript) -> None:
    """Interrupt the code. If it goes on regardless, end the interpreter."""
    await entry.control(init_messages.SIGNAL, {"id": entry.record.id, "number": signal.SIGINT})
    if not await _follow(capsule, entry, transcript, DEFAULT_GRACE_MS / 1000):
        capsule.queue.stop(entry, "cancelled", "its code did not stop when it was interrupted")
        await entry.wait()


async def run_code(admission: Admission, capsule: Capsule, caller: Caller, call: RunCode) -> CodeResult:
    """Run code in its turn, starting the interpreter if there is none."""
    record, id = capsule.record, new_id(call.id)
    async with capsule.interpreting:
        await capsule.provisioned()
        sandbox = capsule.live_sandbox()
        cell = record.cell
        entry = capsule.queue.entries.get(cell.interpreter) if cell else await _start(admission, capsule, caller)
        if not isinstance(entry, Process) or entry.done:
            record.cell = None
            return CodeResult(error=CodeError(LOST, "the interpreter had ended, so this code has not been run", ""))
        await entry.changed.until(lambda: entry.spawned or entry.done)
        if cell is None or cell.id != id:
            start = 0 if cell is None else cell.start if cell.end is None else cell.end
            cell = record.cell = Cell(entry.record.id, id, start)
            capsule.save()
        transcript = Transcript(entry, cell)
        fields: init_messages.WriteInput = {"id": entry.record.id, "close": False, "write_id": id}
        sandbox.channel.request(init_messages.WRITE, fields, encode([id, call.code]) + b"\n")
        is_in_time = False
        try:
            is_in_time = await _follow(capsule, entry, transcript, call.deadline_ms / 1000 or float("inf"))
        finally:
            with trio.CancelScope(shield=True):
                if not is_in_time:
                    await _interrupt(capsule, entry, transcript)
                cell.end = transcript.offset
                if not transcript.is_whole:
                    await entry.wait()
                    record.cell = None if record.cell is cell else record.cell
                    capsule.save(is_required=False)
        how = entry.record.details or f"exit code {entry.record.exit_code}"
        return msgspec.structs.replace(transcript.result(f"the interpreter ended ({how})"), timed_out=not is_in_time)

"""An entry that runs a process in the capsule."""

import contextlib
import functools
import time
from collections.abc import Mapping

import msgspec
import trio

from capsule_client.wire.descriptors import closing

from ..link import init_messages
from ..link.ops import Op
from ..link.packets import memfd_with, read_memfd
from ..linux.descriptors import close_all
from ..sandbox import events
from ..sandbox.channel import LinkClosed
from ..sandbox.sandbox import Sandbox
from . import outcome
from .entry import Entry
from .output.output import Output
from .output.pipes import Pipes, open_pipes
from .record import EntryRecord, Unstored, encode

# How long descendants may keep a finished command's output open.
LINGER_SECONDS = 0.25
# How long past the grace an init may take to stop a command, before the capsule is given up.
UNRESPONSIVE_SECONDS = 20
# Only if the init is lost does the store need to know of a start, so a short command skips that write.
SAVE_START_AFTER_SECONDS = 0.05
PID_SECONDS = 1
# Ends the key under which the init keeps a command's buffer pipe. Inits of earlier versions have such keys too.
BUFFER_KEY = ":sluice"
CANCELLED = "it was cancelled"


class Process(Entry):
    def __init__(self, record: EntryRecord, output: Output, unstored: Unstored | None, *, deny_root: bool) -> None:
        super().__init__(record, output)
        self._unstored = unstored
        self._deny_root = deny_root
        if unstored:
            self.weight += len(unstored.stdin) + sum(map(len, unstored.variables.values()))
        self._pipes = Pipes(output, record.options.output_limit, self._pipes_changed, self._hold_buffer)
        self._sandbox: Sandbox | None = None
        # The keys under which the init keeps descriptors for it.
        self._held: set[str] = set()
        self.spawned = False
        # Whether its output passes through the init.
        self._relayed = False
        self._exited = False
        self._end: events.Ended | None = None
        # Whether no other command has run beside it.
        self._alone = True

    def enqueued(self, sandbox: Sandbox) -> None:
        """Leave its variables and input with the init, where a later daemon finds them."""
        if self.active or sandbox is self._sandbox:
            return
        self._sandbox = sandbox
        self._leave_unstored(sandbox)

    def _leave_unstored(self, sandbox: Sandbox) -> None:
        if self.record.has_unstored and self._unstored:
            with closing(memfd_with(encode(self._unstored))) as fd:
                sandbox.hold(self.record.id, fd)
            self._held.add(self.record.id)

    async def _hold_buffer(self, outlet: int) -> None:
        if self._sandbox:
            self._held.add(self.record.id + BUFFER_KEY)
            self._sandbox.hold(self.record.id + BUFFER_KEY, outlet)
            await self._sandbox.channel.flushed()

    def recover(self, sandbox: Sandbox) -> bool:
        """Restore the command's output, input and pipes after a daemon restart, and say whether it can go on.

        It cannot if the init never got its variables and input, in which case its request was never answered.
        """
        record = self.record
        self._sandbox = sandbox
        self.output.recover()
        self._pipes.overflow = record.overflow
        self._held = {record.id, record.id + BUFFER_KEY} & sandbox.held.keys()
        if fds := sandbox.held.pop(record.id, None):
            self._unstored = msgspec.json.decode(read_memfd(fds[0]), type=Unstored)
            close_all(fds)
        if fds := sandbox.held.pop(record.id + BUFFER_KEY, None):
            self._pipes.recover(fds[0])
            close_all(fds)
        if record.id not in sandbox.found:
            record.started = record.pid = None
            return self._unstored is not None or not record.has_unstored
        event, pipes = sandbox.found.pop(record.id)
        if record.started is None:
            record.frozen_before = sandbox.freezer.time.before
        record.started = event.time
        record.pid = event.pid
        record.overflow = self._pipes.overflow
        self._relayed = event.relayed
        self._listen(sandbox, pipes)
        if record.overflow:
            self.stop("outputLimit", record.overflow)
        if end := sandbox.found_ended.get(record.id):
            self.ended(end)
        return True

    def spawn_fields(self, sandbox: Sandbox) -> init_messages.Spawn:
        record, options = self.record, self.record.options
        return {
            "id": record.id,
            "argv": None if options.is_text else [record.command, *record.arguments],
            "text": record.line() if options.is_text else None,
            "user": record.user,
            "deny_root": self._deny_root,
            "directory": options.directory,
            "variables": self._unstored.variables if self._unstored else {},
            "stdin": options.stdin,
            "input": options.input,
            "terminal": options.terminal,
            "shell": options.shell,
            "grace": options.grace_ms / 1000,
            "kill_leftovers": options.kill_leftovers,
            "masked": sandbox.masking,
            "apart": False,
            "release": [],
        }

    def begin(self, sandbox: Sandbox) -> None:
        is_new, self._sandbox = sandbox is not self._sandbox, sandbox
        if self.spawned:
            return
        if not (sandbox.freezer.is_frozen or (sandbox.follower and sandbox.follower.is_behind())):
            self._spawn(sandbox)
        elif is_new:
            self._leave_unstored(sandbox)

    def _spawn(self, sandbox: Sandbox) -> None:
        stdin = self._unstored.stdin.encode() if self._unstored else b""
        try:
            self._send_with_pipes(sandbox, init_messages.SPAWN, self.spawn_fields(sandbox), stdin)
        except OSError as error:
            self.conclude("spawnFailed", f"the daemon cannot start it: {error.strerror}")
            return
        self._unstored = None
        self.record.frozen_before = sandbox.freezer.time.total
        self._relayed = sandbox.masking or bool(self.record.options.terminal)
        self.changed.notify()
        if kills := sandbox.oom_kills():
            self.record.oom_kills_before = kills
            self.save()

    async def _await_thaw(self, sandbox: Sandbox) -> None:
        sandbox.freezer.waiting.add(self.changed)
        await self.changed.until(lambda: self.stopping or not sandbox.freezer.is_frozen)
        sandbox.freezer.waiting.discard(self.changed)

    async def _spawn_when_possible(self, sandbox: Sandbox) -> None:
        """Spawn once the capsule is up to date and not frozen, unless the command has been stopped meanwhile."""
        await self._await_thaw(sandbox)
        if sandbox.follower and not self.stopping:
            await sandbox.follower.catch_up()
            await self._await_thaw(sandbox)
        if self.stopping:
            self.conclude(*self.stopping)
        else:
            self.record.started = time.time_ns()
            self._spawn(sandbox)

    def _send_with_pipes[Fields: Mapping[str, object]](
        self, sandbox: Sandbox, op: Op[Fields, None], fields: Fields, data: bytes = b""
    ) -> None:
        """Send a request with new pipes for stdout and stderr, and start reading them."""
        fds = open_pipes()
        try:
            sandbox.channel.send(op, fields, data, fds)
        except OSError:
            close_all(fds)
            raise
        close_all(fds[1::2])
        self._listen(sandbox, fds[::2])

    def _listen(self, sandbox: Sandbox, pipes: list[int]) -> None:
        self._pipes.read_from(pipes)
        for other in sandbox.listeners.values():
            if other is not self and isinstance(other, Process):
                self._alone = other._alone = False
                break
        self.spawned = True
        sandbox.listeners[self.record.id] = self
        if sandbox.dead.is_set():
            self.ended(None)

    async def start_masking(self) -> None:
        """Have the init mask its output from here on, through new pipes."""
        if not self._relayed:
            await self._pipes.recall()
        if self._sandbox and self.spawned and not (self._relayed or self._exited):
            self._pipes.close()
            self._send_with_pipes(self._sandbox, init_messages.START_MASKING, {"id": self.record.id})
            self._relayed = True

    def started(self, event: events.Started) -> None:
        self.record.pid = event.pid
        self.changed.notify()

    def ended(self, event: events.Ended | None) -> None:
        if not self._exited:
            self._exited = True
            self._end = event
            self.changed.notify()

    def _pipes_changed(self) -> None:
        if self._pipes.overflow and not self.record.overflow:
            self.record.overflow = self._pipes.overflow
            self.save()
            self.stop("outputLimit", self.record.overflow)
        if self._exited:
            self.changed.notify()

    async def launched(self) -> None:
        """Ask for its pid, and wait a moment for that or for its failure to start."""
        if self._sandbox and self.spawned and not (self.record.pid or self.done):
            self._sandbox.channel.send(init_messages.TELL_PID, {"id": self.record.id})
            with trio.move_on_after(PID_SECONDS):
                await self.changed.until(lambda: self.record.pid or self.done)

    async def perform(self) -> None:
        sandbox = self._sandbox
        assert sandbox is not None
        if not (self.spawned or self.record.end_reason):
            await self._spawn_when_possible(sandbox)
        if not self.spawned:
            return
        await self._await_exit(sandbox)
        if self._pipes.open:
            with trio.move_on_after(LINGER_SECONDS):
                await self.changed.until(lambda: not self._pipes.open)
            await self._pipes.recall()
            self._pipes.close()
        del sandbox.listeners[self.record.id]
        self._judge(sandbox)

    async def _await_exit(self, sandbox: Sandbox) -> None:
        """Wait until the process has exited, and stop it if it is asked to or passes its deadline."""
        deadline = self.deadline()

        def is_over() -> object:
            return self._exited or self.stopping

        with trio.move_on_at(min(deadline, trio.current_time() + SAVE_START_AFTER_SECONDS)):
            await self.changed.until(is_over)
        if not self._exited:
            await self.launched()
            self.save()
            await sandbox.freezer.outlast(self.changed, is_over, deadline, self.record.frozen_before)
        if not self._exited:
            await self._stop_process(sandbox)

    async def _stop_process(self, sandbox: Sandbox) -> None:
        self.stopping = self.stopping or ("deadline", self.explain_deadline())
        # A capsule that ends has all of its processes stopped at once.
        if self.stopping[0] != "capsuleEnded":
            sandbox.channel.send(init_messages.STOP, {"id": self.record.id, "reason": self.stopping[0]})
        with trio.move_on_after(self.record.options.grace_ms / 1000 + UNRESPONSIVE_SECONDS):
            await self.changed.until(lambda: self._exited)
        if not self._exited:
            sandbox.failure = "its init stopped answering, and was killed so that a command would stop"
            sandbox.destroy()
            await self.changed.until(lambda: self._exited)

    def _judge(self, sandbox: Sandbox) -> None:
        """Record why the command ended, from what the init reported."""
        record = self.record
        if self._end is None:
            record.signal = "SIGKILL" if record.pid else None
            self.conclude("capsuleEnded", self.why_capsule_ended)
            return
        kills = sandbox.oom_kills()
        killed = None if kills is None else kills > record.oom_kills_before
        reason, details = outcome.judge(record, self._end, bool(killed))
        # The kernel counts for the capsule, so beside other commands the victim is not known.
        record.oom_killed = None if killed and not self._alone and reason != "outOfMemory" else killed
        if record.overflow and reason in ("exited", "signaled", "outputLimit"):
            record.exit_code = None
            reason = "outputLimit"
            details = record.overflow
        elif self._end.stopped:
            explanations = {"deadline": self.explain_deadline(), "capsuleEnded": self.why_capsule_ended}
            details = explanations.get(reason) or (self.stopping[1] if self.stopping else CANCELLED)
        self.conclude(reason, details)

    def stored(self) -> None:
        if self._sandbox:
            if self.spawned:
                self._sandbox.release(self.record.id)
            for key in self._held:
                self._sandbox.drop(key)

    @functools.cached_property
    def _controls(self) -> trio.StrictFIFOLock:
        return trio.StrictFIFOLock()

    async def control[Fields: Mapping[str, object]](
        self, op: Op[Fields, None], fields: Fields, data: bytes = b""
    ) -> None:
        """Ask the init to act on the process, once there is one. Requests keep their order."""
        async with self._controls:
            await self.changed.until(lambda: self.spawned or self.done)
            if self._sandbox is None or self.done:
                return
            pending = self._sandbox.channel.request(op, fields, data)
        with contextlib.suppress(LinkClosed):
            await pending.get()

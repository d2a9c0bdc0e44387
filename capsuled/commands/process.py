"""An entry that runs a process in the capsule."""

import contextlib
import functools
from typing import Any

import msgspec
import trio

from capsule_client.wire.descriptors import closing

from ..link.packets import Json, memfd_with, read_memfd
from ..linux.descriptors import close_all
from ..sandbox import events
from ..sandbox.channel import LinkClosed
from ..sandbox.sandbox import Sandbox
from . import outcome
from .entry import Entry, Home
from .output.pipes import STOCK, Pipes
from .record import Private, Record, encode

# How long descendants may keep a finished command's output open.
LINGER_SECONDS = 0.25
# How long past the grace an init may take to stop a command, before the capsule is given up.
UNRESPONSIVE_SECONDS = 20
# Only if the init is lost does the store need to know of a start, so a short command skips that write.
NOTED_AFTER_SECONDS = 0.05
PID_SECONDS = 1
SLUICE = ":sluice"
CANCELLED = "it was cancelled"


class Process(Entry):
    def __init__(self, home: Home, record: Record, number: int = 0, private: Private | None = None) -> None:
        super().__init__(home, record, number)
        self._private = private
        if private:
            self.weight += len(private.stdin) + sum(map(len, private.variables.values()))
        # The keys under which the init keeps descriptors for it.
        self._held: set[str] = set()
        self._pipes = Pipes(
            home.tasks, self.output, record.options.output_limit, self._pipes_changed, self._hold_sluice
        )
        self._sandbox: Sandbox | None = None
        self._relayed = False
        self._exited = self._lingered = False
        self._end: events.Ended | None = None
        self._alone = True

    def secure(self, sandbox: Sandbox) -> None:
        """Leave its variables and input with the init, where a later daemon finds them."""
        if self.record.has_private and self._private and not (self._held or self.active):
            with closing(memfd_with(encode(self._private))) as fd:
                sandbox.hold(self.record.id, fd)
            self._held.add(self.record.id)

    async def _hold_sluice(self, outlet: int) -> None:
        if self._sandbox:
            self._held.add(self.record.id + SLUICE)
            self._sandbox.hold(self.record.id + SLUICE, outlet)
            await self._sandbox.channel.flushed()

    def recover(self, sandbox: Sandbox) -> bool:
        """Take up what the init has of it. False if it cannot run, which means that it was never acknowledged."""
        self.output.recover()
        self._pipes.overflow = self.record.overflow
        self._held = {self.record.id, self.record.id + SLUICE} & sandbox.held.keys()
        if fds := sandbox.held.pop(self.record.id, None):
            self._private = msgspec.json.decode(read_memfd(fds[0]), type=Private)
            close_all(fds)
        if fds := sandbox.held.pop(self.record.id + SLUICE, None):
            self._pipes.recover(fds[0])
            close_all(fds)
        if found := sandbox.found.pop(self.record.id, None):
            event, pipes = found
            self.record.started = event.time
            self.record.pid = event.pid
            self._relayed = event.relayed
            self._listen(sandbox, pipes)
            if self._pipes.overflow:
                self.home.tasks.in_a_moment(self._pipes_changed)
            if end := sandbox.found_ended.get(self.record.id):
                self.ended(end)
            return True
        self.record.started = self.record.pid = None
        return self._private is not None or not self.record.has_private

    @property
    def spawned(self) -> bool:
        return self._sandbox is not None

    def spawn_fields(self) -> Json:
        record = self.record
        options = self.record.options
        return {
            "id": record.id,
            "argv": None if options.is_text else [record.command, *record.arguments],
            "text": record.line() if options.is_text else None,
            "user": record.user,
            "deny_root": not self.home.policy.allow_elevated,
            "directory": options.directory,
            "variables": self._private.variables if self._private else {},
            "stdin": options.stdin,
            "input": options.input,
            "terminal": options.terminal,
            "shell": options.shell,
            "grace": options.grace_ms / 1000,
            "kill_leftovers": options.kill_leftovers,
            "masked": self.home.masking,
            "apart": False,
        }

    def begin(self) -> None:
        sandbox = self.home.sandbox
        if self.spawned or sandbox is None:
            return
        fields = self.spawn_fields()
        fields["release"] = sandbox.take_released()
        try:
            self._send_with_pipes(sandbox, "spawn", fields, self._private.stdin if self._private else "")
        except OSError as error:
            self.conclude("spawnFailed", f"the daemon cannot start it: {error.strerror}")
            return
        self._private = None
        self._relayed = self.home.masking or bool(self.record.options.terminal)
        if kills := sandbox.oom_kills():
            self.record.oom_kills_before = kills
            self.store()

    def _send_with_pipes(self, sandbox: Sandbox, op: str, fields: Json, data: str = "") -> None:
        fds = STOCK.take()
        try:
            sandbox.channel.send(op, fields, data.encode(), fds)
        except OSError:
            close_all(fds)
            raise
        close_all(fds[1::2])
        self._listen(sandbox, fds[::2])
        STOCK.refill()

    def _listen(self, sandbox: Sandbox, pipes: list[int]) -> None:
        self._pipes.read_from(pipes)
        for other in sandbox.listeners.values():
            if other is not self and isinstance(other, Process):
                self._alone = other._alone = False
                break
        self._sandbox = sandbox
        sandbox.listeners[self.record.id] = self
        if sandbox.dead.is_set():
            self.ended(None)

    async def start_masking(self) -> None:
        """Have the init mask its output from here on, through new pipes."""
        if not self._relayed:
            await self._pipes.recall()
        if self._sandbox and not (self._relayed or self._exited):
            self._pipes.close()
            self._send_with_pipes(self._sandbox, "interpose", {"id": self.record.id})
            self._relayed = True

    def started(self, event: events.Started) -> None:
        self.record.pid = event.pid
        self.changed.fire()

    def ended(self, event: events.Ended | None) -> None:
        if not self._exited:
            self._exited = True
            self._end = event
            self._publish_if_whole()
            self.changed.fire()

    def _pipes_changed(self) -> None:
        if self._pipes.overflow and not self.record.overflow:
            self.record.overflow = self._pipes.overflow
            self.store()
        if self.record.overflow:
            self.stop("outputLimit", self.record.overflow)
        if self._exited:
            self._publish_if_whole()
            self.changed.fire()

    def _publish_if_whole(self) -> None:
        """The usual end, which need not wait for our task to run."""
        whole = self._end and not self._pipes.open and self.output.is_digested
        if whole and self._sandbox and self.active and not self.done and self.record.operation == "Command":
            self._judge(self._sandbox)
            self.publish()

    async def launched(self) -> None:
        """Learn its pid, or that it could not start. A paused init gives neither."""
        if self._sandbox and not (self.record.pid or self.done):
            self._sandbox.channel.send("pid", {"id": self.record.id})
            with trio.move_on_after(PID_SECONDS):
                await self.changed.until(lambda: self.record.pid or self.done)

    async def perform(self) -> None:
        sandbox = self._sandbox
        if sandbox is None:
            if self.record.end_reason is None:
                self.conclude("capsuleEnded", self.home.why_ended)
            return
        await self._await_exit(sandbox)
        if self._pipes.open:
            self._lingered = True
            with trio.move_on_after(LINGER_SECONDS):
                await self.changed.until(lambda: not self._pipes.open)
            await self._pipes.recall()
            self._pipes.close()
        del sandbox.listeners[self.record.id]
        if not self.done:
            self._judge(sandbox)

    async def _await_exit(self, sandbox: Sandbox) -> None:
        deadline = self.deadline()
        for until in (min(deadline, trio.current_time() + NOTED_AFTER_SECONDS), deadline):
            with trio.move_on_at(until):
                await self.changed.until(lambda: self._exited or self.stopping)
            if self._exited:
                return
            await self.launched()
            self.store()
        if self._exited:
            return
        self.stopping = self.stopping or ("deadline", self.overdue())
        if self.stopping[0] != "capsuleEnded":
            sandbox.channel.send("stop", {"id": self.record.id, "reason": self.stopping[0]})
        patience = self.record.options.grace_ms / 1000 + UNRESPONSIVE_SECONDS
        if not await sandbox.in_time(patience, lambda: self.changed.until(lambda: self._exited)):
            sandbox.failure = "its init stopped answering, and was killed so that a command would stop"
            sandbox.destroy()
            await self.changed.until(lambda: self._exited)

    def _judge(self, sandbox: Sandbox) -> None:
        record = self.record
        if self._end is None:
            record.signal = "SIGKILL" if record.pid else None
            self.conclude("capsuleEnded", self.home.why_ended)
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
            explanations = {"deadline": self.overdue(), "capsuleEnded": self.home.why_ended}
            details = explanations.get(reason) or (self.stopping[1] if self.stopping else CANCELLED)
        self.conclude(reason, details)

    def after_storing(self) -> None:
        if self._sandbox:
            self._sandbox.release(self.record.id, at_once=self._lingered)
        if self.home.sandbox:
            for key in self._held:
                self.home.sandbox.drop(key)

    @functools.cached_property
    def _controls(self) -> trio.StrictFIFOLock:
        return trio.StrictFIFOLock()

    async def control(self, op: str, data: bytes = b"", **fields: Any) -> None:
        """Ask the init to act on the process, once there is one. Requests keep their order."""
        async with self._controls:
            await self.changed.until(lambda: self._sandbox or self.done)
            if self._sandbox is None or self.done:
                return
            pending = self._sandbox.channel.request(op, data, id=self.record.id, **fields)
        with contextlib.suppress(LinkClosed):
            await pending.get()

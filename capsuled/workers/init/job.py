"""One command as the init knows it: from its spawn until the daemon has stored its result."""

import contextlib
import errno
import os
import resource
import signal
import time
from collections.abc import Callable

from ...link.packets import Json
from ...linux.descriptors import close_all
from ...linux.pipes import open_pipe
from ..serving import Request
from .loop import Callback, Loop
from .masking import Masks
from .spawner import Launch, Spawner, SpawnFailure
from .streams import Input, Relay, Writer, drain
from .terminal import Terminal
from .tree import Stop

NULL = 0
SPARE_DESCRIPTORS = 24


def _check_room(pipes: list[int]) -> None:
    """The kernel drops received descriptors for which we have no room, so some room is always kept."""
    if len(pipes) < 4 or max(pipes) + SPARE_DESCRIPTORS > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        raise OSError(errno.EMFILE, "the capsule has too many commands and leftovers for the limit on open files")


class Job:
    def __init__(self, id: str, loop: Loop, masks: Masks, announce: Callable[[Json], None]) -> None:
        self.id = id
        self._loop = loop
        self._masks = masks
        self._announce = announce
        self.started = time.time_ns()
        self.pid: int | None = None
        self.uid: int | None = None
        # Our copies of the pipes that the daemon reads, which keep their bytes while it is away.
        self.outputs: list[int] = []
        self.relays: list[Relay] = []
        self.input: Input | None = None
        self.terminal: Terminal | None = None
        self.mark_fd: int | None = None
        self.mark = 0
        self.stop: Stop | None = None
        self.grace = 0.0
        self.end: Json | None = None
        self._launch: Launch | None = None
        self._reason: str | None = None
        self._exit: Json | None = None
        self._kill_leftovers = False
        self._sinks: list[int] = []

    def spawn(self, spawner: Spawner, request: Request) -> None:
        self.outputs = request.fds[::2]
        sinks = request.fds[1::2]
        self.grace = request["grace"]
        self._kill_leftovers = request["kill_leftovers"]
        # What only the child needs once it has started.
        lent = list(sinks)
        try:
            _check_room(request.fds)
            self._launch = Launch(spawner, request.fields)
            self.uid = self._launch.account.uid
            if request["terminal"]:
                self.terminal = Terminal(self._launch.account, *request["terminal"])
            streams = self._plumb_terminal(self.terminal, lent) if self.terminal else self._plumb(request, lent)
            self.mark_fd = spawner.take_mark()
            self.pid = spawner.spawn(self._launch, streams, apart=request["apart"])
            self.mark = os.fstat(self.mark_fd).st_ino
        except SpawnFailure as failure:
            self._fail(failure)
        except OSError as error:
            self._fail(SpawnFailure("program", "cannot start the command: ", error))
        finally:
            # Were the child the last to close the output, its exit would wake the daemon before we had anything to say.
            self._sinks = [] if self.end or self.relays else lent[:2]
            close_all(lent[len(self._sinks) :])
        if self.input:
            self.input.write(request.payload, close=not request["input"])

    def _plumb(self, request: Request, lent: list[int]) -> tuple[int, ...]:
        if request["masked"]:
            for index, sink in enumerate(lent):
                source, lent[index] = open_pipe()
                self.relays.append(Relay(self._loop, source, sink, self._masks))
        if not (request["stdin"] or request["input"]):
            return NULL, *lent
        reading, writing = open_pipe()
        lent.append(reading)
        self.input = Input(Writer(self._loop, writing))
        return reading, *lent[:2]

    def _plumb_terminal(self, terminal: Terminal, lent: list[int]) -> str:
        self.relays.append(Relay(self._loop, os.dup(terminal.master), lent.pop(0), self._masks))
        self.input = Input(Writer(self._loop, os.dup(terminal.master)), terminal.end_of_file)
        return terminal.path

    def interpose(self, fds: list[int]) -> None:
        """Put masking between a running command and the daemon, which now reads these new pipes."""
        pairs = zip(self.outputs, fds[1::2], strict=True)
        self.relays += [Relay(self._loop, source, sink, self._masks) for source, sink in pairs]
        self.outputs = fds[::2]

    def _fail(self, failure: SpawnFailure) -> None:
        self._exit = {"failure": failure.report}
        self._finish()

    def reaped(self, status: int, usage: resource.struct_rusage) -> None:
        # A child starts with our own peak, so a smaller one cannot be told.
        measured = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._exit = {
            "status": os.waitstatus_to_exitcode(status),
            "cpu_ms": round(1000 * (usage.ru_utime + usage.ru_stime)),
            "peak_bytes": usage.ru_maxrss * 1024 if measured else None,
        }
        if self.stop is None and self._kill_leftovers:
            self.begin_stop(None, self.grace, lambda: None)
        elif self.stop is None:
            self._finish()

    def begin_stop(self, reason: str | None, grace: float | None, stopped: Callback) -> None:
        if self.stop and not self.stop.done:
            self.stop.waiting.append(stopped)
            if grace is None:
                self.stop.kill()
            return
        self.stop = Stop(self._loop, lambda mark: mark == self.mark, self.pid)
        if self._exit is None:
            self._reason = reason
            self.stop.await_root()
        self.stop.waiting += [self._finish, stopped]
        self.stop.begin(grace)

    def signal(self, number: int) -> None:
        if self.pid and self._exit is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _finish(self) -> None:
        if self.end is not None:
            return
        self.end = {"op": "ended", "id": self.id, "time": time.time_ns(), "pid": self.pid, **(self._exit or {})}
        if self.stop:
            cleanup = self.stop.report()
            if self._exit and not self.stop.last_signal:
                self._reason = None
            if self._reason or cleanup["children"]:
                self.end["cleanup"] = cleanup
            if self._reason:
                self.end |= {"stopped": self._reason, "last_signal": self.stop.last_signal or signal.SIGKILL.name}
        if self._launch:
            self._launch.finish(keep_state=self.end.get("status", -1) >= 0 and not self._reason)
            self._launch = None
        if self.input:
            self.input.discard()
            self.input = None
        if self.terminal:
            self.terminal.close()
            self.terminal = None
        close_all(self._sinks)
        for relay in self.relays:
            relay.catch_up()
        self._announce(self.end)

    def release(self) -> None:
        for fd in self.outputs:
            drain(self._loop, fd)
        self.outputs = []
        self.relays = []

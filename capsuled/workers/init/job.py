"""One command as the init knows it: from its spawn until the daemon has stored its result."""

import contextlib
import errno
import os
import resource
import signal
import time
from collections.abc import Callable

from ...link.events import EndedEvent, WorkerEvent
from ...link.init_messages import Spawn, StopReason
from ...linux.descriptors import close_all
from ...linux.pipes import open_pipe
from ..serving import Request
from .loop import Callback, Loop
from .masking import Masks
from .spawner import Launch, Spawner, SpawnError
from .streams import Input, Relay, Writer, drain
from .terminal import Terminal
from .tree import Stop

# The init's own standard input is /dev/null.
NULL = 0
SPARE_DESCRIPTORS = 24


def _check_room(pipes: list[int]) -> None:
    """Refuse a command if the init is close to its limit on open files.

    The kernel drops received descriptors for which there is no room, so some room is always kept.
    """
    if len(pipes) < 4 or max(pipes) + SPARE_DESCRIPTORS > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        raise OSError(errno.EMFILE, "the capsule has too many commands and leftovers for the limit on open files")


class Job:
    """One command: its process, its streams and its result."""

    def __init__(self, id: str, loop: Loop, masks: Masks, announce: Callable[[WorkerEvent], None]) -> None:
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
        self.end: EndedEvent | None = None
        self._launch: Launch | None = None
        self._reason: StopReason | None = None
        # Whether its first process has been reaped, or never started.
        self._exited = False
        # Filled in step by step, until it becomes `end`.
        self._result: EndedEvent = {"op": "ended", "id": id, "time": 0, "pid": None}
        self._kill_leftovers = False
        self._sinks: list[int] = []

    def spawn(self, spawner: Spawner, request: Request[Spawn, None]) -> None:
        """Connect the command's streams and start its process. A failure to start becomes its result."""
        self.outputs = request.fds[::2]
        sinks = request.fds[1::2]
        self.grace = request.fields["grace"]
        self._kill_leftovers = request.fields["kill_leftovers"]
        # The descriptors that the init can close once the child has its copies.
        lent = list(sinks)
        try:
            _check_room(request.fds)
            self._launch = Launch(spawner, request.fields)
            self.uid = self._launch.account.uid
            if request.fields["terminal"]:
                self.terminal = Terminal(self._launch.account, *request.fields["terminal"])
            streams = (
                self._connect_terminal(self.terminal, lent) if self.terminal else self._connect_pipes(request, lent)
            )
            self.mark_fd = spawner.take_mark()
            self.pid = spawner.spawn(self._launch, streams, for_packages=request.fields["apart"])
            self.mark = os.fstat(self.mark_fd).st_ino
        except SpawnError as failure:
            self._fail(failure)
        except OSError as error:
            self._fail(SpawnError("program", "cannot start the command: ", error))
        finally:
            # The output's writing ends stay open until the result is ready, or the exit would wake the daemon too soon.
            self._sinks = [] if self.end or self.relays else lent[:2]
            close_all(lent[len(self._sinks) :])
        if self.input:
            self.input.write(request.payload, close=not request.fields["input"])

    def _connect_pipes(self, request: Request[Spawn, None], lent: list[int]) -> tuple[int, ...]:
        """Return the child's three standard streams, with masking and an input pipe where they are asked for.

        `lent` is updated to hold the descriptors that only the child needs.
        """
        if request.fields["masked"]:
            for index, sink in enumerate(lent):
                source, lent[index] = open_pipe()
                self.relays.append(Relay(self._loop, source, sink, self._masks))
        if not (request.fields["stdin"] or request.fields["input"]):
            return NULL, *lent
        reading, writing = open_pipe()
        lent.append(reading)
        self.input = Input(Writer(self._loop, writing))
        return reading, *lent[:2]

    def _connect_terminal(self, terminal: Terminal, lent: list[int]) -> str:
        """Connect a terminal to the command's input and to the daemon's stdout pipe, and return its path."""
        self.relays.append(Relay(self._loop, os.dup(terminal.master), lent.pop(0), self._masks))
        self.input = Input(Writer(self._loop, os.dup(terminal.master)), terminal.end_of_file)
        return terminal.path

    def start_masking(self, fds: list[int]) -> None:
        """Put masking between a running command and the daemon, which now reads these new pipes."""
        pairs = zip(self.outputs, fds[1::2], strict=True)
        self.relays += [Relay(self._loop, source, sink, self._masks) for source, sink in pairs]
        self.outputs = fds[::2]

    def _fail(self, failure: SpawnError) -> None:
        self._exited = True
        self._result["failure"] = failure.report
        self._finish()

    def reaped(self, status: int, usage: resource.struct_rusage) -> None:
        """Record how the first process exited. The command ends now, unless other processes must be stopped first."""
        # A child's peak memory starts at the init's own, so a smaller one cannot be measured.
        measured = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._exited = True
        self._result["status"] = os.waitstatus_to_exitcode(status)
        self._result["cpu_ms"] = round(1000 * (usage.ru_utime + usage.ru_stime))
        self._result["peak_bytes"] = usage.ru_maxrss * 1024 if measured else None
        if self.stop is None and self._kill_leftovers:
            self.begin_stop(None, self.grace, lambda: None)
        elif self.stop is None:
            self._finish()

    def begin_stop(self, reason: StopReason | None, grace: float | None, stopped: Callback) -> None:
        """Start stopping the command's processes, or join a stop in progress. Calls `stopped` once they are gone."""
        if self.stop and not self.stop.done:
            self.stop.waiting.append(stopped)
            if grace is None:
                self.stop.kill()
            return
        self.stop = Stop(self._loop, lambda mark: mark == self.mark, self.pid)
        if not self._exited:
            self._reason = reason
            self.stop.await_root()
        self.stop.waiting += [self._finish, stopped]
        self.stop.begin(grace)

    def signal(self, number: int) -> None:
        """Send a signal to the command's process group, unless its first process has exited."""
        if self.pid and not self._exited:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _finish(self) -> None:
        """Complete the result, close what the command used, and tell the daemon. Later calls do nothing."""
        if self.end is not None:
            return
        self.end = end = self._result
        end["time"] = time.time_ns()
        end["pid"] = self.pid
        if self.stop:
            cleanup = self.stop.report()
            if self._exited and not self.stop.last_signal:
                # It exited by itself before any signal reached it.
                self._reason = None
            if self._reason or cleanup["children"]:
                end["cleanup"] = cleanup
            if self._reason:
                end["stopped"] = self._reason
                end["last_signal"] = self.stop.last_signal or signal.SIGKILL.name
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
        """Discard any further output, now that the daemon has stored the result."""
        for fd in self.outputs:
            drain(self._loop, fd)
        self.outputs = []
        self.relays = []

"""The capsule's commands: starting, reaping, stopping and forgetting them."""

import contextlib
import os
import signal
from collections.abc import Callable

from ...link import init_messages as ops
from ...link.events import FoundEvent, WorkerEvent
from ...link.ops import NoFields
from ...linux.descriptors import close_all
from ...linux.paths import open_regular
from ...linux.pipes import open_pipe
from ...linux.process import ptrace_detach, signalfd
from ..serving import Handlers, Link, Request
from . import tree
from .job import Job
from .loop import Callback, Loop
from .masking import Masks
from .spawner import Spawner

SWEEP_AFTER = 64
# A spawn that fails at its last step, since /dev/null is no program.
REHEARSAL: ops.Spawn = {
    "id": "", "release": [], "argv": ["/dev/null"], "text": None, "user": None, "deny_root": False, "directory": None,
    "variables": {}, "stdin": False, "input": False, "terminal": None, "shell": None, "grace": 0,
    "kill_leftovers": False, "masked": False, "apart": False,
}  # fmt: skip
_LIBRARIES = f"/lib/{os.uname().machine}-linux-gnu"
USUAL_FILES = ["/bin/bash", "/etc/ld.so.cache", "/etc/ld.so.preload", "/lib64/ld-linux-x86-64.so.2"]
USUAL_FILES += [f"{_LIBRARIES}/libc.so.6", f"{_LIBRARIES}/libtinfo.so.6"]


def _stop_tracing(pid: int, number: int) -> None:
    """Detach from a process that has made the init its tracer, and would otherwise stop at each signal.

    The signal that stopped it is passed on, unless it is the SIGTRAP that tracing itself causes.
    """
    with contextlib.suppress(OSError):
        ptrace_detach(pid, 0 if number == signal.SIGTRAP else number)


def _after(count: int, then: Callback) -> Callback:
    """Return a callback that calls `then` once it has itself been called `count` times."""
    remaining = reversed(range(count))
    return lambda: None if next(remaining) else then()


class Jobs:
    """Keeps all of a capsule's commands, and serves the requests about them."""

    def __init__(
        self, loop: Loop, spawner: Spawner, announce: Callable[[WorkerEvent], None], handlers: Handlers
    ) -> None:
        self._loop = loop
        self._spawner = spawner
        self._announce = announce
        self.masks = Masks()
        self._jobs: dict[str, Job] = {}
        self._running: dict[int, Job] = {}
        # Released jobs that may have left processes behind, which a cancel can still stop.
        self._released: dict[str, Job] = {}
        self._sweep_at = SWEEP_AFTER
        self._paused: set[int] = set()
        self.stays_paused = False
        self._stops: list[tree.Stop] = []
        self._children = signalfd(signal.SIGCHLD)
        loop.watch(self._children, self._reap)
        handlers.add(ops.SPAWN, self.spawn)
        handlers.add(ops.TELL_PID, self._tell_pid)
        handlers.add(ops.WRITE, self._write)
        handlers.add(ops.RESIZE, self._resize)
        handlers.add(ops.SIGNAL, self._signal)
        handlers.add(ops.START_MASKING, self._start_masking)
        handlers.add(ops.STOP, self._stop)
        handlers.add(ops.RELEASE, lambda request: self._release(request.fields["release"]))
        handlers.add(ops.SHUT_DOWN, self._shut_down)
        handlers.add(ops.EVICT, self._evict)
        handlers.add(ops.PAUSE, self._pause)
        handlers.add(ops.STAY_PAUSED, self._stay_paused)
        handlers.add(ops.RESUME, lambda _: self.resume())

    def replay(self, link: Link) -> None:
        """Tell a new daemon of every command whose result the last one did not store."""
        for job in self._jobs.values():
            found: FoundEvent = {
                "op": "found",
                "id": job.id,
                "pid": job.pid,
                "time": job.started,
                "relayed": bool(job.relays),
            }
            link.send(found, fds=job.outputs)
            if job.end:
                link.send(job.end)

    def spawn(self, request: Request[ops.Spawn, None]) -> None:
        """Start a command. Its result is sent later, as an `ended` event."""
        job = Job(request.fields["id"], self._loop, self.masks, self._announce)
        self._jobs[job.id] = job
        job.spawn(self._spawner, request)
        if job.pid:
            self._running[job.pid] = job
        self._release(request.fields["release"])
        with contextlib.suppress(OSError):
            self._spawner.renew_mark()

    def _tell_pid(self, request: Request[ops.ByCommand, None]) -> None:
        """Send a command's pid. That is done only on request, since most commands end before anyone wants it."""
        if (job := self._jobs.get(request.fields["id"])) and job.pid:
            self._announce({"op": "started", "id": job.id, "pid": job.pid})

    def rehearse(self, link: Link, *, look_around: bool) -> None:
        """Go through a spawn that cannot succeed and, with `look_around`, open the files that most programs load.

        The first real spawn then finds the init's pages already copied from the launcher's, and the overlay's cache
        filled. The files alone save 5% of a start with its first command.
        """
        for path in USUAL_FILES if look_around else ():
            with contextlib.suppress(OSError):
                os.close(open_regular(path, os.O_RDONLY))
        job = Job("", self._loop, self.masks, lambda _: None)
        job.spawn(self._spawner, Request(link, REHEARSAL, b"", [*open_pipe(), *open_pipe()]))
        job.release()
        close_all([] if job.mark_fd is None else [job.mark_fd])
        self._spawner.renew_mark()

    def _reap(self) -> None:
        """Handle SIGCHLD."""
        os.read(self._children, 4096)
        self._collect()

    def _collect(self) -> None:
        """Reap each child that has exited, and finish the stops that were waiting for that."""
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                if os.WIFSTOPPED(child[1]):
                    _stop_tracing(child[0], os.WSTOPSIG(child[1]))
                elif job := self._running.pop(child[0], None):
                    job.reaped(*child[1:])
                    self._follow(job)
        except ChildProcessError:
            # No process is left, so no mark matters.
            self._sweep(set())
        for stop in self._stops:
            stop.check()
        self._stops = [stop for stop in self._stops if not stop.done]

    def _follow(self, job: Job) -> None:
        """Check a job's stop, if it has one, after each reaping from now on."""
        if job.stop and job.stop not in self._stops:
            self._stops.append(job.stop)

    def _write(self, request: Request[ops.WriteInput, None]) -> None:
        """Pass bytes to a command's input, and reply once it has taken them."""
        job = self._jobs.get(request.fields["id"])
        if job is None or job.input is None:
            request.reply()
            return
        if job.input.is_repeat(request.fields["write_id"], request.payload, request.fields["close"]):
            job.input.write(b"", False, request.reply)
        else:
            job.input.write(request.payload, request.fields["close"], request.reply)

    def _resize(self, request: Request[ops.ResizeTerminal, None]) -> None:
        if (job := self._jobs.get(request.fields["id"])) and job.terminal:
            job.terminal.resize(request.fields["rows"], request.fields["columns"])
        request.reply()

    def _signal(self, request: Request[ops.SendSignal, None]) -> None:
        if job := self._jobs.get(request.fields["id"]):
            job.signal(request.fields["number"])
        request.reply()

    def _start_masking(self, request: Request[ops.ByCommand, None]) -> None:
        self._jobs[request.fields["id"]].start_masking(request.fds)

    def _stop(self, request: Request[ops.StopCommand, None]) -> None:
        """Stop a command's processes, and reply once they are gone."""
        # A command that has already exited keeps its own result.
        self._collect()
        job = self._jobs.get(request.fields["id"]) or self._released.get(request.fields["id"])
        if job is None or job.pid is None:
            request.reply()
            return
        job.begin_stop(request.fields["reason"], job.grace, request.reply)
        self._follow(job)

    def _shut_down(self, request: Request[ops.Shutdown, None]) -> None:
        """Stop all processes, and reply once they are gone. Each running command gets its own grace period."""
        self._collect()
        jobs = [job for job in self._jobs.values() if job.end is None]
        marks = {job.mark for job in jobs}
        rest = tree.Stop(self._loop, lambda mark: mark not in marks, None)
        stopped = _after(len(jobs) + 1, request.reply)
        for job in jobs:
            job.begin_stop("capsuleEnded", None if request.fields["grace"] is None else job.grace, stopped)
            self._follow(job)
        rest.waiting.append(stopped)
        self._stops.append(rest)
        rest.begin(request.fields["grace"])

    def _evict(self, request: Request[ops.Evict, None]) -> None:
        """Kill a user's processes and all that its commands started, and reply once those are gone."""
        identities = self._spawner.identities
        account = identities.find(request.fields["user"])
        identities.enter(account)
        try:
            # As that user, this reaches its processes and no others.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(-1, signal.SIGKILL)
        finally:
            identities.leave()
        # What its commands started through sudo belongs to other users.
        jobs = [job for job in (*self._jobs.values(), *self._released.values()) if job.pid and job.uid == account.uid]
        stopped = _after(len(jobs) + 1, request.reply)
        for job in jobs:
            job.begin_stop(None, None, stopped)
            self._follow(job)
        stopped()

    def _pause(self, request: Request[NoFields, None]) -> None:
        """Send SIGSTOP to each process that is not already stopped."""
        already = set(filter(tree.is_stopped, tree.pids()))
        self._paused |= tree.freeze(lambda: set(tree.pids()) - already)
        request.reply()

    def _stay_paused(self, request: Request[NoFields, None]) -> None:
        self.stays_paused = True
        request.reply()

    def resume(self) -> None:
        """Continue the processes that a pause has stopped."""
        self.stays_paused = False
        while self._paused:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._paused.pop(), signal.SIGCONT)

    def _release(self, ids: list[str]) -> None:
        """Forget the commands whose results the daemon has stored."""
        for id in ids:
            if job := self._jobs.pop(id, None):
                job.release()
                self._released[id] = job
        if len(self._released) >= self._sweep_at:
            self._sweep(set(map(tree.mark_of, tree.pids())))

    def _sweep(self, marks: set[int | None]) -> None:
        """Drop the released jobs that have no process left. `marks` are those of the living processes."""
        gone = [
            self._released.pop(job.id)
            for job in list(self._released.values())
            if marks.isdisjoint([job.mark, tree.HIDDEN])
        ]
        close_all(job.mark_fd for job in gone if job.mark_fd is not None)
        self._sweep_at = 2 * len(self._released) + SWEEP_AFTER

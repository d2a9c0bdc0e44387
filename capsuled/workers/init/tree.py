"""Finding and stopping a command's processes. Runs in the init, as the capsule's root.

Each command starts in a cgroup namespace of its own. No descendant can leave it, so the namespace's inode number,
called the mark, identifies the whole tree. The command's first process is called its root.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterable

from ...link.events import ChildReport, CleanupReport
from ...linux.process_stat import ProcessStat, read_stat
from .loop import Callback, Loop

# A process outlives SIGKILL this long only when it is stuck in the kernel.
KILL_SECONDS = 5.0
FREEZE_ROUNDS = 100
# Stands for the mark of a process that runs a program which nobody in the capsule may read.
HIDDEN = -1


def pids() -> list[int]:
    """List all of the capsule's processes but the init."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def mark_of(pid: int) -> int | None:
    """Return a process's mark, `HIDDEN` if that may not be read, or None if the process is gone."""
    try:
        return os.stat(f"/proc/{pid}/ns/cgroup").st_ino
    except PermissionError:
        return HIDDEN
    except OSError:
        pass
    # A process whose main thread has exited shows its namespaces only under its other threads.
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                return os.stat(f"/proc/{pid}/task/{thread}/ns/cgroup").st_ino
    return None


def _exists(process: ProcessStat) -> bool:
    """Say whether a process is still there, and not another that has its pid."""
    now = read_stat(process.pid)
    return now is not None and now.started == process.started


def is_stopped(pid: int) -> bool:
    process = read_stat(pid)
    return process is not None and process.state in b"Tt"


def freeze(find: Callable[[], Iterable[int]]) -> set[int]:
    """Send SIGSTOP to the processes that `find` lists until it lists no new one, and return them all.

    A stopped process cannot fork, so the set stops growing.
    """
    frozen: set[int] = set()
    for _ in range(FREEZE_ROUNDS):
        fresh = set(find()) - frozen
        if not fresh:
            break
        for pid in fresh:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        frozen |= fresh
    return frozen


class Stop:
    """Stops the processes whose mark is `chosen`: with SIGTERM, and after a grace period with SIGKILL."""

    def __init__(self, loop: Loop, chosen: Callable[[int], bool], root: int | None) -> None:
        self._loop = loop
        self._chosen = chosen
        self._root = root
        self._seen: dict[int, ProcessStat] = {}
        self._sent: dict[int, list[str]] = {}
        self._attempted: list[str] = []
        self._survivors: set[int] = set()
        self.waiting: list[Callback] = []
        self.done = False

    def await_root(self) -> None:
        """Make the stop wait until the root is reaped. One that is already exiting shows no mark to find it by."""
        if self._root and (process := read_stat(self._root)):
            self._seen[self._root] = process

    def begin(self, grace: float | None) -> None:
        """Send SIGTERM, and SIGKILL after `grace` seconds. With None, send SIGKILL at once."""
        if grace is None:
            self.kill()
            return
        self._send(self._find(), signal.SIGTERM)
        self._loop.after(grace, self.kill)
        self.check()

    def kill(self) -> None:
        if self.done:
            return
        self._send(sorted(freeze(self._find)), signal.SIGKILL)
        self._loop.cancel(self.kill)
        self._loop.after(KILL_SECONDS, self._give_up)
        self.check()

    def check(self) -> None:
        """Finish if no process is left. Call it after reaping: the last of a tree to die is always the init's child."""
        if self.done or any(map(_exists, self._seen.values())):
            return
        if not self._find():
            self._finish()
        elif "SIGKILL" in self._attempted:
            self.kill()

    def _give_up(self) -> None:
        """Finish, although some processes have outlived SIGKILL."""
        self._survivors = set(self._find())
        self._finish()

    def _finish(self) -> None:
        self.done = True
        self._loop.cancel(self.kill)
        self._loop.cancel(self._give_up)
        for callback in self.waiting:
            callback()

    def _is_chosen(self, pid: int) -> bool:
        """Say whether a process is one to stop. One whose mark is hidden is judged by its session or its ancestors."""
        while (mark := mark_of(pid)) == HIDDEN:
            process = read_stat(pid)
            if process is None or process.state == b"Z":
                return False
            seen = self._seen.get(pid)
            if process.session == self._root or (seen and seen.started == process.started):
                return True
            if process.parent <= 1:
                return self._root is None
            pid = process.parent
        return mark is not None and self._chosen(mark)

    def _find(self) -> list[int]:
        """List the processes to stop, and remember each for the report."""
        found = list(filter(self._is_chosen, pids()))
        for pid in found:
            if pid not in self._seen and (process := read_stat(pid)):
                self._seen[pid] = process
        return found

    def _send(self, targets: list[int], number: signal.Signals) -> None:
        # The root goes first, or a shell could see its child die and run its next line.
        for pid in sorted(targets, key=lambda pid: pid != self._root):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
                for names in (self._sent.setdefault(pid, []), self._attempted):
                    if number.name not in names:
                        names.append(number.name)

    @property
    def last_signal(self) -> str | None:
        """The name of the last signal that was sent to the root."""
        sent = self._sent.get(self._root or 0)
        return sent[-1] if sent else None

    def report(self) -> CleanupReport:
        """Describe the signals that were sent, and the processes that were found beside the root."""
        depths = {self._root: 0}
        children: list[ChildReport] = []
        for process in sorted(self._seen.values(), key=lambda process: (process.started, process.pid)):
            if process.pid != self._root:
                depths[process.pid] = depths.get(process.parent, 0) + 1
                children.append({
                    "pid": process.pid,
                    "parent_pid": process.parent,
                    "depth": depths[process.pid],
                    "command_name": process.name,
                    "signals": self._sent.get(process.pid, []),
                    "alive_after_cleanup": process.pid in self._survivors,
                })  # fmt: skip
        return {"signals": self._attempted, "children": children}

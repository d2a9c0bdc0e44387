"""One running sandbox, as the daemon sees it: a link to its init, a pidfd and a cgroup."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from capsule_client.unix import short_address
from capsule_client.wire.descriptors import closing

from ..base.concurrency import READABLE, Tasks
from ..link.packets import VERSION
from ..linux.descriptors import close_all, pidfd_open
from . import events
from .cgroups import Cgroup
from .channel import CapsuleGone, Channel
from .launcher import kill

MOST_UNRELEASED = 8
NS_GET_PARENT = 0xB702


class Listener(Protocol):
    def started(self, event: events.Started) -> None: ...
    def ended(self, event: events.Ended | None) -> None:
        """With None, the init is gone and has taken the command with it."""


class Sandbox:
    def __init__(self, tasks: Tasks, link: socket.socket, pid: int, pidfd: int, cgroup: Cgroup) -> None:
        self.pid = pid
        self.pidfd = pidfd
        self.cgroup = cgroup
        self._tasks = tasks
        self.channel = Channel(tasks.watcher, link, "the capsule", CapsuleGone)
        self.channel.on_event = self._dispatch
        self.channel.on_close = self._link_closed
        self.listeners: dict[str, Listener] = {}
        # What the init kept for us from an earlier daemon. Whoever takes an item owns its descriptors.
        self.held: dict[str, list[int]] = {}
        self.found: dict[str, tuple[events.Found, list[int]]] = {}
        self.found_ended: dict[str, events.Ended] = {}
        self.failure: str | None = None
        self.greeted = trio.Event()
        # The first is set once no process is left, the second once the cgroup is gone too.
        self.dead = trio.Event()
        self.cleared = trio.Event()
        self._oom_file = cgroup.open_memory_events()
        self._oom_kills: int | None = None
        self._released: list[str] = []
        # Counts each beginning and each end of a pause, and those that are under way.
        self.pauses = 0
        self.pausers = 0
        self.on_death: Callable[[], None] = lambda: None

    def _dispatch(self, event: events.AnyEvent, fds: list[int]) -> None:
        if isinstance(event, events.Ended | events.Started) and (listener := self.listeners.get(event.id)):
            if isinstance(event, events.Ended):
                listener.ended(event)
            else:
                listener.started(event)
        elif isinstance(event, events.Ended) and event.id in self.found:
            self.found_ended[event.id] = event
        elif isinstance(event, events.Failed):
            self.failure = event.message
        elif not self.greeted.is_set() and self._greet(event, fds):
            return
        close_all(fds)

    def _greet(self, event: events.AnyEvent, fds: list[int]) -> bool:
        """Says whether the descriptors were kept."""
        match event:
            case events.Held() if event.key not in self.held:
                self.held[event.key] = fds
                return True
            case events.Found() if event.id not in self.found and len(fds) == 2:
                self.found[event.id] = event, fds
                return True
            case events.Hello() if event.version != VERSION:
                self.failure = f"its init speaks version {event.version} of the link, and this daemon {VERSION}"
                self.channel.close()
            case events.Ready():
                self.greeted.set()
        return False

    async def in_time(self, seconds: float, wait: Callable[[], Awaitable[object]]) -> bool:
        """Whether a wait on the init ends in time. A pause stops the init too, so the time starts over after one."""
        while True:
            before = self.pauses
            with trio.move_on_after(seconds):
                await wait()
                return True
            if self.pauses == before and not self.pausers:
                return False

    async def prepare(self, user: str, directory: str | None, *, warm: bool = False) -> tuple[int, int]:
        """Choose the default user, make the directory for it, and give its uid and gid."""
        return (await self.channel.call("prepare", user=user, directory=directory, warm=warm)).decode(tuple[int, int])

    def release(self, id: str, *, at_once: bool) -> None:
        """Let the init forget a command. Unless its pipes need draining, that can ride on the next spawn."""
        self._released.append(id)
        if at_once or len(self._released) >= MOST_UNRELEASED:
            self.channel.send("release", {"release": self.take_released()})

    def take_released(self) -> list[str]:
        released = self._released
        self._released = []
        return released

    def oom_kills(self) -> int | None:
        """Read twice for each command, so the file stays open."""
        if self._oom_file is not None:
            with contextlib.suppress(OSError):
                self._oom_kills = int(os.pread(self._oom_file, 512, 0).partition(b"oom_kill ")[2].split()[0])
        return self._oom_kills

    def hold(self, key: str, fd: int) -> None:
        """Have the init keep a descriptor for the next daemon."""
        self.channel.send("hold", {"key": key}, fds=[fd])

    def drop(self, key: str) -> None:
        self.channel.send("drop", {"key": key})

    def discard_unclaimed(self) -> None:
        """Let go of what the init kept for commands whose results are already stored."""
        for key, fds in self.held.items():
            close_all(fds)
            self.drop(key)
        for id, (_, fds) in self.found.items():
            close_all(fds)
            self.release(id, at_once=True)
        self.held = {}
        self.found = {}
        self.found_ended = {}

    def destroy(self) -> None:
        """Kill the init, and with it every process of the capsule."""
        self.channel.close()

    def _link_closed(self) -> None:
        kill(self.pidfd)
        self.greeted.set()
        self._tasks.watcher.watch(self.pidfd, READABLE, self._exited)

    def _exited(self, _events: int) -> None:
        self._tasks.watcher.forget(self.pidfd)
        os.close(self.pidfd)
        self.oom_kills()
        close_all([] if self._oom_file is None else [self._oom_file])
        self._oom_file = None
        self.dead.set()
        self.on_death()
        for listener in list(self.listeners.values()):
            listener.ended(None)
        self._tasks.start(self._clear)

    async def _clear(self) -> None:
        await self.cgroup.remove_when_empty()
        self.cleared.set()


def link_path(folder: str) -> str:
    return f"{folder}/link"


def _connect(link: socket.socket, folder: str) -> int:
    """Gives the init's pid. Only it holds the listening socket, so a connection proves that it lives."""
    with short_address(link_path(folder)) as address:
        link.connect(address)
    pid: int = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return pid


def reconnect(tasks: Tasks, folder: str, cgroup: Cgroup) -> Sandbox | None:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        pid = _connect(link, folder)
        return Sandbox(tasks, link, pid, pidfd_open(pid), cgroup)
    except ConnectionRefusedError, FileNotFoundError, ProcessLookupError, BlockingIOError:
        link.close()
        return None


def open_makers_namespace(capsules: str) -> int | None:
    """The user namespace of the launcher that made the sandboxes that are still there, if any is."""
    for key in os.listdir(capsules):
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as link,
            closing(os.open(f"/proc/{_connect(link, f'{capsules}/{key}')}/ns/user", os.O_RDONLY)) as own,
        ):
            return fcntl.ioctl(own, NS_GET_PARENT)
    return None

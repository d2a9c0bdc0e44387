"""One running sandbox, as the daemon sees it: a link to its init, a pidfd and a cgroup."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Callable
from typing import Protocol

import trio

from capsule_client.unix import short_address
from capsule_client.wire.descriptors import closing

from ..base.concurrency import READABLE, Tasks
from ..link import init_messages
from ..linux.descriptors import close_all, pidfd_open
from . import events
from .cgroups import Cgroup
from .channel import CapsuleGone, Channel
from .freezer import Freezer
from .launcher import kill

NS_GET_PARENT = 0xB702


class Listener(Protocol):
    """Hears what the init says of one command."""

    def started(self, event: events.Started) -> None: ...
    def ended(self, event: events.Ended | None) -> None:
        """Handle the end of the command. None means that the init is gone, and the command with it."""


class Updater(Protocol):
    """Keeps a sandbox in step with the host's system folders."""

    def is_behind(self) -> bool: ...
    async def catch_up(self) -> None: ...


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
        self.freezer = Freezer(tasks, self.channel, cgroup, pid)
        # Whether commands' output passes through the init, to have secrets masked.
        self.masking = False
        self.on_death: Callable[[], None] = lambda: None
        # The version of the host's system folders that it shows, and how to bring it up to date.
        self.system_version: object = None
        self.follower: Updater | None = None
        # Held while its mounts change.
        self.mounting = trio.Lock()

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
        """Take one event of the init's greeting, and say whether its descriptors were kept."""
        match event:
            case events.Held() if event.key not in self.held:
                self.held[event.key] = fds
                return True
            case events.Found() if event.id not in self.found and len(fds) == 2:
                self.found[event.id] = event, fds
                return True
            case events.Hello():
                self.channel.known_ops = init_messages.FIRST_OPS if event.ops is None else frozenset(event.ops)
            case events.Ready():
                self.greeted.set()
        return False

    async def prepare(self, user: str, directory: str | None, *, warm: bool = False) -> tuple[int, int]:
        """Choose the default user, make the directory for it, and return its uid and gid."""
        return (
            await self.channel.call(init_messages.PREPARE, {"user": user, "directory": directory, "warm": warm})
        ).value

    def live_pidfd(self) -> int:
        """Return the init's pidfd, for a helper that is to enter the sandbox. It is closed once the init is gone."""
        if self.channel.closed:
            raise CapsuleGone("the capsule ended during the call")
        return self.pidfd

    def release(self, id: str) -> None:
        """Let the init forget a command whose result is stored."""
        self.channel.send(init_messages.RELEASE, {"release": [id]})

    def oom_kills(self) -> int | None:
        """Count the processes that were killed for lack of memory. Each command asks twice, so the file stays open."""
        if self._oom_file is not None:
            with contextlib.suppress(OSError):
                self._oom_kills = int(os.pread(self._oom_file, 512, 0).partition(b"oom_kill ")[2].split()[0])
        return self._oom_kills

    def hold(self, key: str, *fds: int) -> None:
        """Have the init keep descriptors for the next daemon."""
        self.channel.send(init_messages.HOLD, {"key": key}, fds=fds)

    def keep(self, key: str, fds: list[int]) -> None:
        """Put descriptors in `held`, as if the init had kept them. Unless they are taken, they go with the sandbox."""
        if self.channel.closed:
            close_all(fds)
            raise CapsuleGone("the capsule ended during the call")
        self.held[key] = fds

    def drop(self, key: str) -> None:
        """Have the init close what it keeps under a key."""
        self.channel.send(init_messages.DROP, {"key": key})

    def discard_unclaimed(self) -> None:
        """Close what the init kept and recovery did not need: it is for commands whose results are stored."""
        for key, fds in self.held.items():
            close_all(fds)
            self.drop(key)
        for id, (_, fds) in self.found.items():
            close_all(fds)
            self.release(id)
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
        while self.held:
            close_all(self.held.popitem()[1])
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
    """Connect to an init and return its pid. Only it holds the listening socket, so this proves that it lives."""
    with short_address(link_path(folder)) as address:
        link.connect(address)
    pid: int = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return pid


def reconnect(tasks: Tasks, folder: str, cgroup: Cgroup) -> Sandbox | None:
    """Connect to the init that an earlier daemon left in a capsule's folder, if it still lives."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        pid = _connect(link, folder)
        return Sandbox(tasks, link, pid, pidfd_open(pid), cgroup)
    except ConnectionRefusedError, FileNotFoundError, ProcessLookupError, BlockingIOError:
        link.close()
        return None


def open_makers_namespace(capsules: str) -> int | None:
    """Open the user namespace of the launcher that made the sandboxes that are still there, if any is."""
    for key in os.listdir(capsules):
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as link,
            closing(os.open(f"/proc/{_connect(link, f'{capsules}/{key}')}/ns/user", os.O_RDONLY)) as own,
        ):
            return fcntl.ioctl(own, NS_GET_PARENT)
    return None

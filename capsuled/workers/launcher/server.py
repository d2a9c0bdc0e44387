"""The launcher: one thread, root on the host or in the rootless daemon's user namespace.

It works in the state folder. Every capsule inherits its memory, so no secret may pass through it.
"""

import contextlib
import fcntl
import os
import resource
import signal
import sys
from typing import NoReturn

from ...link.launcher_messages import PREPARE, START_HELPER, START_INIT, LauncherSettings, StartInit
from ...link.ops import NoFields
from ...link.state_paths import LAUNCHER_LOCK
from ...linux import process
from ...linux.descriptors import close_all, closing, pidfd_open
from ...linux.idmap import IdMap, write_maps
from ...linux.mounts import umount
from ...linux.seccomp import build_filter
from ..helpers.serve import serve_helper
from ..init.kernel_files import find_masked_paths, limit_inotify
from ..init.loop import Loop
from ..init.setup import Inheritance, run_init
from ..privilege import privilege_of
from ..serving import Handlers, Link, Request
from .sharing import share_with_forks
from .stage import build_stage

OPEN_FILES = 65536
# Without root, capsules draw on their user's allowance of inotify instances and watches. The rest stays the host's.
INOTIFY_SHARE_OF_ALL = 0.75


class ForkServer:
    """Forks an init or a helper for each request."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._loop = Loop()
        self._title = process.Title()
        self.handlers = Handlers()
        self.handlers.add(PREPARE, self._prepare)
        self.handlers.add(START_INIT, self._start_init)
        self.handlers.add(START_HELPER, self._start_helper)

    def serve(self) -> NoReturn:
        self._title.set("capsuled-launch")
        self._loop.watch(self._link.socket.fileno(), self._receive)
        self._loop.run()

    def _receive(self) -> None:
        request = self._link.receive()
        if request is None:
            os._exit(0)
        request.serve(self.handlers.find(request.op))
        close_all(request.fds)

    def _prepare(self, request: Request[LauncherSettings, None]) -> None:
        """Take the daemon's settings, and do once what all forks would otherwise repeat."""
        self._privilege = privilege_of(request.fields)
        os.chdir(request.fields["state"])
        # Helpers share this lock, so none from an earlier launcher is at work once we hold it.
        self._lock = os.open(LAUNCHER_LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        umount(os.path.realpath(sys.executable))
        mapped_parts = build_stage(request.fields["host_parts"], IdMap(request.fields["ids"]))
        self._inheritance = Inheritance(self._privilege, self._title, build_filter(), mapped_parts, find_masked_paths())
        if self._privilege.shares_user_limits:
            limit_inotify(INOTIFY_SHARE_OF_ALL)
        share_with_forks()
        request.reply()

    def _start_init(self, request: Request[StartInit, int]) -> None:
        link, listener, *cgroup = request.fds
        unshared, announce = os.pipe()
        await_maps, mapped = os.pipe()
        try:
            pid, pidfd = process.clone(process.CLONE_NEWPID | process.CLONE_NEWNS, *cgroup)
        except OSError:
            close_all([unshared, announce, await_maps, mapped])
            raise
        if pid == 0:
            run_init(request.fields["plan"], self._inheritance, link, listener, (announce, await_maps))
        close_all([announce, await_maps])
        ids = IdMap(request.fields["plan"]["ids"])
        self._loop.watch(unshared, lambda: self._map_ids(pid, ids, unshared, mapped))
        with closing(pidfd):
            request.reply(pid, fds=[pidfd])

    def _map_ids(self, pid: int, ids: IdMap, unshared: int, mapped: int) -> None:
        """Write an init's id maps once it has made its user namespace, and tell it so.

        Only a process outside a user namespace may give it a range. On failure the init's pipe is closed with nothing
        in it.
        """
        with contextlib.suppress(OSError):
            if os.read(unshared, 1):
                write_maps(pid, ids, ids)
                os.write(mapped, b".")
        self._loop.close(unshared)
        os.close(mapped)

    def _start_helper(self, request: Request[NoFields, int]) -> None:
        pid = os.fork()
        if pid == 0:
            process.close_all_but(request.fds[0], self._lock)
            self._title.set("capsuled-helper")
            serve_helper(request.fds[0], self._privilege, self._inheritance.mapped_parts)
        with closing(pidfd_open(pid)) as pidfd:
            request.reply(pid, fds=[pidfd])


def main(fd: int) -> None:
    """Serve the link on this descriptor until the daemon closes it."""
    os.set_inheritable(fd, False)
    os.umask(0o022)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, OPEN_FILES), most))
    ForkServer(Link(fd)).serve()

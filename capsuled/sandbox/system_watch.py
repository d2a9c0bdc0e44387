"""Noticing that the host has changed its system folders. An overlay goes on showing what it has looked up before."""

import contextlib
import math
import os
import time

import structlog

from capsule_client.wire.errors import RpcError

from ..base.concurrency import Tasks
from ..link.system_messages import WATCH_FOLDERS
from ..linux import inotify
from ..linux.descriptors import close_all
from .launcher import Launcher

log = structlog.get_logger()
RETRY_SECONDS = 600
# Each install or upgrade of a package writes to one of these.
PACKAGE_FILES = (
    "/var/lib/dpkg/status",
    "/var/lib/rpm/rpmdb.sqlite",
    "/lib/apk/db/installed",
    "/var/lib/pacman/local",
    "/etc/ld.so.cache",
)


class SystemWatch:
    def __init__(self, tasks: Tasks, launcher: Launcher, paths: list[str]) -> None:
        self._tasks = tasks
        self._launcher = launcher
        self._paths = paths
        self._package_files = list(filter(os.path.exists, PACKAGE_FILES))
        self._fd: int | None = None
        self._changes = 0
        # When to add watches, if some folders may have none; and whether a helper is doing that.
        self._add_at = 0 if paths else math.inf
        self._is_adding = False

    def package_times(self) -> list[int]:
        """Return something that changes when the host's packages do."""
        times = []
        for path in self._package_files:
            with contextlib.suppress(OSError):
                times.append(os.stat(path).st_ctime_ns)
        return times

    def watch_all(self) -> None:
        """Have a helper add the watches that are missing, if any are."""
        if self._add_at <= time.monotonic() and not self._is_adding:
            self._add_at, self._is_adding = math.inf, True
            self._tasks.start(self._add_watches)

    def version(self) -> object:
        """Return something that is equal to an earlier answer only if nothing has changed since."""
        for mask in () if self._fd is None else inotify.read_masks(self._fd):
            self._changes += 1
            is_new_folder = mask & inotify.IN_ISDIR and mask & (inotify.IN_CREATE | inotify.IN_MOVED_TO)
            if is_new_folder or mask & inotify.IN_Q_OVERFLOW:
                self._add_at = 0
        self.watch_all()
        if self._is_adding:
            # A change could go unnoticed, so this is equal to no other answer.
            return object()
        return self.package_times() if self._fd is None else self._changes

    async def _add_watches(self) -> None:
        try:
            self._fd = self._fd or inotify.inotify_init()
            async with self._launcher.helper() as helper:
                await helper.call(WATCH_FOLDERS, {"paths": self._paths}, fds=[self._fd])
        except (RpcError, OSError) as error:
            log.warning("cannot watch /usr, so live capsules follow only changes of packages", error=str(error))
            close_all([] if self._fd is None else [self._fd])
            self._fd, self._add_at = None, time.monotonic() + RETRY_SECONDS
        finally:
            self._changes += 1
            self._is_adding = False

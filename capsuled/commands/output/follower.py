"""Keeping the summary of an output up with its file: at once while that is cheap, else through a helper."""

import array
import contextlib
import errno
import os
import time

import structlog

from capsule_client.wire.base import MIB
from capsule_client.wire.descriptors import closing
from capsule_client.wire.errors import RpcError

from ...base.concurrency import Notifier, Tasks
from ...base.digest import Digest
from ...link.helper_messages import DIGEST
from ...sandbox.launcher import Helper, Launcher
from ..record import Summary
from .storage import STDERR, STDOUT, OutputFiles

log = structlog.get_logger()
# The event loop digests a burst of this size, and this much a second.
BURST_BYTES = MIB
BYTES_PER_SECOND = 4 * MIB
STRETCH_BYTES = 32 * MIB
HELPER_ATTEMPTS = 3


class Follower:
    def __init__(
        self, tasks: Tasks, launcher: Launcher, files: OutputFiles, switches: array.array[int], changed: Notifier
    ) -> None:
        self._tasks = tasks
        self._launcher = launcher
        self._files = files
        self._switches = switches
        self._changed = changed
        self._digest: Digest | None = Digest(switches)
        self._allowance = float(BURST_BYTES)
        self._allowed_at = time.monotonic()
        self._end = 0
        self._split = False
        self.summary = Summary()
        self.failure: OSError | None = None
        self.closing = False
        # Whether a helper is at work, or waiting for more.
        self.delegated = False

    def covers(self, size: int, split: bool) -> bool:
        """Say whether the summary has reached this size and, with `split`, each stream has its own file."""
        return not self.delegated or (self.summary.size >= size and self.summary.split >= split)

    def follow(self, fd: int, end: int, split: bool) -> None:
        """Bring the summary up to `end`, here or in the background."""
        self._end = end
        self._split = split
        if self._digest is None:
            return
        now = time.monotonic()
        self._allowance = min(BURST_BYTES, self._allowance + (now - self._allowed_at) * BYTES_PER_SECOND)
        self._allowed_at = now
        self._allowance -= end - (self._digest.copied if split and not self.failure else self._digest.counted)
        if self._allowance >= 0:
            self._advance_here(self._digest, fd)
        else:
            self._digest = None
            self.delegated = True
            self._tasks.start(self._delegate, os.dup(fd))

    def _open_streams(self, stack: contextlib.ExitStack) -> list[int]:
        paths = map(self._files.stream, (STDOUT, STDERR))
        return [stack.enter_context(closing(self._files.open_for_writing(path))) for path in paths]

    def _advance_here(self, digest: Digest, fd: int) -> None:
        digest.count(fd, self._end)
        self.summary = Summary(*digest.figures(), self._split)
        if self._split and not self.failure:
            try:
                with contextlib.ExitStack() as stack:
                    digest.copy(fd, self._end, self._open_streams(stack))
            except OSError as error:
                self.failure = error

    async def _delegate(self, fd: int) -> None:
        try:
            for _ in range(HELPER_ATTEMPTS):
                try:
                    async with self._launcher.helper() as helper:
                        await self._keep_up(helper, fd)
                        self._finish()
                    return
                except (RpcError, OSError) as error:
                    log.warning("cannot digest output", error=str(error))
            self.failure = OSError(errno.EIO, os.strerror(errno.EIO))
        finally:
            os.close(fd)
            self._finish()

    def _finish(self) -> None:
        self.delegated = False
        self._changed.notify()

    async def _keep_up(self, helper: Helper, fd: int) -> None:
        told = seen = 0
        while True:
            await self._changed.until(lambda: self.closing or not self.covers(self._end, self._split))
            if self.covers(self._end, self._split):
                return
            end = min(self._end, self.summary.size + STRETCH_BYTES)
            split = self._split
            news = self._switches[told:].tobytes()
            told = len(self._switches)
            # While more comes, storing it goes first, or the command would wait.
            is_growing = self._end > seen
            seen = self._end
            with contextlib.ExitStack() as stack:
                targets = self._open_streams(stack) if split and not self.failure else []
                async with self._tasks.bulk.turn() as is_busy:
                    give_way = is_busy or is_growing
                    found = await helper.call(DIGEST, {"end": end, "give_way": give_way}, news, [fd, *targets])
            figures, number = found.value
            self.summary = Summary(*figures, split)
            self.failure = OSError(number, os.strerror(number)) if number else self.failure
            self._changed.notify()

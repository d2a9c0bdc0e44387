"""Holding a capsule still while its files are copied."""

import contextlib
from collections.abc import AsyncIterator

import trio

from ..sandbox.cgroups import UNIFIED
from .capsule import Capsule

# A process that is stuck in the kernel never freezes, and writes nothing either.
FREEZE_SECONDS = 5


@contextlib.asynccontextmanager
async def paused(capsule: Capsule) -> AsyncIterator[None]:
    """The caller holds `capsule.copying`."""
    sandbox = capsule.sandbox
    if sandbox is None or sandbox.channel.closed:
        yield
    elif UNIFIED in sandbox.cgroup.folders:
        try:
            sandbox.pauses += 1
            sandbox.cgroup.freeze(True)
            with trio.move_on_after(FREEZE_SECONDS):
                while not sandbox.cgroup.is_frozen():  # noqa: ASYNC110 - it takes microseconds
                    await trio.sleep(0.0002)
            yield
        finally:
            sandbox.pauses += 1
            with contextlib.suppress(OSError):
                sandbox.cgroup.freeze(False)
    else:
        # With no cgroup it takes SIGSTOP, which a shell with job control notices.
        try:
            await sandbox.channel.call("pause")
            yield
        finally:
            sandbox.channel.send("resume", {})

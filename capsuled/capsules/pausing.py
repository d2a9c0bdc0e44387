"""Holding a capsule still while its files are copied or measured."""

import contextlib
from collections.abc import AsyncIterator

import trio

from ..sandbox.cgroups import UNIFIED
from ..sandbox.sandbox import Sandbox
from .capsule import Capsule

# A process that is stuck in the kernel never freezes, and writes nothing either.
FREEZE_SECONDS = 5


async def _freeze(sandbox: Sandbox, *, wait: bool) -> None:
    if UNIFIED not in sandbox.cgroup.folders:
        # With no cgroup it takes SIGSTOP, which a shell with job control notices.
        pending = sandbox.channel.request("pause")
        if wait:
            await pending.get()
        return
    sandbox.cgroup.freeze(True)
    with trio.move_on_after(FREEZE_SECONDS):
        while wait and not sandbox.cgroup.is_frozen():  # noqa: ASYNC110 - it takes microseconds
            await trio.sleep(0.0002)


def _thaw(sandbox: Sandbox) -> None:
    if UNIFIED in sandbox.cgroup.folders:
        with contextlib.suppress(OSError):
            sandbox.cgroup.freeze(False)
    else:
        sandbox.channel.send("resume", {})


@contextlib.asynccontextmanager
async def paused(capsule: Capsule, *, wait: bool = True) -> AsyncIterator[None]:
    """Stop a capsule's processes for the block. With `wait`, it begins only once they have stopped."""
    sandbox = capsule.sandbox
    if sandbox is None or sandbox.channel.closed:
        yield
        return
    sandbox.pauses += 1
    sandbox.pausers += 1
    try:
        await _freeze(sandbox, wait=wait)
        yield
    finally:
        sandbox.pauses += 1
        sandbox.pausers -= 1
        if not sandbox.pausers:
            _thaw(sandbox)

"""Giving a live capsule a new sandbox on the files that it has.

Its processes are stopped. It keeps its id, history, waiting entries, mounts, secrets, variables, named shells,
network and ports.
"""

import contextlib
from collections.abc import Awaitable, Callable

from capsule_client.wire.errors import Conflict, FileError

from ..link import init_messages
from .bring_up import BringUp, Volatile, open_queue, read_volatile
from .capsule import Capsule
from .ending import stop_processes, stoppable_entries

WHY = "the capsule was given a new sandbox"
# Called once no process is left, and again if a file call fails. It returns what the new sandbox is to have.
type Change = Callable[[Volatile], Awaitable[Volatile]]


async def renew(capsule: Capsule, bring_up: BringUp, change: Change | None = None) -> None:
    """Replace a capsule's sandbox. If the new one cannot be set up, the capsule ends in `Error`, with its files."""
    await capsule.ready()
    # This comes first, so that an init that is too old for it loses nothing.
    await capsule.live_sandbox().channel.call(init_messages.GET_SHELLS, {})
    async with capsule.setting_up:
        await capsule.changed.until(lambda: capsule.record.state != "frozen" or capsule.record.is_paused)
        capsule.refuse_if_ending()
        if not capsule.lifecycle.can("renew"):
            raise Conflict(f"capsule {capsule.record.id} is {capsule.record.state}; try again")
        capsule.lifecycle.advance("renew")
        try:
            await _stop_entries(capsule)
            async with capsule.copying, capsule.files.suspended():
                await _replace_sandbox(capsule, bring_up, change)
        except Exception as error:
            capsule.end("Error", f"it could not be given a new sandbox: {error}")
            raise


async def _stop_entries(capsule: Capsule) -> None:
    capsule.queue.hold()
    running = [entry for entry in stoppable_entries(capsule) if entry.active]
    for entry in running:
        capsule.queue.stop(entry, "cancelled", WHY)
    for entry in running:
        await entry.wait()


async def _replace_sandbox(capsule: Capsule, bring_up: BringUp, change: Change | None) -> None:
    old, old_network = capsule.live_sandbox(), capsule.live_network()
    volatile = await read_volatile(capsule)
    volatile = volatile._replace(shells=(await old.channel.call(init_messages.GET_SHELLS, {})).data)
    await stop_processes(capsule, at_once=True)
    # While the old init lives, it keeps what a later daemon would need. But its mounts keep removed files' room too.
    with contextlib.suppress(FileError):
        if change:
            volatile, change = await change(volatile), None
    old.on_death = lambda: None
    old.destroy()
    # Two overlays must never share an upper layer.
    await old.dead.wait()
    try:
        if change:
            volatile = await change(volatile)
        await bring_up.open_sandbox(capsule, volatile)
        capsule.live_network().ports.take_over(old_network.ports)
    finally:
        old_network.close()
    capsule.record.secrets = []
    await bring_up.furnish(capsule, volatile)
    open_queue(capsule)

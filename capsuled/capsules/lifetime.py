"""What ends a capsule by itself: its time limits, and the exit of its client."""

import contextlib
import time

import trio

from capsule_client.wire.descriptors import closing
from capsule_client.wire.errors import Unsupported
from capsule_client.wire.times import TICKS_PER_SECOND, format_timespan

from ..base.caller import Caller
from ..linux.descriptors import pidfd_open
from .capsule import Capsule
from .record import Client


def _started(pid: int) -> int:
    """In ticks since boot, which unlike psutil's date does not move when the clock is set."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[19])


def client_of(caller: Caller) -> Client:
    if caller.pid == 0:
        raise Unsupported("`endsWithClient` needs a client that the daemon can see; run both in one PID namespace")
    with contextlib.suppress(OSError):
        return Client(caller.pid, _started(caller.pid))
    return Client(caller.pid, -1)


def watch(capsule: Capsule) -> None:
    record = capsule.record
    if record.client or record.maximum_duration is not None or record.idle_timeout is not None:
        capsule.tasks.start(_watch, capsule)


async def _watch(capsule: Capsule) -> None:
    record = capsule.record
    async with trio.open_nursery() as nursery:
        if record.client:
            nursery.start_soon(_end_with_client, capsule, record.client)
        if record.maximum_duration is not None:
            nursery.start_soon(_end_when_old, capsule, record.maximum_duration)
        if record.idle_timeout is not None:
            nursery.start_soon(_end_when_idle, capsule, record.idle_timeout)
        await capsule.changed.until(lambda: record.ending)
        nursery.cancel_scope.cancel()


async def _end_with_client(capsule: Capsule, client: Client) -> None:
    with contextlib.suppress(ProcessLookupError, FileNotFoundError), closing(pidfd_open(client.pid)) as pidfd:
        if _started(client.pid) == client.started:
            await trio.lowlevel.wait_readable(pidfd)
    capsule.end("Finished", "its client exited")


async def _end_when_old(capsule: Capsule, ticks: int) -> None:
    age = (time.time_ns() - (capsule.record.started or 0)) / 1e9
    await trio.sleep(max(0, ticks / TICKS_PER_SECOND - age))
    capsule.end("Finished", f"it reached its maximumDuration of {format_timespan(ticks)}")


async def _end_when_idle(capsule: Capsule, ticks: int) -> None:
    while True:
        await capsule.changed.until(lambda: capsule.is_idle)
        due = capsule.last_use + ticks / TICKS_PER_SECOND
        if trio.current_time() >= due:
            capsule.end("Finished", f"it was idle for its idleTimeout of {format_timespan(ticks)}")
            return
        await trio.sleep_until(due)

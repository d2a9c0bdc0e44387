"""What ends a capsule by itself: its time limits, and the exit of its client."""

import contextlib
import time

import trio

from capsule_client.wire.descriptors import closing
from capsule_client.wire.errors import Unsupported
from capsule_client.wire.times import TICKS_PER_SECOND, format_timespan, parse_timespan

from ..base.caller import Caller
from ..base.concurrency import Tasks
from ..linux.descriptors import pidfd_open
from ..linux.process_stat import read_stat
from .capsule import Capsule
from .lifecycle import Transition
from .record import ClientProcess


def _started(pid: int) -> int | None:
    """Return when a process started, in ticks since boot. Unlike a date, that stays when the clock is set."""
    found = read_stat(pid)
    return found.started if found else None


def client_process(caller: Caller) -> ClientProcess:
    if caller.pid == 0:
        message = "`endsWithClient` needs a client that the daemon can see; run both in one PID namespace"
        raise Unsupported(message, field="endsWithClient")
    return ClientProcess(caller.pid, _started(caller.pid) or -1)


class Lifetimes:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks

    def on_transition(self, capsule: Capsule, transition: Transition) -> None:
        if (transition.before, transition.after) == ("starting", "running"):
            self.watch(capsule)

    def watch(self, capsule: Capsule) -> None:
        """Start watching a running capsule, if anything can end it."""
        record = capsule.record
        if record.client or record.options.maximum_duration or record.options.idle_timeout:
            self._tasks.start(_watch, capsule)


async def _watch(capsule: Capsule) -> None:
    record, options = capsule.record, capsule.record.options
    async with trio.open_nursery() as nursery:
        if record.client:
            nursery.start_soon(_end_with_client, capsule, record.client)
        if options.maximum_duration:
            nursery.start_soon(_end_when_old, capsule, parse_timespan(options.maximum_duration))
        if options.idle_timeout:
            nursery.start_soon(_end_when_idle, capsule, parse_timespan(options.idle_timeout))
        await capsule.changed.until(lambda: record.ending)
        nursery.cancel_scope.cancel()


async def _end_with_client(capsule: Capsule, client: ClientProcess) -> None:
    with contextlib.suppress(ProcessLookupError), closing(pidfd_open(client.pid)) as pidfd:
        if _started(client.pid) == client.started:
            await trio.lowlevel.wait_readable(pidfd)
    capsule.end("Finished", "its client exited")


async def _end_when_old(capsule: Capsule, ticks: int) -> None:
    age = (time.time_ns() - (capsule.record.started or 0)) / 1e9
    await trio.sleep(max(0, ticks / TICKS_PER_SECOND - age))
    capsule.end("Finished", f"it reached its maximumDuration of {format_timespan(ticks)}")


async def _end_when_idle(capsule: Capsule, ticks: int) -> None:
    while True:
        if (since := capsule.idle_since) is None:
            await capsule.changed.wait()
        elif trio.current_time() < (due := since + ticks / TICKS_PER_SECOND):
            await trio.sleep_until(due)
        else:
            capsule.end("Finished", f"it was idle for its idleTimeout of {format_timespan(ticks)}")
            return

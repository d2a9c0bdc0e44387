"""An entry of a queue: a command or an operation, with its output and its outcome."""

import time
from collections.abc import Callable

import trio

from capsule_client.wire.commands import Schedule
from capsule_client.wire.results import EndReason
from capsule_client.wire.times import FOREVER, TICKS_PER_SECOND, format_timespan

from ..base.concurrency import Notifier
from ..link.init_messages import StopReason
from ..sandbox.sandbox import Sandbox
from .output.output import Output, explain_unstored
from .output.storage import STDERR
from .record import EntryRecord

# A record and the first block of its output.
RECORD_BYTES = 5000


class Entry:
    """One that has ended is of this class. Subclasses do the work, in the steps that the queue takes them through.

    Those are `check`, `enqueued`, `begin`, `perform`, `finish` and `stored`, in this order.
    """

    def __init__(self, record: EntryRecord, output: Output) -> None:
        self.record = record
        self.output = output
        # Its place in the store, once it has one.
        self.number = 0
        # Stores the record while the entry runs, for a later daemon to find. The queue sets it.
        self.save: Callable[[], object] = lambda: None
        self.changed = Notifier()
        # Whether it has had its turn, or is ending without one.
        self.active = False
        self.done = record.end_reason is not None
        # Roughly, the bytes that it holds in memory until it ends.
        self.weight = len(record.command) + sum(map(len, record.arguments))
        # The first reason to stop that was given, and its explanation.
        self.stopping: tuple[StopReason, str] | None = None
        self.why_capsule_ended = "the capsule ended: its init is gone"

    @property
    def schedule(self) -> Schedule:
        return self.record.schedule

    @property
    def lane(self) -> str | None:
        """Its named shell. The entries of one run one at a time."""
        return self.record.options.shell

    @property
    def stored_size(self) -> int:
        """Roughly, the bytes that its record and output take on disk."""
        output = self.record.output
        return RECORD_BYTES + 2 * len(self.record.command) + output.size * (2 if output.split else 1)

    def check(self) -> None:
        """Refuse the request, before it is queued."""

    def enqueued(self, sandbox: Sandbox) -> None:
        """Leave with the init what a later daemon would need to run it."""

    def begin(self, sandbox: Sandbox) -> None:
        """Do what can be done at once, before the entry has a task."""

    async def perform(self) -> None:
        """Do the work, and `conclude`."""
        raise NotImplementedError

    async def finish(self) -> None:
        """Wait until the output is summed up, make the outcome final, and wake those who wait for it."""
        await self.output.finish()
        record = self.record
        record.output = self.output.close()
        if self.output.failure and record.end_reason in ("exited", "signaled"):
            record.exit_code = None
            self.conclude("outputLimit", explain_unstored(self.output.failure))
        record.ended = record.ended or time.time_ns()
        self.done = True
        self.changed.notify()

    def stored(self) -> None:
        """Let the init forget what it kept in case the daemon died before the result was stored."""

    async def wait(self) -> None:
        """Wait until its outcome is final."""
        while not self.done:
            await self.changed.wait()

    async def launched(self) -> None:
        """Wait until its progress can be told."""

    def stop(self, reason: StopReason, details: str) -> None:
        """Ask it to stop. Use the queue's `stop`, which also ends one that is still waiting."""
        if reason == "capsuleEnded":
            self.why_capsule_ended = details
        if not (self.done or self.stopping):
            self.stopping = reason, details
            self.changed.notify()

    def conclude(self, reason: EndReason, details: str | None = None) -> None:
        """Record why it ended. One that never ran gets the explanation as its output."""
        self.record.end_reason = reason
        self.record.details = details
        if details and reason in ("blocked", "spawnFailed") and not self.output.size:
            self.output.write(STDERR, f"{details}\n".encode())

    def deadline(self) -> float:
        """Return when it must be stopped, on trio's clock. It counts from the start, under whichever daemon."""
        if self.record.deadline == FOREVER:
            return float("inf")
        elapsed = max(0, time.time_ns() - (self.record.started or 0)) / 1e9
        return trio.current_time() + self.record.deadline / TICKS_PER_SECOND - elapsed

    def explain_deadline(self) -> str:
        return f"it passed its time limit of {format_timespan(self.record.deadline)}"

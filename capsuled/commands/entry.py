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
    """A command or an operation in a capsule's queue. One that is loaded after it has ended is a plain `Entry`.

    Subclasses do the work, in steps that are called in this order: `check`, `enqueued`, `begin`, `perform`, `finish`
    and `stored`.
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
        """The name of the shell that it runs in, if any. Entries that share a shell run one at a time."""
        return self.record.options.shell

    @property
    def stored_size(self) -> int:
        """Roughly, the bytes that its record and output take on disk."""
        output = self.record.output
        return RECORD_BYTES + 2 * len(self.record.command) + output.size * (2 if output.split else 1)

    def check(self) -> None:
        """Raise if the request is not valid. This is called before the entry is queued."""

    def enqueued(self, sandbox: Sandbox) -> None:
        """Leave with the init what a later daemon would need to run it."""

    def begin(self, sandbox: Sandbox) -> None:
        """Do the part of the start that needs no waiting. This is called before the task for `perform` is started."""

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
        """Tell the init that the result is stored, so that it can drop the copy that it kept for a later daemon."""

    async def wait(self) -> None:
        """Wait until its outcome is final."""
        while not self.done:
            await self.changed.wait()

    async def launched(self) -> None:
        """Wait until there is progress to report, such as a pid. Here that is at once."""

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

"""An entry of a queue, from admission until its result is stored."""

import sqlite3
import time
from typing import Protocol

import structlog
import trio

from capsule_client.wire.commands import Schedule
from capsule_client.wire.results import EndReason
from capsule_client.wire.settings import Policy
from capsule_client.wire.times import FOREVER, TICKS_PER_SECOND, format_timespan

from ..base.concurrency import Pulse, Tasks
from ..sandbox.events import StopReason
from ..sandbox.launcher import Launcher
from ..sandbox.sandbox import Sandbox
from .output.output import Output, unstored
from .output.storage import STDERR, OutputFiles
from .record import Record

log = structlog.get_logger()
STORE_RETRY_SECONDS = 1
# A record and the first block of its output.
RECORD_BYTES = 5000


class Home(Protocol):
    """What an entry needs of its capsule."""

    tasks: Tasks
    launcher: Launcher
    sandbox: Sandbox | None

    @property
    def policy(self) -> Policy: ...
    @property
    def masking(self) -> bool: ...
    @property
    def why_ended(self) -> str: ...
    def output_files(self, id: str) -> OutputFiles: ...
    def save_entry(self, entry: Entry) -> None: ...
    def entry_ended(self, entry: Entry) -> None: ...
    def entry_stored(self, entry: Entry) -> None: ...


class Entry:
    """Used as it is for one that has ended; subclasses do the work."""

    def __init__(self, home: Home, record: Record, number: int = 0) -> None:
        self.home = home
        self.record = record
        self.number = number
        self.done = record.end_reason is not None
        self.output = Output(
            home.tasks, home.launcher, home.output_files(record.id), record.output if self.done else None
        )
        self.changed = Pulse()
        self.active = False
        # Roughly, what it holds in memory until it ends.
        self.weight = len(record.command) + sum(map(len, record.arguments))
        # The first reason to stop that was given, and its explanation.
        self.stopping: tuple[StopReason, str] | None = None

    @property
    def schedule(self) -> Schedule:
        return self.record.schedule

    @property
    def lane(self) -> str | None:
        return self.record.options.shell

    @property
    def stored_size(self) -> int:
        output = self.record.output
        return RECORD_BYTES + 2 * len(self.record.command) + output.size * (2 if output.split else 1)

    async def wait(self) -> None:
        while not self.done:
            await self.changed.wait()

    def start(self) -> None:
        """Its turn has come."""
        self.active = True
        self.record.started = self.record.started or time.time_ns()
        self.begin()
        self.home.tasks.bulk.make_room()
        self.home.tasks.start(self._live)

    def check(self) -> None:
        """Refuse the request, before it is queued."""

    def begin(self) -> None:
        """What can be done at once, before the entry has a task."""

    async def perform(self) -> None:
        """Do the work, and `conclude`."""
        raise NotImplementedError

    async def launched(self) -> None:
        """Wait until its progress can be told."""

    def after_storing(self) -> None:
        """Let go of what was kept in case the daemon died."""

    def stop(self, reason: StopReason, details: str) -> None:
        if self.done or self.stopping:
            return
        self.stopping = reason, details
        if not self.active:
            self.refuse(reason, details)
        self.changed.fire()

    def refuse(self, reason: EndReason, details: str) -> None:
        """End it without starting it."""
        self.active = True
        self.conclude(reason, details)
        self.home.tasks.start(self._finish)

    def conclude(self, reason: EndReason, details: str | None = None) -> None:
        self.record.end_reason = reason
        self.record.details = details
        if details and reason in ("blocked", "spawnFailed") and not self.output.size:
            self.output.write(STDERR, f"{details}\n".encode())

    def deadline(self) -> float:
        """On trio's clock. It counts from the start, under whichever daemon that was."""
        if self.record.deadline == FOREVER:
            return float("inf")
        elapsed = max(0, time.time_ns() - (self.record.started or 0)) / 1e9
        return trio.current_time() + self.record.deadline / TICKS_PER_SECOND - elapsed

    def overdue(self) -> str:
        return f"it passed its time limit of {format_timespan(self.record.deadline)}"

    async def _live(self) -> None:
        try:
            await self.perform()
        except Exception:
            log.exception("entry failed", command=self.record.id)
            self.conclude("spawnFailed", "the daemon failed to carry it out; its log has the cause")
        await self._finish()

    def publish(self) -> None:
        """Make the outcome final, and wake those who wait for it."""
        record = self.record
        record.output = self.output.close()
        if self.output.failure and record.end_reason in ("exited", "signaled"):
            record.exit_code = None
            self.conclude("outputLimit", unstored(self.output.failure))
        record.ended = record.ended or time.time_ns()
        self.done = True
        self.changed.fire()
        self.home.entry_ended(self)

    async def _finish(self) -> None:
        record = self.record
        if self.done:
            # The init keeps the outcome until it is stored, so the answer may go first.
            await trio.lowlevel.checkpoint()
        else:
            await self.output.finish()
            self.publish()
        stored = self.store()
        while not stored:
            await trio.sleep(STORE_RETRY_SECONDS)
            stored = self.store()
        self.home.entry_stored(self)
        self.after_storing()
        log.debug("command ended", command=record.id, reason=record.end_reason, exit_code=record.exit_code)

    def store(self) -> bool:
        """On a full disk the result is still given, and the init keeps its copy until we have ours."""
        try:
            self.home.save_entry(self)
        except sqlite3.OperationalError as error:
            log.error("cannot store a result", command=self.record.id, error=str(error))
            return False
        return True

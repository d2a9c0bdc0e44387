"""When each entry of a capsule's queue starts. It does no I/O and never waits."""

import collections
from collections.abc import Callable
from typing import Protocol

from capsule_client.wire.commands import Schedule


class Schedulable(Protocol):
    @property
    def schedule(self) -> Schedule: ...
    @property
    def lane(self) -> str | None:
        """Jobs in one lane run one at a time."""

    @property
    def active(self) -> bool:
        """Whether it has started, or is ending without having started."""


class Scheduler[Job: Schedulable]:
    """Decides when each job starts: first in, first out. It starts nothing until it is opened."""

    def __init__(self, start: Callable[[Job], None]) -> None:
        """`start` must make the job active, and must not call back into the scheduler."""
        self._start = start
        self._open = False
        self._waiting: collections.deque[Job] = collections.deque()
        # The sequential job that holds up the others.
        self._holder: Job | None = None
        # Jobs that need not wait their turn, and came while it was closed.
        self._due: list[Job] = []
        # The first job of each lane is the one that runs.
        self._lanes: dict[str, collections.deque[Job]] = {}

    def open(self) -> None:
        self._open = True
        for lane in self._lanes.values():
            if not lane[0].active:
                self._start(lane[0])
        while self._due:
            self._release(self._due.pop(0))
        self._advance()

    def close(self) -> None:
        self._open = False

    def submit(self, job: Job, *, had_its_turn: bool = False) -> None:
        """Add a job. One that `had_its_turn` under an earlier scheduler waits only for its lane."""
        if job.schedule == "immediate" or had_its_turn:
            if self._open:
                self._release(job)
            else:
                self._due.append(job)
        else:
            self._waiting.append(job)
            self._advance()

    def adopt(self, job: Job) -> None:
        """Register a job that is running already, so that the jobs behind it wait for it."""
        if job.schedule == "sequential":
            self._holder = job
        if job.lane is not None:
            self._lanes[job.lane] = collections.deque([job])

    def finished(self, job: Job) -> None:
        """Start what was waiting for a job. Call it for every job that ends, whether or not it started."""
        lane = self._lanes.get(job.lane) if job.lane is not None else None
        if job.lane is not None and lane and lane[0] is job:
            while lane and lane[0].active:
                lane.popleft()
            if not lane:
                del self._lanes[job.lane]
            elif self._open:
                self._start(lane[0])
        if self._holder is job:
            self._holder = None
        self._advance()

    def _advance(self) -> None:
        while self._open and self._holder is None and self._waiting:
            self._release(self._waiting.popleft())

    def _release(self, job: Job) -> None:
        """Start a job whose turn has come, or put it in its lane."""
        if job.active:
            return
        if job.schedule == "sequential":
            self._holder = job
        if job.lane is not None:
            lane = self._lanes.setdefault(job.lane, collections.deque())
            lane.append(job)
            if len(lane) > 1:
                return
        self._start(job)

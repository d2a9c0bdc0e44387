import dataclasses
import itertools

import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from capsuled.capsules.queue.scheduler import Scheduler


@dataclasses.dataclass(eq=False)
class Job:
    schedule: str
    seconds: int
    lane: str | None = None
    # When it is cancelled, if it has not started by then.
    withdrawn_at: int | None = None
    active: bool = False
    started: float | None = None
    ended: float | None = None


async def play(jobs):
    scheduler = Scheduler(lambda job: job.start())

    async def finish(job, seconds):
        await trio.sleep(seconds)
        job.ended = trio.current_time()
        scheduler.finished(job)

    def start(job):
        assert not job.active
        job.active, job.started = True, trio.current_time()
        nursery.start_soon(finish, job, job.seconds)

    async def withdraw(job):
        await trio.sleep(job.withdrawn_at)
        if not job.active:
            job.active = True
            await finish(job, 0)

    async with trio.open_nursery() as nursery:
        for job in jobs:
            job.start = lambda job=job: start(job)
            scheduler.submit(job)
            if job.withdrawn_at is not None:
                nursery.start_soon(withdraw, job)
        assert not any(job.active for job in jobs)
        scheduler.open()


async def test_each_schedule_waits_and_holds_up_as_promised(autojump_clock):
    jobs = [Job("sequential", 10), Job("async", 50), Job("sequential", 5), Job("immediate", 1), Job("sequential", 1)]
    await play(jobs)
    assert [job.started for job in jobs] == [0, 10, 10, 0, 15]


async def test_a_lane_runs_one_at_a_time(autojump_clock):
    jobs = [Job("async", 10, "a"), Job("async", 3, "b"), Job("sequential", 1, "a"), Job("async", 1)]
    await play(jobs)
    assert [job.started for job in jobs] == [0, 0, 10, 11]


ANY_JOB = st.builds(
    Job,
    st.sampled_from(["sequential", "async", "immediate"]),
    st.integers(0, 5),
    st.sampled_from([None, "a", "b"]),
    st.none() | st.integers(0, 12),
)


@given(st.lists(ANY_JOB, max_size=12))
def test_any_queue_keeps_its_order_and_ends(jobs):
    trio.run(play, jobs, clock=trio.testing.MockClock(autojump_threshold=0))
    assert all(job.ended is not None for job in jobs)
    for early, late in itertools.combinations([job for job in jobs if job.started is not None], 2):
        if early.schedule == "sequential" and late.schedule != "immediate":
            assert early.ended <= late.started
        if early.lane and early.lane == late.lane:
            assert early.ended <= late.started or late.ended <= early.started

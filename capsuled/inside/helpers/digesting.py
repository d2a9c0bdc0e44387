"""Digesting a large output. In a thread of the daemon, the counting would hold its interpreter lock."""

import array
import concurrent.futures
import functools
import os

from ..digest import Digest
from ..link import Request, close_all

_switches = array.array("Q")
_digest = Digest(_switches)


@functools.cache
def _second_thread() -> concurrent.futures.Executor:
    # Round trips of other commands go first.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.nice(10)
    return concurrent.futures.ThreadPoolExecutor(1)


def advance(request: Request) -> None:
    """Replies with the figures, and the number of the error that kept the streams from being copied."""
    (fd, *targets), end, failure = request.fds, request["end"], None
    _switches.frombytes(request.data)
    hashing = _second_thread().submit(_digest.hash, fd, end)
    _digest.count(fd, end)
    try:
        if targets:
            _digest.copy(fd, end, targets)
    except OSError as error:
        failure = error.errno
    hashing.result()
    close_all(request.fds)
    request.reply([_digest.figures(), failure])

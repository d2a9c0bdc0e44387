"""Digesting a large output. In a thread of the daemon, the counting would hold its interpreter lock."""

import array
import errno
import os

from ...base.digest import BLOCK, Digest
from ...linux.descriptors import close_all
from ..serving import Request

_switches = array.array("Q")
_digest = Digest(_switches)


def _copy(fd: int, end: int, targets: list[int]) -> int | None:
    try:
        if targets:
            _digest.copy(fd, end, targets)
    except OSError as error:
        return error.errno or errno.EIO
    return None


def advance(request: Request) -> None:
    """Replies with the figures, and the number of the error that kept the streams from being copied."""
    (fd, *targets) = request.fds
    end = request["end"]
    _switches.frombytes(request.data)
    failure = None
    steps = range(_digest.counted + BLOCK, end, BLOCK) if request["give_way"] else ()
    for step in [*steps, end]:
        _digest.count(fd, step)
        failure = failure or _copy(fd, step, targets)
        os.sched_yield()
    close_all(request.fds)
    request.reply([_digest.figures(), failure])
